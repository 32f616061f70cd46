"""One run of `prepare tokens`: the fast engine first, and the reference if its proof fails."""

from pathlib import Path
from typing import Any

import msgspec

from tokenproof.core.report import Error, Finding, Report, Where
from tokenproof.encoders import fastokens_engine, reference
from tokenproof.recipes.tokens.encode import PartEncoder
from tokenproof.recipes.tokens.join import Joiner, Totals
from tokenproof.recipes.tokens.scheme import Scheme
from tokenproof.recipes.tokens.settings import Contents
from tokenproof.shards.direct import InSets
from tokenproof.shards.job import Job
from tokenproof.shards.manifest import Manifest
from tokenproof.shards.pieces import InPieces
from tokenproof.shards.way import Way


def run(job: Job, scheme: Scheme, splits: tuple[str, ...], prove: str) -> Report:
    joiner = Joiner(scheme, splits)
    own_stats: dict[str, object] = {}

    def make() -> dict[str, Any]:
        totals = Totals.of(job.run(*_ways(job, joiner, prove)))
        job.require_documents()
        contents = _contents(totals, scheme, splits, prove)
        if scheme.settings.part_size and "val" in splits and not totals.counts("val").documents:
            job.add_outputs(lambda stage: joiner.writer("val", stage, 0).finish())
        job.findings += _remarks(scheme, contents) + totals.losses.findings(scheme.file)
        compared = totals.sums["compared"]
        own_stats.update(
            reference=reference.NAME if scheme.file else "utf-8",
            compared_bytes=compared,
            compared_share=compared / contents.text_bytes if contents.text_bytes else 1.0,
        )
        return dict(msgspec.to_builtins(contents))

    record = job.complete(make, lambda old: prove == "sample" or old.contents.get("prove") == "all")
    return Report(job.findings, _stats(record, job) | own_stats) if record else job.share_report()


def _ways(job: Job, joiner: Joiner, prove: str) -> list[Way]:
    scheme, encoders = joiner.scheme, {}
    if scheme.file:
        work = job.folder.work
        job.corpus.keep_copy_in(work if isinstance(work, Path) else None)
        fast = PartEncoder(scheme, fastokens_engine.load_fast_engine, prove == "all")
        encoders[f"fast engine, {prove} proven by {reference.NAME}"] = fast
    encoders[reference.NAME] = PartEncoder(scheme, None, False)
    if size := scheme.settings.part_size:
        return [InSets(job.corpus, *named, joiner, size) for named in encoders.items()]
    return [InPieces(job.corpus, *named, joiner) for named in encoders.items()]


def _contents(totals: Totals, scheme: Scheme, splits: tuple[str, ...], prove: str) -> Contents:
    if not totals.counts("train").documents:
        hint = "Pass a smaller --val, or more documents."
        raise Error("no-documents", "Every document was held out for validation.", hint=hint)
    return Contents(
        dtype=scheme.dtype.name,  # type: ignore[arg-type]
        vocabulary_size=scheme.vocabulary.size,
        end_id=scheme.vocabulary.end_id,
        text_bytes=totals.sums["text_bytes"],
        splits={split: totals.counts(split) for split in splits},
        engine=str(totals.facts()["engine"]),
        prove="all" if totals.engines <= {reference.NAME, "utf-8"} else prove,
    )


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
