"""Printing text, tables and progress to a terminal or a pipe."""

import io
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

FIRST_PROGRESS_LINE_DELAY_S = 2
PROGRESS_LINE_INTERVAL_S = 10
MAX_TABLE_WIDTH = 1 << 16  # in characters; large enough that no cell is wrapped

# Receives a stage's name, its completed step count and its total step count.
type ProgressCallback = Callable[[str, int, int], None]


def sanitise_text(text: str) -> str:
    """Replace each unprintable character with a space.

    Names come from users' files, and a control character in one must not reach the terminal.
    """
    return "".join(character if character.isprintable() else " " for character in text)


def print_lines(*lines: str) -> None:
    """Print the sanitised `lines` to stdout, and flush it."""
    print("\n".join(map(sanitise_text, lines)), flush=True)


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the lines of a plain-text table. Columns after the first are right-aligned.

    Cells are literal text: Rich's markup and emoji codes in them are not interpreted.
    """
    # Rich is imported on use, so that commands start quickly.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(Text(sanitise_text(title)), justify="left" if index == 0 else "right")
    for row in rows:
        table.add_row(*(Text(sanitise_text(cell)) for cell in row))
    buffer = io.StringIO()
    console = Console(
        file=buffer,
        width=MAX_TABLE_WIDTH,
        color_system=None,
        force_terminal=False,
        force_jupyter=False,
    )
    console.print(table)
    return buffer.getvalue().splitlines()


@contextmanager
def open_progress_bars() -> Iterator[ProgressCallback]:
    """Yield a callback that shows a progress bar for each stage on stderr.

    If stderr is not a terminal, the callback prints an occasional line to stdout instead.
    """
    if not sys.stderr.isatty():
        yield _create_progress_printer()
        return
    from rich.console import Console
    from rich.progress import Progress, TaskID

    task_ids: dict[str, TaskID] = {}
    with Progress(console=Console(stderr=True), transient=True) as progress:

        def update_bar(stage: str, completed_count: int, total_count: int) -> None:
            if stage not in task_ids:
                task_ids[stage] = progress.add_task(stage)
            progress.update(task_ids[stage], completed=completed_count, total=total_count)

        yield update_bar


def _create_progress_printer() -> ProgressCallback:
    next_line_at = time.monotonic() + FIRST_PROGRESS_LINE_DELAY_S
    starts: dict[str, tuple[float, int]] = {}  # each stage's first time and count

    def print_progress(stage: str, completed_count: int, total_count: int) -> None:
        nonlocal next_line_at
        now = time.monotonic()
        start_time, start_count = starts.setdefault(stage, (now, completed_count))
        if now > next_line_at:
            fraction = completed_count / total_count
            line = f"{stage}: {completed_count} of {total_count} ({fraction:.0%})"
            if start_count < completed_count < total_count:
                rate = (completed_count - start_count) / (now - start_time or 1)
                line += f", about {(total_count - completed_count) / rate:.0f} s left"
            print(line, flush=True)
            next_line_at = time.monotonic() + PROGRESS_LINE_INTERVAL_S

    return print_progress
