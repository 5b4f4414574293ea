"""The Netflix Prize format.

A line "17:" names a movie. The lines after it hold user,rating,date or user,date or user.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence

import polars as pl

from cuvee.tables.fields import BlockParser
from cuvee.tables.table import LINE, Request, Table
from cuvee.tables.text import TextFile

_BLOCK_BYTES = 1 << 22


def detect_netflix_columns(prefix: bytes) -> tuple[str, ...]:
    """Return the columns of a file that starts with `prefix`, or () for another format."""
    if not re.match(rb"\s*\d+:[ \t]*[\r\n]", prefix):
        return ()
    fields = next((line for line in prefix.split() if not line.endswith(b":")), b",,").split(b",")
    has_date_only = len(fields) == 2 and b"-" in fields[1][1:]
    return ("user", "date") if has_date_only else ("user", "rating", "date")[: len(fields)]


def open_netflix(name: str, texts: Sequence[TextFile], prefix: bytes) -> Table:
    """Open files that all have the columns of `prefix` as one table."""
    columns, user = detect_netflix_columns(prefix), pl.col("user")
    names, line_offsets = ["user", "item", *columns[1:]], list[int]()
    is_movie_line = user.str.ends_with(":").fill_null(False)
    is_data_line = ~is_movie_line & pl.any_horizontal(pl.col(columns).is_not_null())
    movies = pl.when(is_movie_line).then(user.str.strip_suffix(":")).forward_fill()

    def iter_blocks() -> Iterator[bytes]:
        """Join the files into large blocks, as parsing 17,770 files one by one is slow."""
        line_count, buffer = 0, bytearray()
        for index, text in enumerate(texts):
            line_offsets[index : index + 1] = [line_count]
            for block in text.iter_blocks():
                block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
                line_count += block.count(b"\n")
                buffer += block
                if len(buffer) >= _BLOCK_BYTES:
                    yield buffer.take_bytes()
        yield buffer.take_bytes()

    def locate_row(line: int) -> str:
        index = bisect_right(line_offsets, line - 1) - 1
        return f"{texts[index].file.name}, line {line - line_offsets[index]}"

    def iter_batches(request: Request) -> Iterator[pl.DataFrame]:
        movie = None
        for batch in BlockParser(",", columns, locate_row).iter_batches(iter_blocks(), 1, {}):
            batch = batch.with_columns(item=movies.fill_null(pl.lit(movie, pl.String)))
            movie = batch["item"].last() or movie
            yield batch.filter(is_data_line).select(LINE, *names)

    count = sum(text.file.size for text in texts) * prefix.count(b"\n") // len(prefix)
    return Table(name, names, iter_batches, locate_row, is_typed=False, estimated_row_count=count)
