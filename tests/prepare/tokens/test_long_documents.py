import subprocess
import sys

import pytest

import tokenproof
from tests import tiny_tokenizers
from tests.helpers import jsonl, library_ids, prose, refusal, stored_ids, stored_texts, write
from tokenproof.inputs import plain_text
from tokenproof.prepare.tokens import encode
from tokenproof.tokenizer import cuts

LONG = " ".join(prose(9, 600))


def test_memory_does_not_grow_with_a_document(tmp_path, out):
    path = write(tmp_path / "in.txt", LONG * 300)
    script = f"""
import tracemalloc, tokenproof, tokenproof.inputs.reader
tokenproof.inputs.reader.CHUNK_BYTES = 100_000
tokenproof.prepare_tokens([{{"text": "imports are not counted"}}], {str(tmp_path / "warm")!r})
tracemalloc.start()
tokenproof.prepare_tokens({str(path)!r}, {str(out)!r}, workers=1)
print(tracemalloc.get_traced_memory()[1])
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < path.stat().st_size / 4
    assert (out / "train.bin").read_bytes() == path.read_bytes() + b"\xff"


def test_a_long_record_is_encoded_in_stretches_with_the_same_ids(tmp_path, out, bpe, monkeypatch):
    monkeypatch.setattr(encode, "STRETCH_CHARACTERS", 3000)
    texts = ["short", LONG, "", LONG[::-1]]
    tokenproof.prepare_tokens(write(tmp_path / "in.jsonl", jsonl(texts)), out, bpe, workers=1)
    assert [ids[:-1] for ids in stored_ids(out)] == library_ids(bpe, texts)


def test_a_long_document_goes_whole_to_the_split_that_its_start_chooses(tmp_path, chunk_bytes):
    texts = [f"{number} " + "word " * 100_000 for number in range(6)]
    tokenproof.prepare_tokens([{"text": text} for text in texts], tmp_path / "whole", val=0.5)
    chunk_bytes(150_000)
    path = write(tmp_path / "in.txt", "\n".join(texts))
    tokenproof.prepare_tokens(path, tmp_path / "cut", documents="line", val=0.5, workers=1)
    for split in ("train", "val"):
        assert (
            stored_texts(tmp_path / "cut", split) == stored_texts(tmp_path / "whole", split) != []
        )
    assert tokenproof.verify(tmp_path / "cut", full=True, workers=1).findings == []


@pytest.mark.parametrize("name", ["in.txt", "in.jsonl"])
def test_a_tokenizer_without_safe_cuts_gets_the_whole_text_up_to_the_limit(
    tmp_path, out, chunk_bytes, monkeypatch, name
):
    chunk_bytes(5000)
    monkeypatch.setattr(encode, "STRETCH_CHARACTERS", 3000)
    tokenizer = tiny_tokenizers.without_words(tmp_path)
    path = write(tmp_path / name, LONG if name == "in.txt" else jsonl([LONG]))
    tokenproof.prepare_tokens(path, tmp_path / "fits", tokenizer, workers=1)
    assert stored_ids(tmp_path / "fits") == [[*library_ids(tokenizer, [LONG])[0], 1]]

    for module in (plain_text, cuts):
        monkeypatch.setattr(module, "MAX_UNCUT_BYTES", 20_000)
    finding = refusal(path, out, tokenizer=tokenizer, workers=1)
    assert (finding.code, finding.where.file) == ("document-too-large", str(path))
    assert "documents" in finding.hint and "`separator`" in finding.hint
