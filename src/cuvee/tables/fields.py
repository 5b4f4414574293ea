"""Splitting blocks of delimited text into fields.

Polars parses blocks that conform to RFC 4180. Its behaviour is undefined for all others, which go
to the slower `csv` module: stray or escaped quotes, quoted line breaks, ragged rows.
"""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import polars as pl

from cuvee.errors import CuveeError
from cuvee.limits import MAX_LINE_BYTES
from cuvee.tables.formulas import unescape_formulas
from cuvee.tables.table import LINE, Request

UNIT_SEPARATOR = "\x1f"
"""A separator that does not occur in text, so that each line is one field."""

_SCAN_BYTES = 1 << 18
_QUOTED_FIELD = re.compile(r'"((?:[^"]|"")*+)"')
_NUMBER_OR_DATE = re.compile(r"\d[\d.:/ -]*\s*")

type Row = Sequence[str | None]


@dataclass(frozen=True)
class BlockParser:
    """Parses text into String columns, with null for an empty field."""

    separator: str
    """A space matches any run of spaces and tabs. Only one-character separators allow quoting."""
    columns: Sequence[str]
    locate_row: Callable[[int], str]
    is_open_ended: bool = False
    """Whether the last column may contain the separator without quotes."""

    def iter_batches(
        self, blocks: Iterable[bytes], line: int, request: Request
    ) -> Iterator[pl.DataFrame]:
        """Yield a batch for each block, and a final one. `line` numbers the first line."""
        pending: list[str] = []  # The lines of a quoted field that continues in the next block.
        for block in blocks:
            if not pending and (batch := self._parse_with_polars(block, request)) is not None:
                batch, line_count = batch.with_row_index(LINE, line), batch.height
            else:
                pending += split_lines(block)
                batch, line_count = self._parse_with_csv(pending, line, is_final=False)
                del pending[:line_count]
            yield batch
            line += line_count
        yield self._parse_with_csv(pending, line, is_final=True)[0]

    def _parse_with_polars(self, block: bytes, request: Request) -> pl.DataFrame | None:
        separator, quote = self.separator, '"' if len(self.separator) == 1 else None
        has_quotes = bool(quote) and b'"' in block
        if len(separator.encode()) > 1:
            if has_quotes or UNIT_SEPARATOR.encode() in block:
                return None
            block = block.replace(separator.encode(), UNIT_SEPARATOR.encode())
            separator = UNIT_SEPARATOR
        if has_quotes or separator == " " or (b"\r" in block and re.search(rb"\r[^\n]", block)):
            pattern = _build_block_pattern(separator, bool(quote))
            if not pl.Series([block.decode()]).str.contains(pattern).item():
                return None
        # With a generated header, Polars cannot mistake the first bytes for a compression format.
        content = separator.join(map(str, range(len(self.columns)))).encode() + b"\n" + block
        has_blanks = any(blank.encode() in block for blank in " \t" if blank != separator)
        if request and (has_quotes or _has_padded_integers(content, separator)):
            request = {}
        for dtypes in (request, {}) if request else ({},):
            schema = {str(n): dtypes.get(name, pl.String) for n, name in enumerate(self.columns)}
            with suppress(pl.exceptions.PolarsError):
                batch = pl.read_csv(content, separator=separator, quote_char=quote, schema=schema)
                batch.columns = list(self.columns)
                text = pl.col(pl.String) if has_quotes else pl.col(pl.String).str.strip_chars()
                is_clean = block.isascii() and not (has_quotes or has_blanks)
                batch = batch if is_clean else batch.with_columns(pl.when(text != "").then(text))
                return unescape_formulas(batch) if b"'" in block else batch
        return None

    def _parse_with_csv(
        self, lines: list[str], first_line: int, is_final: bool
    ) -> tuple[pl.DataFrame, int]:
        """Return a batch, and the number of `lines` that it covers."""
        width = len(self.columns)
        records, line_count = parse_records(lines, self.separator, width, is_final)
        for index, record in records.items():
            if not any(record[width:]):
                continue
            if not self.is_open_ended:
                raise CuveeError(
                    f"{self.locate_row(first_line + index)}: more than the {width} fields of the "
                    "other rows; quote fields that hold the separator, or give --separator"
                )
            last_field = lines[index].split(self.separator, width - 1)[-1].strip()
            records[index] = [*record[: width - 1], last_field]
        columns, nulls = zip_longest(*records.values()), [None] * len(records)
        batch = pl.DataFrame(
            pl.Series(name, next(columns, nulls), pl.String).replace("", None)
            for name in self.columns
        )
        line_numbers = pl.Series(LINE, list(records), pl.UInt32) + first_line
        return unescape_formulas(batch).insert_column(0, line_numbers), line_count


def split_lines(block: bytes) -> list[str]:
    """Split at LF, CRLF and CR, keeping the line ends."""
    return io.StringIO(block.decode(), newline="").readlines()


def parse_records(
    lines: list[str], separator: str, width: int, is_final: bool = True
) -> tuple[dict[int, Row], int]:
    """Return the records by the index of their first line, and the number of lines consumed.

    `width` is the expected number of fields. Unless `is_final`, parsing stops at a quoted field
    that is still open after the last line.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    records: dict[int, Row] = {}
    index, rejected_until, delimiter = 0, 0, None if separator == " " else separator
    while index < len(lines):
        if '"' not in lines[index] or len(separator) > 1:
            records[index] = tuple([field.strip() for field in lines[index].split(delimiter)])
            index += 1
            continue
        # The lines of a rejected span are parsed one by one, which keeps the time linear.
        stop = index + 1 if index < rejected_until else len(lines)
        record, line_count = _parse_quoted(lines, range(index, stop), separator, width)
        if record is None:
            may_continue = not is_final and index + line_count == len(lines)
            if may_continue and sum(map(len, lines[index:])) < MAX_LINE_BYTES:
                break
            rejected_until = max(rejected_until, index + line_count - 1)
            record, line_count = _parse_literally(lines[index], separator, width), 1
        records[index] = record
        index += line_count
    return records, index


def _parse_quoted(
    lines: list[str], indices: range, separator: str, width: int
) -> tuple[Row | None, int]:
    """Return one record, or None if its quoting is invalid, and the number of lines examined."""
    examined_count = 0
    for escaped_quote in ('""', '\\"'):  # RFC 4180's, then Spark's.
        source = (lines[index].replace(escaped_quote, '""') for index in indices)
        reader = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=True)
        with suppress(csv.Error):
            fields = next(reader)
            span = lines[indices.start : indices.start + reader.line_num]
            raw = "".join(span).replace(escaped_quote, '""')
            is_misread = '\\"' in raw and escaped_quote == '""' and any(fields[width:])
            if not is_misread and not _hides_rows(span, fields, separator, width):
                return [_strip_unless_quoted(field, raw) for field in fields], len(span)
        examined_count = max(examined_count, reader.line_num)
    return None, examined_count


def _hides_rows(span: list[str], fields: list[str], separator: str, width: int) -> bool:
    """Whether two stray quotes, as in `"Best cable` and `Fits my 27"`, enclose other fields."""
    if len(span) == 1 and (separator != "\t" or len(fields) >= width):
        return False
    rows = [line.split(separator) for line in span if line.strip()]
    if separator == "\t":
        return 2 * sum(len(row) >= width for row in rows) > len(rows)
    # Prose has commas, so the lines must also have a numeric column in common.
    return {len(row) for row in rows} == {width} and any(
        all(map(_NUMBER_OR_DATE.fullmatch, column)) for column in zip(*rows, strict=True)
    )


def _strip_unless_quoted(field: str, raw: str) -> str:
    stripped = field.strip()
    return field if stripped != field and f'"{field.replace('"', '""')}"' in raw else stripped


def _parse_literally(line: str, separator: str, width: int) -> Row:
    """Split a line whose quotes are text unless they enclose a whole field."""
    fields = line.split(None if separator == " " else separator)
    if len(fields) > width and line.count('"') % 2 == 0:
        fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    matches = ((field.strip(), _QUOTED_FIELD.fullmatch(field.strip())) for field in fields)
    return [match[1].replace('""', '"') if match else text for text, match in matches]


def _build_block_pattern(separator: str, allows_quotes: bool) -> str:
    """Match a block in which each field is unpadded, or is quoted and on one line."""
    delimiter = rf"\x{ord(separator):02x}"
    special = delimiter + '"' * allows_quotes
    field = rf"[^\s{special}](?:[^\r\n{'\\t' * (separator == ' ')}{special}]*[^\s{special}])?"
    if allows_quotes:
        field += rf'|"(?:[^"\r\n{"\\t" * (separator == "\t")}]|"")*"'
    field = f"(?:{field}){'' if separator == ' ' else '?'}"
    return rf"\A(?:(?:{field}(?:{delimiter}{field})*)?\r?\n)*\z"


def _has_padded_integers(content: bytes, separator: str) -> bool:
    """Whether a field starts like 007, +7 or -0, which an integer would lose, or with a blank."""
    text, (tab, space, zero, nine, plus, minus) = np.frombuffer(content, np.uint8), b"\t 09+-"
    for start in range(0, len(text), _SCAN_BYTES):  # In chunks that fit the CPU cache.
        chunk = text[start : start + _SCAN_BYTES + 2]
        is_start = (chunk[:-2] == ord("\n")) | (chunk[:-2] == ord(separator))
        is_start &= chunk[1:-1] <= zero
        if not is_start.any():
            continue
        starts = np.flatnonzero(is_start)
        first, second = chunk[starts + 1], chunk[starts + 2]
        is_padded = ((first == tab) | (first == space)) & (first != ord(separator))
        is_padded |= (first == plus) | ((first == minus) & (second == zero))
        if (is_padded | ((first == zero) & (second >= zero) & (second <= nine))).any():
            return True
    return False
