"""Binary files are no documents, whatever flags would make their bytes readable."""

import gzip
import pickle

import numpy as np
import pytest

import tokenproof
from tests.dataset.layouts import foreign
from tests.helpers import STORIES, refusal, write

IDS = np.array(foreign.flat(foreign.documents(1, count=20)))
BINARY = {
    "train.bin": IDS.astype("<u2").tobytes(),
    "no-suffix": IDS.astype("<u4").tobytes(),
    "train.bin.gz": gzip.compress(IDS.astype("<u2").tobytes()),
    "characters.bin": (IDS % 65).astype("<u2").tobytes(),
    "bytes.bin": b"One document.\xffAnother.\xff",
    "ids.pkl": pickle.dumps(IDS),
    "random": np.random.default_rng(0).bytes(5000),
}


@pytest.mark.parametrize("name", BINARY)
@pytest.mark.parametrize("options", [{}, {"on_error": "repair"}, {"encoding": "latin-1"}])
def test_binary_data_is_refused(name, options, tmp_path, out):
    finding = refusal(write(tmp_path / name, BINARY[name]), out, **options)
    assert (finding.code, "binary data, not text" in finding.message) == ("unsupported-input", True)


def test_bert_refuses_it_too(tmp_path, out):
    vocab = write(tmp_path / "vocab.txt", "[UNK]\n[CLS]\n[SEP]\n[MASK]\n")
    source = write(tmp_path / "train.bin", BINARY["train.bin"])
    with pytest.raises(tokenproof.Error, match="token file"):
        tokenproof.prepare_bert(source, out, vocab, on_error="repair")


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.bin", STORIES.read_text(), "utf-8"),
        ("a.bin", "Zoë and 東京", "utf-16"),
        ("a.txt", "a\0b\0c\1d\2" * 9, "utf-8"),
        ("a.txt", "東京 and Zoë\n" * 9, "utf-16-be"),
        ("a.log", "\x1b[1mcafé\x1b[0m _\b_\b\n" * 9, "latin-1"),
    ],
)
def test_odd_text_is_still_text(name, text, encoding, read):
    assert read(name, text.encode(encoding), encoding=encoding) == [text]
