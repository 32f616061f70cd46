"""The life of a job that turns documents into a folder, whatever the recipe."""

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal, TypeAlias

from tokenproof.core.progress import OnProgress
from tokenproof.core.report import Error, Finding, Mismatch, Report, Where
from tokenproof.core.version import __version__
from tokenproof.records.corpus import Corpus
from tokenproof.records.ledger import Ledger
from tokenproof.shards.bucket_folder import BucketFolder
from tokenproof.shards.disk_folder import DiskFolder
from tokenproof.shards.executor import Executor, Share
from tokenproof.shards.freshness import (
    changed_inputs,
    changed_settings,
    damaged_outputs,
    has_same_files,
)
from tokenproof.shards.manifest import (
    REJECTED,
    Artifact,
    Manifest,
    OutputEntry,
    input_entry,
    places_of,
)
from tokenproof.shards.scan import Handled, accounted
from tokenproof.shards.shares import Shares
from tokenproof.shards.staging import WORK, Staged, Staging
from tokenproof.shards.way import Facts, Made, Way, short_digest
from tokenproof.storage.paths import AnyPath, write_whole

Folder: TypeAlias = DiskFolder | BucketFolder


def output_folder(path: AnyPath, will_write: Callable[[str], bool], share: Share | None) -> Folder:
    if isinstance(path, Path):
        return DiskFolder(path, will_write, share)
    return BucketFolder(path, will_write, share)


class _NotOursToFinish(Exception):
    """Other shares are still missing, or one of them has finished the job."""


@dataclass
class Job:
    """Use it inside the open `folder`: call `complete` with a function that calls `run`."""

    recipe: str
    settings: dict[str, Any]
    artifact: Artifact | None
    corpus: Corpus
    folder: Folder
    executor: Executor
    overwrite: bool
    progress: OnProgress | None
    artifact_kind: Literal["tokenizer", "model"] = "tokenizer"
    findings: list[Finding] = field(default_factory=list)
    pieces: int = 0
    reused_pieces: int = 0
    is_up_to_date: bool = False
    waiting_for: list[int] = field(default_factory=list)

    def complete(
        self, make: Callable[[], dict[str, Any]], wanted: Callable[[Manifest], bool] = bool
    ) -> Manifest | None:
        """The manifest, or None if this share is done and others are not.

        `make` returns the manifest's contents. It is not called if the folder holds this very
        job's output, and that is still `wanted`.
        """
        if self.executor.share:
            self.corpus.require_files("--shard")
        try:
            return self._finished_output(wanted) or self._publish(make())
        except (_NotOursToFinish, Error, OSError) as failure:
            # A twin that finishes first takes away the pieces, which is then no failure.
            is_final = isinstance(failure, Error) and failure.finding.code.startswith("storage-")
            record = None if is_final else self.folder.new_manifest()
            if record and not self._changes(record) and has_same_files(record, self.corpus):
                return self._up_to_date(record)
            if isinstance(failure, _NotOursToFinish) and self.waiting_for:
                return None
            raise (
                self._overtaken() if isinstance(failure, _NotOursToFinish) else failure
            ) from None

    def run(self, *ways: Way) -> list[Facts]:
        """Each way after the first is for when the one before it fails its proof."""
        identity = [__version__, self.recipe, self.settings, self.artifact and self.artifact.sha256]
        self.workspace = self.folder.workspace_for(short_digest(identity), self.overwrite)
        self._require_visible()
        if share := self.executor.share:
            return self._run_share(
                Shares(ways, self.corpus, self.executor, self.workspace, self.progress, share)
            )
        for way in ways:
            steps = range(len(way.sizes))
            try:
                with closing(way.results(steps, self.executor, self.workspace)) as results:
                    return self._finish(way, results, self.progress)
            except Mismatch as mismatch:
                self.findings.append(mismatch.finding)
        raise AssertionError("The last way needs no proof.")

    def require_documents(self) -> None:
        for split in dict.fromkeys(source.split for source in self.corpus.sources):
            self.ledger.require_documents(split)

    def add_outputs(self, write: Callable[[Staging], object]) -> None:
        with Staging(self.workspace) as staging:
            write(staging)
            self._outputs += staging.finish()

    def stats(self, record: Manifest) -> dict[str, Any]:
        """The figures that every recipe's report has."""
        artifact = record.tokenizer or record.model
        counts = ("records", "documents", "rejected", "repaired")
        return {
            **self._run_stats(),
            "files": [entry.name for entry in record.outputs],
            self.artifact_kind: artifact.name if artifact else "bytes",
            "commit": artifact and artifact.commit,
            **{name: sum(getattr(entry, name) for entry in record.inputs) for name in counts},
        }

    def share_report(self) -> Report:
        return Report(self.findings, self._run_stats())

    def _run_stats(self) -> dict[str, Any]:
        share = self.executor.share
        return {
            "output": str(self.folder.path),
            "up_to_date": self.is_up_to_date,
            "pieces": self.pieces,
            "reused_pieces": self.reused_pieces,
            **({"shard": str(share), "waiting_for": self.waiting_for} if share else {}),
        }

    def _finished_output(self, wanted: Callable[[Manifest], bool]) -> Manifest | None:
        """Raises if going on would replace something else, unless `overwrite` allows that."""
        try:
            old = self.folder.manifest()
        except Error as error:
            if not self.overwrite or error.finding.code.startswith("storage-"):
                raise
            return None
        if not self.overwrite:
            self.folder.require_no_foreign_files()
        # Comparing a pipe uses it up, so that is done only when no run could follow.
        if old is None or (self.overwrite and not self.corpus.is_repeatable):
            return None
        if not (changes := self._changes(old)):
            damage = damaged_outputs(self.folder.path, old.outputs, self.executor)
            must_redo = bool(damage) or not wanted(old)
            if must_redo and not self.corpus.is_repeatable:
                changes = ["it has to be made again, and a stream cannot be compared first"]
            elif not (changes := changed_inputs(old, self.corpus)) and not must_redo:
                return self._up_to_date(old)
            self.findings += [_rebuilt(finding) for finding in damage]
        if changes and not self.overwrite:
            raise Error(
                "output-differs",
                f"The folder holds the output of another job: {'; '.join(changes)}.",
                Where(str(self.folder.path)),
                "Pass --overwrite to replace it, or choose another folder.",
            )
        return None

    def _changes(self, old: Manifest) -> list[str]:
        if old.recipe != self.recipe:
            return [f"it was made by `prepare {old.recipe}`"]
        return changed_settings(old, self.settings, self.artifact)

    def _up_to_date(self, record: Manifest) -> Manifest:
        self.folder.mark_whole()
        self.is_up_to_date, self.waiting_for = True, []
        message = "The output is whole and matches these inputs and settings; nothing was done."
        self.findings.append(Finding("up-to-date", "note", message, Where(str(self.folder.path))))
        return record

    def _overtaken(self) -> Error:
        cause = "Another job was finished in this folder meanwhile."
        return Error("output-busy", cause, Where(str(self.folder.path)), "Choose another folder.")

    def _require_visible(self) -> None:
        if self.executor.cluster:
            probe = self.workspace.output / WORK / f"{self.workspace.job}.probe"
            write_whole(probe, [b"Can every node see this?"])
            files = [source.file for source in self.corpus.sources if source.size is not None]
            self.executor.require_visible([*files, probe])

    def _run_share(self, shares: Shares) -> list[Facts]:
        own = shares.do_own()
        self.pieces = len(own.results)
        self.reused_pieces = sum(result.made.reused for result in own.results)
        self.waiting_for = shares.missing()
        if not self.waiting_for:
            self.folder.await_turn_to_finish()
        if self.waiting_for or self.folder.new_manifest():
            self.findings += own.findings
            raise _NotOursToFinish
        receipts = shares.collect()
        self.findings += next((receipt.findings for receipt in receipts if receipt.findings), [])
        results = chain.from_iterable(receipt.handled() for receipt in receipts)
        return self._finish(shares.ways[receipts[0].way], results, None)

    def _finish(
        self, way: Way, results: Iterable[Handled[Made]], progress: OnProgress | None
    ) -> list[Facts]:
        self.pieces = self.reused_pieces = 0
        with Staging(self.workspace) as staging:
            on_error = self.corpus.options.on_error
            self.ledger = Ledger(
                self.corpus.sources, on_error, lambda line: staging(REJECTED).write(line)
            )
            counted = accounted(
                map(self._counted, results), self.ledger, self.corpus.total_bytes, progress
            )
            facts, outputs = way.finish(counted, self.executor, self.workspace)
            self._outputs: list[Staged] = outputs + staging.finish()
        self.findings += self.ledger.findings()
        return facts

    def _counted(self, handled: Handled[Made]) -> Handled[Made]:
        self.pieces += 1
        self.reused_pieces += handled.value.reused
        return handled

    def _publish(self, contents: dict[str, Any]) -> Manifest:
        places = cache(partial(places_of, output=self.folder.path.resolve()))
        inputs = zip(self.corpus.sources, self.corpus.digests(), self.ledger.accounts, strict=True)
        outputs = sorted(self._outputs, key=lambda staged: staged.name)
        record = Manifest(
            recipe=self.recipe,
            settings=self.settings,
            tokenizer=self.artifact if self.artifact_kind == "tokenizer" else None,
            model=self.artifact if self.artifact_kind == "model" else None,
            contents=contents,
            inputs=[input_entry(*described, places) for described in inputs],
            outputs=[OutputEntry(each.name, each.bytes, each.sha256) for each in outputs],
        )
        self.folder.publish(record, self.workspace, outputs)
        return record


def _rebuilt(damage: Finding) -> Finding:
    return Finding(
        "output-rebuilt", "warning", f"{damage.message} It was made again.", damage.where
    )
