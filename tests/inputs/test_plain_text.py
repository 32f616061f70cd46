import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokenproof
from tests.helpers import codes, refusal, rejected, stored_texts, write

TEXT = "\none\ntwo\n\n \t\n  three \n"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [TEXT]),
        ({"documents": "line"}, ["one", "two", " \t", "  three "]),
        ({"documents": "blank-line"}, ["one\ntwo", "  three "]),
        ({"separator": "two"}, ["one", " \t\n  three "]),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_what_a_document_is(read, options, expected, encoding, newline):
    assert read("in.txt", TEXT.replace("\n", newline).encode(encoding), **options) == expected


def plainly_split(text, documents="file", separator=None):
    text = text.replace("\r\n", "\n")
    text = text if documents == "file" else text.replace("\r", "\n")
    if documents == "blank-line":
        pieces = [""]
        for line in text.split("\n"):
            if line.strip(" \t"):
                pieces[-1] += line + "\n"
            else:
                pieces.append("")
    elif documents == "line" or separator:
        pieces = text.split(separator or "\n")
    else:
        return [text]
    return [piece.strip("\n") for piece in pieces if piece.strip("\n")]


@given(
    st.lists(st.sampled_from(["ab", "é", "😀", " ", "\t", "\n", "\r\n", "\r", "-", "<end>", "<e"])),
    st.sampled_from(["file", "line", "blank-line", "<end>", "--", "\n-\n"]),
    st.integers(4, 24),
)
def test_blocks_and_fragments_never_change_the_documents(read, chunk_bytes, parts, mode, size):
    chunk_bytes(size)
    text = "".join([*parts, "z", *reversed(parts)])
    options = {"documents": mode} if mode[0].isalpha() else {"separator": mode}
    assert read("in.txt", text, **options) == plainly_split(text, **options)


def test_tinystories_needs_its_separator(tmp_path, read):
    stories = "\nOne day.\nThe end.\n<|endoftext|>\n\nAnother.\n<|endoftext|>\n"
    assert read("in.txt", stories, separator="<|endoftext|>") == ["One day.\nThe end.", "Another."]
    finding = refusal(write(tmp_path / "a.txt", stories), tmp_path / "a")
    assert (finding.code, finding.where.line) == ("separator-unused", 4)
    mention = write(tmp_path / "b.txt", "It ends with <|endoftext|> there.\n")
    assert codes(tokenproof.prepare_tokens(mention, tmp_path / "b")) == []


def test_a_lone_cr_ends_a_line(tmp_path, out):
    report = tokenproof.prepare_tokens(write(tmp_path / "in.txt", "a\rb\r"), out, documents="line")
    assert (stored_texts(out), codes(report)) == (["a", "b"], ["cr-line-ends"])


def test_a_legacy_encoding_is_refused_until_it_is_named(tmp_path, out, read):
    data = "fine\ncafé – “yes”\n".encode("cp1252")
    finding = refusal(write(tmp_path / "in.txt", data), out)
    assert (finding.code, finding.where.line) == ("bad-utf8", 2)
    assert "`encoding`" in finding.hint
    assert read("in.txt", data, encoding="cp1252") == ["fine\ncafé – “yes”\n"]


@pytest.mark.parametrize("on_error", ["skip", "repair"])
def test_a_bad_byte_deep_in_a_long_document(tmp_path, out, chunk_bytes, on_error):
    chunk_bytes(64)
    long = b"word\n" * 100 + b"\xff" + b" more" * 50 + b"\xfe" + b" tail" * 50
    path = write(tmp_path / "in.txt", b"first\n\n" + long + b"\n\nlast\n")
    report = tokenproof.prepare_tokens(
        path, out, documents="blank-line", on_error=on_error, workers=1
    )
    repaired = [long.decode(errors="replace")] if on_error == "repair" else []
    assert stored_texts(out) == ["first", *repaired, "last"]
    assert [(entry["line"], entry["record"]) for entry in rejected(out)] == [(103, 1)]
    assert report.stats["records"] == 3 == report.stats["documents"] + report.stats["rejected"]
    assert codes(tokenproof.verify(out, full=True, workers=1)) == []


def test_an_empty_file_among_others_is_an_empty_document(tmp_path, out):
    paths = [write(tmp_path / "a.txt", ""), write(tmp_path / "b.txt", "b")]
    tokenproof.prepare_tokens(paths, out)
    assert stored_texts(out) == ["", "b"]
