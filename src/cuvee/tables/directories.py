"""Opening the files at a path as one table: selecting among them, and concatenating parts."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from cuvee.errors import CuveeError
from cuvee.tables.column_names import get_role, normalize_column_name
from cuvee.tables.files import File, find_files
from cuvee.tables.formats import open_file
from cuvee.tables.messages import escape_unprintable, format_count, quote_values
from cuvee.tables.netflix import detect_netflix_columns, open_netflix
from cuvee.tables.read_options import ReadOptions
from cuvee.tables.table import LINE, Request, Table
from cuvee.tables.text import TextFile

# The interaction files of public data sets, which are distributed with other tables.
_INTERACTION_FILE = re.compile(r"(mv_\d+|combined_data_\d+|u\.data|user_artists|.*\.inter)(\..*)?")
_LINES_PER_PART = 1 << 32


def open_path(path: Path, options: ReadOptions, prose: bool, cleanup: ExitStack) -> Table:
    """Open a file, a directory or an archive. Temporary files are deleted when `cleanup` exits."""
    return open_files(escape_unprintable(path), find_files(path, cleanup), options, prose, cleanup)


def open_files(
    name: str, files: list[File], options: ReadOptions, prose: bool, cleanup: ExitStack
) -> Table:
    """Open `files`, which `find_files` found at the path `name`, as one table."""

    def open_part(file: File) -> Table:
        table = open_file(file, options, prose, cleanup)
        return _add_constants(table, parse_partition_values(file.name.removeprefix(name)))

    if len(files) == 1:
        return open_part(files[0])
    used = [file for file in files if file.prefix.strip()] or files
    used = [file for file in used if _INTERACTION_FILE.fullmatch(file.base_name)] or used
    netflix_columns = {detect_netflix_columns(file.prefix) for file in used}
    if options.separator is None and len(netflix_columns) == 1 and all(netflix_columns):
        texts = [TextFile(file, options.encoding) for file in used]
        table = open_netflix(name, texts, used[0].prefix)
    else:
        tables = _select_interactions(_align_json_parts({file: open_part(file) for file in used}))
        table, used = _concatenate_tables(name, list(tables.values())), list(tables)

    table.notes.append(f"Read {format_count(len(used), 'file')} in {name}.")
    if unused := sorted(file.base_name for file in set(files) - set(used)):
        table.notes.append(f"Left out the other files: {quote_values(unused)}.")
    return table


def parse_partition_values(relative_path: str) -> dict[str, str | None]:
    """Return the columns that Hive-style directories such as `rating=5/` encode."""
    return {
        name: None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for name, value in re.findall(r"([^/\\=]+)=([^/\\]*)(?=[/\\])", relative_path)
    }


def _align_json_parts(tables: dict[File, Table]) -> dict[File, Table]:
    """Restore the columns that a JSON part omits because they are null in all its rows."""
    stems = {re.sub(r"(?<=part-).*|[\d_-]+", "", file.base_name) for file in tables}
    nulls = dict.fromkeys(column for table in tables.values() for column in table.columns)
    are_parts = len(stems) == 1 or any(len(t.columns) == len(nulls) for t in tables.values())
    if are_parts and all(file.prefix.lstrip().startswith((b"{", b"[")) for file in tables):
        return {file: _add_constants(table, nulls) for file, table in tables.items()}
    return tables


def _select_interactions(tables: dict[File, Table]) -> dict[File, Table]:
    """Among different tables, select those named `ratings` or with user and item columns."""
    has_one_schema = len(set(map(_get_schema, tables.values()))) == 1
    if has_one_schema and all(table.has_header for table in tables.values()):
        return tables
    by_name = {f: t for f, t in tables.items() if f.base_name.partition(".")[0] == "ratings"}
    by_role = {f: t for f, t in tables.items() if {"user", "item"} <= set(map(get_role, t.columns))}
    return by_name or by_role or tables


def _get_schema(table: Table) -> frozenset[str]:
    return frozenset(map(normalize_column_name, table.columns))


def _concatenate_tables(name: str, parts: list[Table]) -> Table:
    """Return the rows of all `parts`, under the first one's spelling of the column names."""
    first, notes = parts[0], list[str]()
    if other := next((part for part in parts if _get_schema(part) != _get_schema(first)), None):
        raise CuveeError(
            f"the tables in {name} differ: {first.name} has {quote_values(first.columns)}, and "
            f"{other.name} has {quote_values(other.columns)}; give one file, or join them with "
            "--query"
        )
    spellings = {normalize_column_name(column): column for column in first.columns}

    def iter_batches(request: Request) -> Iterator[pl.DataFrame]:
        for index, part in enumerate(parts):
            respelled = (column for column in part.columns if column not in first.columns)
            renames = {column: spellings[normalize_column_name(column)] for column in respelled}
            line = pl.col(LINE).cast(pl.Int64) + index * _LINES_PER_PART
            for batch in part.iter_batches({} if renames else request):
                yield batch.rename(renames).with_columns(line)
            notes.extend(part.notes)

    return replace(
        first,
        name=name,
        iter_batches=iter_batches,
        locate_row=lambda line: parts[line // _LINES_PER_PART].locate_row(line % _LINES_PER_PART),
        estimated_row_count=sum(part.estimated_row_count for part in parts),
        is_typed=all(part.is_typed for part in parts),
        notes=notes,
    )


def _add_constants(table: Table, values: dict[str, str | None]) -> Table:
    """Add a constant column for each of `values` that the table lacks."""
    added = {n: pl.lit(value, pl.String) for n, value in values.items() if n not in table.columns}
    columns = [*table.columns, *added]
    return table.map_batches(lambda batch: batch.with_columns(**added), (), columns=columns)
