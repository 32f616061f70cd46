"""Writing the sequences of one split as rows, and counting them."""

from typing import Any

import numpy as np

from tokenproof.dataset.layouts.layout import Sink
from tokenproof.dataset.layouts.table import LAYOUTS
from tokenproof.dataset.packing import Packer
from tokenproof.dataset.rows import Rows
from tokenproof.jobs.workspace import Staging
from tokenproof.prepare.chat.contents import RowCounts
from tokenproof.prepare.chat.settings import ChatSettings


class SplitWriter:
    def __init__(
        self, name: str, settings: ChatSettings, dtype: np.dtype[Any], out: Staging
    ) -> None:
        layout = LAYOUTS[settings.layout]
        files = layout.row_files(name, settings.pack)
        sinks: dict[str, Sink] = {file.rpartition(".")[2]: out.file(file) for file in files}
        self._writer = layout.row_writer(sinks, dtype, settings.pack)
        self._packer = Packer(settings.max_length if settings.pack else None)
        self._needs_windows = settings.pack or layout.is_table
        self._counts = RowCounts()

    def add(self, sequences: Rows) -> None:
        """Add sequences. For packing and for tables, they are buffered until a window is full."""
        if not len(sequences.sources):
            return
        self._counts.conversations += len(np.unique(sequences.sources))
        ready = self._packer.add(sequences) if self._needs_windows else [sequences]
        for rows in ready:
            self.write(rows)

    def write(self, rows: Rows) -> None:
        self._writer.write(rows)
        self._counts.add(rows)

    def finish(self) -> RowCounts:
        for rows in self._packer.finish():
            self.write(rows)
        return self._counts

    def close(self) -> None:
        self._writer.close()
