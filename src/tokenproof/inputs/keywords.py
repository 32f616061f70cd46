"""The keywords for reading inputs, declared once for all commands that take them.

Each is annotated with its default.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypedDict

from tokenproof.inputs.ambiguities import SEPARATOR_UNUSED, STREAM_CUT
from tokenproof.inputs.options import ReadOptions, names_in, one_or_several
from tokenproof.inputs.selection import Globs


class FormatKeywords(TypedDict, total=False):
    input_format: Annotated[str | None, None]
    encoding: Annotated[str | None, None]


class TextKeywords(FormatKeywords, total=False):
    text_field: Annotated[str | Sequence[str] | None, None]
    documents: Annotated[str | None, None]
    separator: Annotated[str | None, None]


class LimitKeyword(TypedDict, total=False):
    limit: Annotated[int | None, None]


class CutKeyword(TypedDict, total=False):
    allow_cut: Annotated[bool, False]


class FolderKeywords(TypedDict, total=False):
    include: Annotated[Globs, None]
    ignore: Annotated[Globs, None]
    on_error: Annotated[str, "fail"]


class RecordKeywords(FolderKeywords, FormatKeywords, LimitKeyword, CutKeyword, total=False):
    where: Annotated[str | Sequence[str] | None, None]


class SampleKeywords(TextKeywords, LimitKeyword):
    """For a check that reads the first documents of a corpus."""


def read_settings(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `ReadOptions` that were given, as a manifest has them."""
    given = {name: keywords.get(name) for name in ReadOptions.__struct_fields__}
    given["text_field"] = one_or_several(given["text_field"])
    given["where"] = names_in(given["where"]) or None
    return {name: value for name, value in given.items() if value is not None}


def settled_doubts(keywords: Mapping[str, Any]) -> frozenset[str]:
    """The doubts that these keywords settle without changing the output. See `ambiguities`."""
    answers = {SEPARATOR_UNUSED: keywords.get("documents"), STREAM_CUT: keywords.get("allow_cut")}
    return frozenset(code for code, answer in answers.items() if answer)
