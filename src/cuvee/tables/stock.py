"""Stock columns, which restrict a list of allowed items to those that are available."""

import polars as pl

from cuvee.errors import CuveeError
from cuvee.tables.column_mapping import resolve_given_columns
from cuvee.tables.column_names import find_named, get_role, is_named
from cuvee.tables.columns import LoadedTable
from cuvee.tables.messages import quote_values
from cuvee.tables.number_parsing import NULL_TOKENS, coerce_numbers

_BOOLEAN_WORDS = dict.fromkeys(["t", "true", "y", "yes", "ja", "oui", "si", "wahr"], True)
_BOOLEAN_WORDS |= dict.fromkeys(["f", "false", "n", "no", "nein", "non", "falsch"], False)
_STATUS_WORDS = dict.fromkeys(["instock", "available", "lowstock", "limitedavailability"], True)
_STATUS_WORDS |= dict.fromkeys(
    ["outofstock", "soldout", "unavailable", "notavailable", "notinstock", "discontinued"], False
)
# Shops accept orders for such items, and so offer them.
_STATUS_WORDS |= dict.fromkeys(["onbackorder", "backorder", "preorder"], True)
_HINT = "name the stock column with --count-col, or give --count-col none"


def find_stock_columns(loaded: LoadedTable) -> list[str]:
    """Return the columns that state availability. The option `count_col` overrides the search.

    Raises:
        CuveeError: No column is surely a stock column, but one may be.
    """
    table, options = loaded.table, loaded.options
    if options.count_col is not None or len(table.columns) == 1:
        return list(resolve_given_columns(table, options, ["count"]).values())
    names = [name for name in table.columns if name not in options.get_given_columns()]
    if columns := find_named(names, "stock", "sold out"):
        return columns

    def may_state_stock(values: pl.Series) -> bool:
        if get_role(values.name) in ("user", "item") or values.dtype.is_nested():  # As StockCode.
            return False
        words = _normalize_words(values)
        has_stock_values = _parse_availability(values).count() == words.count() > 0
        has_status = words.is_in(list(_STATUS_WORDS)).any()
        return has_status or (has_stock_values and is_named(values.name, "possible stock"))

    if candidates := [name for name in names if may_state_stock(table.sample[name])]:
        subject = f"{quote_values(candidates)} in {table.name}"
        raise CuveeError(f"cannot tell whether {subject} states the stock; {_HINT}")
    return []


def compute_in_stock_mask(loaded: LoadedTable, columns: list[str]) -> pl.Series:
    """Return True where one of `columns` says that the item is available and none denies it.

    Raises:
        CuveeError: A value is neither a number, a boolean nor a known status.
    """
    availability = {}
    for column in columns:
        is_available = _parse_availability(loaded.rows[column])
        is_invalid = is_available.is_null() & _normalize_words(loaded.rows[column]).is_not_null()
        problem = f"is not a quantity, a boolean or a status such as 'out of stock'; {_HINT}"
        loaded.table.reject_rows(loaded.rows, is_invalid, column, problem)
        is_inverted = is_named(column, "sold out")
        availability[column] = is_available.fill_null(True) if is_inverted else is_available
    return pl.DataFrame(availability).min_horizontal().fill_null(False)


def _parse_availability(values: pl.Series) -> pl.Series:
    """Return booleans, with null for an empty or unknown value."""
    words = _normalize_words(values)
    flags = words.replace_strict(_BOOLEAN_WORDS, default=None, return_dtype=pl.Boolean)
    flags = flags.fill_null(coerce_numbers(values.cast(pl.String)) > 0)
    statuses = words.replace_strict(_STATUS_WORDS, default=None, return_dtype=pl.Boolean)
    return statuses.fill_null(~flags if is_named(values.name, "sold out") else flags)


def _normalize_words(values: pl.Series) -> pl.Series:
    words = values.cast(pl.String).str.to_lowercase().str.replace_all(r"[\s_-]", "")
    return words.replace(NULL_TOKENS, None)
