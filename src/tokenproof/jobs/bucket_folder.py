"""An output folder in an object store, which has no locks and cannot rename.

In an empty folder, each file appears whole under its own name. Beside an older output, files wait
under temporary names, and are copied into place once all are there. The manifest follows only if
the folder is still this job's and every file is still the one that it uploaded. Runs of the same
job write the same bytes, so they may overlap.
"""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tokenproof.base.arguments import bad_argument
from tokenproof.base.findings import Error, Where
from tokenproof.base.hints import Hint
from tokenproof.base.storage.paths import file_stamps, name_within, overlapped, read_if_there
from tokenproof.base.storage.remote import WEB, RemotePath
from tokenproof.base.storage.store import is_storage_error
from tokenproof.jobs.folder import CLAIMS, OutputFolder
from tokenproof.jobs.manifest import FILENAME, Manifest
from tokenproof.jobs.workspace import WORK, StagedOutput, Workspace, short_digest

_OWNER = "owner"
# Written as the owner when a run fails, so that any job may take over.
_NOBODY = b"nobody"


@dataclass(frozen=True)
class BucketWorkspace(Workspace):
    """Each output is uploaded in one step."""

    output: RemotePath
    # Whether the folder holds an older output, which must stay whole until the new one is.
    replaces: bool

    @property
    def owner(self) -> bytes:
        return f"{self.job} {self.corpus}".encode()

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="tokenproof-") as folder:
            yield Path(folder)

    def keep(self, name: str, path: Path, sha256: str, in_place: bool = False) -> StagedOutput:
        staged = StagedOutput(name, path.stat().st_size, sha256, is_waiting=self.replaces)
        place = self.place_of(staged)
        self.require_ours()
        place.write_bytes(path)
        path.unlink()
        staged.version = place.stat().st_mtime_ns
        self.require_ours()  # Otherwise that version may be of another job's upload.
        return staged

    def place_of(self, staged: StagedOutput) -> RemotePath:
        if not staged.is_waiting:
            return self.output / staged.name
        return self.output / WORK / self.job / short_digest([staged.name, staged.sha256])

    def holds(self, outputs: list[StagedOutput], rehash: bool = False) -> bool:
        stamps = file_stamps(list(map(self.place_of, outputs)))
        found = [stamp and stamp[:2] for stamp in stamps]
        return found == [(each.bytes, each.version) for each in outputs]

    def require_ours(self) -> None:
        """Raise unless this job wrote the owner file last. That file stands in for a lock."""
        if read_if_there(self.output / WORK / _OWNER) != self.owner:
            cause, where = "Another run has taken over this folder.", Where(str(self.output))
            raise Error(
                "output-busy", cause, where, "Wait for it to end, or choose another folder."
            )


class BucketFolder(OutputFolder[RemotePath]):
    _workspace: BucketWorkspace | None = None

    def _enter(self) -> None:
        if self.path.scheme in (*WEB, "hf"):
            raise bad_argument(
                f"{self.path} can only be read.", Hint("Give {-o} a folder or an s3:// URL.")
            )
        bucket = RemotePath("/".join(self.path.url.split("/")[:3]))
        # Some servers make a bucket on the first write, which would hide a misspelt name.
        if self.path.scheme == "s3" and _is_missing(bucket):
            raise Error(
                "storage-error", "There is no such bucket.", Where(str(bucket)), "Create it first."
            )

    def __exit__(self, _kind: object, failure: object, _traceback: object) -> None:
        if is_storage_error(failure):
            return
        with suppress(Error):  # Failing to clear up does not change whether the output is whole.
            if self._is_whole:
                self.path.remove(list(self.work.files_below()))
            elif self._workspace and not self._shard:
                self._workspace.require_ours()
                (self.work / _OWNER).write_bytes(_NOBODY)

    def workspace_for(self, job: str, corpus: str, overwrite: bool) -> Workspace:
        workspace = BucketWorkspace(self.path, job, corpus, self._manifest_at_start is not None)
        owner = read_if_there(self.work / _OWNER) or _NOBODY
        # The same job may take over with other inputs, as happens after an input was fixed.
        if owner != _NOBODY and not owner.startswith(job.encode()) and not overwrite:
            raise self._other_job()
        self._workspace = workspace
        if owner != workspace.owner:
            others = [path for path in self.work.files_below() if job not in path.url]
            self.path.remove([path for path in others if path.name not in (_OWNER, CLAIMS)])
            (self.work / CLAIMS).write_bytes(msgspec.json.encode(sorted(self._owned())))
            (self.work / _OWNER).write_bytes(workspace.owner)
        return workspace

    def await_turn_to_finish(self) -> None:
        """Buckets have no locks. Two finishers write identical bytes, so neither waits."""

    def publish(
        self, manifest: Manifest, workspace: Workspace, outputs: list[StagedOutput]
    ) -> None:
        assert isinstance(workspace, BucketWorkspace)
        kept = {FILENAME, *(entry.name for entry in outputs)}
        workspace.require_ours()
        if not workspace.holds(outputs):
            cause = "Something else changed an output during the run."
            raise Error("output-busy", cause, Where(str(self.path)), "Run the same command again.")
        # An unfinished run on other inputs may have left files that this one did not write.
        outdated = {*self._owned(), *filter(self._writes, self._names())} - kept
        # Remove the old manifest, but not one that another shard of this job has just written.
        if self._manifest_at_start and self._manifest_stamp() == self._manifest_at_start:
            self.path.remove([self.path / FILENAME])
            self._manifest_at_start = None
        self.path.remove([self.path / name for name in sorted(outdated)])

        def put_in_place(staged: StagedOutput) -> None:
            workspace.require_ours()
            workspace.place_of(staged).copy_to(self.path / staged.name)

        list(overlapped(put_in_place, (each for each in outputs if each.is_waiting), [self.path]))
        workspace.require_ours()
        (self.path / FILENAME).write_bytes(manifest.encode())
        self.mark_whole()

    def require_no_foreign_files(self) -> None:
        """Allow an unfinished job's files, which in a bucket already have their final names."""
        try:
            super().require_no_foreign_files()
        except Error as error:
            is_unfinished = (self.work / _OWNER).exists() or self.new_manifest()
            if error.finding.code != "output-exists" or not is_unfinished:
                raise

    def _names(self) -> Iterable[str]:
        top = [path for path in self.path.iterdir() if path.name != WORK]
        below = (inner for path in top if not path.known for inner in path.files_below())
        return (name_within(self.path, path) for path in (*top, *below))


def _is_missing(bucket: RemotePath) -> bool:
    try:
        return not bucket.is_dir()
    except Error as error:
        # Keys that are limited to a prefix may not ask about the bucket, and get 403 for it.
        if error.finding.code == "storage-denied":
            return False
        raise
