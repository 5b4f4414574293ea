"""Reading from PostgreSQL and writing to it, against the driver's own read and binary COPY.

It starts a temporary server on loopback, so PostgreSQL's binaries must be installed.
"""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import adbc_driver_postgresql.dbapi
import polars as pl

from benchmarks.harness import Row, Split, read_memory_gib, time_call
from benchmarks.synthetic import make_netflix_split
from cuvee.tables import read, write_table
from tests.postgres import find_binary_directory, run_postgres_server

type Reader = Callable[[str, str], object]

_WARM_UP_ROW_COUNT = 20_000


def run(splits: list[Split], ratings: int = 10_000_000, repeats: int = 3) -> Iterator[Row]:
    if (binary_directory := find_binary_directory()) is None:
        sys.exit("this suite requires PostgreSQL's server binaries")
    with run_postgres_server(binary_directory) as server:
        for split in splits or [make_netflix_split(ratings)]:
            url = server.create_database()
            # An event log is not ordered by user, so sorting it is part of Cuvee's cost.
            table = pl.read_parquet(split.train).sample(fraction=1, shuffle=True, seed=0)
            if "timestamp" in table.columns and table["timestamp"].dtype.is_integer():
                table = table.with_columns(pl.from_epoch("timestamp", "s"))
            copy_seconds = time_call(partial(write_with_driver, table, url))[1]
            write_seconds = time_call(partial(write_table, table, url, table="ratings"))[1]
            row_count = table.height
            del table
            read_with_driver(url, "SELECT count(*) FROM ratings")  # The first scan sets hint bits.
            driver_seconds, driver_gib = _measure_in_subprocess(read_with_driver, url, repeats)
            seconds, peak_gib = _measure_in_subprocess(read_with_cuvee, url, repeats)
            yield {
                "data": split.name,
                "rows": f"{row_count:,}",
                "read seconds": f"{seconds:.2f}",
                "driver's seconds": f"{driver_seconds:.2f}",
                "ratio": f"{seconds / driver_seconds:.2f}",
                "peak GiB": f"{peak_gib:.2f}",
                "driver's peak": f"{driver_gib:.2f}",
                "write seconds": f"{write_seconds:.2f}",
                "driver's COPY": f"{copy_seconds:.2f}",
            }


def read_with_cuvee(url: str, query: str) -> object:
    """Return validated and sorted ratings, with their ids encoded."""
    return read(url, query=query)


def read_with_driver(url: str, query: str) -> object:
    """Return the raw result as an Arrow table."""
    with adbc_driver_postgresql.dbapi.connect(url) as connection, connection.cursor() as cursor:
        cursor.execute(query)
        return cursor.fetch_arrow_table()


def write_with_driver(table: pl.DataFrame, url: str) -> None:
    """Send one binary COPY into a new table, which is the floor for a write."""
    with adbc_driver_postgresql.dbapi.connect(url) as connection, connection.cursor() as cursor:
        cursor.adbc_ingest("reference", table.to_arrow())
        connection.commit()


def _measure_in_subprocess(reader: Reader, url: str, repeats: int) -> tuple[float, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_measure_read, reader, url, repeats).result()


def _measure_read(reader: Reader, url: str, repeats: int) -> tuple[float, float]:
    """Return the minimum seconds of a read, and the peak GiB up to the end of the first."""
    reader(url, f"SELECT * FROM ratings LIMIT {_WARM_UP_ROW_COUNT}")
    read_all = partial(reader, url, "SELECT * FROM ratings")
    seconds = [time_call(read_all)[1]]
    peak_gib = read_memory_gib("VmHWM")
    seconds += [time_call(read_all)[1] for _ in range(repeats - 1)]
    return min(seconds), peak_gib
