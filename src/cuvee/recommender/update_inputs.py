"""Reading updates and histories with the options that the training data was read with."""

import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import scipy.sparse

from cuvee import progress, tables
from cuvee.data.metadata import Dataset
from cuvee.data.ratings import Ratings
from cuvee.databases.url import find_database
from cuvee.errors import CuveeError
from cuvee.tables.column_names import get_role
from cuvee.tables.compact import load_compact
from cuvee.tables.file_queries import UnrelatedQueryError
from cuvee.tables.sources import open_table
from cuvee.tables.table import EmptyTableError, Table

type Options = dict[str, Any]

_SELECTION_OPTIONS = ("query", "table")
_EVENT_OPTIONS = ("event_weights", "event_col", "count_col")
_LAYOUT_OPTIONS = ("separator", "header", "grid", "adjacency")
"""Options that a file with a recognizable header does not need."""
_FILE_OPTIONS = ("encoding", "sheet", *_LAYOUT_OPTIONS)
_WORKBOOK_SUFFIXES = (".xls", ".xlsx", ".xlsm", ".xlsb", ".ods")


def read_new_rows(training_data: Ratings, source: Any, given: Options) -> Ratings:
    """Read `source` with the `given` options, and with those of the fit that apply to it.

    An update may come in another form than the training data, such as a data frame after a
    workbook. An option of the fit is therefore inherited only where its subject exists.
    """
    inherited = {
        name: value
        for name, value in training_data.read_options.items()
        if name not in given and name != "kind"
    }
    given = {"kind": training_data.kind, **given}
    start = training_data.latest_return_time
    if start is None and training_data.time is not None:
        start = -(2**31)  # No return has been applied yet.
    read_rows = partial(tables.read, allow_empty=True, keep_returns_after=start)
    if inherited and not isinstance(source, Ratings) and "query" not in given:
        source = load_compact(source) or source
    if not inherited or isinstance(source, Ratings) or scipy.sparse.issparse(source):
        return read_rows(source, **given)

    with ExitStack() as cleanup:

        def open_source(candidates: Options) -> tuple[Table, Options]:
            candidates = _select_source_options(source, candidates, given)
            options = tables.ReadOptions.from_keywords(candidates | given)
            return cleanup.enter_context(open_table(source, options)), candidates

        try:
            table, inherited = open_source(inherited)
        except UnrelatedQueryError:
            if "query" in given:
                raise
            table, inherited = open_source(_omit_options(inherited, *_SELECTION_OPTIONS))
        inherited = _select_column_options(table, inherited, given)
        if inherited:
            settings = ", ".join(f"{name}={value!r}" for name, value in inherited.items())
            progress.log_message(f"Using the read options of the fit: {settings}.")
        options = _omit_options(inherited | given, *_SELECTION_OPTIONS)
        return read_rows(table, **options)


def read_history_rows(training_data: Dataset, source: Any, given: Options) -> Ratings:
    """Read histories with the `given` options, and weight their event types as the fit did."""
    fit_options = training_data.read_options if isinstance(training_data, Ratings) else {}
    if "event_weights" not in fit_options:
        return tables.read_history(source, **given)
    inherited = {name: fit_options[name] for name in _EVENT_OPTIONS if name in fit_options}
    try:
        with open_table(source, tables.ReadOptions.from_keywords(given), prose=True) as table:
            options = _select_column_options(table, inherited, given) | given
            return tables.read_history(table, **_omit_options(options, *_SELECTION_OPTIONS))
    except EmptyTableError:
        return tables.read_history({}, kind=training_data.kind)


def _select_source_options(source: Any, inherited: Options, given: Options) -> Options:
    """Omit the inherited options that do not apply to this type of source."""
    if given.keys() & _SELECTION_OPTIONS:
        inherited = _omit_options(inherited, *_SELECTION_OPTIONS)
    if url := find_database(source):
        has_selection = url.query is not None or url.table is not None
        return _omit_options(inherited, *_FILE_OPTIONS, *_SELECTION_OPTIONS * has_selection)
    if not isinstance(source, str | os.PathLike):
        return _omit_options(inherited, *_FILE_OPTIONS, *_SELECTION_OPTIONS)

    path, inherited = Path(source).expanduser(), _omit_options(inherited, "table")
    if path.suffix.lower() not in _WORKBOOK_SUFFIXES:
        inherited = _omit_options(inherited, "sheet")
    can_be_reopened = path.is_file() or path.is_dir()
    if inherited.keys() & _LAYOUT_OPTIONS and can_be_reopened and "query" not in inherited | given:
        without_layout = _omit_options(inherited, *_LAYOUT_OPTIONS)
        try:
            with open_table(
                path, tables.ReadOptions.from_keywords(without_layout | given)
            ) as table:
                return (
                    without_layout if _has_named_id_columns(table, inherited | given) else inherited
                )
        except CuveeError:
            return inherited
    return inherited


def _select_column_options(table: Table, inherited: Options, given: Options) -> Options:
    """Omit the inherited options that concern a column which `table` lacks."""
    accepts_positions = not _has_named_id_columns(table, {})
    column_names = {column.casefold() for column in table.columns} | {"none"}

    def is_present(column: str) -> bool:
        is_position = column.isdecimal() and int(column) <= len(table.columns)
        return column.casefold() in column_names or (is_position and accepts_positions)

    selected = {
        name: value
        for name, value in inherited.items()
        if not name.endswith("_col") or is_present(str(value))
    }
    event_column = (selected | given).get("event_col")
    has_event_types = "event" in map(get_role, table.columns)
    if event_column is not None:
        has_event_types = str(event_column).lower() != "none"
    if "event_weights" in selected and not has_event_types:
        progress.log_message(
            f"{table.name} has no event column, so the fit's --event-weights do not apply."
        )
        del selected["event_weights"]
    return selected


def _has_named_id_columns(table: Table, options: Options) -> bool:
    """Return whether the table's header names both a user and an item column."""
    roles = set(map(get_role, table.columns))
    return table.has_header and all(
        role in roles or options.get(f"{role}_col") in table.columns for role in ("user", "item")
    )


def _omit_options(options: Options, *names: str) -> Options:
    return {name: value for name, value in options.items() if name not in names}
