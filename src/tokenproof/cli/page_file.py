"""The file that --html names."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tokenproof.base.files import system_errors
from tokenproof.base.findings import Error
from tokenproof.base.report.page import is_our_page, render_page
from tokenproof.base.report.report import Report
from tokenproof.base.report.summary import Bars, Summary
from tokenproof.base.storage.paths import as_path, write_whole
from tokenproof.dataset.lengths import describe_lengths
from tokenproof.dataset.opening import find_dataset
from tokenproof.jobs.report_files import require_replaceable
from tokenproof.prepare.chat.contents import ChatFigures
from tokenproof.prepare.tokens.figures import TokenFigures

_MOST_DOCUMENTS_MEASURED = 50_000_000


class PageFile:
    def __init__(self, name: str, command: str, inputs: Iterable[object]) -> None:
        """Checks the path now, so that a bad one is not found only after a long run."""
        self._path, self._command = as_path(name), command
        require_replaceable(self._path, "--html", is_our_page, inputs)

    def write(self, report: Report) -> None:
        summary = report.summary()
        summary = summary._replace(bars=summary.bars or _lengths(report))
        self._write(render_page(self._command, summary, report.findings))

    def write_failure(self, error: Error) -> None:
        """Replace the page, so that an earlier run's does not still say that all is well."""
        with suppress(Error):
            self._write(render_page(self._command, Summary("Could not run.", []), [error.finding]))

    def _write(self, page: str) -> None:
        path = self._path
        with system_errors(path):
            if isinstance(path, Path) and path.exists() and not path.is_file():  # Such as a pipe.
                path.write_bytes(page.encode())
                return
            if isinstance(path, Path):
                path = path.resolve()
                path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, [page.encode()])


def _lengths(report: Report) -> Bars | None:
    """The page of a folder that was just prepared shows its documents' lengths."""
    figures = report.figures
    if not isinstance(figures, TokenFigures | ChatFigures):
        return None
    if figures.documents > _MOST_DOCUMENTS_MEASURED:
        return None
    lengths = describe_lengths(find_dataset(as_path(figures.output)).split().ids)
    return lengths.bars("train") if lengths else None
