"""The file that --html names."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import tokenproof
from tokenproof.core.files import system_errors
from tokenproof.core.report import Error, Report
from tokenproof.datasets.report_files import require_replaceable
from tokenproof.render.page import is_our_page, render_failure, render_page
from tokenproof.render.summaries.datasets import length_bars
from tokenproof.render.summary import Bars
from tokenproof.storage.paths import as_path, write_whole

_MOST_DOCUMENTS_MEASURED = 50_000_000


class PageFile:
    def __init__(self, name: str, command: str, inputs: Iterable[object]) -> None:
        """Refuses at once what it could tell only after a long run."""
        self._path, self._command = as_path(name), command
        require_replaceable(self._path, "--html", is_our_page, inputs)

    def write(self, report: Report) -> None:
        self._write(render_page(self._command, report, self._lengths(report)))

    def write_failure(self, error: Error) -> None:
        """Else the page of an earlier run would still say that all is well."""
        with suppress(Error):
            self._write(render_failure(self._command, Report([error.finding])))

    def _write(self, page: str) -> None:
        path = self._path
        with system_errors(path):
            if isinstance(path, Path) and path.exists() and not path.is_file():  # Such as a pipe.
                path.write_bytes(page.encode())
                return
            if isinstance(path, Path):
                (path := path.resolve()).parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, [page.encode()])

    def _lengths(self, report: Report) -> Bars | None:
        is_whole = (
            self._command in ("prepare_tokens", "prepare_chat") and "documents" in report.stats
        )
        if is_whole and report.stats["documents"] <= _MOST_DOCUMENTS_MEASURED:
            return length_bars(tokenproof.inspect(report.stats["output"]).stats)
        return None
