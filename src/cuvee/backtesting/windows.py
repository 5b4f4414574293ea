"""The training and test data of each window of a backtest."""

from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import Any

import numpy as np
import polars as pl

from cuvee.data.catalogue import Catalogue
from cuvee.data.ratings import DAY, EPOCH, Ratings
from cuvee.errors import CuveeError
from cuvee.tables import read
from cuvee.tables.column_mapping import ColumnMapping
from cuvee.tables.compact import load_compact
from cuvee.tables.periods import ItemHistory, find_price_column, load_event_table, read_sales
from cuvee.tables.read_options import ReadOptions

_EPOCH_DATE = date(1970, 1, 1) + timedelta(seconds=EPOCH)


@dataclass(frozen=True)
class Window:
    """One period, and all that was known before it."""

    cutoff: date
    training: Ratings
    test: Ratings
    sales: pl.DataFrame | None
    """The user, item and net revenue of each of the period's rows; None without prices."""


class WindowReader:
    """Reads a log once, and cuts its raw rows at any date.

    A return or a second rating changes an earlier row as soon as the two are read together, so
    each period is read on its own. Only the column mapping and the formats come from all rows.
    `data` and `catalogue` cover all rows, and serve only to validate arguments and look up prices.
    """

    def __init__(
        self,
        source: Any,
        items: Any,
        users: Any,
        price_col: str | None,
        read_options: dict[str, Any],
    ) -> None:
        if isinstance(source, Ratings) or load_compact(source) is not None:
            raise CuveeError(
                "a backtest needs the original table: in Ratings and in a compact file, later rows "
                "have already changed earlier ones"
            )
        options = ReadOptions.from_keywords(read_options)
        self._events, mapping = load_event_table(source, options)
        all_rows = self._events.select_rows(np.ones(len(self._events.time), np.bool_))
        self.data = read(all_rows, **options.to_dict())
        if self.data.time is None:
            raise CuveeError("a backtest needs dates, and the time column is empty")
        self._read_options: dict[str, Any] = {**self.data.read_options, "kind": self.data.kind}
        self._users, self.notes = users, list(self.data.notes)
        self._items = None if items is None else ItemHistory.load(items, self.data.items, options)
        if self._items:
            all_items = self._items.dated.select_rows(np.ones(len(self._items.item_ids), np.bool_))
            self.data = read(self.data, items=all_items, item_col=options.item_col)
        self.catalogue = Catalogue.from_ratings(self.data)
        if self._items and self._items.date_column:
            self.notes.append(f"Item attributes count from their {self._items.date_column!r} on.")
        elif self._items:
            self.notes.append(
                "The item table has no dates, so each window knows the present attributes of only "
                "those items that had an event before it."
            )

        self._sales = None if price_col == "none" else self._read_sales(mapping, options, price_col)

    def list_cutoffs(self, window_count: int, days: int, end: date | str | None) -> list[date]:
        """Return the first day of each window. The last window ends before `end`.

        Raises:
            CuveeError: An argument is invalid, or the log is too short.
        """
        for name, value in ("windows", window_count), ("days", days):
            if not isinstance(value, int) or value < 1:
                raise CuveeError(f"{name} must be an integer of at least 1; got {value!r}")
        first_day, last_day = (
            _EPOCH_DATE + timedelta(int(time // DAY))
            for time in (np.nanmin(self._events.time), np.nanmax(self._events.time))
        )
        try:
            end = datetime.fromisoformat(str(end or last_day + timedelta(1))).date()
        except ValueError:
            raise CuveeError(f"end must be a date such as 2024-12-31; got {end!r}") from None
        if (end - last_day).days > days:
            raise CuveeError(
                f"the last window, of {days:,} days before {end}, is empty: the log ends on "
                f"{last_day}; give an earlier --end"
            )
        if window_count * days >= (end - first_day).days:
            raise CuveeError(
                f"{window_count:,} windows of {days:,} days before {end} leave no training data: "
                f"the log starts on {first_day}; lower --windows or --days"
            )
        return [end - timedelta(days * steps) for steps in range(window_count, 0, -1)]

    def read_window(self, cutoff: date, days: int) -> Window:
        """Return the window of `days` days from `cutoff`. Rows without a time are left out."""
        start, time = convert_to_seconds(cutoff), self._events.time
        is_test = (time >= start) & (time < start + days * DAY)
        training, test = (
            read(self._events.select_rows(keep), allow_empty=True, **self._read_options)
            for keep in (time < start, is_test)
        )
        if not len(training):
            raise CuveeError(f"no usable row is dated before {cutoff}; lower --windows or --days")
        items = self._items and self._items.select_before(start, training.items)
        id_columns = {name: self._read_options.get(name) for name in ("user_col", "item_col")}
        training = read(training, items=items, users=self._users, allow_empty=True, **id_columns)
        sales = None if self._sales is None else self._sales.filter(is_test)
        return Window(cutoff, training, test, sales)

    def _read_sales(
        self, mapping: ColumnMapping, options: ReadOptions, price_col: str | None
    ) -> pl.DataFrame | None:
        """Return each row's user, item and revenue, at the log's prices or the item table's."""
        attributes, log_columns = self.data.item_attributes, list(self._events.table.columns)
        item_prices = attributes.numeric_columns if attributes else {}
        column = price_col or find_price_column(log_columns) or find_price_column(list(item_prices))
        if column is None:
            return None
        if column in item_prices and column not in log_columns:
            sales = read_sales(self._events, mapping, options, None)
            price = np.append(item_prices[column], np.nan)[self.data.items.encode(sales["item"])]
            sales = sales.with_columns(price=pl.Series(price, nan_to_null=True))
        else:
            sales = read_sales(self._events, mapping, options, column)
        self.notes.append(f"For revenue, took {column!r} as the price (--price-col).")
        return sales.select("user", "item", revenue=pl.col("quantity") * pl.col("price"))


def convert_to_seconds(day: date) -> int:
    """Return the start of `day` in UTC, in seconds since `EPOCH`."""
    return (day - _EPOCH_DATE).days * DAY
