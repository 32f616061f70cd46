"""`verify` on a folder of ours: the hashes, the counts, and the documents against their inputs."""

import os
from contextlib import suppress

import msgspec

from tokenproof.checks.hashes import check_hashes
from tokenproof.checks.inputs import (
    artifact_unusable,
    check_named_tokenizer,
    found_inputs,
    inputs_changed,
    source_of,
)
from tokenproof.checks.options import VerifyOptions
from tokenproof.checks.tokens.leaks import held_out_in_train
from tokenproof.checks.tokens.recompute import (
    OTHER_CUTS,
    SAMPLE_CHARACTERS,
    Recomputer,
    recompute,
    version_warning,
)
from tokenproof.checks.tokens.spread import recompute_spread
from tokenproof.core.files import StrPath
from tokenproof.core.report import Error, Finding, Report, Where
from tokenproof.datasets.documents import Documents
from tokenproof.datasets.token_folder import TokenFolder
from tokenproof.datasets.tokens import TokenDataset
from tokenproof.jobs.manifest import FILENAME, InputEntry
from tokenproof.layouts.registry import LAYOUTS
from tokenproof.layouts.stored import StoredTokens
from tokenproof.recipes.tokens.document_format import DocumentFormat
from tokenproof.records import doubts
from tokenproof.records.corpus import Corpus
from tokenproof.records.reader import Reader
from tokenproof.storage.store import is_storage_error


def verify_folder(folder: TokenFolder, options: VerifyOptions) -> Report:
    executor = options.executor
    documents = sum(split.documents for split in folder.contents.splits.values())
    report = check_hashes(folder, documents, executor)
    stored = _open_splits(folder, report)
    if stored is None:
        return report
    # --val splits by a hash of the text, which cannot put one document in both.
    may_leak = report.ok and folder.settings.val is None
    overlaps = held_out_in_train(stored, executor) if may_leak else []
    # A wrong hash says that something changed; only a full pass can say what.
    full = options.full or not report.ok
    report.findings += _count_faults(folder, stored, is_whole=report.ok) + overlaps
    inputs = found_inputs(folder.manifest.inputs, folder.path, report)
    if not inputs:
        check_named_tokenizer(folder, options.tokenizer, report)
    elif document_format := _document_format(folder, options.tokenizer, report):
        executor.require_visible([each.file for each in inputs])
        reader = Reader(document_format.settings, document_format.find_cut, OTHER_CUTS, doubts.ALL)
        fraction = 1 if full else SAMPLE_CHARACTERS / max(1, folder.contents.text_bytes)
        with Corpus(inputs, reader, executor.hash_files) as corpus:
            made_by = folder.contents.made_by
            other_version = None if made_by == document_format.reference_name else made_by
            recomputer = Recomputer(document_format, reader, fraction, other_version)
            _recompute(recomputer, corpus, folder.manifest.inputs, stored, options, report)
    report.findings = [_with_source(finding, folder) for finding in report.findings]
    return report


def _with_source(finding: Finding, folder: TokenFolder) -> Finding:
    """Add the document's input and line to a finding that names a stored document."""
    if finding.where is None or (document := finding.where.record) is None:
        return finding
    for split in folder.contents.splits:
        if any(os.path.basename(finding.where.file or "") == e.name for e in folder.outputs(split)):
            with suppress(Error):  # The report has that damage already.
                documents = Documents(TokenDataset(folder.path, [split], folder), split)
                if document < len(documents) and (
                    source := str(source_of(documents, document, Report()))
                ):
                    message = f"{finding.message} It came from {source}."
                    return msgspec.structs.replace(finding, message=message)
    return finding


def _open_splits(folder: TokenFolder, report: Report) -> dict[str, StoredTokens] | None:
    try:
        return {split: folder.split(split) for split in folder.contents.splits}
    except Error as error:
        report.findings += [error.finding] if report.ok else []
        return None


def _count_faults(
    folder: TokenFolder, stored: dict[str, StoredTokens], is_whole: bool
) -> list[Finding]:
    contents = folder.contents
    facts: dict[str, tuple[object, object]] = {}
    for name, tokens in stored.items():
        facts[f"{name} tokens"] = contents.splits[name].tokens, len(tokens)
        facts[f"{name} documents"] = contents.splits[name].documents, len(tokens.ends or ())
    read = sum(entry.records - entry.rejected for entry in folder.manifest.inputs)
    facts["documents read"] = read, sum(len(tokens.ends or ()) for tokens in stored.values())
    layout, is_bytes = LAYOUTS[folder.settings.layout], folder.manifest.tokenizer is None
    usual = layout.dtype_for(contents.vocabulary_size, is_bytes).name
    facts["width"] = contents.dtype, folder.settings.dtype or usual
    if contents.end_id is not None and is_whole:
        facts["end id"] = contents.end_id, _end_id(folder, stored["train"])
    where = Where(str(folder.path / FILENAME))
    return [
        Finding("count-mismatch", "fault", f"The manifest is wrong about the {what}.", where, *pair)
        for what, pair in facts.items()
        if pair[0] != pair[1]
    ]


def _end_id(folder: TokenFolder, train: StoredTokens) -> int | None:
    """The id that closes the last document or, where delimiters come first, opens the first."""
    place = 0 if LAYOUTS[folder.settings.layout].delimiter_first else len(train) - 1
    return next(iter(train.read(max(0, place), place + 1).tolist()), None)


def _document_format(
    folder: TokenFolder, tokenizer: StrPath | None, report: Report
) -> DocumentFormat | None:
    settings = folder.settings
    try:
        file = folder.tokenizer(tokenizer)
    except Error as error:
        report.findings.append(artifact_unusable(error, was_named=tokenizer is not None))
        return None
    return DocumentFormat.resolve(file, settings, "none" if settings.eot is None else settings.eot)


def _recompute(
    recomputer: Recomputer,
    corpus: Corpus,
    entries: list[InputEntry],
    stored: dict[str, StoredTokens],
    options: VerifyOptions,
    report: Report,
) -> None:
    executor, progress = options.executor, options.progress
    # Under --limit the inputs are read in one run, so every shard does all of this.
    is_spread = executor.is_spread and corpus.reader.options.limit is None

    def changed_inputs(only_own: bool = False) -> list[Finding]:
        if only_own:
            digests = corpus.file_digests(executor.own([entry.bytes or 0 for entry in entries]))
        else:
            digests = {number: digest.sha256 for number, digest in enumerate(corpus.digests())}
        return inputs_changed(
            (entries[n], corpus.inputs[n].name, now) for n, now in digests.items()
        )

    try:
        if is_spread:
            found = recompute_spread(recomputer, corpus, entries, stored, executor, progress)
        else:
            found = recompute(recomputer, corpus, stored, executor, progress)
    except Error as error:
        if is_storage_error(error) or not (changed := changed_inputs()):
            raise
        report.findings += changed
        return
    # A changed input explains every difference, even if it is another shard's to hash.
    changed = changed_inputs(only_own=is_spread and not found.findings)
    report.findings += changed or found.findings + version_warning(recomputer, found)
    report.stats["reference"] = recomputer.document_format.reference_name
    report.stats["documents_recomputed"] = found.documents
    report.stats["tokens_recomputed"] = found.tokens
