"""`convert` on token files, against what `prepare tokens` and the other tools write."""

import hashlib
import json
import random
import shutil
from itertools import product

import numpy as np
import pytest

import tokenproof
from tests import tiny_tokenizers
from tests.dataset.layouts import foreign
from tests.helpers import codes, jsonl, manifest, prose, snapshot, stored_ids, write
from tests.promises.test_stored import STORED

LAYOUTS = ["bin", "megatron", "llmc", "datatrove"]
TEXTS = [*prose(1, 40), "", *prose(2, 40, 5)]


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    monkeypatch.setattr("tokenproof.conversion.recipe.GROUP_TOKENS", 500)
    monkeypatch.setattr("tokenproof.dataset.stored.SLICE_ITEMS", 3000)


def prepared(folder, texts=TEXTS, tokenizer="bytes", **options):
    source = write(folder.with_suffix(".jsonl"), jsonl(texts))
    tokenproof.prepare_tokens(source, folder, tokenizer, workers=1, **options)
    return folder


def token_files(folder):
    others = (".json", ".jsonl", ".sources")
    return {name: data for name, data in snapshot(folder).items() if not name.endswith(others)}


def is_sound(folder):
    report = tokenproof.verify(folder, full=True, workers=1)
    return codes(report) == [] and report.stats["tokens_recomputed"] == report.stats["tokens"]


def refused(paths, out, **options):
    with pytest.raises(tokenproof.Error) as caught:
        tokenproof.convert(paths, out, **options)
    assert not list(out.glob("[!.]*"))
    return caught.value.finding


def source_of(folder, document, split="train"):
    source = tokenproof.inspect(folder, document=document, split=split).stats["document"]["source"]
    return source["file"].rpartition("/")[2], source["record"], source["line"]


@pytest.mark.parametrize(("old", "new"), list(product(LAYOUTS, LAYOUTS)))
def test_the_bytes_are_those_of_prepare_on_the_same_documents(tmp_path, out, bpe, old, new):
    draw = random.Random(f"{old} {new}")
    tokenizer = draw.choice([bpe, bpe, "bytes"])
    one = prepared(tmp_path / "one", TEXTS[:50], tokenizer, layout=old)
    two = prepared(tmp_path / "two", TEXTS[50:], tokenizer, layout=new, part_size="1kB")
    dropped = {0, 49, 80, *draw.sample(range(len(TEXTS)), 20)}
    listed = [{"document": n % 50, "dataset": str(two if n >= 50 else one)} for n in dropped]
    report = tokenproof.convert([one, two], out, layout=new, exclude=listed)
    kept = [text for n, text in enumerate(TEXTS) if n not in dropped]
    assert token_files(out) == token_files(prepared(tmp_path / "all", kept, tokenizer, layout=new))
    assert (codes(report), report.stats["excluded"]) == ([], len(dropped))
    assert is_sound(out)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("openai-community/gpt2", {}),
        ("mistral", {"eot": "none"}),
        pytest.param("llama3", {}, marks=pytest.mark.slow),
        pytest.param("makers/mistral.model", {"no_bos": True}, marks=pytest.mark.slow),
    ],
)
def test_real_tokenizers_through_every_layout(tmp_path, real, name, options):
    tokenizer = name if "gpt2" in name and real(name) else real(name)
    last = prepared(tmp_path / "start", TEXTS, tokenizer, val=0.2, **options)
    for layout in ("llmc", "megatron", "datatrove"):
        tokenproof.convert(last, last := tmp_path / layout, layout=layout)
        direct = prepared(
            tmp_path / f"as-{layout}", TEXTS, tokenizer, val=0.2, layout=layout, **options
        )
        assert token_files(last) == token_files(direct)
        assert (last / "val.sources").read_bytes() == (direct / "val.sources").read_bytes()


@pytest.mark.parametrize("tool", foreign.WRITERS)
def test_another_tools_files_get_an_index_and_a_manifest(tmp_path, out, tool):
    (folder := tmp_path / "theirs").mkdir()
    splits = {name: foreign.documents(n, 30) for n, name in enumerate(["train", "val", "test"])}
    for name, documents in splits.items():
        foreign.WRITERS[tool](folder, documents, split=name)
    report = tokenproof.convert(
        folder, out, layout="bin", exclude=[{"document": 3, "split": "val"}]
    )
    del splits["val"][3]
    assert {name: stored_ids(out, name) for name in splits} == splits
    assert codes(report) == ["not-checked"] and is_sound(out)
    assert source_of(out, 3, "val")[1] == 4
    assert tokenproof.convert(folder, out, layout="bin", exclude=out / "excluded.jsonl").stats[
        "up_to_date"
    ]
    assert next(tokenproof.load(out, 9, 1, shuffle=False)).x[0].tolist() == splits["train"][0][:9]


def test_megatron_reads_what_was_a_nanogpt_file(tmp_path, out):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    tokenproof.convert(
        foreign.bare(tmp_path, documents := foreign.documents(1, 30)), out, layout="megatron"
    )
    assert [each.tolist() for each in IndexedDataset(str(out / "train"))] == documents


@pytest.mark.parametrize("code", ["documents-truncated", "ids-padded", "file-repeated"])
def test_a_fault_of_verify_is_not_hidden_under_a_new_manifest(code, tmp_path, out):
    documents = foreign.documents(1)
    if code == "documents-truncated":
        documents = [[*each[:-1][:128], foreign.END] for each in documents]
    elif code == "ids-padded":
        documents[9] = [*[0] * 3000, foreign.END]
    else:
        foreign.bare(tmp_path, documents, split="train_again")
    foreign.bare(tmp_path, documents)
    with pytest.raises(tokenproof.Error) as caught:
        tokenproof.convert(tmp_path / "*.bin", out)
    assert (caught.value.finding.code, out.exists()) == (code, False)


def test_a_cut_file_is_converted_only_on_request(tmp_path, out):
    documents = foreign.documents(1, 30)
    path = foreign.bare(tmp_path, [*documents[:-1], documents[-1][:-1]])
    with pytest.raises(tokenproof.Error, match="allow_cut"):
        tokenproof.convert(path, out)
    report = tokenproof.convert(path, out, allow_cut=True)
    assert codes(report) == ["delimiters-added", "not-checked"]
    assert stored_ids(out) == documents and is_sound(out)


def test_indexed_documents_without_delimiters_stay_so_unless_one_is_named(tmp_path, out):
    documents = foreign.documents(1, 30, end=None)
    path = foreign.megatron(tmp_path, documents)
    assert refused(path, out, layout="llmc").code == "layout-unsuited"
    tokenproof.convert(path, out, layout="bin")
    assert stored_ids(out) == documents
    tokenproof.convert(path, out, layout="bin", eot=50_256, overwrite=True)
    assert stored_ids(out) == [[*each, 50_256] for each in documents] and is_sound(out)


@pytest.mark.slow
def test_a_leading_bos_is_not_moved_to_the_end(tmp_path, out, real):
    ours = prepared(tmp_path / "ours", TEXTS, real("llama3"), eot="none")
    (bare := tmp_path / "bare").mkdir()
    shutil.copy(ours / "train.bin", bare)
    tokenproof.convert(bare, out, tokenizer=real("llama3"), eot=128_000)
    assert token_files(out) == token_files(ours)


def test_sources_are_known_after_two_conversions_and_a_move(tmp_path):
    home = tmp_path / "home"
    one, two = prepared(home / "one", TEXTS[:9]), prepared(home / "two", TEXTS[9:], val=0.3)
    tokenproof.convert([one, two], home / "a", exclude=[{"document": 0, "dataset": str(one)}])
    tokenproof.convert(home / "a", home / "deep" / "b", exclude=[{"document": 1}], layout="llmc")
    expected = [source_of(one, 1), source_of(one, 3), source_of(two, 0), source_of(two, 2, "val")]
    b = shutil.move(home, tmp_path / "moved") / "deep" / "b"
    assert [source_of(b, 0), source_of(b, 1), source_of(b, 7), source_of(b, 2, "val")] == expected
    assert expected[1] == ("one.jsonl", 3, 4) and is_sound(b)


def test_a_folder_of_an_earlier_release_keeps_its_sources(out):
    tokenproof.convert(STORED / "sets", out, exclude=[{"document": 0}])
    assert source_of(out, 0) == ("train.jsonl", 1, 2) and is_sound(out)


def test_a_tokenizer_that_was_an_object_comes_along(out):
    tokenproof.convert(STORED / "wide", out)
    assert token_files(out) == token_files(STORED / "wide")
    assert tokenproof.inspect(out).stats["document"]["text"].startswith("The lamp")


def test_running_again_does_nothing_and_another_list_is_another_job(tmp_path, out):
    data = prepared(tmp_path / "data")
    tokenproof.convert(data, out, exclude=[{"document": 1}])
    assert tokenproof.convert(data, out, exclude=[{"document": 1}]).stats["up_to_date"]
    with pytest.raises(tokenproof.Error, match="`exclude` was"):
        tokenproof.convert(data, out, exclude=[{"document": 2}])
    assert codes(tokenproof.convert(data, out, exclude=[], overwrite=True)) == ["flag-unused"]
    assert token_files(out) == token_files(data) and not (out / "excluded.jsonl").exists()


def test_shards_and_a_broken_run_give_the_same_bytes(tmp_path, out):
    data = prepared(tmp_path / "data", val=0.2)
    tokenproof.convert(data, tmp_path / "plain", layout="megatron")
    for shard in ("2/3", "0/3", "1/3"):
        tokenproof.convert(data, out, layout="megatron", shard=shard)

    def stop(progress):
        if progress.fraction > 0.4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tokenproof.convert(data, tmp_path / "broken", layout="megatron", progress=stop)
    tokenproof.convert(data, tmp_path / "broken", layout="megatron")
    assert snapshot(out) == snapshot(tmp_path / "plain") == snapshot(tmp_path / "broken")


def test_what_does_not_belong_together_is_refused(tmp_path, out, bpe):
    data, plain = prepared(tmp_path / "data", TEXTS, bpe), prepared(tmp_path / "plain")
    assert refused([data, plain], out).code == "tokenizer-differs"
    assert refused([plain, prepared(tmp_path / "nul", eot=0)], out).code == "delimiter-differs"
    assert refused([plain, plain], out).code == "bad-argument"
    theirs = foreign.bare(tmp_path, foreign.documents(1, size=269, end=269))
    assert refused([data, theirs], out).code == "tokenizer-differs"
    other = tiny_tokenizers.wordpiece(tmp_path / "other")
    assert refused(data, out, tokenizer=other).code == "tokenizer-differs"
    closed = prepared(tmp_path / "closed", TEXTS, other)
    assert refused(closed, out, layout="llmc").code == "layout-unsuited"


def test_ids_that_do_not_fit_are_refused(tmp_path, out, bpe):
    assert (
        refused(prepared(tmp_path / "data", TEXTS, bpe), out, dtype="uint8").code == "id-too-wide"
    )
    assert refused(tmp_path / "data", out, layout="llmc", dtype="int32").code == "layout-unsuited"
    documents = foreign.documents(1, 30)
    wide = foreign.bare(tmp_path, documents, "<u4")
    assert refused(wide, out, input_dtype="uint16").code == "wrong-width"
    documents[17][2] = 70_000
    finding = refused(foreign.bare(tmp_path, documents, "<u4"), out, dtype="uint16", eot=50_256)
    assert (finding.code, finding.where.record) == ("id-too-wide", 17)


def test_bad_lists_outputs_and_sources_are_refused(tmp_path, out):
    data = prepared(tmp_path / "data")
    before = snapshot(data)
    with pytest.raises(tokenproof.Error, match="being converted"):
        tokenproof.convert(data, data, layout="megatron", overwrite=True)
    assert snapshot(data) == before
    assert refused(data, out, exclude=[{"document": 1, "sha256": "00"}]).code == "list-mismatch"
    everything = [{"document": n} for n in range(len(TEXTS))]
    assert refused(data, out, exclude=everything).code == "no-documents"
    endless = foreign.bare(tmp_path, foreign.documents(1, end=None))
    for options in ({}, {"eot": 60_000}):
        assert refused(endless, out, **options).code == "delimiter-unknown"
    write(data / "train.bin", b"X" + before["train.bin"][1:])
    assert refused(data, out).code == "hash-mismatch"


def forge(folder, name, place, value, dtype):
    values = np.fromfile(folder / name, dtype)
    values[place] = value
    values.tofile(folder / name)
    record = manifest(folder)
    [entry] = (each for each in record["outputs"] if each["name"] == name)
    entry["sha256"] = hashlib.sha256(values.tobytes()).hexdigest()
    write(folder / "manifest.json", json.dumps(record))


@pytest.mark.parametrize(
    ("name", "place", "dtype", "code", "document"),
    [
        ("train.bin", 3, "u1", "ids-differ", 0),
        ("train.bin", -1, "u1", "ids-differ", 79),
        ("train.bin.index", 0, "<i8", "ids-differ", 0),
        ("train.sources", 9, "<i8", "count-mismatch", None),
    ],
)
def test_verify_finds_what_differs_from_the_source(
    tmp_path, out, name, place, dtype, code, document
):
    tokenproof.convert(prepared(tmp_path / "data"), out, exclude=[{"document": 4}])
    forge(out, name, place, 7, dtype)
    found = [(f.code, f.where.record) for f in tokenproof.verify(out, workers=1).findings]
    assert (code, document) in found


def test_verify_says_when_a_source_has_changed_or_is_gone(tmp_path, out):
    tokenproof.convert(data := prepared(tmp_path / "data"), out)
    shards = [tokenproof.verify(out, shard=(n, 2), workers=1) for n in range(2)]
    assert sum(each.stats["documents_recomputed"] for each in shards) == len(TEXTS)
    write(data / "train.bin", (data / "train.bin").read_bytes()[::-1])
    assert codes(tokenproof.verify(out)) == ["input-changed"]
    shutil.rmtree(data)
    assert codes(tokenproof.verify(out)) == ["inputs-missing"]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [('{"document": "two"}', "no entry"), ('{"document": 2, "split": "extra"}', "The split must")],
)
def test_a_damaged_line_of_a_list_is_placed(entry, cause, tmp_path, out):
    listed = write(tmp_path / "drop.jsonl", f'{{"document": 1}}\n{entry}\n')
    finding = refused(prepared(tmp_path / "data"), out, exclude=listed)
    assert (finding.code, finding.where.file, finding.where.line) == ("bad-list", str(listed), 2)
    assert cause in finding.message
