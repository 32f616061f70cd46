"""`convert --pack`: no token is lost, and each piece keeps its source."""

from collections import Counter

import numpy as np
import pytest

import tokenproof
from tests.conversion.test_tokens import forge
from tests.helpers import codes, jsonl, prose, stored_ids, write
from tests.prepare.chat.conversations import many, model_folder, stored
from tokenproof.conversion import chats


@pytest.mark.parametrize("layout", ["bin", "parquet"])
@pytest.mark.parametrize("source", ["bin", "megatron"])
def test_token_documents_are_cut_and_packed(source, layout, bpe, tmp_path, out, monkeypatch):
    monkeypatch.setattr(chats, "GROUP_TOKENS", 500)
    texts = write(tmp_path / "a.jsonl", jsonl(prose(1, 120)))
    tokenproof.prepare_tokens(texts, tmp_path / "plain", bpe)
    tokenproof.prepare_tokens(texts, tmp_path / "data", bpe, layout=source)
    options = {"pack": True, "max_length": 64, "exclude": [{"document": 3}], "layout": layout}
    report = tokenproof.convert(tmp_path / "data", out, **options)
    expected = Counter(
        (line, tuple(ids[start : start + 64]))
        for line, ids in enumerate(stored_ids(tmp_path / "plain"), 1)
        for start in range(0, len(ids) * (line != 4), 64)
    )
    pieces = tokenproof.open_dataset(out)["train"]
    assert Counter((each.source["line"], tuple(each.ids.tolist())) for each in pieces) == expected
    assert codes(tokenproof.verify(out, full=True)) == []
    assert "packed tokens" in tokenproof.inspect(out).as_text()

    batches = list(tokenproof.load(out, 64, 4, epochs=1))
    tokens = sum(len(ids) for _, ids in expected.elements())
    assert sum((batch.y != -100).sum() for batch in batches) == tokens - len(pieces)
    assert tokens > 0.97 * sum(batch.x.size for batch in batches)
    assert report.stats["fill"] == tokens / sum(batch.x.size for batch in batches)
    assert "% full" in report.as_text()
    # No token is the target of another document's.
    assert all((b.y[:, :-1][b.position_ids[:, 1:] == 0] == -100).all() for b in batches)


def test_chat_data_is_packed_again_and_never_cut(tmp_path, out):
    model, data = model_folder(tmp_path / "model"), tmp_path / "data"
    tokenproof.prepare_chat(many(30), data, model, pack=True, max_length=300)
    report = tokenproof.convert(data, out, pack=True, max_length=900)
    assert sorted(stored(out)) == sorted(stored(data))
    assert 300 < report.stats["splits"]["train"]["longest_row"] <= 900
    assert codes(tokenproof.verify(out, full=True, tokenizer=model)) == []
    with pytest.raises(tokenproof.Error, match="never cut"):
        tokenproof.convert(data, tmp_path / "short", pack=True, max_length=50)


def test_verify_finds_a_wrong_id_in_a_packed_row(tmp_path, out):
    np.array([5, 6, 7, 9] * 40, "<u2").tofile(tmp_path / "train.bin")
    options = {"pack": True, "max_length": 10, "input_dtype": "uint16", "eot": 9, "allow_cut": True}
    tokenproof.convert(tmp_path / "train.bin", out, **options)
    assert tokenproof.verify(out, full=True).ok
    forge(out, "train.bin", 2, 8, "<u2")
    assert codes(tokenproof.verify(out, full=True)) == ["ids-differ"]
