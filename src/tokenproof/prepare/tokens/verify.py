"""`verify` on a folder of `prepare tokens`: its documents against the plain reference."""

from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from tokenproof.base.findings import Finding
from tokenproof.base.splits import is_held_out
from tokenproof.inputs import ambiguities
from tokenproof.inputs.batch import Fragment
from tokenproof.inputs.reader import Reader
from tokenproof.jobs.manifest import checked
from tokenproof.prepare.comparer import Expected
from tokenproof.prepare.recomputing import IDS_OF_A_WORD, recompute
from tokenproof.prepare.tokens.contents import Contents
from tokenproof.prepare.tokens.document_format import DocumentFormat
from tokenproof.prepare.tokens.reference import PlainEncoder
from tokenproof.prepare.tokens.settings import TokenSettings
from tokenproof.prepare.verification import Verification
from tokenproof.tokenizer.characters import first_recent
from tokenproof.tokenizer.cuts import STRETCH_CHARACTERS, stretches_of
from tokenproof.tokenizer.engine import Encoded

# Long documents are cut at other places than in `prepare`, so that a wrong cut shows up.
OTHER_CUTS = 0.9


def verify_tokens(run: Verification) -> list[Finding]:
    folder = run.folder
    settings = checked(folder.path, run.manifest.settings, TokenSettings)
    contents = checked(folder.path, run.manifest.contents, Contents)
    usual = folder.layout.dtype_for(folder.vocabulary_size, run.manifest.tokenizer is None)
    run.check_manifest("width", folder.dtype, settings.dtype or usual.name)
    read = sum(entry.records - entry.rejected - entry.left_out for entry in run.manifest.inputs)
    run.check_manifest("documents read", read, sum(map(len, run.splits.values())))

    if not run.find_inputs("no document was recomputed"):
        return []
    if (tokenizer := run.load(run.dataset.lazy_tokenizer.require)) is None:
        return []
    eot = "none" if settings.eot is None else settings.eot
    stored = DocumentFormat.resolve(tokenizer.file, settings, eot)
    reader = Reader(stored.settings, stored.find_cut, OTHER_CUTS, ambiguities.ALL)
    return recompute(run, _Reference(stored), reader, contents.text_bytes, contents.reference)


@dataclass(frozen=True)
class _Reference:
    document_format: DocumentFormat

    @property
    def name(self) -> str:
        return self.document_format.reference_name

    def __call__(self, texts: list[str], fragment: Fragment, finds_recent: bool) -> Expected:
        val = self.document_format.settings.val
        held_out = np.array([bool(val and is_held_out(text, val)) for text in texts], bool)
        recent = {}
        if finds_recent:
            for number, text in enumerate(texts):
                if (place := first_recent(text)) is not None:
                    before = self._encoded([text[:place]], fragment).ids
                    recent[number] = text[place], len(before) - IDS_OF_A_WORD
        ids, offsets = self._encoded(texts, fragment)
        return Expected(ids, offsets, None, np.arange(len(texts)), held_out, recent)

    def _encoded(self, texts: list[str], fragment: Fragment) -> Encoded:
        stored = self.document_format
        plain = PlainEncoder(stored.file, stored.settings, stored.dropped_prefix)
        if fragment is None and max(map(len, texts), default=0) <= STRETCH_CHARACTERS:
            return Encoded.from_lists(list(map(plain.document_ids, texts)))
        arrays = [self._long_ids(plain, text, fragment) for text in texts]
        return Encoded.from_arrays(arrays) if arrays else Encoded.from_lists([])

    def _long_ids(self, plain: PlainEncoder, text: str, fragment: Fragment) -> NDArray[np.int64]:
        if fragment is None and len(text) <= STRETCH_CHARACTERS:
            return np.array(plain.document_ids(text), np.int64)
        before, after = self.document_format.frame()
        length = int(STRETCH_CHARACTERS * OTHER_CUTS)
        stretches = stretches_of(text, self.document_format.find_cut, length)
        lists = chain(
            [before if fragment in (None, "first") else []],
            (plain.text_ids(stretch, template=False) for stretch in stretches),
            [after if fragment in (None, "last") else []],
        )
        return np.concatenate([np.array(ids, np.int64) for ids in lists])
