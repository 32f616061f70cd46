"""`verify` on a folder of `prepare chat`: its sequences against the plain rule."""

from dataclasses import dataclass

import numpy as np

from tokenproof.base.findings import Finding
from tokenproof.inputs import ambiguities
from tokenproof.inputs.batch import Fragment
from tokenproof.jobs.manifest import checked
from tokenproof.prepare.chat.chat_format import ChatFormat
from tokenproof.prepare.chat.checkpoint import checkpoint_faults
from tokenproof.prepare.chat.contents import ChatContents
from tokenproof.prepare.chat.encode import ChatEncoder, Prepared
from tokenproof.prepare.chat.recipe import ChatReader
from tokenproof.prepare.chat.reference import rows_of
from tokenproof.prepare.chat.rendering import Method
from tokenproof.prepare.chat.settings import ChatSettings
from tokenproof.prepare.comparer import Expected
from tokenproof.prepare.recomputing import IDS_OF_A_WORD, recompute
from tokenproof.prepare.verification import Verification
from tokenproof.tokenizer.characters import first_recent

# A token has about four characters, and the plain rule encodes a conversation about four times.
_CHARACTERS_FOR_A_TOKEN = 16


def verify_chat(run: Verification) -> list[Finding]:
    settings = checked(run.folder.path, run.manifest.settings, ChatSettings)
    contents = checked(run.folder.path, run.manifest.contents, ChatContents)
    run.findings += checkpoint_faults(settings, run.dataset.lazy_tokenizer.path)
    if not run.find_inputs("no document was recomputed"):
        return []
    if (tokenizer := run.load(run.dataset.lazy_tokenizer.require)) is None:
        return []
    assert tokenizer.file
    method: Method = "plain" if run.recomputes_all else "sample"
    reference = _ChatReference(ChatEncoder(ChatFormat(tokenizer.file, settings), method))
    characters = _CHARACTERS_FOR_A_TOKEN * sum(each.tokens for each in contents.splits.values())
    reader = ChatReader(settings, settled=ambiguities.ALL)
    return recompute(run, reference, reader, characters, contents.reference)


@dataclass(frozen=True)
class _ChatReference:
    encode: ChatEncoder

    @property
    def name(self) -> str:
        return self.encode.chat_format.tokenizer.library

    def __call__(self, texts: list[str], fragment: Fragment, finds_recent: bool) -> Expected:
        sequences, owners, held_out = [], [], []
        for place, outcome in enumerate(self.encode(texts)):
            if isinstance(outcome, Prepared):  # A bad record has no sequences.
                sequences += outcome.sequences
                owners += [place] * len(outcome.sequences)
                held_out += [outcome.rendered.is_held_out] * len(outcome.sequences)
        recent = {}
        if finds_recent:
            for number, sequence in enumerate(sequences):
                if (start := first_recent(sequence.text)) is not None:
                    before = self.encode.chat_format.tokenizer.encode(sequence.text[:start])
                    recent[number] = sequence.text[start], len(before) - IDS_OF_A_WORD
        rows = rows_of(sequences)
        facts = np.array(owners, np.int64), np.array(held_out, bool)
        return Expected(rows.ids, rows.offsets, rows.mask, *facts, recent)
