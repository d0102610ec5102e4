"""Status messages and progress on stderr, through the `pipelines` logger, and plain-text tables."""

import contextlib
import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from pipelines.runtime.redaction import redact_credentials

_PROGRESS_LINE_INTERVAL_SECONDS = 15

# Markup is off so that a class named `[b]` is printed literally.
_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _ConsoleHandler(logging.Handler):
    """Writes through the console that draws the progress bar, so that messages appear above the bar."""

    def emit(self, record: logging.LogRecord) -> None:
        _console.print(self.format(record))


def _create_logger() -> logging.Logger:
    """Return the package's logger. A level or handler that the host program has set on it is kept."""
    logger = logging.getLogger("pipelines")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        logger.addHandler(_ConsoleHandler())
        logger.propagate = False  # a handler on the root logger would print each message again
    return logger


_logger = _create_logger()


def print_status(message: str) -> None:
    _logger.info(redact_credentials(message))


def is_verbose() -> bool:
    """Return whether the logs of Ray and its workers are shown."""
    return _logger.isEnabledFor(logging.DEBUG)


@contextlib.contextmanager
def use_verbosity(verbose: bool) -> Iterator[None]:
    """If `verbose`, lower the logger's level to DEBUG within the block."""
    previous_level = _logger.level
    if verbose:
        _logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        _logger.setLevel(previous_level)


class ProgressCallback(Protocol):
    def __call__(self, completed: int, note: str = "") -> None:
        """Report that `completed` items are done. `note` is shown after the count."""


@contextlib.contextmanager
def track_progress(title: str, total: int) -> Iterator[ProgressCallback]:
    """Show a progress bar on a terminal, and periodic status lines otherwise."""
    if not (_console.is_terminal and _logger.isEnabledFor(logging.INFO)):
        yield _ProgressLines(title, total)
        return

    note_column = TextColumn("{task.description}", markup=False)
    columns = (title, BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), note_column)
    with Progress(*columns, console=_console, transient=True, refresh_per_second=2) as progress_bar:
        task_id = progress_bar.add_task("", total=total)
        yield lambda completed, note="": progress_bar.update(task_id, completed=completed, description=note)


class _ProgressLines:
    """Logs the first update, and then at most one in each `_PROGRESS_LINE_INTERVAL_SECONDS`."""

    def __init__(self, title: str, total: int) -> None:
        self._title = title
        self._total = total
        self._last_line_time = -math.inf

    def __call__(self, completed: int, note: str = "") -> None:
        now = time.monotonic()
        if now - self._last_line_time >= _PROGRESS_LINE_INTERVAL_SECONDS:
            self._last_line_time = now
            print_status(f"{self._title} {completed}/{self._total}  {note}".rstrip())


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]], alignments: str | None = None) -> list[str]:
    """Return the lines of a table whose columns are two spaces apart.

    `alignments` has one character per column, "<" for left and ">" for right. By default only the first is left.
    """
    all_rows = [header, *rows]
    alignments = alignments or "<" + ">" * (len(header) - 1)
    widths = [max(map(len, column)) for column in zip(*all_rows, strict=True)]
    cell_formats = [f"{alignment}{width}" for alignment, width in zip(alignments, widths, strict=True)]
    return ["  ".join(map(format, row, cell_formats)).rstrip() for row in all_rows]
