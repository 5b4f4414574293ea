"""Opening a sheet of an Excel or OpenDocument workbook."""

from pathlib import Path

import polars as pl
lazy import fastexcel

from cuvee.errors import CuveeError
from cuvee.tables.header import HEAD_ROWS, TITLE_ROWS, count_known_names, find_header
from cuvee.tables.messages import quote_value, quote_values
from cuvee.tables.read_options import ReadOptions
from cuvee.tables.table import LINE, EmptyTableError, Table


def open_workbook(path: Path, name: str, options: ReadOptions) -> Table:
    """Open the sheet that `options.sheet` names, or the only sheet that holds a table."""
    try:
        workbook = fastexcel.read_excel(path.read_bytes())
        titles = _select_titles(workbook.sheet_names, options.sheet, name)
        sheets = {title: _read_cells(workbook, title) for title in titles}
    except fastexcel.FastExcelError as error:
        reason = str(error).partition("\n")[0]
        raise CuveeError(f"cannot read the workbook {name}: {reason}") from error

    def has_known_names(title: str) -> bool:
        rows = sheets[title].head(TITLE_ROWS).drop(LINE).rows()
        return any(count_known_names(row, options) > 1 for row in rows)

    if not (titles := [title for title in titles if sheets[title].height]):
        raise EmptyTableError(f"{name} is empty")
    if len(titles := list(filter(has_known_names, titles)) or titles) > 1:
        raise CuveeError(f"{name} has several tables, {quote_values(titles)}; give --sheet")
    header = find_header(sheets[titles[0]].head(HEAD_ROWS).drop(LINE).rows(), options)
    body = sheets[titles[0]].slice(header.row_count)
    body.columns = [LINE, *header.columns]
    notes = [f"Read the sheet {quote_value(titles[0])} of {name} (--sheet)."]
    table = Table(name, header.columns, lambda _: [body], lambda n: f"{name}, row {n}", notes=notes)
    return header.clean_table(table)


def _select_titles(titles: list[str], sheet: str | None, name: str) -> list[str]:
    if sheet is None:
        return titles
    by_name = {str(n): title for n, title in enumerate(titles, 1)} | {t: t for t in titles}
    if sheet not in by_name:
        raise CuveeError(f"{name} has no sheet {quote_value(sheet)}, only {quote_values(titles)}")
    return [by_name[sheet]]


def _read_cells(workbook: fastexcel.ExcelReader, title: str) -> pl.DataFrame:
    """Return the non-empty rows of a sheet, as text."""
    cells = pl.DataFrame(workbook.load_sheet(title, header_row=None, skip_rows=0, dtypes="string"))
    cells = cells.select(pl.all().str.strip_chars().replace("", None)).with_row_index(LINE, 1)
    return cells.filter(pl.any_horizontal(False, pl.exclude(LINE).is_not_null()))
