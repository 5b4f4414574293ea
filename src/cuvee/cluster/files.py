"""Splits a directory of Parquet files into chunks that workers read independently."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from cuvee import tables
from cuvee.data.ratings import Ratings
from cuvee.errors import CuveeError
from cuvee.limits import MAX_PARTITIONS
from cuvee.tables.directories import parse_partition_values
from cuvee.tables.files import list_data_files
from cuvee.tables.formats import scan_parquet_file

_TARGET_CHUNK_ROWS = 2_000_000
_MIN_CHUNK_COUNT, _MAX_CHUNK_COUNT = 4, 512
_SAMPLE_ROWS = 200_000
_PARQUET_SUFFIXES = ".parquet", ".pq", ""  # Hive writes parts without a suffix.


class RowRange(NamedTuple):
    """Consecutive rows of one file."""

    path: Path
    file_bytes: int
    partition_values: dict[str, str | None]
    """The columns that Hive-style directories such as `rating=4/` encode."""
    start: int
    row_count: int


type Chunk = list[RowRange]


class ReadPlan(NamedTuple):
    chunks: list[Chunk]
    row_count: int
    skipped_files: list[str]
    """Tables in other formats than Parquet."""


def plan_chunks(directory: Path, chunk_count: int | None) -> ReadPlan:
    """Split `directory` into about `chunk_count` chunks of similar size.

    The default count depends only on the row count. A file is split only if it is too large,
    because the files may be partitioned by user already.
    """
    if chunk_count is not None and not 1 <= chunk_count <= MAX_PARTITIONS:
        raise CuveeError(f"partitions must be from 1 to {MAX_PARTITIONS:,}, not {chunk_count}")
    paths, skipped_files = _list_parquet_files(directory)
    files = [_describe_file(path, directory) for path in paths]
    if not (total_rows := sum(file.row_count for file in files)):
        raise CuveeError(f"{directory} is empty: it has no rows in Parquet files")
    default_count = math.ceil(total_rows / _TARGET_CHUNK_ROWS)
    chunk_count = chunk_count or min(max(default_count, _MIN_CHUNK_COUNT), _MAX_CHUNK_COUNT)
    chunks: dict[int, Chunk] = {}
    preceding_rows = 0
    for file in files:
        range_count = max(round(file.row_count * chunk_count / total_rows), 1)
        range_size = max(math.ceil(file.row_count / range_count), 1)
        for start in range(0, file.row_count, range_size):
            row_count = min(range_size, file.row_count - start)
            index = (preceding_rows + row_count // 2) * chunk_count // total_rows
            chunks.setdefault(index, []).append(file._replace(start=start, row_count=row_count))
            preceding_rows += row_count
    return ReadPlan(list(chunks.values()), total_rows, skipped_files)


def sample_chunk(chunk: Chunk, total_rows: int) -> pl.DataFrame:
    """Return evenly spaced rows of `chunk`, such that all chunks give about `_SAMPLE_ROWS`."""
    return read_frame(chunk, math.ceil(total_rows / _SAMPLE_ROWS))


def concatenate_frames(frames: list[pl.DataFrame]) -> pl.DataFrame:
    """Concatenate `frames` by column name, widening the types where they differ."""
    with _name_source_in_errors("the Parquet files as one table"):
        return pl.concat(frames, how="diagonal_relaxed")


def infer_read_options(
    sample: pl.DataFrame, directory: Path, read_options: dict[str, Any]
) -> dict[str, Any]:
    """Validate a `sample` of all files, and return `read_options` with what was inferred.

    One chunk is not representative: under `rating=1/`, ratings look like implicit feedback.
    """
    with _name_source_in_errors(directory):
        ratings = tables.read(sample, **read_options)
    return ratings.read_options | {"kind": ratings.kind}


def read_chunk(chunk: Chunk, read_options: dict[str, Any]) -> Ratings:
    """Read `chunk` with the result of `infer_read_options`. It may have no usable rows."""
    frame, first = read_frame(chunk), chunk[0]
    with _name_source_in_errors(f"the rows from row {first.start + 1:,} of {first.path} on"):
        return tables.read(frame, allow_empty=True, **read_options)


def read_frame(chunk: Chunk, stride: int = 1) -> pl.DataFrame:
    """Return every `stride`-th raw row of `chunk`, with the columns that its directories encode."""
    frames = []
    for path, file_bytes, partition_values, start, row_count in chunk:
        with _name_source_in_errors(path):
            # A chunk is read again when its worker is lost, and must then be the same.
            if path.stat().st_size != file_bytes:
                raise CuveeError("it has changed, or differs between workers")
            frame = scan_parquet_file(path).slice(start, row_count).collect().gather_every(stride)
        constants = {
            name: pl.lit(value, pl.String)
            for name, value in partition_values.items()
            if name not in frame.columns
        }
        frames.append(frame.with_columns(**constants))
    return concatenate_frames(frames)


def _list_parquet_files(directory: Path) -> tuple[list[Path], list[str]]:
    """Return the Parquet files in `directory`, and the names of its other tables."""
    if not directory.exists():
        raise CuveeError(f"{directory} does not exist on the workers; all need it at this path")
    if directory.is_file():
        return [directory], []
    paths = list_data_files(directory)
    return (
        [path for path in paths if path.suffix.lower() in _PARQUET_SUFFIXES],
        [path.name for path in paths if path.suffix.lower() not in _PARQUET_SUFFIXES],
    )


def _describe_file(path: Path, directory: Path) -> RowRange:
    partition_values = parse_partition_values(path.relative_to(directory).as_posix())
    with _name_source_in_errors(path):
        row_count = scan_parquet_file(path).select(pl.len()).collect().item()
        return RowRange(path, path.stat().st_size, partition_values, 0, row_count)


@contextmanager
def _name_source_in_errors(source: object) -> Iterator[None]:
    try:
        yield
    except (CuveeError, OSError, pl.exceptions.PolarsError) as error:
        raise CuveeError(f"cannot read {source}: {error}") from None
