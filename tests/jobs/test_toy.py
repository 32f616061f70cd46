"""What a new recipe gets for nothing. `scale` runs it in job arrays, on Ray and in S3."""

import pytest

import tokenproof
from tests.helpers import codes, jsonl, manifest, rejected, write
from tests.jobs.test_reruns import interrupt_at
from tests.jobs.toy import prepare_shout

TEXTS = [f"line {number}" for number in range(200)]


def test_it_resumes_and_is_then_up_to_date(tmp_path, out, chunk_bytes):
    chunk_bytes(500)
    source = write(tmp_path / "in.jsonl", jsonl(TEXTS))
    with pytest.raises(KeyboardInterrupt):
        prepare_shout(source, out, progress=interrupt_at(100))
    stats = prepare_shout(source, out).stats
    assert (stats["lines"], stats["pieces"], stats["reused_pieces"]) == (200, 13, 6)
    assert (out / "loud.txt").read_text().splitlines() == [f"LINE {n}!" for n in range(200)]
    assert codes(prepare_shout(source, out)) == ["up-to-date"]


@pytest.mark.parametrize("shard", [None, "1/2"])
def test_a_record_that_its_method_rejects_stops_the_job(shard, tmp_path, out, chunk_bytes):
    chunk_bytes(500)
    source = write(tmp_path / "in.jsonl", jsonl([*TEXTS, " ", "more"]))
    with pytest.raises(tokenproof.Error, match=r"in\.jsonl, record 200: The document is blank"):
        prepare_shout(source, out, shard=shard)


def test_records_that_its_method_rejects_are_listed_among_bad_lines(tmp_path, out):
    lines = [jsonl(["a"]), b"bad\n", jsonl(["", "b", ""]), b"bad\n", jsonl(["", "c"])]
    prepare_shout(write(tmp_path / "in.jsonl", b"".join(lines)), out, on_error="skip")
    assert (out / "loud.txt").read_text() == "A!\nB!\nC!\n"
    assert [each["record"] for each in rejected(out)] == [1, 2, 4, 5, 6]
    [entry] = manifest(out)["inputs"]
    assert (entry["records"], entry["documents"], entry["rejected"]) == (8, 3, 5)
