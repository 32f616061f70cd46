"""What we write, read by the tools that it is for."""

import humanize
import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import tokenproof
from tests import tiny_tokenizers
from tests.dataset.layouts.foreign import flat
from tests.helpers import codes, jsonl, library_ids, prose, refusal, snapshot, write
from tokenproof.dataset.layouts import datatrove, llmc, megatron

TEXTS = [*prose(20, 200), ""]


@pytest.fixture(params=["bytes", "tiny", "xlm-r"])
def case(request, tmp_path, bpe, hub, chunk_bytes):
    """A tokenizer, each document's expected ids, and a way to prepare them."""
    chunk_bytes(5000)
    if request.param == "bytes":
        name, docs = "bytes", [[*text.encode(), 255] for text in TEXTS]
    elif request.param == "tiny":
        name, docs = bpe, [[*ids, 269] for ids in library_ids(bpe, TEXTS)]
    else:
        name = hub("FacebookAI/xlm-roberta-base")
        docs = library_ids(name, TEXTS)
        assert max(flat(docs)) > 65_535

    def prepare(layout):
        source, out = write(tmp_path / "in.jsonl", jsonl(TEXTS)), tmp_path / "out"
        tokenproof.prepare_tokens(source, out, name, layout=layout, workers=1)
        assert codes(tokenproof.verify(out, full=True, workers=1)) == []
        return out

    return request.param, docs, prepare


def test_megatron_core_reads_ours_and_writes_the_same_bytes(case, tmp_path, monkeypatch):
    from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

    monkeypatch.setattr(megatron, "SLICE_ITEMS", 64)
    kind, docs, prepare = case
    out = prepare("megatron")
    dataset = IndexedDataset(str(out / "train"))
    assert [dataset[n].tolist() for n in range(len(dataset))] == docs
    builder = IndexedDatasetBuilder(
        str(tmp_path / "b.bin"), np.int32 if kind == "xlm-r" else np.uint16
    )
    for document in docs:
        builder.add_document(np.array(document), [len(document)])
    builder.finalize(str(tmp_path / "b.idx"))
    for suffix in ("bin", "idx"):
        assert (out / f"train.{suffix}").read_bytes() == (tmp_path / f"b.{suffix}").read_bytes()


def test_datatrove_reads_ours(case):
    from datatrove.utils.dataset import DatatroveFileDataset

    kind, docs, prepare = case
    out, width, ids = prepare("datatrove"), 4 if kind == "xlm-r" else 2, flat(docs)
    dataset = DatatroveFileDataset(
        str(out / "train.ds"), len(ids) - 1, width, return_positions=True
    )
    assert dataset[0]["input_ids"].tolist() == ids
    assert dataset[0]["positions"].tolist() == flat(range(len(document)) for document in docs)
    first, *rest = (out / "train.ds.metadata").read_text().split("\n")
    assert first.endswith(f"|{width}")
    assert rest == [str(len(ids)), humanize.metric(len(ids), unit="T")]


@pytest.mark.parametrize("tokens", [0, 7, 999, 1000, 31_100, 999_999, 60_193_484, 15 * 10**12])
def test_the_short_count_is_written_as_datatrove_writes_it(tokens):
    assert datatrove._in_short(tokens) == humanize.metric(tokens, unit="T")


@pytest.mark.skipif(
    tokenizers.__version__ >= "1", reason="datatrove's pipeline needs tokenizers 0.x"
)
def test_datatroves_own_pipeline_gives_the_same_files_and_we_read_them(tmp_path, out, hub):
    from datatrove.data import Document
    from datatrove.pipeline.tokens import DocumentTokenizer

    path, theirs = hub("openai-community/gpt2"), tmp_path / "theirs"
    step = DocumentTokenizer(
        str(theirs), str(path), eos_token="<|endoftext|>", shuffle_documents=False
    )
    step.run(iter([Document(text, str(number)) for number, text in enumerate(TEXTS)]))
    tokenproof.prepare_tokens([{"text": text} for text in TEXTS], out, path, layout="datatrove")
    ours = {name.partition(".")[2]: data for name, data in snapshot(out).items() if ".ds" in name}
    # Theirs names the file. We name its folder, which nanotron gives to AutoTokenizer.
    ours["ds.metadata"] = ours["ds.metadata"].replace(b"|", b"/tokenizer.json|")
    assert {name.partition(".")[2]: data for name, data in snapshot(theirs).items()} == ours
    assert codes(tokenproof.verify(theirs, tokenizer=path)) == []
    shown = tokenproof.inspect(theirs, tokenizer=path, document=3).stats["document"]
    assert shown["text"] == TEXTS[3] + "<|endoftext|>"


def read_as_llmc_does(path, magic=20240520, version=1, dtype="<u2"):
    """The rules of dataloader_load_shard_ in llm.c's llmc/dataloader.h."""
    header = np.fromfile(path, "<i4", 256)
    assert header[:2].tolist() == [magic, version]
    assert header[2] > 0
    assert not header[3:].any()
    assert path.stat().st_size == 1024 + header[2] * np.dtype(dtype).itemsize
    return np.fromfile(path, dtype, offset=1024).tolist()


@given(st.lists(st.integers(0, 150), min_size=1, max_size=8), st.integers(8, 400))
def test_llmc_shards_are_full_and_no_tail_is_tiny(
    tmp_path_factory, monkeypatch, chunk_bytes, lengths, size
):
    monkeypatch.setattr(llmc, "SHARD_TOKENS", 50)
    chunk_bytes(size)
    out, texts = tmp_path_factory.mktemp("llmc"), [("abcdefg" * 30)[:length] for length in lengths]
    tokenproof.prepare_tokens([{"text": text} for text in texts], out, layout="llmc", workers=1)
    paths = sorted(out.glob("*_train_*.bin"))
    *full, last = shards = list(map(read_as_llmc_does, paths))
    assert [path.name[-10:-4] for path in paths] == [f"{n + 1:06}" for n in range(len(paths))]
    assert flat(shards) == flat([255, *text.encode()] for text in texts)
    assert set(map(len, full)) <= {50}
    assert (5 if full else 1) <= len(last) < 55
    assert tokenproof.verify(out).ok


def test_llmc_with_a_large_vocabulary_and_a_validation_split(tmp_path, out):
    path = tiny_tokenizers.bpe(tmp_path, filler=70_000)
    train, val = write(tmp_path / "t.txt", "the"), write(tmp_path / "v.txt", "and")
    tokenproof.prepare_tokens(train, out, path, layout="llmc", val_input=val)
    for name, text in (("train_000001", "the"), ("val_000000", "and")):
        ids = read_as_llmc_does(out / f"tokens_{name}.bin", 20240801, 7, "<u4")
        assert ids == [70_269, *library_ids(path, [text])[0]]
    assert codes(tokenproof.verify(out, full=True)) == []


def test_llmc_refuses_a_template_that_supplies_the_delimiter(tmp_path, out):
    tokenizer = tiny_tokenizers.wordpiece(tmp_path)
    assert (
        refusal([{"text": "a"}], out, tokenizer=tokenizer, layout="llmc").code == "layout-unsuited"
    )


@pytest.mark.parametrize(("size", "dtype"), [(65_499, "uint16"), (65_500, "int32")])
def test_megatrons_width_changes_where_its_own_does(tmp_path, out, size, dtype):
    from megatron.core.datasets.indexed_dataset import DType

    path = tiny_tokenizers.bpe(tmp_path, filler=size - 270)
    report = tokenproof.prepare_tokens([{"text": "a"}], out, path, layout="megatron")
    assert report.stats["dtype"] == dtype == DType.optimal_dtype(size).__name__


def test_megatron_refuses_a_document_that_its_index_cannot_hold(out, monkeypatch):
    monkeypatch.setattr(megatron, "LONGEST_SEQUENCE", 3)
    assert refusal([{"text": "four"}], out, layout="megatron").code == "document-too-large"


@pytest.mark.parametrize("layout", ["megatron", "llmc", "datatrove"])
def test_an_empty_validation_split_and_a_change_of_layout(tmp_path, out, layout):
    source = write(tmp_path / "in.txt", "a")
    report = tokenproof.prepare_tokens(source, out, layout=layout, val=1e-9)
    assert codes(report) == ["val-empty"]
    assert tokenproof.verify(out).ok
    assert tokenproof.inspect(out).stats["splits"]["val"]["documents"] == 0
    tokenproof.prepare_tokens(source, out, overwrite=True)
    assert sorted(snapshot(out)) == [
        "manifest.json",
        "train.bin",
        "train.bin.index",
        "train.sources",
    ]
