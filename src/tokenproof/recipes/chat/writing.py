"""Writing the sequences of one split as rows, and counting them."""

from typing import Any

import numpy as np

from tokenproof.jobs.workspace import Staging
from tokenproof.layouts.chat import writer_for
from tokenproof.layouts.chat_rows import Rows
from tokenproof.recipes.chat.packing import Packer
from tokenproof.recipes.chat.settings import ChatSettings, SplitCounts


class SplitWriter:
    def __init__(
        self, name: str, settings: ChatSettings, dtype: np.dtype[Any], out: Staging
    ) -> None:
        self._writer = writer_for(settings.layout, name, settings.pack, dtype, out.file)
        self._packer = Packer(settings.max_length if settings.pack else None)
        self._counts = SplitCounts()

    def add(self, sequences: Rows) -> None:
        """They wait for a whole window, which is packed if the settings say so."""
        self._counts.conversations += len(np.unique(sequences.sources))
        for rows in self._packer.add(sequences):
            self.write(rows)

    def write(self, rows: Rows) -> None:
        self._writer.write(rows)
        self._counts.add(rows)

    def finish(self) -> SplitCounts:
        for rows in self._packer.finish():
            self.write(rows)
        return self._counts

    def close(self) -> None:
        self._writer.close()
