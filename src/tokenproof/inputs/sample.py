"""The first documents of a user's corpus, for a check to run on."""

import msgspec

from tokenproof.base.arguments import idle_flag
from tokenproof.base.findings import Finding
from tokenproof.base.hints import Hint
from tokenproof.base.wording import count
from tokenproof.inputs import ambiguities
from tokenproof.inputs.corpus import Corpus
from tokenproof.inputs.discovery import Discovery
from tokenproof.inputs.folders import every_file
from tokenproof.inputs.input import Inputs
from tokenproof.inputs.ledger import Ledger
from tokenproof.inputs.options import ReadOptions, cut_between_characters
from tokenproof.inputs.reader import Reader

_MOST_CHARACTERS = 5_000_000


def read_documents(
    inputs: Inputs | None, options: ReadOptions, default_limit: int
) -> tuple[list[str], list[Finding]]:
    """Without a limit of the user's own, reading also stops after a few megabytes."""
    if inputs is None:
        given = [
            f.name for f in msgspec.structs.fields(options) if getattr(options, f.name) != f.default
        ]
        return [], [
            idle_flag(f"--{name.replace('_', '-')}", Hint("it is for {--text}")) for name in given
        ]
    discovery = Discovery()
    discovery.add(inputs, "train")
    choice = every_file(discovery)
    limit, room = options.limit or default_limit, None if options.limit else _MOST_CHARACTERS
    # Read one more document, to see whether the corpus goes on.
    options = msgspec.structs.replace(options, limit=limit + 1)

    # Any text will do as a sample, however it is cut into documents.
    settled = frozenset({ambiguities.SEPARATOR_UNUSED, ambiguities.STREAM_CUT})
    reader = Reader(options, cut_between_characters, settled=settled)
    reader.missing_flags = ("--on-error", "--include")
    ledger = Ledger(choice.inputs, reader)
    documents: list[list[str]] = []
    size, is_cut = 0, False
    with Corpus(choice.inputs, reader) as corpus:
        chunks = corpus.read(ledger)
        for text, fragment in ((text, each.fragment) for each in chunks for text in each.records):
            is_new = fragment in (None, "first")
            is_cut = (is_new and len(documents) == limit) or bool(room and size >= room)
            if is_cut:
                break
            if is_new:
                documents.append([])
            documents[-1].append(text)
            size += len(text)
    if not is_cut:
        ledger.require_documents()
    findings = choice.findings + ledger.findings()
    if is_cut and room:
        message = f"Only the start of the text was used: {count(len(documents), 'document')}."
        findings.append(
            Finding("text-limited", "note", message, hint=Hint("Pass {--limit} for more."))
        )
    return ["".join(fragments) for fragments in documents], findings
