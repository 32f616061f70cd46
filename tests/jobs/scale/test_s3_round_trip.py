"""One quick job on a real S3 server. The slow tests have the rest."""

import pytest

import tokenproof
from tests.helpers import codes, jsonl, prose


@pytest.mark.xdist_group("s3")
def test_prepare_verify_and_read_in_a_bucket(bucket):
    texts = prose(0, 50)
    bucket.put("in/a.jsonl", jsonl(texts))
    tokenproof.prepare_tokens(bucket / "in", bucket / "out", workers=1)
    assert codes(tokenproof.verify(bucket / "out", workers=1)) == []
    assert [each.text for each in tokenproof.open_dataset(bucket / "out")["train"]] == texts
    loader = tokenproof.load(bucket / "out", seq_len=8, shuffle="block")
    bucket.put("out/train.bin", bucket.snapshot("out")["train.bin"].replace(b"Doc", b"Dog"))
    with pytest.raises(tokenproof.Error, match="replaced"):
        next(loader)
