"""From Parquet, CSV and the compact file to ratings in memory, against Polars with id encoding.

Each read runs in a new process, whose peak and resident memory are read from Linux.
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import polars as pl

from benchmarks.harness import Row, Split, read_memory_gib, time_call
from benchmarks.synthetic import make_netflix_split
from cuvee.tables import read, save_compact

type Reader = Callable[[Path], object]

_WARM_UP_ROW_COUNT = 20_000


def run(splits: list[Split], ratings: int = 30_000_000) -> Iterator[Row]:
    for split in splits or [make_netflix_split(ratings)]:
        with tempfile.TemporaryDirectory() as directory:
            table = pl.read_parquet(split.train)
            # An event log is not ordered by user, so sorting it is part of the cost.
            table, row_count = table.sample(fraction=1, shuffle=True, seed=0), table.height
            warm_up_paths = _write_formats(
                table.head(_WARM_UP_ROW_COUNT), Path(directory) / "small"
            )
            parquet, csv, compact, events = _write_formats(table, Path(directory) / "large")
            del table
            for name, path, warm_up_path, reference_reader in (
                ("Parquet as given", split.train, warm_up_paths[0], read_with_polars),
                ("Parquet, shuffled", parquet, warm_up_paths[0], read_with_polars),
                ("CSV, shuffled", csv, warm_up_paths[1], read_with_polars),
                ("compact, no times", compact, warm_up_paths[2], None),
                ("events, shuffled", events, warm_up_paths[3], read_with_polars),
            ):
                seconds, peak_gib, resident_gib = _measure_in_subprocess(read, path, warm_up_path)
                reference = (
                    _measure_in_subprocess(reference_reader, path, warm_up_path)
                    if reference_reader
                    else None
                )
                yield {
                    "data": split.name,
                    "file": name,
                    "bytes per rating": f"{path.stat().st_size / row_count:.2f}",
                    "seconds": f"{seconds:.2f}",
                    "Polars' seconds": f"{reference[0]:.2f}" if reference else "",
                    "ratio": f"{seconds / reference[0]:.2f}" if reference else "",
                    "peak GiB": f"{peak_gib:.2f}",
                    "Polars' peak": f"{reference[1]:.2f}" if reference else "",
                    "GiB afterwards": f"{resident_gib:.2f}",
                }


def _write_formats(table: pl.DataFrame, stem: Path) -> list[Path]:
    parquet, csv, compact, events = paths = [
        stem.with_suffix(suffix) for suffix in (".parquet", ".csv", ".ratings", ".events.parquet")
    ]
    table.drop("rating").write_parquet(events)
    table.write_parquet(parquet)
    table.write_csv(csv)
    save_compact(read(parquet, time_col="none"), compact)
    return paths


def _measure_in_subprocess(
    reader: Reader, path: Path, warm_up_path: Path
) -> tuple[float, float, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_measure_read, reader, path, warm_up_path).result()


def _measure_read(reader: Reader, path: Path, warm_up_path: Path) -> tuple[float, float, float]:
    """Return the seconds of a read, and the peak and resident GiB with the result in memory."""
    reader(warm_up_path)
    _result, seconds = time_call(partial(reader, path))
    time.sleep(2)  # Polars releases freed memory with a delay.
    return seconds, read_memory_gib("VmHWM"), read_memory_gib("VmRSS")


def read_with_polars(path: Path) -> pl.DataFrame:
    """Return a table with its ids encoded as indices, but neither sorted nor validated."""
    table = pl.read_csv(path) if path.suffix == ".csv" else pl.read_parquet(path)
    for name in ("user", "item"):
        ids = table[name].unique().sort()
        indices = pl.int_range(len(ids), dtype=pl.Int32, eager=True)
        table = table.with_columns(table[name].replace_strict(ids, indices))
    return table
