"""The conventions of order exports: continuation lines, cancellations and returns."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from cuvee.arrays import Floats, Mask
from cuvee.data.events import Events
from cuvee.tables.column_mapping import ColumnMapping
from cuvee.tables.column_names import rank_roles
from cuvee.tables.number_parsing import NULL_TOKENS
from cuvee.tables.table import Request, Table

RETURN_EVENT_TYPES = ("refund", "refunded", "return", "returned")

PURCHASE_EVENT_TYPE = "purchase|buy|bought|order|pay|sale|transaction"
_CANCELLED_STATUS = (
    r"^(wc-)?(cancell?ed|refunded|returned|failed|void(ed)?|declined|trash|storniert"
    r"|annul(ée?|lato)|cancelad[oa])$"
)
_FALSE_FLAG = r"^(false|f|no|n|[0.,: -]+)$"


def fill_order_lines(table: Table, mapping: ColumnMapping) -> Table:
    """Copy the user, time and status from an order's first line to later lines that lack them."""
    order_columns = [mapping[role] for role in ("user", "time", "status") if role in mapping]
    if "session" not in mapping or not order_columns:
        return table
    session = pl.col(mapping["session"])
    is_first_line = (session != session.shift()).fill_null(True)
    first_line = pl.when(is_first_line).then(pl.int_range(pl.len())).forward_fill()
    is_continuation = pl.any_horizontal(
        pl.col(name).is_null() & pl.col(name).gather(first_line).is_not_null()
        for name in order_columns
    )
    names = [*order_columns, *([mapping["cancellation"]] if "cancellation" in mapping else [])]
    filled = [
        pl.col(name).fill_null(pl.when(is_continuation).then(pl.col(name).gather(first_line)))
        for name in names
    ]

    def iter_batches(request: Request) -> Iterator[pl.DataFrame]:
        previous: list[pl.DataFrame] = []  # The last line, whose order may continue.
        request = request and dict.fromkeys([mapping["session"], *names], pl.String) | dict(request)
        for batch in table.iter_batches(request):
            lines = batch.select(mapping["session"], *names)
            if any(lines[name].has_nulls() for name in order_columns):
                lines = pl.concat([*previous, lines], how="vertical_relaxed").with_columns(filled)
                batch = batch.with_columns(lines.tail(len(batch)))
            previous = [lines.tail(1)] if len(batch) else previous
            yield batch

    return replace(table, iter_batches=iter_batches)


def find_cancelled_rows(batch: pl.DataFrame, mapping: ColumnMapping) -> pl.Series:
    """Return whether each row is cancelled, by a status or by a column such as `cancelled_at`."""
    is_cancelled = pl.repeat(False, len(batch), eager=True)
    for column in (mapping[role] for role in ("status", "cancellation") if role in mapping):
        text = normalize_words(batch[column])
        if "cancellation" in rank_roles(column):
            is_cancelled |= ~(text.is_in(NULL_TOKENS) | text.str.contains(_FALSE_FLAG))
        else:
            is_cancelled |= text.str.contains(_CANCELLED_STATUS)
    return is_cancelled


def normalize_words(values: pl.Series) -> pl.Series:
    """Return event types or statuses in lower case, with "" for a missing one."""
    return values.cast(pl.String).str.strip_chars().str.to_lowercase().fill_null("")


def net_returns(events: Events, is_return: Mask) -> Floats:
    """Return each row's quantity after returns have cancelled the pair's latest purchases.

    A return, whose value is negative, becomes 0. Without an earlier purchase, it cancels nothing.
    """
    pair = (events.user.astype(np.int64) << 32) + events.item
    is_purchase = events.value > 0
    if events.event_type is not None:
        names = pl.Series(events.event_type_names)
        if (is_purchase_type := names.str.contains(PURCHASE_EVENT_TYPE).to_numpy()).any():
            is_purchase &= is_purchase_type[events.event_type]
    has_return = pl.Series(pair).is_in(pl.Series(pair[is_return]).implode()).to_numpy()
    rows = np.flatnonzero(is_return | (has_return & is_purchase))
    clocks = [clock[rows] for clock in (events.position, events.time) if clock is not None]
    rows = rows[np.lexsort([is_return[rows], *clocks, pair[rows]])]

    # What remains of a purchase is its share of the lowest balance from then on.
    quantity = pl.col("quantity")
    balance = quantity.cum_sum()
    remainder = (balance.cum_min(reverse=True) - balance + quantity).over("pair")
    value = events.value.copy()
    frame = pl.DataFrame({"pair": pair[rows], "quantity": value[rows].astype(np.float64)})
    value[rows] = frame.select(remainder.clip(0)).to_series().to_numpy()
    return value
