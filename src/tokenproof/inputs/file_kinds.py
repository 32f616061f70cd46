"""What a file in a folder is: records, text, something that is no text, or a tool's side file."""

import re
from contextlib import suppress
from enum import Enum

from tokenproof.base.files import system_errors
from tokenproof.base.storage.paths import head_of
from tokenproof.inputs import formats
from tokenproof.inputs.batch import Unreadable
from tokenproof.inputs.compression import compression_of, decompressed, without_compression
from tokenproof.inputs.input import Input
from tokenproof.inputs.options import ReadOptions
from tokenproof.inputs.streams import buffers_of, encoding_of

_HEAD_BYTES = 8192
# Hidden files, and what Spark and the `datasets` library write beside their data.
_SIDE_NAME = re.compile(
    r"\..+|_temporary|_SUCCESS|_(common_)?metadata|cache-[0-9a-f]{16}.*\.arrow", re.DOTALL
)
_README = re.compile(
    r"(?i:readme|licen[cs]e)([-_.][A-Z][A-Z\d.-]*)?"
    r"(([-_.][a-z]{2}([-_][A-Za-z]{2,4})?)?\.(?i:md|txt|rst|html))?"
)
_UNFINISHED = re.compile(
    r"(.+)\.(part|partial|filepart|download|crdownload|incomplete|aria2|gstmp)"
)
_RECORDS_IN_JSON = re.compile(rb'\s*\[\s*\{|\s*\{.*\}[ \t\r]*\n\s*\{"')


class Kind(Enum):
    RECORDS = "records"
    TEXT = "text"
    # One JSON value that shows no sign of records. It is often a tool's settings.
    JSON = "JSON"
    # It may hold text, as an archive or a PDF document does.
    PACKED = "an archive or a document"
    BINARY = "no text"


def is_side_name(name: str) -> bool:
    return bool(_SIDE_NAME.fullmatch(name))


def is_readme(name: str) -> bool:
    """Also LICENSE-MIT and README.de.md, but not license.py or readme_stories.txt."""
    return bool(_README.fullmatch(name))


def finished_name(path: str) -> str | None:
    """The final name for a download's temporary file, such as a.txt for a.txt.part. Else None."""
    found = _UNFINISHED.fullmatch(path)
    return found[1] if found else None


def kind_of(file: Input, options: ReadOptions) -> Kind:
    """Classify a file by its name, or else by its first bytes. A data suffix rules out binary."""
    by_name = formats.format_by_name(file.name)
    if by_name and not without_compression(file.name).lower().endswith(".json"):
        return Kind.TEXT if by_name == "text" else Kind.RECORDS
    head = _head(file)
    if by_name:
        return _kind_of_json(head, options)
    if any(magic.match(head) for magic in (*formats.COLUMNAR.values(), formats.WEB_ARCHIVE)):
        return Kind.RECORDS
    if any(magic.match(head) for magic in formats.PACKED.values()):
        return Kind.PACKED
    encoding, mark = encoding_of(head, options.encoding)
    if encoding == "utf-8" and formats.is_binary(head):
        return Kind.BINARY
    form = formats.text_format(head[mark:], file.name, options) if encoding == "utf-8" else "text"
    is_one_value = form == "json-values" and _kind_of_json(head, options) is Kind.JSON
    return Kind.TEXT if form == "text" or is_one_value else Kind.RECORDS


def _kind_of_json(head: bytes, options: ReadOptions) -> Kind:
    names = b"|".join(re.escape(name.encode()) for name in options.wanted_fields)
    has_field = re.search(rb'"(%b)"\s*:\s*"' % names, head, re.IGNORECASE)
    if options.takes_records:
        has_field = has_field or re.search(rb'"(%b)"\s*:\s*\[' % names, head, re.IGNORECASE)
    is_odd = not head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
    return Kind.RECORDS if has_field or is_odd or _RECORDS_IN_JSON.match(head) else Kind.JSON


def _head(file: Input) -> bytes:
    if not file.size:
        return b""
    with system_errors(file.name):
        head = head_of(file.file, _HEAD_BYTES)
        if compression := compression_of(head):
            # Damage shows when the file is read, with its cause.
            with file.file.open("rb") as opened, suppress(Unreadable):
                return next(decompressed(buffers_of(opened), compression), b"")[:_HEAD_BYTES]
            return b""
    return head
