"""Results on standard output, and progress on standard error. Control characters are escaped."""

import json
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text
lazy from numba.core.event import install_listener

from cuvee import progress
from cuvee.tables import escape_unprintable
lazy from cuvee.cli.compiling import CompilingNotice
lazy from cuvee.compute.threads import limit_threads

_HEADINGS = {"rmse": "RMSE", "mae": "MAE", "ndcg": "NDCG"}
_DECIMAL_PLACES = {"seconds": 1, "weight": 3, "rating": 1}


def print_lines(*lines: str) -> None:
    """Print `lines` on standard output."""
    for line in lines:
        print(escape_unprintable(line))


def show_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(result, default=str))


def show_table(rows: Sequence[Mapping[str, Any]], title: str | None = None) -> None:
    """Print `rows`, which all have the same keys. Numeric columns are right-aligned."""
    heading = Text(escape_unprintable(title), style="bold") if title else None
    table = Table(title=heading, title_justify="left", box=None, pad_edge=False)
    table.min_width = len(title or "")
    for name in rows[0] if rows else ():
        is_numeric = any(isinstance(row[name], int | float) for row in rows)
        label = Text(escape_unprintable(_HEADINGS.get(name, name)))
        table.add_column(label, justify="right" if is_numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(_format_cell(name, value)) for name, value in row.items()))
    print()
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def show_notes(notes: Iterable[str]) -> None:
    """Print log messages on standard error."""
    for note in notes:
        print(escape_unprintable(note), file=sys.stderr)


def limit_polars(threads: int | None) -> None:
    """Limit Polars' thread pool to `threads`. It has no effect once Polars is imported."""
    if threads is not None and threads > 0:
        os.environ.setdefault("POLARS_MAX_THREADS", str(threads))


@contextmanager
def show_progress(threads: int | None = None) -> Iterator[None]:
    """Limit the block to `threads`, and show progress bars if standard error is a terminal."""
    limit_polars(threads)
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    bars = Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    listener = _ProgressBars(bars)
    notice = install_listener("numba:compile", CompilingNotice(listener))
    with bars, notice, progress.use_listener(listener), limit_threads(threads):
        yield


class _ProgressBars(progress.Listener):
    def __init__(self, bars: Progress) -> None:
        self._bars, self._lock = bars, threading.Lock()

    def start_task(self, title: str, steps: int | None) -> object:
        with self._lock:
            return self._bars.add_task(escape_unprintable(title), total=steps)

    def advance_task(self, handle: Any, steps: int) -> None:
        self._bars.advance(TaskID(handle), steps)

    def finish_task(self, handle: Any) -> None:
        self._bars.remove_task(TaskID(handle))

    def log_message(self, message: str) -> None:
        show_notes([message])


def _format_cell(name: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.{_DECIMAL_PLACES.get(name, 4)}f}"
    if isinstance(value, int) and name not in ("user", "item"):
        return f"{value:,}"
    return "" if value is None else escape_unprintable(value)
