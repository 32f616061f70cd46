"""An output folder in an object store, which has no locks and cannot rename.

The old manifest goes before anything is written. Each file then appears whole under its own name,
and the new manifest follows only if the folder is still this job's and every file is still the one
that it uploaded. Runs of the same job write the same bytes, so they may overlap.
"""

from collections.abc import Iterable
from contextlib import suppress

import msgspec

from tokenproof.core.arguments import bad_argument
from tokenproof.core.report import Error, Where
from tokenproof.shards import manifest
from tokenproof.shards.folder import CLAIMS, OutputFolder
from tokenproof.shards.manifest import Manifest
from tokenproof.shards.staging import OWNER, WORK, Staged, Workspace
from tokenproof.storage.paths import file_stamps, name_within, read_if_there
from tokenproof.storage.remote import WEB, RemotePath

# The owner after a run that has ended in an error, so that any job may take over.
_NOBODY = b"nobody"


class BucketFolder(OutputFolder[RemotePath]):
    _job: str | None = None

    def _enter(self) -> None:
        if self.path.scheme in (*WEB, "hf"):
            raise bad_argument(
                f"{self.path} can only be read.", "Give -o a folder or an s3:// URL."
            )
        bucket = RemotePath("/".join(self.path.url.split("/")[:3]))
        # Some servers make a bucket on the first write, which would hide a misspelt name.
        if self.path.scheme == "s3" and not bucket.is_dir():
            raise Error(
                "storage-error", "There is no such bucket.", Where(str(bucket)), "Create it first."
            )

    def __exit__(self, _kind: object, failure: object, _traceback: object) -> None:
        if isinstance(failure, Error) and failure.finding.code.startswith("storage-"):
            return
        with suppress(Error):  # Neither changes whether the output is whole.
            if self._is_whole:
                self.path.remove(list(self.work.files_below()))
            elif self._job and not self._share:
                Workspace(self.path, self._job).require_ours()
                (self.work / OWNER).write_bytes(_NOBODY)

    def workspace_for(self, job: str, overwrite: bool) -> Workspace:
        workspace, owner = Workspace(self.path, job), read_if_there(self.work / OWNER)
        if owner not in (None, _NOBODY, job.encode()) and not overwrite:
            raise self._other_job()
        self._job = job
        if owner != job.encode():
            others = [path for path in self.work.files_below() if job not in path.url]
            self.path.remove([path for path in others if path.name not in (OWNER, CLAIMS)])
            (self.work / CLAIMS).write_bytes(msgspec.json.encode(sorted(self._owned())))
            (self.work / OWNER).write_bytes(job.encode())
        # Not a manifest that another share of this job has just written.
        if self._manifest_at_start and self._manifest_stamp() == self._manifest_at_start:
            self.path.remove([self.path / manifest.FILENAME])
            self._manifest_at_start = None
        return workspace

    def await_turn_to_finish(self) -> None:
        """Both may finish."""

    def publish(self, record: Manifest, workspace: Workspace, outputs: list[Staged]) -> None:
        kept = {manifest.FILENAME, *(entry.name for entry in outputs)}
        workspace.require_ours()
        # An unfinished run on other inputs may have left files that this one did not write.
        outdated = {*self._owned(), *filter(self._writes, self._names())} - kept
        self.path.remove([self.path / name for name in sorted(outdated)])
        stamps = file_stamps([self.path / entry.name for entry in outputs])
        for entry, stamp in zip(outputs, stamps, strict=True):
            if stamp is None or stamp[:2] != (entry.bytes, entry.version):
                where, hint = Where(str(self.path / entry.name)), "Run the same command again."
                raise Error(
                    "output-busy", "Something else changed this during the run.", where, hint
                )
        workspace.require_ours()
        (self.path / manifest.FILENAME).write_bytes(record.encode())
        self.mark_whole()

    def require_no_foreign_files(self) -> None:
        """The files of an unfinished job lie under their final names here."""
        try:
            super().require_no_foreign_files()
        except Error as error:
            is_unfinished = (self.work / OWNER).exists() or self.new_manifest()
            if error.finding.code != "output-exists" or not is_unfinished:
                raise

    def _names(self) -> Iterable[str]:
        top = [path for path in self.path.iterdir() if path.name != WORK]
        below = (inner for path in top if not path.known for inner in path.files_below())
        return (name_within(self.path, path) for path in (*top, *below))
