import hashlib

from hypothesis import given
from hypothesis import strategies as st

from tokenproof.base.files import StagedFile

SMALL = st.text("ab", max_size=6).map(str.encode)


@given(SMALL, st.lists(SMALL, max_size=4), st.integers(0, 12))
def test_what_a_broken_run_left_never_shows_in_the_file(tmp_path, rest, writes, shared):
    whole = b"".join(writes)
    (path := tmp_path / "staged").write_bytes(whole[:shared] + rest)
    file = StagedFile(path)
    for data in writes:
        file.write(memoryview(data))
    file.finish()
    assert path.read_bytes() == whole
    assert (file.size, file.sha256) == (len(whole), hashlib.sha256(whole).hexdigest())
