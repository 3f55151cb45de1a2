"""Draws the progress of a command on a terminal, as one line that is erased at the end.

Building the Keras model ━━━━━━━━━━━━╺━━━━━━━━━━━ 172/340 layers 0:41
"""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from transplant._support.stages import WorkCount, listening_to_counts

_MAX_BAR_COLUMNS = 24
_REDRAWS_PER_SECOND = 8


class ProgressLine:
    """The current step, its count of work if it has one, and the time since the command began.

    A thread of rich draws the line again and again, so the clock runs while a step is busy. The bar of a step that
    cannot count its work pulses.
    """

    def __init__(self, console: Console) -> None:
        self._step = "Starting"
        self._count: WorkCount | None = None
        self._start_time = time.monotonic()
        self._console = console
        self.live = Live(
            console=console, get_renderable=self._render, refresh_per_second=_REDRAWS_PER_SECOND, transient=True
        )

    def start_step(self, description: str) -> None:
        self._step = " ".join(description.split())
        self._count = None
        self.live.refresh()

    def set_count(self, count: WorkCount | None) -> None:
        """Stores the count. Only a loop's first count is drawn at once, because a loop may have thousands."""
        self._count = count
        if count and not count.done:
            self.live.refresh()

    def _render(self) -> Table:
        count = self._count
        minutes, seconds = divmod(int(time.monotonic() - self._start_time), 60)
        figures = f"{minutes}:{seconds:02}"
        if count:
            figures = f"{count.done}/{count.total} {count.unit} {figures}"
        bar_columns = min(_MAX_BAR_COLUMNS, self._console.width // 4)
        bar = ProgressBar(count.total if count else None, count.done if count else 0, bar_columns)
        # On a narrow terminal the step's description gives way. Two spaces lie between the three parts.
        step = Text(self._step)
        step.truncate(max(1, self._console.width - bar_columns - len(figures) - 2), overflow="ellipsis")
        line = Table.grid(padding=(0, 1))
        line.add_row(step, bar, Text(figures))
        return line


@contextlib.contextmanager
def progress_line(stream: TextIO) -> Iterator[ProgressLine]:
    """Shows a progress line on this terminal during the block. What the block prints appears above the line."""
    # The line needs a descriptor of its own, because the standard ones are redirected to silence TensorFlow.
    with os.fdopen(os.dup(stream.fileno()), "w", encoding=stream.encoding, errors="replace") as screen:
        line = ProgressLine(Console(file=screen))
        with line.live, listening_to_counts(line.set_count):
            yield line
