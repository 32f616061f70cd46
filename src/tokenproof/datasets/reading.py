"""How a dataset's ids are to be understood: their vocabulary, delimiter and documents."""

import re
from dataclasses import dataclass

import numpy as np

from tokenproof.core.files import StrPath
from tokenproof.core.report import Error, Finding, Report
from tokenproof.datasets.delimiters import Delimiter, evident_delimiter
from tokenproof.datasets.prepared import PreparedFolder
from tokenproof.encoders.opening import find_tokenizer
from tokenproof.encoders.reference import Reference, load_reference
from tokenproof.encoders.tokenizer_file import TokenizerFile
from tokenproof.encoders.vocabulary import (
    BYTE_DELIMITER,
    added_tokens,
    byte_vocabulary,
    literal_id,
    tokenizer_vocabulary,
)
from tokenproof.layouts.stored import StoredTokens

# A script that looks up a token which is not there gets the unknown one.
_NO_DELIMITER = re.compile(r"(?i)\W*(unk|unknown|pad|padding|mask)(_token)?\W*")


@dataclass(frozen=True)
class Reading:
    """What the user told us. `size` is None if no tokenizer was named."""

    size: int | None = None
    tokenizer: Reference | None = None
    # Ids that may part documents, the likeliest first. None: unknown. Empty: there are none.
    delimiters: tuple[int, ...] | None = None

    @classmethod
    def of(cls, tokenizer: StrPath | TokenizerFile | None, eot: str | int | None) -> "Reading":
        if tokenizer is None:
            if eot is None or eot == "none":
                return cls(delimiters=None if eot is None else ())
            if (token := literal_id(eot)) is None or token < 0:
                hint = "Pass --tokenizer too, or give --eot as an id."
                raise Error("bad-end-token", f"{eot!r} is not an id.", hint=hint)
            return cls(delimiters=(token,))
        if tokenizer == "bytes":
            end = byte_vocabulary(eot).end_id
            return cls(256, None, () if end is None else (end,))
        file = tokenizer if isinstance(tokenizer, TokenizerFile) else find_tokenizer(tokenizer)
        reference = load_reference(file, False)
        try:
            vocabulary = tokenizer_vocabulary(file, reference, eot)
        except Error as error:
            if error.finding.code != "no-end-token":
                raise
            vocabulary = tokenizer_vocabulary(file, reference, "none")
        # Tools differ on which special token they use, so most of them may be the delimiter.
        special = [] if eot is not None else added_tokens(file, special_only=True)
        special = [token for token in special if not _NO_DELIMITER.fullmatch(token)]
        ids = [vocabulary.end_id, *map(reference.token_to_id, special)]
        found = () if eot == "none" else tuple(token for token in ids if token is not None)
        return cls(vocabulary.size, reference, found or (None if eot is None else ()))

    def delimiter(self, stored: StoredTokens) -> Delimiter | None:
        if self.delimiters == ():
            return None
        evident = evident_delimiter(stored)
        if self.delimiters is None:
            return None if evident is None else Delimiter.placed(evident, stored)
        last, first = stored.read(max(0, len(stored) - 1), len(stored)), stored.read(0, 1)
        seen = [evident, *last.tolist()]
        if not any(self.delimiters[0] in ids for _, ids in stored.slices()):
            seen += first.tolist()
        token = next(
            (t for t in seen if t is not None and t in self.delimiters), self.delimiters[0]
        )
        return Delimiter.placed(token, stored)

    def text(self, ids: np.ndarray) -> str | None:
        """None if there is nothing to decode them with."""
        size = 256 if self.size is None and ids.dtype.itemsize == 1 else self.size
        if size is None or ids.min(initial=0) < 0 or ids.max(initial=0) >= size:
            return None
        if self.tokenizer:
            return self.tokenizer.decode(ids.tolist())
        return bytes(ids[ids != BYTE_DELIMITER].tolist()).decode(errors="replace")


def reading_of(folder: PreparedFolder, tokenizer: StrPath | None, report: Report) -> Reading:
    """With the folder's own tokenizer, or with a note if that is not to be had."""
    try:
        return Reading.of(folder.tokenizer(tokenizer) or "bytes", "none")
    except Error as error:
        if tokenizer is not None:
            raise
        message = f"The ids were not decoded. {error.finding.message}"
        hint = "Pass --tokenizer with a copy of the one that made them."
        report.findings.append(Finding("not-decoded", "note", message, hint=hint))
        return Reading()
