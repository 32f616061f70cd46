"""What a tokenizer puts around a document, and how large its ids get."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenproof.base.findings import Error, Where
from tokenproof.base.hints import Hint
from tokenproof.base.wording import listing
from tokenproof.tokenizer.tokenizer import BYTE_DELIMITER, Tokenizer
from tokenproof.tokenizer.tokenizer_file import TokenizerFile, bad_tokenizer

# The flags of an added token that make its match depend on the characters beside it.
EDGE_RULES = ("single_word", "lstrip", "rstrip")
_SAMPLES = ("a", "Hello, world 1", "the of and", "中", "")


@dataclass(frozen=True)
class Vocabulary:
    """A stored document is `prefix`, its text's ids, `suffix`, and `delimiter` if there is one."""

    size: int
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    delimiter: int | None = None

    @property
    def end_id(self) -> int | None:
        """The last id of every document, whether the template or the delimiter gives it."""
        return self.suffix[-1] if self.delimiter is None and self.suffix else self.delimiter


def vocabulary_of(tokenizer: Tokenizer, eot: str | int | None) -> Vocabulary:
    """What stands around each document, given the value of --eot."""
    if tokenizer.file is None:
        return byte_vocabulary(eot)
    return tokenizer_vocabulary(tokenizer.file, tokenizer, eot)


def byte_vocabulary(eot: str | int | None) -> Vocabulary:
    if eot == "none":
        return Vocabulary(256)
    delimiter = BYTE_DELIMITER if eot is None else literal_id(eot)
    if delimiter is None and len(token := str(eot).encode(errors="surrogatepass")) == 1:
        delimiter = token[0]
    if delimiter is None or not 0 <= delimiter < 256:
        raise _bad_eot(f"{eot!r} is not one byte.", "a number from 0 to 255")
    return Vocabulary(256, delimiter=delimiter)


def tokenizer_vocabulary(
    file: TokenizerFile, tokenizer: Tokenizer, eot: str | int | None
) -> Vocabulary:
    prefix, suffix = _template(file, tokenizer)
    size = tokenizer.size
    if eot == "none" or (eot is None and suffix):
        return Vocabulary(size, prefix, suffix)
    delimiter = _declared_end(file, tokenizer) if eot is None else literal_id(eot)
    if delimiter is None:
        delimiter = tokenizer.token_to_id(str(eot).encode(errors="replace").decode())
    if delimiter is None or not 0 <= delimiter < size:
        named = delimiter if eot is None else eot
        choices = f"an id below {size:,} or a token ({_special_listing(file)})"
        raise _bad_eot(f"The end token {named!r} is not in the vocabulary.", choices)
    return Vocabulary(size, prefix, suffix, None if suffix[-1:] == (delimiter,) else delimiter)


def tokens_with_rules(file: TokenizerFile, parse_special: bool, rules: Sequence[str]) -> list[str]:
    """The added tokens that are matched in text and have one of these flags."""
    return [
        entry["content"]
        for entry in file.section("added_tokens") or []
        if (parse_special or not entry.get("special")) and any(map(entry.get, rules))
    ]


def declared_token(file: TokenizerFile, role: str) -> str | None:
    token = file.settings("tokenizer_config.json").get(role)
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def ids_in(settings: dict[str, Any], role: str) -> list[int]:
    """A role's ids in a model's settings, which may give one or several."""
    given = settings.get(f"{role}_token_id")
    listed = given if isinstance(given, list) else [given]
    return [number for number in listed if isinstance(number, int) and number >= 0]


def named_id(file: TokenizerFile, tokenizer: Tokenizer, eot: str | int) -> int:
    """The id that --eot gives by its number or its text."""
    if (number := literal_id(eot)) is None:
        number = tokenizer.token_to_id(str(eot).encode(errors="replace").decode())
    if number is None or not 0 <= number < tokenizer.size:
        hint = Hint("Pass {--eot} with an id or a token ({}).", _special_listing(file))
        raise Error("bad-end-token", f"The token {eot!r} is not in the vocabulary.", hint=hint)
    return number


def unknown_id(file: TokenizerFile, tokenizer: Tokenizer) -> int | None:
    if isinstance(token := file.model_setting("unk_token"), str):
        return tokenizer.token_to_id(token)
    number: int | None = file.model_setting("unk_id")
    return number


def _template(file: TokenizerFile, tokenizer: Tokenizer) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Find the prefix and suffix by encoding samples, which works for any post-processor."""
    around = tokenizer.encode_in_template("")
    pairs = [(tokenizer.encode(text), tokenizer.encode_in_template(text)) for text in _SAMPLES]
    for middle in range(len(around) + 1):
        prefix, suffix = around[:middle], around[middle:]
        if all([*prefix, *bare, *suffix] == framed for bare, framed in pairs):
            return tuple(prefix), tuple(suffix)
    raise bad_tokenizer(file.path, "Its template does more than put tokens around the text.")


def _declared_end(file: TokenizerFile, tokenizer: Tokenizer) -> int:
    if (token := declared_token(file, "eos_token")) is not None:
        if (found := tokenizer.token_to_id(token)) is not None:
            return found
        cause = (
            f"tokenizer_config.json names the end token {token!r}, which is not in the vocabulary."
        )
        raise _bad_eot(cause, f"a token ({_special_listing(file)}) or an id")
    declared = file.settings("config.json").get("eos_token_id")
    declared = declared[0] if isinstance(declared, list) and declared else declared
    if isinstance(declared, int):
        return declared
    special = file.added_tokens(special_only=True)
    if len(special) == 1 and (found := tokenizer.token_to_id(special[0])) is not None:
        return found
    raise Error(
        "no-end-token",
        "The tokenizer declares no end token to put between documents.",
        Where(file.name),
        Hint("Pass {--eot} with a token ({}), an id, or none.", _special_listing(file)),
    )


def literal_id(eot: str | int) -> int | None:
    text = str(eot)
    is_number = text.isascii() and text.removeprefix("-").isdigit() and len(text) < 20
    return int(text) if is_number else None


def _special_listing(file: TokenizerFile) -> str:
    special = file.added_tokens(special_only=True)
    return f"its special ones are {listing(special, 8)}" if special else "it has no special ones"


def _bad_eot(cause: str, choices: str) -> Error:
    return Error("bad-end-token", cause, hint=Hint("Pass {--eot} with {}, or none.", choices))
