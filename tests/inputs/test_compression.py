import bz2
import gzip
import io
import lzma
import random
import sys
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import jsonl, prose, refusal, write
from tokenproof.inputs.batch import Unreadable
from tokenproof.inputs.compression import decompressed

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def named_gzip(data):
    buffer = io.BytesIO()
    with gzip.GzipFile("some name.jsonl", "wb", fileobj=buffer, mtime=0) as file:
        file.write(data)
    return buffer.getvalue()


def checked_zstd(data):
    return zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1})


PACKERS = {"gzip": named_gzip, "zstd": checked_zstd, "bzip2": bz2.compress, "xz": lzma.compress}
TEXTS = prose(3, 100)
DATA = jsonl(TEXTS)


def in_members(compression, data=DATA):
    """Cut in the middle of a record, with an empty member between."""
    return b"".join(map(PACKERS[compression], (data[:1001], b"", data[1001:])))


@pytest.mark.parametrize("name", ["c4-train.json.gz", "A.JSONL.ZST", "in.jsonl", "part-0"])
@pytest.mark.parametrize("compression", PACKERS)
def test_found_by_content_and_read_to_the_last_member(read, chunk_bytes, compression, name):
    chunk_bytes(2000)
    assert read(name, in_members(compression)) == TEXTS


@pytest.mark.parametrize("compression", PACKERS)
def test_any_format_may_be_inside(read, compression):
    pack = PACKERS[compression]
    assert read("in.csv.gz", pack("id;text\r\n1;é\r\n".encode("utf-16"))) == ["é"]
    assert read("in.txt.gz", pack(b"a\r\nb"), documents="line") == ["a", "b"]


def test_zstd_with_a_long_window_and_a_skippable_frame(read):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    skippable = b"\x50\x2a\x4d\x18\x04\0\0\0note"
    assert read("in.zst", skippable + compressor.compress(DATA) + compressor.flush()) == TEXTS


def test_a_download_that_the_browser_unpacked(read):
    assert read("in.jsonl.gz", DATA) == TEXTS


@given(
    st.sampled_from(list(PACKERS)),
    st.lists(st.integers(0, 3_000_000), max_size=3),
    st.integers(1, 70),
)
def test_chunks_may_end_anywhere(compression, lengths, size):
    members = [
        b"ab" * (length if compression in ("gzip", "zstd") else length % 999) for length in lengths
    ]
    packed = b"".join(map(PACKERS[compression], members))
    chunks = (packed[start : start + size] for start in range(0, len(packed), size))
    assert b"".join(decompressed(chunks, compression)) == b"".join(members)


@pytest.mark.parametrize("compression", PACKERS)
def test_no_cut_goes_unnoticed(compression):
    first, second = (PACKERS[compression](text * 20) for text in (b"first ", b"second "))
    for length in range(1, len(first + second)):
        if length != len(first):
            with pytest.raises(Unreadable):
                list(decompressed(iter([(first + second)[:length]]), compression))


@pytest.mark.parametrize("compression", PACKERS)
def test_no_flipped_byte_changes_the_text_unnoticed(compression):
    packed, draw = in_members(compression), random.Random(0)
    second_member = len(PACKERS[compression](DATA[:1001]))
    for place in [*range(second_member, second_member + 12), *draw.sample(range(len(packed)), 60)]:
        damaged = bytearray(packed)
        damaged[place] ^= 0x10
        try:
            text = b"".join(decompressed(iter([bytes(damaged)]), compression))
        except Unreadable:
            continue
        assert text == DATA  # Such as a flip in gzip's time stamp.


@pytest.mark.parametrize("length", [0, 1, 3, 500, -1])
@pytest.mark.parametrize("compression", PACKERS)
def test_a_cut_file_is_an_error_even_when_bad_records_are_repaired(
    tmp_path, out, compression, length
):
    path = write(tmp_path / "in.jsonl.gz", in_members(compression)[:length])
    finding = refusal([write(tmp_path / "good.jsonl", DATA), path], out, on_error="repair")
    assert (finding.code, finding.where.file) == ("damaged-input", str(path))


def test_an_archive_is_not_taken_for_text(tmp_path, out):
    with tarfile.open(tmp_path / "in.tar.gz", "w:gz") as archive:
        archive.add(write(tmp_path / "in.jsonl", DATA), "in.jsonl")
    assert "tar archive" in refusal(tmp_path / "in.tar.gz", out).message
