"""BLT's byte tokenizer."""

from collections.abc import Iterable
from typing import Any

from tokenproof.base.arguments import bad_argument
from tokenproof.base.extras import require
from tokenproof.base.files import StrPath
from tokenproof.base.findings import Error, Where
from tokenproof.compat.blt.strict import Strict
from tokenproof.prepare.entropy.tokens import BOS, BPE_DELIMITER, EOS, FIRST_BYTE
from tokenproof.tokenizer.spelling import sentencepiece_bytes


class BltTokenizer:
    """`bpe_tokenizer_path` is opened only with `bpe_delim`."""

    boe_id, bos_id, eos_id, bpe_id, pad_id = 0, BOS, EOS, BPE_DELIMITER, -1

    def __init__(
        self,
        *,
        vocab_size_unit_1: int = 256,
        bpe_delim: bool = False,
        bpe_tokenizer_path: StrPath | None = None,
        add_bos: bool = True,
        add_eos: bool = True,
    ) -> None:
        self.n_words, self.add_bos, self.add_eos = vocab_size_unit_1 + FIRST_BYTE, add_bos, add_eos
        self._splitter = None
        if bpe_delim:
            processor = require("sentencepiece", "entropy", "bpe_delim").SentencePieceProcessor
            try:
                self._splitter = processor(model_file=str(bpe_tokenizer_path))
            except (OSError, RuntimeError):
                cause, where = "This is not a SentencePiece model.", Where(str(bpe_tokenizer_path))
                raise Error("bad-tokenizer", cause, where, "Check bpe_tokenizer_path.") from None

    def get_vocab_size(self) -> int:
        return self.n_words

    def encode(
        self, text: str, add_bos: bool | None = None, add_eos: bool | None = None
    ) -> list[int]:
        data = text.encode(errors="ignore")
        if self._splitter is None:
            ids = [byte + FIRST_BYTE for byte in data]
        else:
            pieces = _pieces(self._splitter, data.decode())
            ids = [t for piece in pieces for t in (BPE_DELIMITER, *(b + FIRST_BYTE for b in piece))]
        add_bos = self.add_bos if add_bos is None else add_bos
        add_eos = self.add_eos if add_eos is None else add_eos
        if add_bos:
            ids.insert(0, BOS)
        return [*ids, EOS] if add_eos else ids

    def decode(self, tokens: Iterable[int], cut_at_eos: bool = False) -> str:
        ids = list(map(int, tokens))
        ids = ids[: ids.index(EOS)] if cut_at_eos and EOS in ids else ids
        data = bytes(token - FIRST_BYTE for token in ids if token >= FIRST_BYTE)
        return data.decode(errors="ignore")


class TokenizerArgs(Strict):
    name: str = "bytes"
    init_kwargs: dict[str, Any] | None = None

    def build(self) -> BltTokenizer:
        if self.name not in ("blt", "bytes"):
            raise bad_argument(
                f"The tokenizer {self.name!r} gives no bytes to patch.", "Use name='blt'."
            )
        try:
            return BltTokenizer(**self.init_kwargs or {})
        except TypeError as error:
            raise bad_argument(f"init_kwargs does not fit: {error}.") from None


def _pieces(splitter: Any, text: str) -> list[bytes]:
    """SentencePiece adds a space in front; the text's own leading spaces become one piece."""
    pieces = splitter.encode(text, out_type=str)
    first = next((n for n, piece in enumerate(pieces) if piece.strip("▁")), len(pieces))
    pieces = [piece.lstrip("▁") for piece in pieces[first : first + 1]] + pieces[first + 1 :]
    spaces = len(text) - len(text.lstrip(" "))
    leading = [b" " * spaces] if spaces else []
    return leading + list(map(sentencepiece_bytes, pieces))
