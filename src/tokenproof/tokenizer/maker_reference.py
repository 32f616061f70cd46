"""A maker's own tokenizer as the reference for stored ids."""

from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from tokenproof.base.arguments import bad_argument
from tokenproof.base.extras import require
from tokenproof.base.findings import Error, Where
from tokenproof.base.hints import Hint
from tokenproof.base.wording import cause_of
from tokenproof.tokenizer.engine import Encoded
from tokenproof.tokenizer.makers import FromMaker, FromSentencePiece
from tokenproof.tokenizer.tokenizer_file import FILENAME, TokenizerFile


class MakerReference:
    """Its template puts BOS before a text, if the tokenizer has one."""

    def __init__(self, maker: FromMaker, parse_special: bool) -> None:
        from importlib.metadata import version

        if parse_special and not maker.parses_special:
            raise bad_argument(
                "SentencePiece always reads special-token text as plain text.",
                Hint("Leave out {--special-tokens parse}, or use the model's {}.", FILENAME),
            )
        self.name = f"{maker.library} {version(maker.library)}"
        self.maker = maker
        self._encode = maker.encode if parse_special else maker.encode_plain

    def ids(self, text: str, template: bool = False) -> list[int]:
        try:
            ids = self._encode(text)
        except (KeyboardInterrupt, MemoryError):
            raise
        except BaseException as error:  # tiktoken panics on a million spaces in a row.
            raise Error(
                "bad-tokenizer",
                f"{self.name} cannot encode the document that begins {text[:60]!r} "
                f"({cause_of(error, 100)}).",
                Where(self.maker.name),
                f"Leave that document out, or use the model's {FILENAME}.",
            ) from None
        return [self.maker.bos, *ids] if template and self.maker.bos is not None else ids

    def encode(self, texts: list[str]) -> Encoded:
        return Encoded.from_lists(list(map(self.ids, texts)))

    def vocabulary(self) -> dict[str, int]:
        return self.maker.vocabulary

    def largest_id(self) -> int:
        return max(self.maker.vocabulary.values())

    def token_to_id(self, token: str) -> int | None:
        return self.maker.vocabulary.get(token)

    def id_to_token(self, number: int) -> str | None:
        return self.maker.tokens.get(number)

    def decode(self, ids: list[int]) -> str:
        return self.maker.decode([number for number in ids if number in self.maker.tokens])


def described(maker: FromMaker, path: Path, sha256: str) -> TokenizerFile:
    """The little that the rest of the code asks of a tokenizer.json, for a maker's tokenizer."""
    sections: dict[str, Any] = {"pre_tokenizer": {"type": "ByteLevel"}, "model": {}}
    special = maker.added
    if isinstance(maker, FromSentencePiece):
        proto = model_proto(maker)
        special = [piece.piece for piece in proto.pieces if piece.type == piece.CONTROL]
        unknown = maker.tokens[maker.processor.unk_id()]
        is_bpe = proto.trainer_spec.model_type == proto.trainer_spec.BPE
        fallback = is_bpe and proto.trainer_spec.byte_fallback
        sections = {"model": {"unk_token": unknown, "byte_fallback": fallback}}
    sections["added_tokens"] = [{"content": token, "special": True} for token in special]
    return TokenizerFile(
        name=maker.name,
        path=path,
        sha256=sha256,
        source=msgspec.json.encode(sections).decode(),
        switched_off={},
        repository=None,
        loaded_config={"eos_token": None if maker.eos is None else maker.tokens[maker.eos]},
        maker=partial(MakerReference, maker),
    )


def model_proto(maker: FromSentencePiece) -> Any:
    require("google.protobuf", "sentencepiece", f"The SentencePiece model {maker.name}")
    schema = require("sentencepiece.sentencepiece_model_pb2", "sentencepiece", maker.name)
    return schema.ModelProto.FromString(maker.processor.serialized_model_proto())
