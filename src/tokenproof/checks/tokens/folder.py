"""`verify` on a folder of ours: the hashes, the counts, and the documents against their inputs."""

from functools import partial

from tokenproof.checks.inputs import artifact_unusable, inputs_changed, inputs_missing, locate
from tokenproof.checks.tokens.overlap import overlap
from tokenproof.checks.tokens.recompute import OTHER_CUTS, SAMPLE_CHARACTERS, recompute
from tokenproof.checks.tokens.spread import recompute_spread
from tokenproof.core.files import StrPath
from tokenproof.core.progress import OnProgress
from tokenproof.core.report import Error, Finding, Report, Where
from tokenproof.encoders import reference
from tokenproof.layouts.registry import LAYOUTS
from tokenproof.layouts.stored import StoredTokens
from tokenproof.recipes.tokens.folder import TokenFolder
from tokenproof.recipes.tokens.scheme import Scheme
from tokenproof.records.corpus import Corpus
from tokenproof.records.sources import Source, file_source
from tokenproof.shards.executor import Executor
from tokenproof.shards.freshness import damaged_outputs
from tokenproof.shards.manifest import FILENAME, InputEntry


def verify_folder(
    folder: TokenFolder,
    full: bool,
    tokenizer: StrPath | None,
    executor: Executor,
    progress: OnProgress | None,
) -> Report:
    outputs = executor.own_of(folder.manifest.outputs)
    splits = folder.contents.splits
    report = Report(
        damaged_outputs(folder.path, outputs, executor),
        {
            "layout": folder.settings.layout,
            "dtype": folder.contents.dtype,
            "documents": sum(split.documents for split in splits.values()),
            "tokens": sum(split.tokens for split in splits.values()),
            "files_hashed": len(outputs),
            "reference": None,
            "documents_recomputed": 0,
            "tokens_recomputed": 0,
        },
    )
    stored = _open_splits(folder, report)
    if stored is None:
        return report
    is_first_share = executor.share is None or executor.share.number == 0
    if report.ok and "val" in stored and folder.settings.val is None and is_first_share:
        overlaps = executor.call(partial(overlap, stored["train"], stored["val"], "val"))
    else:
        overlaps = []
    # A wrong hash says that something changed; only a full pass can say what.
    full = full or not report.ok
    report.findings += _count_faults(folder, stored) + overlaps
    if (sources := _find_inputs(folder, report)) and (scheme := _scheme(folder, tokenizer, report)):
        executor.require_visible([source.file for source in sources])
        share = 1 if full else SAMPLE_CHARACTERS / max(1, folder.contents.text_bytes)
        with Corpus(
            sources, scheme.settings, scheme.find_cut, OTHER_CUTS, executor.hash_files
        ) as corpus:
            _recompute(folder, scheme, corpus, stored, share, executor, progress, report)
    return report


def _open_splits(folder: TokenFolder, report: Report) -> dict[str, StoredTokens] | None:
    try:
        return {split: folder.split(split) for split in folder.contents.splits}
    except Error as error:
        report.findings += [error.finding] if report.ok else []
        return None


def _count_faults(folder: TokenFolder, stored: dict[str, StoredTokens]) -> list[Finding]:
    contents = folder.contents
    facts: dict[str, tuple[object, object]] = {}
    for name, tokens in stored.items():
        facts[f"{name} tokens"] = contents.splits[name].tokens, len(tokens)
        facts[f"{name} documents"] = contents.splits[name].documents, len(tokens.ends or ())
    read = sum(entry.records - entry.rejected for entry in folder.manifest.inputs)
    facts["documents read"] = read, sum(len(tokens.ends or ()) for tokens in stored.values())
    layout, is_bytes = LAYOUTS[folder.settings.layout], folder.manifest.tokenizer is None
    facts["width"] = contents.dtype, layout.dtype_for(contents.vocabulary_size, is_bytes).name
    where = Where(str(folder.path / FILENAME))
    return [
        Finding("count-mismatch", "fault", f"The manifest is wrong about the {what}.", where, *pair)
        for what, pair in facts.items()
        if pair[0] != pair[1]
    ]


def _find_inputs(folder: TokenFolder, report: Report) -> list[Source]:
    """All of them or none: a document's place depends on every input before it."""
    entries = folder.manifest.inputs
    paths = locate(entries, folder.path)
    gone = [entry for entry, path in zip(entries, paths, strict=True) if path is None]
    if not gone:
        return [file_source(p, entry.split) for entry, p in zip(entries, paths, strict=True) if p]
    report.findings.append(inputs_missing(gone, "no document was recomputed"))
    return []


def _scheme(folder: TokenFolder, tokenizer: StrPath | None, report: Report) -> Scheme | None:
    settings = folder.settings
    try:
        file = folder.tokenizer(tokenizer)
    except Error as error:
        report.findings.append(artifact_unusable(error, was_named=tokenizer is not None))
        return None
    return Scheme.resolve(file, settings, "none" if settings.eot is None else settings.eot)


def _recompute(
    folder: TokenFolder,
    scheme: Scheme,
    corpus: Corpus,
    stored: dict[str, StoredTokens],
    share: float,
    executor: Executor,
    progress: OnProgress | None,
    report: Report,
) -> None:
    entries = folder.manifest.inputs
    # Under --limit the inputs are read in one run, so every share does all of this.
    is_spread = executor.is_spread and scheme.settings.limit is None
    if is_spread:
        corpus.hash_only(executor.own([entry.bytes or 0 for entry in entries]))
    try:
        if is_spread:
            found = recompute_spread(scheme, corpus, entries, stored, share, executor, progress)
        else:
            found = recompute(scheme, corpus, stored, share, executor, progress)
    except Error as error:
        if error.finding.code.startswith("storage-") or not (
            changed := _changed_inputs(entries, corpus, is_spread)
        ):
            raise error from None
        report.findings += changed
        return
    report.findings += _changed_inputs(entries, corpus, is_spread) + found.findings
    report.stats["reference"] = reference.NAME if scheme.file else "utf-8"
    report.stats["documents_recomputed"] = found.documents
    report.stats["tokens_recomputed"] = found.tokens


def _changed_inputs(entries: list[InputEntry], corpus: Corpus, is_spread: bool) -> list[Finding]:
    digests = (
        corpus.file_digests() if is_spread else dict(enumerate(d.sha256 for d in corpus.digests()))
    )
    return inputs_changed((entries[n], corpus.sources[n].name, now) for n, now in digests.items())
