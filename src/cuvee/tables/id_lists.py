"""Lists of user or item ids, and item filters that may depend on stock and on the user."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import polars as pl

from cuvee import progress
from cuvee.errors import CuveeError
from cuvee.tables.column_mapping import (
    describe_columns,
    format_mapping,
    map_columns,
    resolve_given_columns,
)
from cuvee.tables.column_names import find_named, get_role, is_named
from cuvee.tables.columns import LoadedTable
from cuvee.tables.fields import UNIT_SEPARATOR
from cuvee.tables.messages import format_count, quote_value, quote_values
from cuvee.tables.read_options import ReadOptions
from cuvee.tables.stock import compute_in_stock_mask, find_stock_columns
from cuvee.tables.table import EmptyTableError, Table

type IdRole = Literal["user", "item"]


@dataclass(frozen=True)
class ItemFilter:
    """The rows of a table for `only` or `exclude`."""

    items: pl.Series
    """External ids or titles, without nulls."""
    users: pl.Series | None = None
    """The user of each item, or None if the filter applies to all users."""
    listed_users: pl.Series | None = None
    """The distinct users in the table, including those whose items are all out of stock."""


def read_ids(
    source: Any,
    *,
    of: IdRole = "item",
    column_hint: str | None = None,
    **read_options: Any,
) -> pl.Series:
    """Read the ids in a table's only column, or in its user or item column, without nulls.

    Args:
        source: Any table. An empty file has no ids.
        of: Whether the ids are of users or of items.
        column_hint: The column to use if the table has it and `read_options` name no other.
        **read_options: The fields of `ReadOptions`.

    Raises:
        CuveeError: It is ambiguous which column holds the ids.
    """
    try:
        loaded = _load_id_table(source, ReadOptions.from_keywords(read_options), of)
    except EmptyTableError:
        return pl.Series(dtype=pl.String)
    if column_hint and column_hint in loaded.table.columns and not is_named(column_hint, "id"):
        read_options = {f"{of}_col": column_hint} | read_options
    column = _select_id_column(loaded.table, ReadOptions.from_keywords(read_options), of)
    _log_columns(loaded.table, {of: column})
    return loaded.parse_ids(column).drop_nulls()


def read_item_filter(source: Any, *, in_stock: bool = False, **read_options: Any) -> ItemFilter:
    """Read a table of items. If it has a user column, each row concerns that user only.

    Args:
        source: Any table.
        in_stock: The table lists allowed items, so stock columns drop the unavailable ones.
        **read_options: The fields of `ReadOptions`. `count_col` names the stock column, and
            `user_col="none"` applies all rows to all users.

    Raises:
        CuveeError: A column is ambiguous, a stock value is not understood, or with `in_stock`
            the file is empty, which indicates a failed export.
    """
    try:
        loaded = _load_id_table(source, ReadOptions.from_keywords(read_options), "item")
    except EmptyTableError as error:
        if in_stock:
            raise CuveeError(f"{error}; a list of allowed items needs at least a header") from None
        return ItemFilter(pl.Series(dtype=pl.String))
    table, options = loaded.table, loaded.options
    stock_columns = find_stock_columns(loaded) if in_stock else []
    user_column = _find_user_column(table, options)
    item_column = _select_id_column(table, options, "item", [user_column, *stock_columns])
    _log_columns(table, {"user": user_column, "item": item_column})

    def require_rows(is_kept: pl.Series, is_valid: pl.Series, reason: str) -> pl.Series:
        if count := int((is_kept & ~is_valid).sum()):
            rows = format_count(count, "row")
            progress.log_message(f"Left out {rows} of {table.name}, {reason}.")
        return is_kept & is_valid

    items = loaded.parse_ids(item_column)
    is_kept = items.is_not_null()
    if stock_columns:
        reason = f"out of stock according to {quote_values(stock_columns)}"
        is_kept = require_rows(is_kept, compute_in_stock_mask(loaded, stock_columns), reason)
    if user_column is None:
        return ItemFilter(items.filter(is_kept))
    users = loaded.parse_ids(user_column)
    is_kept = require_rows(is_kept, users.is_not_null(), "with no user")
    listed_users = users.drop_nulls().unique(maintain_order=True)
    return ItemFilter(items.filter(is_kept), users.filter(is_kept), listed_users)


def _load_id_table(source: Any, options: ReadOptions, role: IdRole) -> LoadedTable:
    """Without a header, a comma is part of an item's title unless the first column is numeric."""
    loaded = LoadedTable.load(source, options, prose=True)
    if not (table := loaded.table).columns:
        raise EmptyTableError(f"{table.name} is empty")
    is_explicit = table.has_header or options.separator or options.get_given_columns()
    if role == "user" or is_explicit or table.is_typed or len(table.columns) == 1:
        return loaded
    if not table.sample.to_series().cast(pl.Float64, strict=False).has_nulls():
        return loaded
    loaded = LoadedTable.load(source, replace(options, separator=UNIT_SEPARATOR), prose=True)
    if (lines := loaded.table.sample.to_series()).str.contains(r"^\S+,\S+$").all():
        raise CuveeError(  # In a title, a space follows the comma.
            f"{table.name} has no header, and {quote_value(lines[0])} may be one id or several; "
            "write one id per line, or give --item-col as a position"
        )
    return loaded


def _find_user_column(table: Table, options: ReadOptions) -> str | None:
    if options.user_col is not None:
        return resolve_given_columns(table, options, ["user"]).get("user")
    columns = [column for column in table.columns if column not in options.get_given_columns()]
    if table.has_header and len(table.columns) > 1 and "user" in map(get_role, columns):
        return map_columns(replace(table, columns=columns), options, ["user"])["user"]
    return None


def _select_id_column(
    table: Table, options: ReadOptions, role: IdRole, used_columns: Sequence[str | None] = ()
) -> str:
    """Return the column of ids. A wrong guess could erase other users, so doubt is an error."""
    columns = [column for column in table.columns if column not in used_columns]
    named, generic = [c for c in columns if get_role(c) == role], find_named(columns, "id")
    unknown = [column for column in columns if get_role(column) is None]
    if getattr(options, f"{role}_col") is not None:
        return map_columns(table, options, [role])[role]
    if not table.has_header:
        # Beside an item id, text is a description. Integers may be users, stock or further ids.
        others = [table.sample[c].drop_nulls() for c in columns[1:] if table.sample[c].count()]
        integers = (other.cast(pl.String).cast(pl.Int128, strict=False) for other in others)
        if not others or (role == "item" and all(each.has_nulls() for each in integers)):
            return columns[0]
    elif generic and named == find_named(named, "descriptive"):
        # Beside an email, `id` may be the user's id or merely the row number of a request.
        if role == "item" or not named:
            return generic[0]
    elif named:
        return map_columns(replace(table, columns=columns), options, [role])[role]
    elif len(unknown) == 1 and (role == "item" or len(columns) == 1):
        return unknown[0]
    elif len(table.columns) == 1 and get_role(columns[0]) not in ("user", "item"):
        return columns[0]
    raise CuveeError(
        f"cannot tell which column of {table.name} holds the {role}s: it has "
        f"{describe_columns(table, table.columns)}; write one id per line, or give --{role}-col"
    )


def _log_columns(table: Table, column_by_role: dict[str, str | None]) -> None:
    if len(table.columns) > 1:
        mapping = {role: column for role, column in column_by_role.items() if column}
        progress.log_message(f"Took {format_mapping(mapping)} in {table.name}.")
