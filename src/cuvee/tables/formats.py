"""Opening one file. Its content, not its name, determines the format."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import polars as pl

from cuvee.compute.memory import require_memory
from cuvee.errors import CuveeError
from cuvee.tables.delimited import open_delimited
from cuvee.tables.files import File
from cuvee.tables.messages import quote_value
from cuvee.tables.netflix import detect_netflix_columns, open_netflix
from cuvee.tables.read_options import ReadOptions
from cuvee.tables.table import (
    BATCH_ROWS,
    SAMPLE,
    SAMPLE_ROWS,
    Request,
    Table,
    convert_offset_time_zones,
)
from cuvee.tables.text import TextFile
from cuvee.tables.workbooks import open_workbook


def scan_parquet_file(path: Path) -> pl.LazyFrame:
    """Scan one Parquet file, without the partition columns in its path."""
    scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)
    return convert_offset_time_zones(scan, scan.collect_schema())


_SCANNERS: dict[bytes, Callable[[Path], pl.LazyFrame]] = {
    rb"PAR1[\x15\0]": scan_parquet_file,
    rb"ARROW1\0": lambda path: pl.scan_ipc(path, glob=False),
    rb"\xff{4}": lambda path: pl.read_ipc_stream(path).lazy(),
}


def open_file(file: File, options: ReadOptions, prose: bool, cleanup: ExitStack) -> Table:
    """Open `file` as a table. Temporary files are deleted when `cleanup` exits."""
    for magic, scan_file in _SCANNERS.items():
        if re.match(magic, file.prefix):
            return _open_scan(scan_file(file.extract_to_disk(cleanup)), file.name)
    if file.prefix.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return open_workbook(file.extract_to_disk(cleanup), file.name, options)

    text = TextFile(file, options.encoding)
    prefix = next(text.iter_chunks(1 << 12))
    # JSON below a comment or a code fence is reported as invalid JSON, not read as CSV.
    if re.match(rb'(\s*(#|//|```).*\n)*\s*\{\s*"', prefix):
        return _open_json_lines(text)
    if re.match(rb'\s*\[\s*\{\s*"', prefix):
        require_memory(20 * file.size, f"reading {file.name}")
        frame = _parse_json(pl.read_json, b"".join(text.iter_chunks(1 << 23)), file.name)
        return Table.from_frame(frame, file.name, notes=text.notes)
    if detect_netflix_columns(prefix) and options.separator is None:
        return open_netflix(file.name, [text], prefix)
    return open_delimited(text, options, prose)


def _open_scan(scan: pl.LazyFrame, name: str) -> Table:
    schema, row_count = scan.collect_schema(), scan.select(pl.len()).collect().item()
    scan = convert_offset_time_zones(scan, schema)

    def iter_batches(request: Request) -> Iterable[pl.DataFrame]:
        if request is SAMPLE:
            return [scan.head(SAMPLE_ROWS).collect()]
        query = scan.select(pl.selectors.by_name([c for c in schema if c in request] or [*schema]))
        is_small = row_count <= BATCH_ROWS
        return [query.collect()] if is_small else query.collect_batches(chunk_size=BATCH_ROWS)

    return Table.from_batches(name, schema.names(), iter_batches, estimated_row_count=row_count)


def _open_json_lines(text: TextFile) -> Table:
    name, columns = text.file.name, list[str]()

    def iter_batches(request: Request) -> Iterator[pl.DataFrame]:
        for block in filter(bytes.strip, text.iter_blocks()):
            batch = _parse_json(pl.read_ndjson, block.replace(b"\r", b"\n"), name)
            yield batch.with_columns(pl.lit(None).alias(c) for c in columns if c not in batch)

    columns += next(iter_batches(SAMPLE)).columns
    return Table.from_batches(name, columns, iter_batches, notes=text.notes)


def _parse_json(parse: Callable[..., pl.DataFrame], text: bytes, name: str) -> pl.DataFrame:
    if b"NaN" in text:  # Python writes missing numbers as NaN, which is invalid JSON.
        text = re.sub(rb'(?<=\w":) ?NaN\b', b"null", text)
    try:
        return parse(text, infer_schema_length=None)
    except pl.exceptions.ComputeError as error:
        raise CuveeError(f"{name} is not a table in valid JSON: {quote_value(error)}") from error
