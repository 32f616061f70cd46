"""The life of a job that turns documents into a folder, whatever the recipe."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import msgspec

from tokenproof.core.progress import OnProgress, Progress
from tokenproof.core.report import Error, Finding, Where
from tokenproof.core.version import __version__
from tokenproof.records.batch import Unreadable
from tokenproof.records.corpus import Corpus
from tokenproof.records.ledger import Ledger
from tokenproof.shards.folder import OutputFolder
from tokenproof.shards.freshness import changed_inputs, changed_settings, damaged_outputs
from tokenproof.shards.manifest import REJECTED, Artifact, Manifest, input_entry, places_of
from tokenproof.shards.pieces import Facts, Piece, PieceMaker, Transform
from tokenproof.shards.pool import Pool
from tokenproof.shards.scan import Handled, scan
from tokenproof.shards.whole_files import Convert, FileMaker


@dataclass
class Job:
    """Use it inside the open `folder`: `finished_output`, else a `run` and then `publish`."""

    recipe: str
    settings: dict[str, Any]
    artifact: Artifact | None
    corpus: Corpus
    folder: OutputFolder
    workers: int
    progress: OnProgress | None
    artifact_kind: Literal["tokenizer", "model"] = "tokenizer"
    findings: list[Finding] = field(default_factory=list)
    pieces: int = 0
    reused_pieces: int = 0
    is_up_to_date: bool = False

    def finished_output(
        self, overwrite: bool, wanted: Callable[[Manifest], bool]
    ) -> Manifest | None:
        """The manifest, if the folder holds this very job's output and it is still `wanted`.

        Raises if going on would replace something else, unless `overwrite` allows that.
        """
        try:
            old = self.folder.manifest()
        except Error:
            if not overwrite:
                raise
            return None
        if not overwrite:
            self.folder.require_no_foreign_files()
        # Comparing a pipe uses it up, so that is done only when no run could follow.
        if old is None or (overwrite and not self.corpus.is_repeatable):
            return None
        if old.recipe != self.recipe:
            changes = [f"it was made by `prepare {old.recipe}`"]
        else:
            changes = changed_settings(old, self.settings, self.artifact)
        if not changes:
            damage = damaged_outputs(self.folder.path, old)
            must_redo = bool(damage) or not wanted(old)
            if must_redo and not self.corpus.is_repeatable:
                changes = ["it has to be made again, and a stream cannot be compared first"]
            elif not (changes := changed_inputs(old, self.corpus)) and not must_redo:
                self.folder.mark_whole()
                self.is_up_to_date = True
                message = (
                    "The output is whole and matches these inputs and settings; nothing was done."
                )
                self.findings.append(
                    Finding("up-to-date", "note", message, Where(str(self.folder.path)))
                )
                return old
            self.findings += [_rebuilt(finding) for finding in damage]
        if changes and not overwrite:
            raise Error(
                "output-differs",
                f"The folder holds the output of another job: {'; '.join(changes)}.",
                Where(str(self.folder.path)),
                "Pass --overwrite to replace it, or choose another folder.",
            )
        return None

    def run(
        self, transform: Transform, method: str, join: Callable[[Iterator[Handled[Piece]]], None]
    ) -> None:
        """Make the pieces, and give them to `join` in order. Calling it again starts afresh.

        `method` names how `transform` works: pieces made in another way are not reused.
        """
        prefix = self._begin() / f"{_short_digest(method)}-"
        maker = PieceMaker(str(prefix), self.corpus.options, transform)
        with closing(scan(self.corpus, maker, self.ledger, self.workers, self.progress)) as pieces:
            join(map(self._counted, pieces))
        for split in dict.fromkeys(source.split for source in self.corpus.sources):
            self.ledger.require_documents(split)
        self.findings += self.ledger.findings()

    def run_files(self, convert: Convert, names: list[str]) -> list[Facts]:
        """Convert each input into the output of that name, and return the figures about each."""
        pieces, sources = self._begin(), self.corpus.sources
        tasks = [(s.path or Path(), pieces / name) for s, name in zip(sources, names, strict=True)]
        facts, done, documents, total = [], 0, 0, self.corpus.total_bytes or 1
        with Pool(FileMaker(convert), min(self.workers, len(tasks))) as pool:
            self.corpus.start_hashing()
            for number, (result, reused) in enumerate(pool.map(tasks)):
                if isinstance(result, Unreadable):
                    raise self.ledger.error(number, result)
                self.ledger.enter(number, result.tally)
                self.folder.adopt(names[number], tasks[number][1], result.sha256 or "")
                self.pieces, self.reused_pieces = self.pieces + 1, self.reused_pieces + reused
                facts.append(result.facts)
                done += sources[number].size or 0
                documents += int(result.facts["documents"])
                if self.progress:
                    self.progress(Progress(done / total, documents))
        self.findings += self.ledger.findings()
        return facts

    def stats(self, record: Manifest) -> dict[str, Any]:
        """The figures that every recipe's report has."""
        artifact = record.tokenizer or record.model
        counts = ("records", "documents", "rejected", "repaired")
        return {
            "output": str(self.folder.path),
            "files": [entry.name for entry in record.outputs],
            self.artifact_kind: artifact.name if artifact else "bytes",
            "commit": artifact and artifact.commit,
            **{name: sum(getattr(entry, name) for entry in record.inputs) for name in counts},
            "up_to_date": self.is_up_to_date,
            "pieces": self.pieces,
            "reused_pieces": self.reused_pieces,
        }

    def publish(self, contents: dict[str, Any]) -> Manifest:
        places = cache(partial(places_of, output=self.folder.path.resolve()))
        inputs = zip(self.corpus.sources, self.corpus.digests(), self.ledger.accounts, strict=True)
        record = Manifest(
            recipe=self.recipe,
            settings=self.settings,
            tokenizer=self.artifact if self.artifact_kind == "tokenizer" else None,
            model=self.artifact if self.artifact_kind == "model" else None,
            contents=contents,
            inputs=[input_entry(*described, places) for described in inputs],
            outputs=self.folder.outputs(),
        )
        self.folder.publish(record)
        return record

    def _begin(self) -> Path:
        """Start the counts afresh, and return the folder for this job's pieces."""
        self.folder.close_staged()
        self.pieces = self.reused_pieces = 0
        self.ledger = Ledger(self.corpus.sources, self.corpus.options.on_error, self._list_rejected)
        identity = [__version__, self.recipe, self.settings, self.artifact]
        return self.folder.pieces_for(_short_digest(identity))

    def _counted(self, handled: Handled[Piece]) -> Handled[Piece]:
        self.pieces += 1
        self.reused_pieces += handled.value.reused
        return handled

    def _list_rejected(self, line: bytes) -> None:
        self.folder.stage(REJECTED).write(line)


def _short_digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:24]


def _rebuilt(damage: Finding) -> Finding:
    return Finding(
        "output-rebuilt", "warning", f"{damage.message} It was made again.", damage.where
    )
