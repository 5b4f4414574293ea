"""Tables cut by date, before any row is netted or merged with a later one."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl

from cuvee.arrays import Doubles
from cuvee.data.ids import IdMap
from cuvee.errors import CuveeError
from cuvee.tables import orders
from cuvee.tables.attributes import find_key_column
from cuvee.tables.column_mapping import ColumnMapping, map_columns, resolve_column
from cuvee.tables.column_names import find_named, get_role, is_named
from cuvee.tables.columns import LoadedTable, load_side_table
from cuvee.tables.read_options import ReadOptions
from cuvee.tables.sources import open_table
from cuvee.tables.table import Table
from cuvee.tables.time_parsing import is_time_column


@dataclass(frozen=True)
class DatedTable(LoadedTable):
    """A table in memory, with the time of each row."""

    time: Doubles
    """Seconds since `EPOCH`; NaN for a row without a time."""

    @classmethod
    def from_loaded(cls, loaded: LoadedTable, column: str | None) -> Self:
        time = loaded.parse_times(column) if column else pl.Series([None] * len(loaded.rows))
        return cls(loaded.table, loaded.rows, loaded.options, time.cast(pl.Float64).to_numpy())


def load_event_table(source: Any, options: ReadOptions) -> tuple[DatedTable, ColumnMapping]:
    """Return a table of interactions with its times, and its column mapping.

    Raises:
        CuveeError: The table is unreadable, or has no times.
    """
    with open_table(source, options) as table:
        if "time" not in (mapping := map_columns(table, options)):
            raise CuveeError(f"a backtest needs dates, and {table.name} has none; give --time-col")
        loaded = LoadedTable.load(orders.fill_order_lines(table, mapping), options)
    return DatedTable.from_loaded(loaded, mapping["time"]), mapping


@dataclass(frozen=True)
class ItemHistory:
    """An item attribute table, as it could have been known at different dates."""

    dated: DatedTable
    item_ids: pl.Series
    date_column: str | None

    @classmethod
    def load(cls, source: Any, items: IdMap, options: ReadOptions) -> Self:
        """Read `source`, whose id column is the one that holds `items`."""
        loaded = load_side_table(source, options)
        sample = loaded.table.sample
        named = (c for c in sample.columns if get_role(c) == "time" or is_named(c, "item date"))
        date_column = next((column for column in named if is_time_column(sample[column])), None)
        key = find_key_column(loaded, items, "item", options.item_col, False)
        return cls(DatedTable.from_loaded(loaded, date_column), loaded.parse_ids(key), date_column)

    def select_before(self, cutoff: float, sold_items: IdMap) -> Table | None:
        """Return the rows dated before `cutoff`, and the undated rows of `sold_items`, if any."""
        is_sold = sold_items.encode(self.item_ids) >= 0
        keep = np.where(np.isnan(self.dated.time), is_sold, self.dated.time < cutoff)
        return self.dated.select_rows(keep) if keep.any() else None


def find_price_column(columns: list[str]) -> str | None:
    """Return the first of `columns` that is named like a unit price."""
    return next(iter(find_named(columns, "price")), None)


def read_sales(
    events: DatedTable, mapping: ColumnMapping, options: ReadOptions, price_column: str | None
) -> pl.DataFrame:
    """Return user, item, quantity and, from `price_column`, price for each row of `events`.

    The quantity of a return is negative. That of a view or a cancelled order is 0.
    """
    columns = {role: events.parse_ids(mapping[role]) for role in ("user", "item")}
    quantity = np.ones(len(events.rows))
    if "count" in mapping:
        quantity *= events.parse_numbers(mapping["count"], is_count=True).fill_null(0).to_numpy()
    if "event" in mapping:
        types = orders.normalize_words(events.rows[mapping["event"]])
        is_purchase = types.str.contains(orders.PURCHASE_EVENT_TYPE).to_numpy()
        is_return = types.is_in(orders.RETURN_EVENT_TYPES).to_numpy()
        quantity = np.where(is_return, -np.abs(quantity), quantity * is_purchase)
    quantity *= ~orders.find_cancelled_rows(events.rows, mapping).to_numpy()
    if price_column is not None:
        columns["price"] = events.parse_numbers(resolve_column(events.table, price_column, "price"))
    return pl.DataFrame({**columns, "quantity": quantity})
