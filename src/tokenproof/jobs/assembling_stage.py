"""Joining all results into the output files while the workers run, with little extra disk."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec
import numpy as np

from tokenproof.base.background import Background
from tokenproof.base.files import Bytes, StagedFile
from tokenproof.base.storage.paths import overlapped
from tokenproof.jobs.results import Result, as_saved, drop_copied_data
from tokenproof.jobs.workspace import StagedOutput, Staging, Workspace, partial_name

# Dropping less from a result is not worth writing its file again.
LEAST_DROPPED_BYTES = 1 << 14


class AssemblingStage(Staging):
    """Writes outputs, with one thread each for storing, hashing and shrinking result files.

    An interrupted run leaves its partial files, and the next run reuses the bytes that match. So
    only one process may assemble at a time.
    """

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._storing, self._hashing, self._shrinking = Background(), Background(), Background()
        for thread in (self._shrinking, self._hashing, self._storing):
            self.callback(thread.close)
        self._current_data: list[memoryview] = []
        # For parts of the current result's data: the file that got each, and the place in it.
        self._copies: dict[int, tuple[str, int]] = {}

    def taking(self, results: Iterable[Result]) -> Iterator[Result]:
        """Give the results with their data, and drop from their files what reaches an output."""
        folder = self._workspace.results

        def loaded(result: Result) -> tuple[Result, Result]:
            return result, as_saved(folder, result)

        for result, saved in overlapped(loaded, results, [folder]):
            self._current_data, self._copies = saved.data, {}
            yield msgspec.structs.replace(result, data=saved.data)
            if self._copies and isinstance(folder, Path):
                # It goes through `_storing`, so that it waits until the data is in the file.
                drop = drop_copied_data, folder, saved, self._copies
                self._storing.submit(self._shrinking.submit, *drop)

    def finish(self) -> list[StagedOutput]:
        finished = super().finish()
        self._storing.wait()
        self._shrinking.wait()
        return finished

    def _new_file(self, name: str, on_finish: Callable[[StagedFile], None]) -> StagedFile:
        return _BackgroundFile(
            self._path(name), on_finish, self._storing, self._hashing, self._note
        )

    def _note(self, file: StagedFile, data: memoryview) -> None:
        if len(data) < LEAST_DROPPED_BYTES:
            return
        for number, part in enumerate(self._current_data):
            if len(part) == len(data) and np.may_share_memory(part, data):
                self._copies[number] = file.path.name, file.size

    def _path(self, name: str) -> Path:
        return self._scratch / partial_name(name)

    def _keep(self, name: str, path: Path, sha256: str) -> None:
        self._finished.append(self._workspace.keep(name, path, sha256, in_place=True))


class _BackgroundFile(StagedFile):
    def __init__(
        self,
        path: Path,
        on_finish: Callable[[StagedFile], None],
        storing: Background,
        hashing: Background,
        on_write: Callable[[StagedFile, memoryview], None],
    ) -> None:
        super().__init__(path, on_finish)
        self._storing, self._hashing, self._on_write = storing, hashing, on_write

    def write(self, data: Bytes) -> None:
        if not len(data):
            return
        # The caller may fill a buffer of its own again before the threads have read it.
        view = memoryview(data if memoryview(data).readonly else bytes(data))
        self._on_write(self, view)
        self._storing.submit(self._store_for_others, view, self.size)
        self._hashing.submit(self._hash, view)
        self.size += len(view)

    def replace_start(self, data: bytes) -> None:
        self._wait()
        super().replace_start(data)

    def finish(self) -> None:
        self._wait()
        super().finish()

    def abandon(self) -> None:
        self._storing.close()
        super().abandon()

    def _store_for_others(self, data: Bytes, start: int) -> None:
        """Store and flush, since a result file may soon refer to these bytes in the output."""
        self._store(data, start)
        self._file.flush()

    def _wait(self) -> None:
        self._storing.wait()
        self._hashing.wait()
