"""The first documents of a user's corpus, for a check to run on."""

from contextlib import closing

import msgspec

from tokenproof.core.report import Finding
from tokenproof.core.wording import count
from tokenproof.encoders.cuts import cut_between_characters
from tokenproof.records.batch import Tally
from tokenproof.records.corpus import Corpus
from tokenproof.records.discovery import Discovery
from tokenproof.records.ledger import Ledger
from tokenproof.records.options import ReadOptions
from tokenproof.records.parts import Part
from tokenproof.records.sources import Inputs
from tokenproof.shards.executor import Executor
from tokenproof.shards.scan import scan

_MOST_CHARACTERS = 5_000_000


def read_documents(
    inputs: Inputs, options: ReadOptions, default_limit: int
) -> tuple[list[str], list[Finding]]:
    """Without a limit of the user's own, reading also stops after a few megabytes."""
    discovery = Discovery()
    discovery.add(inputs, "train")
    limit, room = options.limit or default_limit, None if options.limit else _MOST_CHARACTERS
    # One more shows whether the corpus goes on.
    options = msgspec.structs.replace(options, limit=limit + 1)

    def parse(_: str, part: Part) -> tuple[list[Tally], list[str]]:
        texts, tallies = part.parse(options)
        return tallies, texts

    ledger = Ledger(discovery.sources, options.on_error)
    documents: list[list[str]] = []
    size, is_cut = 0, False
    with (
        Corpus(discovery.sources, options, cut_between_characters) as corpus,
        closing(scan(corpus, parse, ledger, Executor(workers=1))) as parts,
    ):
        for text, fragment in ((text, part.fragment) for part in parts for text in part.value):
            is_new = fragment in (None, "first")
            if is_cut := (is_new and len(documents) == limit) or bool(room and size >= room):
                break
            documents += [[]] * is_new
            documents[-1].append(text)
            size += len(text)
    if not is_cut:
        ledger.require_documents("train")
    findings = discovery.findings() + ledger.findings()
    if is_cut and room:
        message = f"Only the start of the text was used: {count(len(documents), 'document')}."
        findings.append(Finding("text-limited", "note", message, hint="Pass --limit for more."))
    return ["".join(fragments) for fragments in documents], findings
