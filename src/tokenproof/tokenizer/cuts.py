"""Places where a long text can be cut without changing its ids."""

import re
from dataclasses import dataclass
from itertools import islice

from tokenproof.base.hints import Hint
from tokenproof.base.wording import size
from tokenproof.inputs.batch import Unreadable
from tokenproof.inputs.options import MAX_UNCUT_BYTES, FindCut
from tokenproof.tokenizer.json_tokenizer import tokenizer_of
from tokenproof.tokenizer.tokenizer_file import TokenizerFile

# Before a space between two words, or after a line break between two lines. Every usual
# pre-tokenizer starts a new word there, and no normalizer reaches across.
_WORD_GAP = re.compile(r" (?<=[^\W_] )(?=[^\W_])")
_LINE_GAP = re.compile(r"\n(?<=[^\s\udc80-\udcff]\n)(?=[^\s\udc80-\udcff])")
_CONTEXT = 256
_MOST_TRIES = 8
STRETCH_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class TokenizerCuts:
    """Tries likely places, and takes one only if the reference agrees on the text around it."""

    file: TokenizerFile
    parse_special: bool

    def __call__(self, text: str) -> int | None:
        # Without splitting into words, tokens may depend on text far beyond the context tried.
        stages = self.file.stages("pre_tokenizer")
        if not any(stage.get("split", True) and stage.get("use_regex", True) for stage in stages):
            return None
        ids = tokenizer_of(self.file, self.parse_special).encode
        for gap in (_WORD_GAP, _LINE_GAP):
            for found in islice(gap.finditer(text, _CONTEXT, len(text) - _CONTEXT), _MOST_TRIES):
                cut = found.start() if gap is _WORD_GAP else found.end()
                before, after = (
                    side.encode(errors="replace").decode()
                    for side in (text[cut - _CONTEXT : cut], text[cut : cut + _CONTEXT])
                )
                if ids(before + after) == ids(before) + ids(after):
                    return cut
        return None


def stretches_of(text: str, find_cut: FindCut, length: int) -> list[str]:
    """Stretches of about `length` characters, or longer where no safe cut is found."""
    stretches, start = [], 0
    for mark in range(length, len(text) - length // 2, length):
        if cut := find_cut(text[mark : mark + length // 2]):
            stretches.append(text[start : mark + cut])
            start = mark + cut
    stretches.append(text[start:])
    if max(map(len, stretches)) > MAX_UNCUT_BYTES:
        raise Unreadable(
            "document-too-large",
            f"The document that begins {text[:60]!r} runs for more than "
            f"{size(MAX_UNCUT_BYTES)} with no place where this tokenizer allows a cut.",
            Hint(
                "Split it into several records, or save it as plain text and use {--documents} or "
                "{--separator}."
            ),
            line=None,
        )
    return stretches
