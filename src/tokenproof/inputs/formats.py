"""Telling what an input holds, from its first bytes and its name."""

import json
import os
import re

from tokenproof.base.findings import Finding
from tokenproof.base.hints import Hint
from tokenproof.inputs import ambiguities, compression, whole
from tokenproof.inputs.ambiguities import doubt
from tokenproof.inputs.batch import BadRecord, Unreadable, damaged
from tokenproof.inputs.delimited import find_header
from tokenproof.inputs.fields import LENIENT_DECODER
from tokenproof.inputs.options import ReadOptions
from tokenproof.inputs.streams import BUFFER_BYTES

COLUMNAR = {
    "parquet": re.compile(rb"PAR1(\x15|\x00)"),
    "arrow-file": re.compile(rb"ARROW1\0\0"),
    "arrow-stream": re.compile(rb"\xff\xff\xff\xff..\0\0.\0\0\0", re.S),
}
_COLUMNAR_SUFFIXES = {
    ".parquet": "Parquet",
    ".pq": "Parquet",
    ".arrow": "Arrow",
    ".feather": "Arrow",
}
# These may hold text, which must be extracted first.
PACKED = {
    "a tar archive": re.compile(rb".{257}ustar(\x0000|  \0)", re.S),
    "a zip archive or an Office document": re.compile(rb"PK\x03\x04"),
    "an old Office document": re.compile(rb"\xd0\xcf\x11\xe0"),
    "a 7-Zip or RAR archive": re.compile(rb"7z\xbc\xaf|Rar!\x1a"),
    "LZ4 data": re.compile(rb"\x04\x22\x4d\x18"),
    "a PDF document": re.compile(rb"%PDF-\d\.\d"),
    "a Git LFS pointer": re.compile(rb"version https://git-lfs\.github\.com/spec/v1\r?\noid "),
}
_IMAGE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a")
WEB_ARCHIVE = re.compile(rb"WARC/\d\.\d+\r?\n")
_BY_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson", ".ldjson", ".jsonlines", ".jl", ".json"), "json"),
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    ".csv": "csv",
}
_TOKEN_SUFFIXES = (".bin", ".idx", ".ds", ".heldout", ".index")
# The bytes that zlib takes as a sign of binary data. Spacing and a terminal's codes are not.
_CONTROLS = bytes([*range(7), *range(14, 26), *range(28, 32)])
_CONTROL = re.compile(b"[%s]" % re.escape(_CONTROLS))
_BINARY_HINT = Hint(
    "If it is text, name its encoding, as with {--encoding utf-16-le}. If these "
    "characters belong in it, pass {--encoding utf-8}."
)
_LIST_OF_OBJECTS = re.compile(r'":\s*\[\s*\{')
_JSON_START = re.compile(rb'\s*(\[\s*)?\{\s*"|\s*\[\s*\]\s*\Z')


def columnar_format(head: bytes, name: str, compressed: bool) -> str | None:
    """Which columnar format `head` begins, or None for text. Anything else is refused."""
    for kind, magic in COLUMNAR.items():
        if magic.match(head):
            return kind
    if WEB_ARCHIVE.match(head):
        hint = (
            "Extract its pages first, as datatrove's WarcReader does, and save them as JSON Lines."
        )
        raise _refusal("This is a web archive, whose headers would be trained as text.", hint)
    for kind, magic in (*PACKED.items(), ("an image", _IMAGE)):
        if magic.match(head):
            raise _refusal(f"This is {kind}, not text.", "Extract or fetch its text first.")
    if compression.compression_of(head):
        raise _refusal("The file is compressed twice.", "Decompress it once.")
    if claimed := _COLUMNAR_SUFFIXES.get(suffix_of(name)):
        raise damaged(f"The file does not begin as {claimed} does.")
    # Browsers may unpack a download but keep its name, so readable text under such a name is fine.
    is_damaged = len(head) < 10 or _CONTROL.search(head, 0, 16)
    if not compressed and name.lower().endswith(compression.SUFFIXES) and is_damaged:
        raise damaged("The name says that the file is compressed, but its start is cut or corrupt.")
    return None


def is_binary(head: bytes) -> bool:
    """A text may have a stray control character or a bad byte, but hardly both, and no NUL."""
    if b"\0" in head or _IMAGE.match(head):
        return True
    return bool(_CONTROL.search(head)) and "\ufffd" in head.decode(errors="replace")[:-1]


def binary_doubt(data: bytes, hint: str = _BINARY_HINT) -> Finding | None:
    """Binary data and UTF-16 can both be valid UTF-8. Their control characters give them away."""
    # Deleting bytes is several times quicker than searching for them.
    if len(data.translate(None, _CONTROLS)) == len(data):
        return None
    found = _CONTROL.search(data)
    assert found
    cause = (
        f"The control character 0x{found[0][0]:02X} shows that this is binary data, not text, or "
        "that it is in another encoding, such as UTF-16."
    )
    return doubt(ambiguities.BINARY, cause, hint, line=data.count(b"\n", 0, found.start()) + 1)


def first_line_of(head: bytes) -> bytes:
    """The first line that is not blank, with the blank lines above it."""
    end = head.find(b"\n", len(head) - len(head.lstrip()))
    return head if end < 0 else head[:end]


def token_file_doubt(raw_head: bytes, name: str, hint: str = _BINARY_HINT) -> Finding | None:
    """Detect a file of byte tokens. It looks like text, except for its 0xFF delimiters."""
    if suffix_of(name) in _TOKEN_SUFFIXES and b"\xff" in raw_head[2:]:
        return doubt(
            ambiguities.BINARY, "This is a token file or other binary data, not text.", hint
        )
    return None


def json_doubt(head: bytes) -> Finding | None:
    """Detect JSON records in a file that would be read as plain text."""
    if not _JSON_START.match(head) or b"{" not in head:
        return None
    text = head.decode(errors="replace").lstrip().removeprefix("[").lstrip()
    try:
        end = LENIENT_DECODER.raw_decode(text)[1]
    except (json.JSONDecodeError, RecursionError):
        # The first record may be longer than the head.
        end = len(text) if len(head) >= BUFFER_BYTES and "\n" not in text else 0
    # Prose may open by quoting an object. In JSON, only another record can follow.
    if not end or text[end:].lstrip()[:1] not in ("", "{", ",", "]"):
        return None
    cause = "This would be read as plain text, but it holds JSON records."
    hint = Hint(
        "To read the records, pass {--input-format json}. To keep the syntax, "
        "{--input-format text}."
    )
    return doubt(ambiguities.JSON_AS_TEXT, cause, hint)


def format_by_name(name: str) -> str | None:
    suffix = suffix_of(name)
    return _BY_SUFFIX.get(suffix) or _COLUMNAR_SUFFIXES.get(suffix)


def is_columnar(name: str) -> bool:
    return suffix_of(name) in _COLUMNAR_SUFFIXES


def holds_records(name: str) -> bool:
    return format_by_name(name) not in (None, "text")


def text_format(head: bytes, name: str, options: ReadOptions) -> str:
    """One of jsonl, json-values, csv, tsv, tsv-unquoted and text. `head` is UTF-8."""
    kind = options.input_format or _BY_SUFFIX.get(suffix_of(name)) or _sniffed(head, options)
    if kind != "json":
        return kind
    return "json-values" if _spans_lines(head, options) else "jsonl"


def has_only_cr(head: bytes) -> bool:
    return b"\r" in head[:-1] and b"\n" not in head


def suffix_of(name: str) -> str:
    return os.path.splitext(compression.without_compression(name).lower())[1]


def _sniffed(head: bytes, options: ReadOptions) -> str:
    if options.documents != "file" or options.separator is not None:
        return "text"
    if _JSON_START.match(head):
        return "json"
    if options.takes_any_fields:  # No column's name can show that this is a table.
        return "text"
    try:
        header = find_header(head, options)
    except BadRecord:
        return "text"
    # Prose with commas can hold the word "text"; a header's names are short and have no padding.
    is_header = all(len(name) <= 40 and name == name.strip() for name in header.names)
    is_table = len(header.names) > 1 or options.text_field is not None
    return "csv" if is_header and is_table and header.lines_above <= 1 else "text"


def _spans_lines(head: bytes, options: ReadOptions) -> bool:
    """Whether records span several lines. JSON Lines with a bad first line does not count."""
    text = head.decode(errors="replace").lstrip()
    first_line, _, rest = text.partition("\n")
    if has_only_cr(head):
        return True
    if text.startswith("["):
        is_listed = options.record_fields and _is_chat(first_line)
        return not (is_listed or (rest.lstrip().startswith("{") and _is_json(first_line)))
    if not rest.strip() and _may_wrap_records(first_line, options):
        return True
    return first_line.strip() == "{" and not rest.startswith("{")


def _is_chat(line: str) -> bool:
    """Whether a line that begins with a bracket is a whole list of messages."""
    return _is_json(line) and any(map(whole.is_message, LENIENT_DECODER.decode(line)[:1]))


def _may_wrap_records(line: str, options: ReadOptions) -> bool:
    """Whether a list of objects comes before any field that a record would have."""
    found = _LIST_OF_OBJECTS.search(line)
    if not found or not line.startswith("{"):
        return False
    start = line[: found.end()].casefold()
    return not any(f'"{name.casefold()}":' in start for name in options.wanted_fields)


def _is_json(text: str) -> bool:
    try:
        LENIENT_DECODER.decode(text)
    except (json.JSONDecodeError, RecursionError):
        return False
    return True


def _refusal(cause: str, hint: str) -> Unreadable:
    return Unreadable("unsupported-input", cause, hint, None)
