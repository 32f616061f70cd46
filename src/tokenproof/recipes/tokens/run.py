"""One run of `prepare tokens`: the fast engine first, and the reference if its proof fails."""

import msgspec

from tokenproof.core.report import Error, Finding, Report, Where
from tokenproof.encoders import fastokens_engine, reference
from tokenproof.encoders.proof import Mismatch
from tokenproof.recipes.tokens.encode import PartEncoder
from tokenproof.recipes.tokens.join import Joiner
from tokenproof.recipes.tokens.scheme import Scheme
from tokenproof.recipes.tokens.settings import Contents
from tokenproof.shards.job import Job
from tokenproof.shards.manifest import Manifest


def run(job: Job, scheme: Scheme, splits: tuple[str, ...], prove: str, overwrite: bool) -> Report:
    def is_proven_enough(old: Manifest) -> bool:
        return prove == "sample" or old.contents.get("prove") == "all"

    if record := job.finished_output(overwrite, is_proven_enough):
        return Report(job.findings, _stats(record, job))

    joiner = _make_and_join(job, scheme, splits, prove)
    if not joiner.counts["train"].documents:
        hint = "Pass a smaller --val, or more documents."
        raise Error("no-documents", "Every document was held out for validation.", hint=hint)
    contents = Contents(
        dtype=scheme.dtype.name,  # type: ignore[arg-type]
        vocabulary_size=scheme.vocabulary.size,
        end_id=scheme.vocabulary.end_id,
        text_bytes=joiner.text_bytes,
        splits=joiner.counts,
        engine=" and ".join(sorted(joiner.engines)),
        prove="all" if joiner.engines <= {reference.NAME, "utf-8"} else prove,
    )
    record = job.publish(msgspec.to_builtins(contents))
    stats = {
        **_stats(record, job),
        "reference": reference.NAME if scheme.file else "utf-8",
        "compared_bytes": joiner.compared_bytes,
        "compared_share": joiner.compared_bytes / joiner.text_bytes if joiner.text_bytes else 1.0,
    }
    return Report(
        job.findings + _remarks(scheme, contents) + joiner.losses.findings(scheme.file), stats
    )


def _make_and_join(job: Job, scheme: Scheme, splits: tuple[str, ...], prove: str) -> Joiner:
    if scheme.file:
        job.corpus.keep_copy_in(job.folder.work)
        joiner = Joiner(scheme, splits, job.folder.stage)
        encoder = PartEncoder(scheme, fastokens_engine.load_fast_engine, prove == "all")
        try:
            job.run(encoder, f"fast engine, {prove} proven by {reference.NAME}", joiner)
            return joiner
        except Mismatch as mismatch:
            job.findings.append(mismatch.finding)
    joiner = Joiner(scheme, splits, job.folder.stage)
    job.run(PartEncoder(scheme, None, False), reference.NAME, joiner)
    return joiner


def _stats(record: Manifest, job: Job) -> dict[str, object]:
    contents = msgspec.convert(record.contents, Contents)
    tokens = sum(split.tokens for split in contents.splits.values())
    return {
        **job.stats(record),
        **record.contents,
        "layout": record.settings["layout"],
        "tokens": tokens,
        "bytes_per_token": contents.text_bytes / tokens if tokens else None,
    }


def _remarks(scheme: Scheme, contents: Contents) -> list[Finding]:
    remarks = []
    if "val" in contents.splits and not contents.splits["val"].documents:
        hint = (
            "Pass a larger --val, or cut plain text into more documents with --documents "
            "or --separator."
        )
        message = "No document was held out, so the validation files are empty."
        remarks.append(Finding("val-empty", "warning", message, hint=hint))
    if scheme.file and scheme.file.switched_off:
        message = (
            f"The tokenizer's stored {' and '.join(scheme.file.switched_off)} was not applied."
        )
        remarks.append(Finding("stored-setting-ignored", "note", message, Where(scheme.file.name)))
    return remarks
