"""`verify` on a folder of ours: the hashes, the counts, and the documents against their inputs."""

import os
from pathlib import Path

import msgspec

from tokenproof.checks.overlap import overlap
from tokenproof.checks.recompute import OTHER_CUTS, SAMPLE_CHARACTERS, Recomputation
from tokenproof.core.files import StrPath
from tokenproof.core.progress import OnProgress
from tokenproof.core.report import Error, Finding, Report, Where
from tokenproof.core.wording import count
from tokenproof.encoders import reference
from tokenproof.layouts.registry import LAYOUTS
from tokenproof.layouts.stored import StoredTokens
from tokenproof.recipes.tokens.folder import TokenFolder
from tokenproof.recipes.tokens.scheme import Scheme
from tokenproof.records.corpus import Corpus
from tokenproof.records.sources import Source, file_source
from tokenproof.shards.freshness import damaged_outputs
from tokenproof.shards.manifest import FILENAME, InputEntry


def verify_folder(
    folder: TokenFolder,
    full: bool,
    tokenizer: StrPath | None,
    workers: int,
    progress: OnProgress | None,
) -> Report:
    splits = folder.contents.splits
    report = Report(
        damaged_outputs(folder.path, folder.manifest),
        {
            "layout": folder.settings.layout,
            "dtype": folder.contents.dtype,
            "documents": sum(split.documents for split in splits.values()),
            "tokens": sum(split.tokens for split in splits.values()),
            "files_hashed": len(folder.manifest.outputs),
            "reference": None,
            "documents_recomputed": 0,
            "tokens_recomputed": 0,
        },
    )
    stored = _open_splits(folder, report)
    if stored is None:
        return report
    if report.ok and "val" in stored and folder.settings.val is None:
        overlaps = overlap(stored["train"], stored["val"], "val")
    else:
        overlaps = []
    # A wrong hash says that something changed; only a full pass can say what.
    full = full or not report.ok
    report.findings += _count_faults(folder, stored) + overlaps
    if (sources := _find_inputs(folder, report)) and (scheme := _scheme(folder, tokenizer, report)):
        with Corpus(sources, scheme.settings, scheme.find_cut, OTHER_CUTS) as corpus:
            share = 1 if full else SAMPLE_CHARACTERS / max(1, folder.contents.text_bytes)
            _recompute(
                Recomputation(scheme, corpus, stored), folder, share, workers, progress, report
            )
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
    paths = [_locate(entry, folder.path) for entry in entries]
    gone = [entry for entry, path in zip(entries, paths, strict=True) if path is None]
    if not gone:
        return [file_source(p, entry.split) for entry, p in zip(entries, paths, strict=True) if p]
    cause = "is gone" if gone[0].path else "was a stream"
    others = f" (as with {count(len(gone) - 1, 'other')})" if len(gone) > 1 else ""
    message = f"This input {cause}{others}, so no document was recomputed. The rest was checked."
    report.findings.append(
        Finding("inputs-missing", "warning", message, Where(gone[0].path or gone[0].name))
    )
    return []


def _locate(entry: InputEntry, folder: Path) -> Path | None:
    """Beside the folder as it was then, if both have moved; else at its old path."""
    if entry.path is None or entry.relative_path is None:
        return None
    places = (os.path.normpath(folder.resolve() / entry.relative_path), entry.path)
    found = [Path(place) for place in places if os.path.isfile(place)]
    return next(
        (path for path in found if path.stat().st_size == entry.bytes), next(iter(found), None)
    )


def _scheme(folder: TokenFolder, tokenizer: StrPath | None, report: Report) -> Scheme | None:
    settings = folder.settings
    try:
        file = folder.tokenizer(tokenizer)
    except Error as error:
        is_wrong = error.finding.code == "tokenizer-differs"
        if tokenizer is not None and not is_wrong:
            raise
        finding = msgspec.structs.replace(
            error.finding,
            severity="fault" if is_wrong else "warning",
            message=f"{error.finding.message} No document was recomputed.",
            hint="Pass --tokenizer with a copy of the one that made the data.",
        )
        report.findings.append(finding)
        return None
    return Scheme.resolve(file, settings, "none" if settings.eot is None else settings.eot)


def _recompute(
    recomputation: Recomputation,
    folder: TokenFolder,
    share: float,
    workers: int,
    progress: OnProgress | None,
    report: Report,
) -> None:
    corpus = recomputation.corpus
    try:
        differences = recomputation.run(share, workers, progress)
    except Error as error:
        if not (changed := _changed_inputs(folder, corpus)):
            raise error from None
        report.findings += changed
        return
    report.findings += _changed_inputs(folder, corpus) + differences
    report.stats["reference"] = reference.NAME if recomputation.scheme.file else "utf-8"
    report.stats["documents_recomputed"] = recomputation.documents_compared
    report.stats["tokens_recomputed"] = recomputation.tokens_compared


def _changed_inputs(folder: TokenFolder, corpus: Corpus) -> list[Finding]:
    return [
        Finding(
            "input-changed",
            "fault",
            "This input has changed since the data was prepared.",
            Where(source.name),
            entry.sha256,
            digest.sha256,
            "Prepare the data again with --overwrite, or restore the input.",
        )
        for entry, source, digest in zip(
            folder.manifest.inputs, corpus.sources, corpus.digests(), strict=True
        )
        if entry.sha256 != digest.sha256
    ]
