"""Tokenizers in their makers' own libraries: SentencePiece, tiktoken and mistral-common."""

import re
from abc import abstractmethod
from contextlib import suppress
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from tokenproof.base.arguments import bad_argument
from tokenproof.base.extras import require
from tokenproof.base.findings import Error, Where
from tokenproof.base.hints import Hint
from tokenproof.base.wording import cause_of
from tokenproof.tokenizer import byte_level
from tokenproof.tokenizer.spelling import spelt_text
from tokenproof.tokenizer.tokenizer import Tokenizer
from tokenproof.tokenizer.tokenizer_file import FILENAME, TokenizerFile, bad_tokenizer

TIKTOKEN = "tiktoken:"


class FromMaker(Tokenizer):
    # The name of the library on PyPI.
    package: str
    has_template = False
    # Whether it can read text such as </s> as that token.
    parses_special = True
    # The ids that open and close a document, if it has them.
    bos: int | None = None
    eos: int | None = None

    @abstractmethod
    def encode_plain(self, text: str) -> list[int]:
        """With special-token text read as plain text."""

    @abstractmethod
    def _encode_parsing(self, texts: list[str]) -> list[list[int]]: ...

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    def __init__(self, name: str) -> None:
        from importlib.metadata import version

        super().__init__(name)
        self.library = f"{self.package} {version(self.package)}"

    def decode(self, ids: list[int]) -> str:
        return self._decode([number for number in ids if number in self.tokens])

    def encode_in_template(self, text: str) -> list[int]:
        return self.encode(text) if self.bos is None else [self.bos, *self.encode(text)]

    def described(self, name: str, path: Path, sha256: str) -> TokenizerFile:
        """Describe this tokenizer as a tokenizer.json, with only the parts that `prepare` reads."""
        return TokenizerFile(
            name=name,
            path=path,
            sha256=sha256,
            source=msgspec.json.encode(self._sections()).decode(),
            switched_off={},
            repository=None,
            loaded_config={"eos_token": None if self.eos is None else self.tokens[self.eos]},
            maker=self._for_file,
        )

    def _sections(self) -> dict[str, Any]:
        stages = {"pre_tokenizer": {"type": "ByteLevel"}, "model": {}}
        return stages | {"added_tokens": _as_special(self.added)}

    def _for_file(self, file: TokenizerFile, parse_special: bool) -> Tokenizer:
        if parse_special and not self.parses_special:
            raise bad_argument(
                "SentencePiece always reads special-token text as plain text.",
                Hint("Leave out {--special-tokens parse}, or use the model's {}.", FILENAME),
            )
        other = copy(self)
        other.name, other.file, other.parse_special = file.name, file, parse_special
        return other

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        if self.file is None:  # Only checks use it without a file, and they report failures.
            return self._encode_parsing(texts)
        return list(map(self._encode_document, texts))

    def _encode_document(self, text: str) -> list[int]:
        try:
            return (
                self._encode_parsing([text])[0] if self.parse_special else self.encode_plain(text)
            )
        except (KeyboardInterrupt, MemoryError):
            raise
        except BaseException as error:  # tiktoken panics on a million spaces in a row.
            raise Error(
                "bad-tokenizer",
                f"{self.library} cannot encode the document that begins {text[:60]!r} "
                f"({cause_of(error, 100)}).",
                Where(self.name),
                f"Leave that document out, or use the model's {FILENAME}.",
            ) from None


def _as_special(tokens: list[str]) -> list[dict[str, Any]]:
    return [{"content": token, "special": True} for token in tokens]


class FromSentencePiece(FromMaker):
    package = "sentencepiece"
    parses_special = False
    is_unigram = True

    def __init__(self, name: str, processor: Any) -> None:
        super().__init__(name)
        self.processor = processor
        self.bos, self.eos = (
            n if n >= 0 else None for n in (processor.bos_id(), processor.eos_id())
        )
        # Maps its own ids to those of the tokenizer that it is compared with.
        self._renumbered: dict[int, int] = {}

    def follow_fairseq_numbering(self, other: Tokenizer) -> int | None:
        """Adopt the other's ids if it shifts all pieces up, as fairseq does. Returns the shift."""
        if not (other.tokens.get(0, "").startswith("<s>") and other.tokens.get(1) == "<pad>"):
            return None
        theirs, own = other.vocabulary, self.processor
        shifts = {
            theirs.get(token, -1) - number
            for token, number in self.vocabulary.items()
            if not (own.is_control(number) or own.is_unknown(number))
        }
        if len(shifts) != 1 or (shift := shifts.pop()) <= 0:
            return None
        self._renumbered = {n: theirs.get(token, -1) for token, n in self.vocabulary.items()}
        self.vocabulary = {token: self._renumbered[n] for token, n in self.vocabulary.items()}
        self.tokens = {number: token for token, number in self.vocabulary.items()}
        return shift

    def model_proto(self) -> Any:
        require("google.protobuf", "sentencepiece", f"The SentencePiece model {self.name}")
        schema = require("sentencepiece.sentencepiece_model_pb2", "sentencepiece", self.name)
        return schema.ModelProto.FromString(self.processor.serialized_model_proto())

    def _sections(self) -> dict[str, Any]:
        proto = self.model_proto()
        special = [piece.piece for piece in proto.pieces if piece.type == piece.CONTROL]
        is_bpe = proto.trainer_spec.model_type == proto.trainer_spec.BPE
        model = {
            "unk_token": self.tokens[self.processor.unk_id()],
            "byte_fallback": is_bpe and proto.trainer_spec.byte_fallback,
        }
        return {"model": model, "added_tokens": _as_special(special)}

    def without_unknown_words(self, text: str) -> str:
        unknown, encode = self.processor.unk_id(), self.processor.encode
        return re.sub(r"[^ \n]+", lambda word: "a" if unknown in encode(word[0]) else word[0], text)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        numbers = range(self.processor.get_piece_size())
        return dict(zip(self.processor.id_to_piece(list(numbers)), numbers, strict=True))

    def _decode(self, ids: list[int]) -> str:
        return str(self.processor.decode([self.tokens[number] for number in ids]))

    def encode_plain(self, text: str) -> list[int]:
        ids: list[int] = self.processor.encode(text)
        return ids

    def _encode_parsing(self, texts: list[str]) -> list[list[int]]:
        each: list[list[int]] = self.processor.encode(texts, num_threads=1)
        return [[self._renumbered[n] for n in ids] for ids in each] if self._renumbered else each


class FromTiktoken(FromMaker):
    package = "tiktoken"

    def __init__(self, name: str, encoding: Any) -> None:
        super().__init__(name)
        self._encoding = encoding
        with suppress(KeyError):
            self.eos = encoding.eot_token

    @property
    def added(self) -> list[str]:
        return sorted(self._encoding.special_tokens_set)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        number_of = self._encoding.encode_single_token
        spelt = {byte_level.spelt(t): number_of(t) for t in self._encoding.token_byte_values()}
        return spelt | {token: number_of(token) for token in self.added}

    def _decode(self, ids: list[int]) -> str:
        return str(self._encoding.decode(ids))

    def encode_plain(self, text: str) -> list[int]:
        ids: list[int] = self._encoding.encode_ordinary(text)
        return ids

    def _encode_parsing(self, texts: list[str]) -> list[list[int]]:
        return [self._encoding.encode(text, allowed_special="all") for text in texts]


class FromTekken(FromMaker):
    """mistral-common takes special tokens only as ids, so the text is cut at them here."""

    package = "mistral-common"

    def __init__(self, name: str, tekken: Any) -> None:
        super().__init__(name)
        self._tekken = tekken
        self.bos, self.eos = tekken.bos_id, tekken.eos_id
        self._special_ids = {tekken.id_to_piece(n): n for n in range(tekken.num_special_tokens)}
        longest_first = sorted(self._special_ids, key=len, reverse=True)
        self._special_text = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    @property
    def added(self) -> list[str]:
        return list(self._special_ids)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        numbers = range(len(self._special_ids), self._tekken.n_words)
        spelt = {byte_level.spelt(self._tekken.id_to_byte_piece(n)): n for n in numbers}
        return spelt | self._special_ids

    def _decode(self, ids: list[int]) -> str:
        return spelt_text([self.tokens[number] for number in ids], is_byte_level=True)

    def encode_plain(self, text: str) -> list[int]:
        ids: list[int] = self._tekken.encode(text, bos=False, eos=False)
        return ids

    def _encode_parsing(self, texts: list[str]) -> list[list[int]]:
        return list(map(self._encode_with_special, texts))

    def _encode_with_special(self, text: str) -> list[int]:
        ids: list[int] = []
        for place, part in enumerate(self._special_text.split(text)):
            is_special = place % 2 == 1
            ids += [self._special_ids[part]] if is_special else self.encode_plain(part)
        return ids


def open_sentencepiece(name: str, path: Path, data: bytes) -> FromSentencePiece:
    library = require("sentencepiece", "sentencepiece", f"The SentencePiece model {name}")
    with suppress(RuntimeError, ValueError):
        if data:
            return FromSentencePiece(name, library.SentencePieceProcessor(model_proto=data))
    raise bad_tokenizer(path, "This is not a SentencePiece model.")


def open_tekken(name: str, path: Path) -> FromTekken:
    module = "mistral_common.tokens.tokenizers.tekken"
    library = require(module, "tekken", f"Mistral's Tekken tokenizer {name}")
    try:
        return FromTekken(name, library.Tekkenizer.from_file(path))
    except MemoryError:
        raise
    except Exception as error:  # It checks the file with assertions and plain lookups.
        cause = f"mistral-common cannot load this Tekken file ({cause_of(error)})."
        raise bad_tokenizer(path, cause) from None


def open_tiktoken(name: str) -> FromTiktoken:
    name = name.removeprefix(TIKTOKEN)
    library = require("tiktoken", "tiktoken", f"The encoding {TIKTOKEN}{name}")
    if name not in (known := library.list_encoding_names()):
        raise bad_argument(f"tiktoken has no encoding {name!r}.", f"It has {', '.join(known)}.")
    try:
        return FromTiktoken(TIKTOKEN + name, library.get_encoding(name))
    except (OSError, ValueError) as error:
        raise Error(
            "tokenizer-missing",
            f"tiktoken could not fetch {name} ({type(error).__name__}).",
            hint="Check the connection, or point TIKTOKEN_CACHE_DIR at a copy of its cache.",
        ) from None
