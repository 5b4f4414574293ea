"""Opening CSV and other delimited text."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import polars as pl

from cuvee.errors import CuveeError
from cuvee.limits import MAX_COLUMNS, require_within
from cuvee.tables.fields import UNIT_SEPARATOR, BlockParser, Row, parse_records, split_lines
from cuvee.tables.header import HEAD_ROWS, TITLE_ROWS, count_known_names, find_header, find_width
from cuvee.tables.read_options import ReadOptions
from cuvee.tables.table import SAMPLE, EmptyTableError, Request, Table
from cuvee.tables.text import LINE_END, TextFile

_HEAD_BYTES = 1 << 16
_SEPARATORS = ("\x01", "\t", "::", ";", ",", "|", " ")
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def open_delimited(text: TextFile, options: ReadOptions, prose: bool) -> Table:
    """Open delimited text. With `prose`, spaces and commas may be part of a field."""
    name, head = text.file.name, _read_head(text)
    separator = _detect_separator(head, options, prose)
    if not (records := _parse_head(head, separator)):
        raise EmptyTableError(f"{name} is empty")
    header = find_header(list(records.values()), options)
    skipped_count = [*records, len(head)][header.row_count]
    is_open_ended = prose and (header.cells is None or len(header.columns) == 1)
    parser = BlockParser(separator, header.columns, lambda n: f"{name}, line {n}", is_open_ended)

    def iter_body_blocks(size: int | None) -> Iterator[bytes]:
        remaining_count = skipped_count
        for block in text.iter_blocks(size):
            ends = [match.end() for match in islice(LINE_END.finditer(block), remaining_count)]
            remaining_count -= len(ends)
            yield block[max(ends, default=0) :]

    def iter_body(request: Request) -> Iterator[pl.DataFrame]:
        blocks = iter_body_blocks(_HEAD_BYTES if request is SAMPLE else None)
        return parser.iter_batches(blocks, skipped_count + 1, request)

    row_count = text.file.size * len(head) // sum(len(line.encode()) for line in head)
    body = Table(name, header.columns, iter_body, parser.locate_row, notes=text.notes)
    return header.clean_table(replace(body, estimated_row_count=row_count, separator=separator))


def _read_head(text: TextFile) -> list[str]:
    """Return enough lines to detect the separator and the header."""
    lines: list[str] = []
    filled_count = 0
    for block in text.iter_blocks(_HEAD_BYTES):
        if b"\0" in block:
            raise CuveeError(f"{text.file.name} holds NUL bytes; if it is text, give --encoding")
        for line in split_lines(block):
            lines.append(line)
            if (filled_count := filled_count + (not line.isspace())) == 2 * HEAD_ROWS:
                return lines
        if filled_count > 5:
            break
    return lines


def _detect_separator(head: list[str], options: ReadOptions, prose: bool) -> str:
    """Choose the separator with the most known column names, then the most uniform row width."""
    declared = re.fullmatch(r'"?sep=(.)"?\r?\n?', head[0]) if head else None
    given = UNIT_SEPARATOR if options.adjacency else options.separator or (declared and declared[1])
    if given:
        return _SEPARATOR_NAMES.get(given, given)

    candidates: dict[str, tuple[int, float]] = {}
    for separator in (each for each in _SEPARATORS if any(each in line for line in head)):
        rows = list(_parse_head(head, separator).values()) or [[]]
        width = find_width(rows)
        wide_rows = (row for row in rows[:TITLE_ROWS] if len(row) > 1)
        name_count = max((count_known_names(row, options) for row in wide_rows), default=0)
        uniformity = sum(len(row) == width for row in rows) / len(rows) * (width > 1)
        if separator == " ":
            # Spaces also occur in titles, times and column names, so they rank last.
            name_count = name_count if uniformity > 0.5 and not candidates else 0
            uniformity = uniformity / 2 + 0.25 if uniformity > 0.5 and not prose else 0
        if name_count > 1 or uniformity > 0.5:
            candidates[separator] = (name_count if name_count > 1 else 0, uniformity)
    return max(candidates, key=candidates.__getitem__, default=UNIT_SEPARATOR)


def _parse_head(head: list[str], separator: str) -> dict[int, Row]:
    """Return the non-empty records by the index of their first line."""
    width = find_width([line.split(separator) for line in head if line.strip()] or [[]])
    require_within(width, MAX_COLUMNS, "columns")
    records, _ = parse_records(head, separator, width)
    return {n: [field or None for field in row] for n, row in records.items() if any(row)}
