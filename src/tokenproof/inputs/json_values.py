"""JSON that is not cut by lines: an array of records, or indented records one after another.

The array may also be the one list of an object, as in `{"version": 1, "data": [...]}`.
"""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from tokenproof.inputs import whole
from tokenproof.inputs.batch import (
    BadRecord,
    ParsedBlock,
    Unreadable,
    checked_text,
    record_too_large,
)
from tokenproof.inputs.fields import LENIENT_DECODER, field_value, first_path, too_deep
from tokenproof.inputs.json_lines import record_id, text_of
from tokenproof.inputs.options import MAX_RECORD_BYTES, ReadOptions

_NOT_SPACE = re.compile(r"[^ \t\r\n\ufeff]")
# A failure this near the end of what has arrived may be a word or an escape cut in two.
_LONGEST_LITERAL = 16
_NO_WAY_ON = "Mend the file: past a syntax error, records can be told apart only in JSON Lines."


def blocks(
    buffers: Iterator[bytes], options: ReadOptions, block_bytes: int
) -> Iterator[ParsedBlock]:
    cursor = _Cursor(buffers)
    batch = ParsedBlock()
    try:
        for record in _records(cursor, options):
            try:
                if options.reads_records:
                    text = whole.of_json(cursor.source(), options)
                else:
                    text = _text(record, cursor, options)
                batch.add(text, cursor.line() if options.wants_lines else None)
            except BadRecord as bad:
                batch.reject(bad, cursor.line(), cursor.source(), options)
            if options.id_fields:
                batch.name_last(record_id, cursor.source(), options.id_fields)
            if batch.size >= block_bytes:
                batch.tally.lines = cursor.restart_lines()
                yield batch
                batch = ParsedBlock()
    except Unreadable:
        yield batch  # An earlier bad record must be reported before this error.
        raise
    yield batch


def _text(record: object, cursor: "_Cursor", options: ReadOptions) -> str:
    try:
        return checked_text(field_value(record, options.wanted_fields))
    except BadRecord as bad:
        if bad.code != "lone-surrogate":
            raise
    # Bad bytes look like surrogates here; the record's own bytes tell the two apart.
    return text_of(cursor.source(), options.wanted_fields)


def _records(cursor: "_Cursor", options: ReadOptions) -> Iterator[object]:
    is_first = True
    takes_conversations = bool(options.record_fields)
    while character := cursor.next_character():
        if character == "[" and not (takes_conversations and whole.is_message(cursor.peek(1)[0])):
            yield from _elements(cursor)
        elif is_first and character == "{" and _enter_wrapper(cursor, options):
            yield from _elements(cursor)
            return
        else:
            yield cursor.value()
        is_first = False


def _enter_wrapper(cursor: "_Cursor", options: ReadOptions) -> bool:
    """If the file is one object around a list of records, move to that list."""
    value, length = cursor.peek(0)
    name = _list_of_records(value, options)
    if name is None or not cursor.ends_after(length):
        return False
    cursor.enter(name)
    return True


def _elements(cursor: "_Cursor") -> Iterator[object]:
    cursor.take("[")
    if cursor.take("]"):
        return
    yield cursor.value()
    while cursor.take(","):
        yield cursor.value()
    if not cursor.take("]"):
        raise cursor.syntax_error(
            "expecting ',' or ']'" if cursor.next_character() else "the array never ends"
        )


def _list_of_records(value: Any, options: ReadOptions) -> str | None:
    """The name of an object's one list of records, unless the object is a record itself."""
    lists = [
        name for name, own in value.items() if type(own) is list and own and type(own[0]) is dict
    ]
    if len(lists) != 1 or whole.is_message(first := value[lists[0]][0]):
        return None
    if options.takes_any_fields:  # With no field to look for, the list must be most of the object.
        is_wrapper = len(value[lists[0]]) > 1 and len(str(value[lists[0]])) > len(str(value)) / 2
        is_wrapper &= "question" not in value
    else:
        is_wrapper = _is_record(first, options) and not _is_record(value, options)
    return lists[0] if is_wrapper else None


def _is_record(value: dict[str, object], options: ReadOptions) -> bool:
    try:
        first_path(value, options.wanted_fields)
    except BadRecord:
        return False
    return True


class _Cursor:
    """A window on the text that holds at least the value being read."""

    def __init__(self, buffers: Iterator[bytes]) -> None:
        self._texts = codecs.iterdecode(buffers, "utf-8", "surrogateescape")
        self._window = ""
        self._start = self._position = self._counted = self._lines = 0

    def next_character(self) -> str:
        while not (found := _NOT_SPACE.search(self._window, self._position)):
            self._position = len(self._window)
            if not self._widen():
                return ""
        self._start = self._position = found.start()
        return found.group()

    def take(self, character: str) -> bool:
        taken = self.next_character() == character
        self._position += taken
        return taken

    def value(self) -> object:
        self.next_character()
        value, length = self.peek(0)
        self._position += length
        return value

    def peek(self, offset: int) -> tuple[object, int]:
        """Parse the value `offset` characters ahead. Returns it and the distance to its end."""
        while True:
            found = _NOT_SPACE.search(self._window, self._position + offset)
            if offset and found and found.group() == "]":
                return None, offset
            start = found.start() if found else len(self._window)
            try:
                value, end = LENIENT_DECODER.raw_decode(self._window, start)
            except RecursionError:
                raise Unreadable("bad-json", too_deep().cause, _NO_WAY_ON, self.line()) from None
            except json.JSONDecodeError as error:
                near_end = error.pos >= len(self._window) - _LONGEST_LITERAL
                if (near_end or error.msg.startswith("Unterminated")) and self._widen():
                    continue
                self._start = error.pos
                raise self.syntax_error(error.msg.removesuffix(" at")) from None
            may_go_on = isinstance(value, float) and end > len(self._window) - _LONGEST_LITERAL
            if not (may_go_on and self._widen()):
                return value, end - self._position

    def ends_after(self, length: int) -> bool:
        while not _NOT_SPACE.search(self._window, self._position + length):
            if not self._widen():
                return True
        return False

    def enter(self, name: str) -> None:
        """Move to that member's value, in the object that begins here."""
        self.take("{")
        while self.value() != name:
            self.take(":")
            self.value()
            self.take(",")
        self.take(":")

    def source(self) -> bytes:
        """The bytes of the last value."""
        return self._window[self._start : self._position].encode(errors="surrogateescape")

    def line(self) -> int:
        self._lines += self._window.count("\n", self._counted, self._start)
        self._counted = self._start
        return self._lines + 1

    def restart_lines(self) -> int:
        """Count from the present line on, and return how many came before it."""
        passed, self._lines = self.line() - 1, 0
        return passed

    def syntax_error(self, cause: str) -> Unreadable:
        near = self._window[self._start : self._start + 30]
        place = f"at {near!r}" if near.strip() else "at the end of the file"
        cause = f"This is not valid JSON: {cause} {place}."
        return Unreadable("bad-json", cause, _NO_WAY_ON, self.line())

    def _widen(self) -> bool:
        """At least double what is unread, so that retrying a long value takes linear time."""
        unread = len(self._window) - self._position
        self._start = self._position
        line = self.line()
        if unread > MAX_RECORD_BYTES:
            raise record_too_large(line)
        wanted = min(unread, MAX_RECORD_BYTES - unread)
        arrived, length = [], 0
        while length <= wanted and (text := next(self._texts, None)) is not None:
            arrived.append(text)
            length += len(text)
        if arrived:
            self._window = "".join([self._window[self._position :], *arrived])
            self._start = self._position = self._counted = 0
        return bool(arrived)
