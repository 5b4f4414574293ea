"""The time and memory of a whole next-item fit, on synthetic sessions of growing size."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.harness import Row, Split, run_command

_ITEM_COUNT, _MEAN_SESSION_LENGTH = 50_000, 10


def run(splits: list[Split], millions: tuple[float, ...] = (1, 10)) -> Iterator[Row]:
    for size in millions:
        with tempfile.TemporaryDirectory() as directory:
            log_path, model_path = Path(directory, "log.parquet"), Path(directory, "model.cuvee")
            _make_sessions(int(size * 1e6)).write_parquet(log_path)
            _, seconds, gib = run_command("fit", log_path, "--out", model_path)
        yield {"events": f"{size:g}M", "seconds": round(seconds), "GiB": f"{gib:.1f}"}


def _make_sessions(event_count: int) -> pl.DataFrame:
    """Each session starts at a popular item, and walks among the items near it."""
    random = np.random.default_rng(0)
    is_first = random.random(event_count) < 1 / _MEAN_SESSION_LENGTH
    is_first[0] = True
    session, starts = np.cumsum(is_first) - 1, np.flatnonzero(is_first)
    walk = np.cumsum(random.integers(-20, 30, event_count))
    origin = (_ITEM_COUNT * random.random(len(starts)) ** 3).astype(int) - walk[starts]
    position = np.arange(event_count) - starts[session]
    item = (walk + origin[session]) % _ITEM_COUNT
    return pl.DataFrame({"user": session, "item": item, "position": position})
