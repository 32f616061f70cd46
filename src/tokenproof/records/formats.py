"""Telling what an input holds, from its first bytes and its name."""

import codecs
import json
import os
import re

from tokenproof.core.report import Finding
from tokenproof.records import compression
from tokenproof.records.batch import BadRecord, Unreadable, damaged
from tokenproof.records.delimited import find_header
from tokenproof.records.json_lines import LENIENT_DECODER, text_of
from tokenproof.records.options import EVERY_FIELD, ReadOptions
from tokenproof.records.streams import encoding_of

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
_NOT_TEXT = {
    "a tar archive": re.compile(rb".{257}ustar(\x0000|  \0)", re.S),
    "a zip archive or an Office document": re.compile(rb"PK\x03\x04"),
    "an old Office document": re.compile(rb"\xd0\xcf\x11\xe0"),
    "a 7-Zip or RAR archive": re.compile(rb"7z\xbc\xaf|Rar!\x1a"),
    "LZ4 data": re.compile(rb"\x04\x22\x4d\x18"),
    "a PDF document": re.compile(rb"%PDF-\d\.\d"),
    "an image": re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a"),
    "a Git LFS pointer": re.compile(rb"version https://git-lfs\.github\.com/spec/v1\r?\noid "),
}
_BY_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson", ".ldjson", ".jsonlines", ".jl", ".json"), "json"),
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    ".csv": "csv",
}
_TOKEN_SUFFIXES = (".bin", ".idx", ".ds", ".index")
# All but spacing, and the backspace and escape of terminal output. Random bytes are 10% these.
_CONTROLS = bytes([*range(8), *range(14, 27), *range(28, 32)])
_FEWEST_CONTROLS, _CONTROLS_IN_BINARY = 4, 0.05
_JSON_START = re.compile(rb'\s*(\[\s*)?\{\s*"|\s*\[\s*\]\s*\Z')


def columnar_format(head: bytes, name: str, compressed: bool) -> str | None:
    """Which columnar format `head` begins, or None for text. Anything else is refused."""
    for kind, magic in COLUMNAR.items():
        if magic.match(head):
            return kind
    for kind, magic in _NOT_TEXT.items():
        if magic.match(head):
            raise _refusal(f"This is {kind}, not text.", "Extract or fetch its text first.")
    if compression.compression_of(head):
        raise _refusal("The file is compressed twice.", "Decompress it once.")
    if claimed := _COLUMNAR_SUFFIXES.get(_suffix(name)):
        raise damaged(f"The file does not begin as {claimed} does.")
    # Browsers unpack a download and keep its name; anything else under such a name is damage.
    if not compressed and name.lower().endswith(compression.SUFFIXES) and not _is_text(head):
        raise damaged("The name says that the file is compressed, but its start is cut or corrupt.")
    return None


def require_text(head: bytes, raw_head: bytes, name: str, hint: str) -> None:
    """Refuse binary data, which --encoding or --on-error would otherwise turn into documents.

    `head` is `raw_head` recoded to UTF-8. Real text can show any one of the signs, but not two.
    """
    has_token_name = _suffix(name) in _TOKEN_SUFFIXES
    has_controls = _has_controls(head)
    if (has_token_name and has_controls) or (
        (has_token_name or has_controls)
        and not (_is_utf8(raw_head) or encoding_of(raw_head, None)[1])
    ):
        raise _refusal(
            f"This is {'a token file or other ' * has_token_name}binary data, not text.", hint
        )


def format_by_name(name: str) -> str | None:
    return _BY_SUFFIX.get(suffix := _suffix(name)) or _COLUMNAR_SUFFIXES.get(suffix)


def text_format(head: bytes, name: str, options: ReadOptions) -> str:
    """One of jsonl, json-values, csv, tsv, tsv-unquoted and text. `head` is UTF-8."""
    kind = options.input_format or _BY_SUFFIX.get(_suffix(name)) or _sniffed(head, options)
    if kind != "json":
        return kind
    return "json-values" if _spans_lines(head) else "jsonl"


def plain_text_warnings(head: bytes, options: ReadOptions) -> list[Finding]:
    """Say so when plain text will probably not be cut as its owner expects."""
    if options.documents != "file" and has_only_cr(head):
        message = "Lines end in a lone CR here, which is kept as text and ends no document."
        return [Finding("cr-line-ends", "warning", message, hint="Save it with LF or CRLF.")]
    if options.input_format or not _JSON_START.match(head):
        return []
    try:
        text_of(head.lstrip().partition(b"\n")[0], options.text_field)
    except BadRecord:
        return []
    message = "This was read as plain text, but it looks like JSON Lines."
    hint = "If it is, pass --input-format json."
    return [Finding("looks-like-json", "warning", message, hint=hint)]


def has_only_cr(head: bytes) -> bool:
    return b"\r" in head[:-1] and b"\n" not in head


def _suffix(name: str) -> str:
    stem, suffix = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] if suffix in compression.SUFFIXES else suffix


def _sniffed(head: bytes, options: ReadOptions) -> str:
    if options.documents != "file" or options.separator is not None:
        return "text"
    if _JSON_START.match(head):
        return "json"
    if EVERY_FIELD in options.record_fields:  # No column's name can show that this is a table.
        return "text"
    try:
        header = find_header(head, options)
    except BadRecord:
        return "text"
    # Prose with commas can hold the word "text"; a header's names are short and have no padding.
    is_header = all(len(name) <= 40 and name == name.strip() for name in header.names)
    is_table = len(header.names) > 1 or options.text_field is not None
    return "csv" if is_header and is_table and header.lines_above <= 1 else "text"


def _spans_lines(head: bytes) -> bool:
    """Whether records span several lines.

    JSON Lines with a bad first line does not count as that.
    """
    text = head.decode(errors="replace").lstrip()
    first_line, _, rest = text.partition("\n")
    if has_only_cr(head):
        return True
    if text.startswith("["):
        return not (rest.lstrip().startswith("{") and _is_json(first_line))
    return first_line.strip() == "{" and not rest.startswith("{")


def _is_json(text: str) -> bool:
    try:
        LENIENT_DECODER.decode(text)
    except (json.JSONDecodeError, RecursionError):
        return False
    return True


def encoding_warnings(head: bytes, raw_head: bytes, options: ReadOptions) -> list[Finding]:
    """Text that decodes without an error can still have been read in the wrong encoding."""
    if options.encoding is None and options.input_format is None and _has_controls(head):
        message = "This was read as UTF-8, but is full of control characters, as UTF-16 would be."
        hint = "If that is what it is, pass --encoding utf-16-le or --encoding utf-16-be."
    elif (
        options.encoding
        and not head.startswith(raw_head)
        and not raw_head.isascii()
        and _is_utf8(raw_head)
        and not _has_controls(raw_head)
    ):
        if encoding_of(raw_head, None)[1]:  # Its byte order mark has overruled the flag.
            return []
        message = f"This is valid UTF-8, so reading it as {options.encoding} probably garbled it."
        hint = "Leave out --encoding, and start again with --overwrite."
    else:
        return []
    return [Finding("encoding-doubtful", "warning", message, hint=hint)]


def _has_controls(head: bytes) -> bool:
    controls = len(head) - len(head.translate(None, _CONTROLS))
    return controls >= max(_FEWEST_CONTROLS, _CONTROLS_IN_BINARY * len(head))


def _is_utf8(head: bytes) -> bool:
    """Whether these bytes are UTF-8. They may end inside a character."""
    try:
        codecs.utf_8_decode(head)
    except UnicodeDecodeError:
        return False
    return True


def _is_text(head: bytes) -> bool:
    start = head[:64].decode(errors="replace")[:16]
    return len(head) >= 10 and not re.search("[\0-\x08\x0e-\x1f\ufffd]", start)


def _refusal(cause: str, hint: str) -> Unreadable:
    return Unreadable("unsupported-input", cause, hint, None)
