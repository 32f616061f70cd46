"""`verify` and `inspect` on chat data, ours and other tools'."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import tokenproof
from tests.check.tokenizer import folders
from tests.helpers import codes, leaking, manifest, write
from tests.prepare.chat.conversations import chat, lines, many, spans, stored


@pytest.fixture(scope="module")
def original(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("original")
    tokenproof.prepare_chat(write(root / "a.jsonl", lines(many(30))), root / "out", model)
    return root


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy") / "out"


def plant(folder, name, dtype, change, rehash=True):
    change(values := np.fromfile(folder / name, dtype))
    values.tofile(folder / name)
    listed = manifest(folder)
    for entry in listed["outputs"] if rehash else ():
        entry["sha256"] = hashlib.sha256((folder / entry["name"]).read_bytes()).hexdigest()
    write(folder / "manifest.json", json.dumps(listed))


def swap_first_reply(mask):
    start = mask.argmax()
    mask[start - 1], mask[start] = 1, 0


@pytest.mark.parametrize(
    ("name", "dtype", "change", "code"),
    [
        ("train.bin", "<u2", lambda ids: ids.put(-3, 5), "ids-differ"),
        ("train.bin.mask", "u1", swap_first_reply, "mask-differs"),
        ("train.bin.mask", "u1", lambda mask: mask.put(-1, 0), "count-mismatch"),
        ("train.sources", "<i8", lambda sources: sources.put(4, 99), "count-mismatch"),
        ("train.bin.index", "<i8", lambda ends: ends.put(3, 0), "index-mismatch"),
    ],
)
def test_a_fault_is_found_even_if_its_hash_was_updated(name, dtype, change, code, folder):
    assert codes(tokenproof.verify(folder)) == []
    plant(folder, name, dtype, change)
    assert codes(tokenproof.verify(folder, full=True))[0] == code


def test_a_wrong_hash_leads_to_the_record(folder):
    plant(folder, "train.bin", "<u2", lambda ids: ids.put(-3, 5), rehash=False)
    hashed, found = tokenproof.verify(folder).findings
    assert (hashed.code, found.code, found.where.record) == ("hash-mismatch", "ids-differ", 29)


def test_a_changed_or_missing_input(folder, original):
    write(folder.parent / "a.jsonl", (original / "a.jsonl").read_text().replace("text 7", "text 9"))
    assert codes(tokenproof.verify(folder))[0] == "input-changed"
    (folder / "train.bin.mask").unlink()
    assert codes(tokenproof.verify(folder)) == ["file-missing"]


def test_inspect_marks_what_is_trained(model, out):
    tokenproof.prepare_chat([chat("a", "b"), chat("Zoë\x1b[2J", "東京")], out, model)
    report = tokenproof.inspect(out, document=1)
    document = report.stats["document"]
    assert [(p["text"], len(p["ids"])) for p in document["pieces"] if p["trained"]] == [
        ("東", 3),
        ("京", 3),
        ("<|im_end|>", 1),
    ]
    assert report.stats["trained_tokens"] == 9
    assert document["source"] == {"file": "<records>", "record": 1, "line": None, "id": None}
    text = report.as_text()
    assert text.endswith("user\nZoë\\x1b[2J<|im_end|>\n<|im_start|>assistant\n⟦東京<|im_end|>⟧")
    with pytest.raises(tokenproof.Error, match="no document 2"):
        tokenproof.inspect(out, document=2)


PAD = 259


def labelled(ids, mask):
    return {"input_ids": ids, "labels": np.where(mask, ids, -100).tolist()}


def padded(ids, mask, pad=PAD, trained=0):
    return labelled([*ids, *[pad] * 5], [*mask, *[trained] * 5])


def with_marker(ids, mask):
    start = mask.index(1)
    return labelled(ids, [*mask[: start - 11], *[1] * 11, *mask[start:]])


SOUND = {
    "labels": labelled,
    "assistant_masks": lambda ids, mask: {"input_ids": ids, "assistant_masks": mask},
    "completion_mask": lambda ids, mask: {"input_ids": ids, "completion_mask": mask},
    "a trained line break": lambda ids, mask: labelled([*ids, ids[6]], [*mask, 1]),
    "padding": padded,
    "padding with the stop token": lambda ids, mask: padded(ids, mask, ids[-1]),
    "left padding": lambda ids, mask: (
        labelled([PAD, *ids], [0, *mask]) | {"attention_mask": [0] + [1] * len(ids)}
    ),
    "packed": lambda ids, mask: labelled(ids * 2, mask * 2) | {"seq_lengths": [len(ids)] * 2},
}
FAULTY = [
    ("nothing-trained", lambda ids, mask: labelled(ids, [0] * len(ids))),
    (
        "stop-not-trained",
        lambda ids, mask: labelled(ids, np.array(mask) * (np.array(ids) != ids[-1])),
    ),
    ("stop-not-trained", lambda ids, mask: labelled(ids[:-1], mask[:-1])),
    ("prompt-trained", with_marker),
    ("mask-off-by-one", lambda ids, mask: labelled(ids, [*mask[1:], 0])),
    ("mask-off-by-one", lambda ids, mask: labelled(ids, [0, *mask[:-1]])),
    (
        "labels-shifted",
        lambda ids, mask: {"input_ids": ids, "labels": [*labelled(ids, mask)["labels"][1:], -100]},
    ),
    ("double-bos", lambda ids, mask: labelled([ids[0], *ids], [0, *mask])),
    ("padding-trained", lambda ids, mask: padded(ids, mask, trained=1)),
    ("padding-trained", lambda ids, mask: padded(ids, mask, ids[-1], trained=1)),
    ("replies-cut", lambda ids, mask: labelled(ids[:62], mask[:62])),
    ("id-out-of-range", lambda ids, mask: labelled([*ids, 9999], [*mask, 0])),
]


def table(original, tmp_path, row_of):
    rows = [row_of(*sequence) for sequence in stored(original / "out")]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "theirs.parquet")
    return tmp_path / "theirs.parquet"


@pytest.mark.parametrize("name", SOUND)
def test_sound_tables_of_other_tools(name, original, model, tmp_path):
    report = tokenproof.verify(table(original, tmp_path, SOUND[name]), tokenizer=model)
    assert (codes(report), report.stats["replies"]) == ([], 120 if name == "packed" else 60)


@pytest.mark.parametrize(("code", "row_of"), FAULTY, ids=[code for code, _ in FAULTY])
def test_faults_in_other_tools_tables(code, row_of, original, model, tmp_path):
    report = tokenproof.verify(table(original, tmp_path, row_of), tokenizer=model)
    assert [each.code for each in report.findings if each.severity == "fault"] == [code]
    assert report.findings[0].where.record is not None


def without_reply(number):
    def row_of(ids, mask):
        replies, kept = list(spans(mask)), np.array(mask)
        if len(replies) > 1:
            kept[slice(*replies[number])] = 0
        return labelled(ids, kept)

    return row_of


@pytest.mark.parametrize(
    ("row_of", "code", "severity"),
    [
        (lambda ids, _: labelled(ids, [1] * len(ids)), "all-trained", "note"),
        (without_reply(0), "replies-untrained", "note"),
        (without_reply(-1), "replies-untrained", "warning"),
    ],
)
def test_masks_that_may_be_meant(row_of, code, severity, original, model, tmp_path):
    [finding] = tokenproof.verify(table(original, tmp_path, row_of), tokenizer=model).findings
    assert (finding.code, finding.severity) == (code, severity)


def test_tables_that_are_no_chat_data_raise_no_alarm(original, model, tmp_path):
    def masked(ids, _):
        return {"input_ids": [7, *ids[1:]], "labels": [ids[0]] + [-100] * (len(ids) - 1)}

    for row_of in (masked, lambda ids, _: {"input_ids": ids, "labels": 1}):
        report = tokenproof.verify(table(original, tmp_path, row_of))
        assert {finding.severity for finding in report.findings} <= {"note"}
    plain = table(original, tmp_path, lambda ids, _: labelled(ids[7:12], [1] * 5))
    report = tokenproof.verify(plain, tokenizer=model)
    assert (codes(report), report.ok) == (["no-delimiters"], False)
    assert tokenproof.verify(plain).ok


@pytest.mark.parametrize("late", [2, 3])
def test_a_mask_that_starts_late(late, original, model, tmp_path):
    def row_of(ids, mask):
        kept = [n >= late and all(mask[n - late : n + 1]) for n in range(len(mask))]
        return labelled(ids, kept)

    report = tokenproof.verify(table(original, tmp_path, row_of), tokenizer=model)
    assert "mask-starts-late" in codes(report)


def test_labels_that_are_far_from_their_ids_are_not_taken_for_another_task(original, tmp_path):
    def row_of(ids, _):
        return {"input_ids": ids, "labels": [*ids[3:], -100, -100, -100]}

    assert "labels-differ" in codes(tokenproof.verify(table(original, tmp_path, row_of)))


def test_a_table_without_the_bos_of_its_template(tmp_path):
    folder = folders.chat(tmp_path / "model")
    folder.settings["chat_template"] = "{{ bos_token }}" + folders.TEMPLATE
    tokenproof.prepare_chat(many(5), tmp_path / "out", model := folder.save())
    for first, expected in ((0, []), (1, ["bos-missing"])):
        path = table(tmp_path, tmp_path, lambda ids, mask, n=first: labelled(ids[n:], mask[n:]))
        assert codes(tokenproof.verify(path, tokenizer=model)) == expected


@pytest.mark.parametrize("template", ["{{ messages[0].content }}", None])
def test_a_model_that_would_serve_another_template(template, folder, tmp_path):
    used = Path(manifest(folder)["tokenizer"]["name"]).parent
    checkpoint = shutil.copytree(used, tmp_path / "checkpoint")
    assert codes(tokenproof.verify(folder, tokenizer=checkpoint)) == []
    settings = json.loads((checkpoint / "tokenizer_config.json").read_text())
    write(checkpoint / "tokenizer_config.json", json.dumps(settings | {"chat_template": template}))
    (checkpoint / "chat_template.jinja").unlink(missing_ok=True)
    assert codes(tokenproof.verify(folder, tokenizer=checkpoint)) == ["template-differs"]
    assert codes(tokenproof.verify(folder, tokenizer=checkpoint / "tokenizer.json")) == []


@pytest.mark.parametrize("layout", ["bin", "parquet"])
def test_held_out_conversations_in_train(layout, model, tmp_path):
    for name, held_out, expected in (
        ("a", many(12)[9:], []),
        ("b", many(12)[8:], ["val-in-train"]),
    ):
        with leaking():
            tokenproof.prepare_chat(
                many(12)[:9], tmp_path / name, model, val_input=held_out, layout=layout
            )
        tokenproof.convert(tmp_path / name, tmp_path / f"{name}-converted")
        for path in (name, f"{name}-converted"):
            found = tokenproof.verify(tmp_path / path).findings
            assert [each.code for each in found if each.severity == "fault"] == expected


def test_inspect_reads_another_tools_table(original, model, tmp_path):
    path = table(original, tmp_path, SOUND["assistant_masks"])
    theirs, ours = tokenproof.inspect(path, tokenizer=model), tokenproof.inspect(original / "out")
    assert theirs.stats["document"]["pieces"] == ours.stats["document"]["pieces"]
    assert codes(tokenproof.inspect(path)) == ["not-decoded"]
