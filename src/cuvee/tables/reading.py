"""Reading ratings or events from any source."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl
import scipy.sparse

from cuvee.data.assemble import assemble_ratings
from cuvee.data.ids import IdMap
from cuvee.data.ratings import Pairs, Ratings
from cuvee.databases.url import parse_database_url
from cuvee.errors import CuveeError
from cuvee.limits import MAX_IDS, require_within
from cuvee.tables.ambiguity import AmbiguityError, describe_ambiguities
from cuvee.tables.attributes import read_attributes
from cuvee.tables.column_mapping import apply_export_layout, map_columns
from cuvee.tables.column_names import find_named, get_role, normalize_column_name
from cuvee.tables.compact import load_compact
from cuvee.tables.grid import explode_adjacency_lists, unpivot_grid
from cuvee.tables.interactions import InteractionReader, ReadScope
from cuvee.tables.messages import format_count
from cuvee.tables.pairs import read_pairs
from cuvee.tables.read_options import ReadOptions
from cuvee.tables.sources import open_table
from cuvee.tables.table import EmptyTableError, Table

_SIDE_TABLE_OPTIONS = ("encoding", "user_col", "item_col")


def read(
    source: Any,
    *,
    items: Any = None,
    users: Any = None,
    hidden: Any = None,
    without: Any = None,
    allow_empty: bool = False,
    keep_returns_after: int | None = None,
    **read_options: Any,
) -> Ratings:
    """Read ratings or events.

    Args:
        source: A path (file, directory or archive), a database URL, a data frame, a sparse matrix,
            a dict of columns, a list of rows, or `Ratings`.
        items: A table of item attributes. Items that only it has are added to the catalogue.
        users: A table of user attributes.
        hidden: A table of pairs that are known to exist, though their ratings are not.
        without: A table of pairs to remove.
        allow_empty: The source is part of a larger data set, such as one day's rows. It may have
            no usable rows, and the distribution of its values is not checked.
        keep_returns_after: For updates, a time in seconds since `EPOCH`. Users' later returns stay
            as negative events, because their purchases may be in other data.
        **read_options: The fields of `ReadOptions`.

    Returns:
        The interactions. Their `notes` report the column mapping and every row that was left out.

    Raises:
        CuveeError: The source is unreadable, invalid or ambiguous.
    """
    options = ReadOptions.from_keywords(read_options)
    if isinstance(source, Ratings):
        ratings = _convert_kind(source, options)
    elif options.query is None and (compact := load_compact(source)) is not None:
        usable = {"kind", *_SIDE_TABLE_OPTIONS}
        unusable = options.to_dict().items() - compact.read_options.items()
        if not allow_empty and (names := sorted({name for name, _ in unusable} - usable)):
            flag = f"--{names[0].replace('_', '-')}"
            raise CuveeError(f"{flag} does not apply to a compact file; give it when saving one")
        ratings = _convert_kind(compact, options)
    elif scipy.sparse.issparse(source):
        ratings = _read_matrix(source, options)
    else:
        with open_table(source, options) as table:
            is_path = isinstance(source, str | os.PathLike) and not parse_database_url(str(source))
            needs_titles = items is None and not (allow_empty or isinstance(source, Table))
            scope = ReadScope(
                allow_empty, needs_titles=needs_titles, keep_returns_after=keep_returns_after
            )
            ratings = _read_table(table, options, scope, str(source) if is_path else None)
        ratings = ratings if allow_empty else _require_rows(ratings, table.name)

    options = ReadOptions(**{name: getattr(options, name) for name in _SIDE_TABLE_OPTIONS})
    if items is not None:
        result = read_attributes(items, ratings.items, "item", options, allow_empty)
        ratings = replace(_extend_items(ratings, result.ids), item_attributes=result.attributes)
        ratings = _append_notes(ratings, *result.notes)
    if users is not None:
        result = read_attributes(users, ratings.users, "user", options, allow_empty)
        ratings = replace(_extend_users(ratings, result.ids), user_attributes=result.attributes)
        ratings = _append_notes(ratings, *result.notes)
    if without is not None:
        ratings = _remove_pairs(ratings, *_read_known_pairs(ratings, without, options))
    if hidden is not None:
        ratings = _add_hidden_pairs(ratings, *_read_known_pairs(ratings, hidden, options))
    return ratings


def read_history(source: Any, **read_options: Any) -> Ratings:
    """Read the interactions of new users, which may be empty.

    Besides the tables that `read` accepts, `source` may be a table without a user column, a dict
    of ratings by item, or a list of items. Those are the history of `ANONYMOUS_USER`.
    """
    options = ReadOptions.from_keywords(read_options)
    if isinstance(source, Ratings):
        return _convert_kind(source, options)
    if isinstance(source, Mapping) and all(np.ndim(value) == 0 for value in source.values()):
        source = {"item": list(source), "rating": list(source.values())}
        options = ReadOptions(kind=options.kind, not_rated=options.not_rated)
    try:
        with open_table(source, options, prose=True) as table:
            return _read_table(table, options, ReadScope(is_partial=True, is_history=True))
    except EmptyTableError:
        return read_history({}, kind=options.kind)


def _read_table(
    table: Table, options: ReadOptions, scope: ReadScope, path: str | None = None
) -> Ratings:
    """If the table is ambiguous, try the likeliest options on its first batch, for the message."""
    if not table.columns:
        raise EmptyTableError(f"{table.name} is empty")
    try:
        return _read_batches(table, options, scope)
    except AmbiguityError as error:
        try_read = partial(_read_batches, table, scope=scope, max_batches=1)
        raise CuveeError(describe_ambiguities(error, options, try_read, path)) from None


def _read_batches(
    table: Table, given: ReadOptions, scope: ReadScope, max_batches: int | None = None
) -> Ratings:
    rows, options = table, apply_export_layout(table, given)
    if given.grid:
        rows, options = unpivot_grid(table, given), replace(given, user_col=None)
    elif given.adjacency:
        rows = explode_adjacency_lists(table)
    mapping = map_columns(rows, options, user_optional=scope.is_history)
    rows = _append_years_to_titles(rows, mapping["item"]) if scope.is_history else rows
    ratings = InteractionReader(rows, mapping, options, scope).read_ratings(max_batches)

    recorded = given.to_dict() | ratings.read_options
    if table.has_header and not given.grid:  # Another file may order its columns differently.
        recorded |= {f"{r}_col": name for r, name in mapping.items() if f"{r}_col" in recorded}
    if "order" in mapping and get_role(mapping["order"]) != "order" and "time" not in mapping:
        recorded |= {"order_col": mapping["order"], "time_col": "none"}
    return replace(ratings, read_options=recorded)


def _append_years_to_titles(table: Table, column: str) -> Table:
    """Return "Title (Year)" as the item if there is a year column, to tell remakes apart."""
    years = find_named(table.columns, "year")
    if not years or not normalize_column_name(column).endswith(("title", "name")):
        return table
    title, year = pl.col(column).cast(pl.String), pl.col(years[0]).cast(pl.String)
    dated_title = title + " (" + year.str.extract(r"^(\d{4})\b") + ")"
    item = pl.when(~title.str.contains(r"\(\d{4}\)$")).then(dated_title).fill_null(title)

    inputs = [column, years[0]]
    return table.map_batches(lambda batch: batch.with_columns(item.alias(column)), inputs)


def _read_matrix(matrix: Any, options: ReadOptions) -> Ratings:
    """Rows are users and columns are items, numbered from 0. A stored zero is a rating of 0."""
    if matrix.ndim != 2 or matrix.dtype.kind == "c":
        raise CuveeError("a sparse matrix of ratings must have two dimensions and real values")
    require_within(max(matrix.shape), MAX_IDS, "rows or columns in the matrix")
    cells = matrix.tocsr().tocoo()  # As in SciPy, duplicate entries add up.
    columns = {"user": cells.row, "item": cells.col, "rating": cells.data.astype(np.float32)}
    table = Table.from_frame(pl.DataFrame(columns), "the matrix")
    options = ReadOptions(kind=options.kind, not_rated=options.not_rated, guest_ids="none")
    stored = _require_rows(_read_table(table, options, ReadScope()), table.name)

    # Empty rows and columns are users and items too.
    users, items = map(IdMap.from_count, matrix.shape)
    user, item = users.encode(stored.users.external_ids), items.encode(stored.items.external_ids)
    pairs = Pairs(user[stored.user], item[stored.item])
    ratings = assemble_ratings(users, items, pairs, stored.value, stored.kind)
    notes = ("Took the matrix's rows as users, and its columns as items.", *stored.notes[1:])
    return replace(ratings, notes=notes, read_options=stored.read_options)


def _require_rows(ratings: Ratings, name: str) -> Ratings:
    if not len(ratings):
        reasons = [note for note in ratings.notes if note.startswith("Left out")]
        raise CuveeError(" ".join([f"{name} is empty: it has no usable rows.", *reasons]))
    return ratings


def _convert_kind(ratings: Ratings, options: ReadOptions) -> Ratings:
    if options.kind in (None, ratings.kind):
        return ratings
    ratings = replace(ratings, guests=ratings.guests and _convert_kind(ratings.guests, options))
    if options.kind == "ratings":
        events = None if ratings.has_repeats else ratings.events
        return replace(ratings, kind="ratings", events=events)
    converted = replace(ratings.take(ratings.value > 0), kind="events")
    if dropped_count := len(ratings) - len(converted):
        rows = format_count(dropped_count, "row")
        return _append_notes(converted, f"Left out {rows} with a count of zero or less.")
    return converted


def _extend_items(ratings: Ratings, items: IdMap) -> Ratings:
    """Replace the item ids by `items`, which starts with them."""
    return replace(
        ratings,
        items=items,
        rows=replace(ratings.rows, column_count=len(items)),
        hidden=None if ratings.hidden is None else replace(ratings.hidden, column_count=len(items)),
        guests=None if ratings.guests is None else _extend_items(ratings.guests, items),
    )


def _extend_users(ratings: Ratings, users: IdMap) -> Ratings:
    """Replace the user ids by `users`, which starts with them."""
    if len(users) == len(ratings.users):
        return ratings
    padding, extended = (0, len(users) - len(ratings.users)), dict[str, Any]()
    for name in ("rows", "hidden", "events"):
        if (rows := getattr(ratings, name)) is not None:
            extended[name] = replace(rows, offsets=np.pad(rows.offsets, padding, "edge"))
    return replace(ratings, users=users, **extended)


def _read_known_pairs(ratings: Ratings, source: Any, options: ReadOptions) -> tuple[Pairs, int]:
    """Return the pairs in `source` whose ids are known, and its total number of rows."""
    try:
        table = read_pairs(source, encoding=options.encoding, time_col="none")
    except CuveeError:
        if not (options.user_col or options.item_col):
            raise
        table = read_pairs(source, **options.to_dict(), time_col="none")
    pairs = Pairs(ratings.users.encode(table.user), ratings.items.encode(table.item))
    return pairs.take((pairs.user >= 0) & (pairs.item >= 0)), len(pairs)


def _remove_pairs(ratings: Ratings, pairs: Pairs, given_count: int) -> Ratings:
    entries = ratings.rows.find_entries(pairs.user, pairs.item)
    is_kept = np.ones(len(ratings), np.bool_)
    is_kept[entries[entries >= 0]] = False
    rows = format_count(int((~is_kept).sum()), "row")
    note = f"Left out {rows} on request, of {given_count:,} named."
    return _require_rows(_append_notes(ratings.take(is_kept), note), "the table")


def _add_hidden_pairs(ratings: Ratings, pairs: Pairs, given_count: int) -> Ratings:
    pairs = pairs.take(ratings.rows.find_entries(pairs.user, pairs.item) < 0)
    ones = np.ones(len(pairs), np.float32)
    hidden = assemble_ratings(ratings.users, ratings.items, pairs, ones, "ratings").rows
    notes = [f"Took {format_count(len(hidden), 'pair')} as known to exist, without ratings."]
    if dropped_count := given_count - len(hidden):
        dropped = format_count(dropped_count, "hidden pair")
        notes.append(f"Left out {dropped}: rated, repeated or of unknown ids.")
    return _append_notes(replace(ratings, hidden=hidden), *notes)


def _append_notes(ratings: Ratings, *notes: str) -> Ratings:
    return replace(ratings, notes=(*ratings.notes, *notes))
