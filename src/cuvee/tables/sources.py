"""Opening any supported source as a `Table`."""

import os
import tarfile
import zipfile
from collections.abc import Iterator
from compression import lzma, zlib, zstd
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import polars as pl

from cuvee.databases.reading import query_database
from cuvee.databases.spool import spool_frames
from cuvee.databases.url import find_database, parse_database_url
from cuvee.errors import CuveeError
from cuvee.tables.directories import open_path
from cuvee.tables.file_queries import query_files
from cuvee.tables.in_memory import open_in_memory
from cuvee.tables.messages import escape_unprintable
from cuvee.tables.read_options import ReadOptions
from cuvee.tables.table import Table

_READ_ERRORS = (
    *(EOFError, OSError, RuntimeError, UnicodeError),
    *(lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error, zstd.ZstdError),
    *(pl.exceptions.PanicException, pl.exceptions.PolarsError),
)


@contextmanager
def open_table(source: Any, options: ReadOptions, prose: bool = False) -> Iterator[Table]:
    """Open a path, a database, an in-memory table or a `Table`, for use within the block.

    With `prose`, spaces and commas in a text file may be part of a field, as in titles.

    Raises:
        CuveeError: The source is missing, unsupported or corrupt, even if found within the block.
    """
    if isinstance(source, Table):
        yield source
        return
    url, is_path = find_database(source), isinstance(source, str | os.PathLike)
    name = escape_unprintable(url or (source if is_path else "the table"))  # Without a password.
    if options.table is not None and not url:
        raise CuveeError("--table requires a database URL or a SQLite file; on files, use --query")
    if options.query is not None and not (url or is_path):
        raise CuveeError(f"query requires a path or a database URL; got {type(source).__name__}")
    with wrap_read_errors(name), ExitStack() as cleanup:
        if url or options.query is not None:
            name, frames = (
                query_database(url, options.query, options.table)
                if url
                else (f"the query on {name}", query_files(Path(source).expanduser(), options))
            )
            # A query runs only once, since a second run could return other rows or another order.
            replay = cleanup.enter_context(spool_frames(cleanup.enter_context(closing(frames))))
            columns = next(replay()).columns
            yield Table.from_batches(escape_unprintable(name), columns, lambda _: replay())
        elif is_path:
            yield open_path(Path(source).expanduser(), options, prose, cleanup)
        else:
            yield open_in_memory(source, options.grid)


def is_table_source(value: object) -> bool:
    """Return whether `value` is a path object, data frame or database URL, and not a set of ids."""
    is_frame = hasattr(value, "columns")
    return is_frame or isinstance(value, os.PathLike) or parse_database_url(value) is not None


@contextmanager
def wrap_read_errors(name: str) -> Iterator[None]:
    """Re-raise I/O, decompression and parsing errors as a `CuveeError` about the source `name`."""
    try:
        yield
    except _READ_ERRORS as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0][:200]
        reason = escape_unprintable(reason or "it is damaged")
        raise CuveeError(f"cannot read {name}: {reason}") from error
