"""`verify` on other tools' files: quiet when healthy, and exact about each planted fault."""

import json
import random
import shutil

import numpy as np
import pytest

import tokenproof
from tests import tiny_tokenizers
from tests.dataset.layouts.foreign import (
    END,
    WRITERS,
    bare,
    datatrove,
    documents,
    flat,
    llmc,
    megatron,
)
from tests.helpers import STORIES, leaking, library_ids, prose, write

DOCS = documents(0)
every_layout = pytest.mark.parametrize("layout", WRITERS)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A tokenizer of GPT-2's size."""
    return tiny_tokenizers.bpe(tmp_path_factory.mktemp("small"), filler=END - 269)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return tiny_tokenizers.bpe(tmp_path_factory.mktemp("large"), filler=250_000 - 269)


def found(path, severity="fault", **options):
    """These ids are random, so no tokenizer fits them."""
    findings = tokenproof.verify(path, **options).findings
    return [
        each for each in findings if each.severity == severity and each.code != "tokenizer-unfit"
    ]


def faults(path, **options):
    return [finding.code for finding in found(path, **options)]


def patch(path, offset, value, dtype):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(np.array(value, dtype).tobytes())


@every_layout
@pytest.mark.parametrize("seed", range(3))
def test_healthy_files_raise_no_alarm(tmp_path, small, layout, seed):
    WRITERS[layout](tmp_path, documents(seed))
    WRITERS[layout](tmp_path, documents(seed + 10, 40), split="val")
    report = tokenproof.verify(tmp_path, tokenizer=small)
    # The ids are random, so no tokenizer made them. test_edges.py has ids of real text.
    assert [finding.code for finding in report.findings] == ["tokenizer-unfit"]
    assert (report.stats["layout"], report.stats["documents"]) == (layout, 440)
    assert {"vocabulary", "delimiters", "lengths", "overlap"} <= set(report.stats["checked"])
    assert [finding.code for finding in tokenproof.verify(tmp_path).findings] == ["not-checked"]


@every_layout
def test_a_large_vocabulary_is_healthy_in_32_bits_and_wrapped_otherwise(tmp_path, large, layout):
    docs = documents(1, size=250_000, end=250_000)
    wide = "<i4" if layout == "megatron" else "<u4"
    assert faults(WRITERS[layout](tmp_path, docs, wide), tokenizer=large) == []
    wrapped = [[token % 65_536 for token in document] for document in docs]
    for dtype in (wide, "<u2"):
        assert "ids-wrapped" in faults(WRITERS[layout](tmp_path, wrapped, dtype), tokenizer=large)
    assert "ids-wrapped" in faults(tmp_path, severity="warning")


@every_layout
@pytest.mark.parametrize("lost", [1, 10])
def test_a_cut_file(tmp_path, layout, lost):
    WRITERS[layout](tmp_path, DOCS)
    path = max([*tmp_path.glob("*.bin"), *tmp_path.glob("*.ds")])
    write(path, path.read_bytes()[:-lost])
    [finding] = found(tmp_path)
    assert (finding.code, finding.where.file) == ("file-cut", str(path))


@every_layout
def test_an_id_beyond_the_vocabulary_is_placed(tmp_path, small, layout):
    docs = [*DOCS[:300], [7, 8, END + 1, 9, END], *DOCS[300:]]
    [finding] = found(WRITERS[layout](tmp_path, docs), tokenizer=small)
    assert (finding.code, finding.actual, finding.where.record) == ("id-out-of-range", END + 1, 300)
    assert finding.where.position == (3 if layout == "llmc" else 2)


def test_a_negative_id_needs_no_tokenizer(tmp_path):
    assert faults(megatron(tmp_path, [*DOCS, [5, -100, END]], "<i4")) == ["id-out-of-range"]


@every_layout
def test_no_delimiters(tmp_path, small, layout):
    path = WRITERS[layout](tmp_path, documents(0, end=None))
    assert faults(path, tokenizer=small) == ["no-delimiters"]
    assert faults(path, severity="warning") == ["delimiter-unknown"]
    assert faults(path, tokenizer=small, eot="none") == []


@every_layout
@pytest.mark.parametrize("limit", [128, 333, 512])
def test_documents_cut_at_one_length(tmp_path, layout, limit):
    docs = [[*document[:-1][:limit], END] for document in documents(2, 1000)]
    [finding] = found(WRITERS[layout](tmp_path, docs))
    assert finding.code == "documents-truncated"
    assert finding.where.record == [len(document) for document in docs].index(limit + 1)


@every_layout
def test_validation_documents_in_the_training_set(tmp_path, layout):
    WRITERS[layout](tmp_path, [*DOCS, [END]])
    WRITERS[layout](tmp_path, [*documents(5, 20), DOCS[123], [END]], split="val")
    [finding] = found(tmp_path)
    assert (finding.code, finding.where.record) == ("val-in-train", 20)
    assert "1 of 22" in finding.message
    assert "document 123" in finding.message


def test_overlap_in_a_folder_of_ours(tmp_path, out):
    held_out = write(tmp_path / "held.txt", STORIES.read_text().split("\n\n")[3])
    with leaking():
        tokenproof.prepare_tokens(STORIES, out, val_input=held_out, documents="blank-line")
    assert faults(out) == ["val-in-train"]
    tokenproof.convert(out, tmp_path / "converted", layout="llmc")
    assert faults(tmp_path / "converted") == ["val-in-train"]


@pytest.mark.parametrize(
    ("token", "is_sound"), [("<|sep|>", True), ("<pad>", False), ("[UNK]", False)]
)
def test_only_some_special_tokens_may_be_the_delimiter(token, is_sound, tmp_path, out):
    tokenizer = tiny_tokenizers.bpe(tmp_path / "tok", special=(tiny_tokenizers.END, token))
    write(
        tokenizer.with_name("tokenizer_config.json"), json.dumps({"eos_token": tiny_tokenizers.END})
    )
    tokenproof.prepare_tokens(STORIES, out, tokenizer, documents="blank-line", eot=token)
    bare = shutil.copy(out / "train.bin", tmp_path)
    assert faults(bare, tokenizer=tokenizer) == ([] if is_sound else ["no-delimiters"])
    assert faults(bare, tokenizer=tokenizer, eot=token) == []


@pytest.mark.parametrize("first_line", ["gpt2", "my|odd/name|2", "tokenizers/mine.json"])
def test_datatroves_metadata_with_and_without_a_width(first_line, tmp_path):
    WRITERS["datatrove"](tmp_path, DOCS)
    metadata = min(tmp_path.glob("*.metadata"))
    write(metadata, first_line + "\n" + metadata.read_text().partition("\n")[2])
    assert faults(tmp_path) == []


@pytest.mark.parametrize(
    ("actual", "stated"),
    [("<u2", "uint8"), ("<u2", "uint32"), ("<u4", "uint16"), ("<i8", "uint32")],
)
def test_a_wrong_width(tmp_path, actual, stated):
    docs = [*DOCS, [END] * (len(flat(DOCS)) % 2)]
    assert faults(bare(tmp_path, docs, actual), dtype=stated) == ["wrong-width"]


def test_headers_and_indexes_that_disagree_with_the_data(tmp_path):
    def after(write_files, damage):
        (folder := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        write_files(folder, DOCS)
        damage(lambda pattern: min(folder.glob(pattern)))
        return [(finding.code, finding.where.record) for finding in found(folder)]

    assert after(llmc, lambda file: patch(file("*"), 8, 99, "<i4")) == [("header-mismatch", None)]
    assert after(llmc, lambda file: patch(file("*"), 4, 2, "<i4")) == [("header-mismatch", None)]
    assert after(llmc, lambda file: patch(file("*"), 0, 1234, "<i4")) == [("header-mismatch", None)]
    assert after(megatron, lambda file: patch(file("*.idx"), 34 + 4 * 6, 1, "<i4")) == [
        ("index-mismatch", 7)
    ]
    assert after(megatron, lambda file: patch(file("*.idx"), 17, 1, "u1")) == [
        ("index-mismatch", None)
    ]
    assert after(megatron, lambda file: patch(file("*.idx"), 18, 2**62, "<u8")) == [
        ("file-cut", None)
    ]
    assert after(megatron, lambda file: file("*.bin").unlink()) == [("file-missing", None)]
    assert after(datatrove, lambda file: patch(file("*.index"), 8 * 5, 0, "<u8")) == [
        ("index-mismatch", 5)
    ]
    moved = len(flat(DOCS[:6])) + 1
    assert after(datatrove, lambda file: patch(file("*.index"), 8 * 5, moved, "<u8")) == [
        ("index-mismatch", 5)
    ]
    assert after(datatrove, lambda file: write(file("*.metadata"), "gpt2|2\n5\n5 T")) == [
        ("header-mismatch", None)
    ]


def test_a_megatron_pair_goes_by_either_file_or_its_prefix(tmp_path):
    path = megatron(tmp_path, DOCS)
    for name in (path, path.with_suffix(".idx"), path.with_suffix("")):
        assert tokenproof.verify(name).stats["documents"] == 400


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int64"])
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"]
)
def test_the_width_of_real_ids_is_evident(tmp_path, hub, name, dtype):
    docs = library_ids(hub(name), STORIES.read_text().split("\n\n"))
    assert tokenproof.inspect(bare(tmp_path, docs, dtype)).stats["dtype"] == dtype


def test_the_width_of_bytes_is_evident(tmp_path):
    docs = [[*text.encode(), 255] for text in prose(0, 50)]
    for dtype in ("uint8", "uint16"):
        assert tokenproof.inspect(bare(tmp_path, docs, dtype)).stats["dtype"] == dtype


@pytest.mark.parametrize(
    "data",
    [
        random.Random(0).randbytes(100_000),
        b"\x01\x02",
        bytes(4000),
        np.arange(4000, dtype="<u4").__mod__(4).tobytes(),
    ],
    ids=range(4),
)
def test_an_unclear_width_is_asked_for_and_never_guessed(tmp_path, data):
    with pytest.raises(tokenproof.Error, match="`dtype`") as caught:
        tokenproof.verify(write(tmp_path / "ids.bin", data))
    assert caught.value.finding.code == "dtype-unknown"


@every_layout
@pytest.mark.slow
def test_no_damage_ends_in_a_traceback(tmp_path, layout):
    WRITERS[layout](tmp_path, DOCS[:12])
    draw, healthy = (
        random.Random(1),
        {path: path.read_bytes() for path in sorted(tmp_path.iterdir())},
    )
    verdicts = set()
    for _ in range(150):
        path = draw.choice(list(healthy))
        data = bytearray(healthy[path])
        place = draw.randrange(min(len(data), 450))
        data[place : draw.choice([place + 1, place + 8, None])] = draw.randbytes(
            draw.choice([0, 1, 8])
        )
        write(path, bytes(data))
        verdicts.add(tokenproof.verify(tmp_path, dtype="uint16").ok)
        try:
            tokenproof.inspect(tmp_path, dtype="uint16")
        except tokenproof.Error:
            assert not tokenproof.verify(tmp_path, dtype="uint16").ok
        write(path, healthy[path])
    assert False in verdicts


def test_a_pickle_is_never_run(tmp_path):
    np.save(tmp_path / "ids.npy", np.array([{"a": 1}]), allow_pickle=True)
    assert faults(tmp_path / "ids.npy") == ["unsupported-value"]
    np.save(tmp_path / "ids.npy", np.array(flat(DOCS), np.uint16))
    assert faults(tmp_path / "ids.npy") == []


def test_a_file_without_ids(tmp_path):
    header = np.array([20240520, 1, *[0] * 254], "<i4")
    path = write(tmp_path / "web_train_000001.bin", header.tobytes())
    [finding] = found(path)
    assert (finding.code, finding.where.file) == ("no-tokens", str(path))
    assert faults(llmc(tmp_path, DOCS)) == []


def test_a_name_that_may_be_a_split_or_a_topic(tmp_path):
    bare(tmp_path, DOCS)
    doubtful = bare(tmp_path, documents(1), split="dev_docs")
    [finding] = found(tmp_path, "warning")
    assert (finding.code, "dev_docs.bin" in finding.message) == ("split-guessed", True)
    with pytest.raises(tokenproof.Error) as caught:
        tokenproof.open_dataset(tmp_path)
    assert caught.value.finding.code == "split-guessed"
    doubtful.rename(tmp_path / "val.bin")
    assert found(tmp_path, "warning") == []
