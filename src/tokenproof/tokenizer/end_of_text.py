"""Finding the end-of-text token of a chat model whose declared end token ends only a turn."""

import re

from tokenproof.base.findings import Error, Where
from tokenproof.base.hints import Hint
from tokenproof.tokenizer.tokenizer import Tokenizer
from tokenproof.tokenizer.tokenizer_file import TokenizerFile
from tokenproof.tokenizer.vocabulary import unknown_id

_END_OF_TURN = re.compile(r"(?i)\W*(eot_id|eot|im_end|end|return|.*end.?of.?turn.*|.*turn.?end)\W*")
# The usual names, most likely first.
_END_OF_TEXT = [
    re.compile(rf"(?i)\W*({name})\W*")
    for name in ("end.?of.?text", "eos(_token)?", "/s", "end.?of.?(doc|sentence|sequence).*|eod")
]


def end_of_text_instead(file: TokenizerFile, tokenizer: Tokenizer, declared: str) -> str | None:
    """The token to put between documents, or None if the declared end token is the one."""
    if any(name.fullmatch(declared) for name in _END_OF_TEXT):
        return None
    special = file.added_tokens(special_only=True)
    found = [token for name in _END_OF_TEXT for token in special if name.fullmatch(token)]
    if not found or not _ends_turn(file, declared):
        return None
    if tokenizer.token_to_id(found[0]) == unknown_id(file, tokenizer):
        raise Error(
            "no-end-token",
            f"The end token {declared} ends a chat turn, and {found[0]} stands for unknown text.",
            Where(file.name),
            Hint("Pass {--eot} with a token: '{}' or '{}'.", declared, found[0]),
        )
    return found[0]


def _ends_turn(file: TokenizerFile, token: str) -> bool:
    if _END_OF_TURN.fullmatch(token):
        return True
    from tokenproof.tokenizer.templates import declared_templates  # Few tokenizers get this far.

    templates = declared_templates(file.settings("tokenizer_config.json"), file.beside).values()
    return any(token in template or "eos_token" in template for template in templates)
