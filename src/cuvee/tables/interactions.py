"""Converting a table with mapped columns to `Ratings`, accounting for every row."""

from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import polars as pl

from cuvee.arrays import Ints
from cuvee.compute.memory import require_memory
from cuvee.data.assemble import assemble_events
from cuvee.data.events import Events
from cuvee.data.ids import IdMap
from cuvee.data.ratings import Kind, Ratings
from cuvee.errors import CuveeError
from cuvee.limits import MAX_EVENT_TYPES, MAX_ROWS, MAX_VALUE, require_within
from cuvee.tables import orders
from cuvee.tables.accounting import IMPUTED_ORDER_NOTE, RETURNS_REASON, ReadReport
from cuvee.tables.ambiguity import AmbiguityError
from cuvee.tables.column_mapping import ColumnMapping, format_mapping
from cuvee.tables.column_names import find_named
from cuvee.tables.guests import find_guest_ids, number_guest_sessions, split_guests
from cuvee.tables.id_columns import IdEncoder, finalize_ids, find_null_ids, match_ids, parse_ids
from cuvee.tables.messages import format_count, quote_value, quote_values
from cuvee.tables.number_parsing import NumberParser, is_within_range
from cuvee.tables.read_options import ReadOptions, parse_event_weights
from cuvee.tables.table import Request, Table
from cuvee.tables.time_parsing import TimeParser
from cuvee.tables.value_checks import MIN_EVIDENCE_ROWS, check_rating_scale

ANONYMOUS_USER = "visitor"
"""The user of a history without a user column."""

_BYTES_PER_ROW = 32
_MISSING = np.iinfo(np.int32).max
_CANCELLED = "of cancelled orders (--status-col)"


@dataclass(frozen=True)
class ReadScope:
    """How a table relates to the whole data set."""

    is_partial: bool = False
    """It has too few rows to say anything about the rating scale or placeholder ids."""
    is_history: bool = False
    """It needs no user column, its rows are in order, and its ratings may all be 1."""
    needs_titles: bool = False
    """No item table is given, so an unused column of titles is worth a note."""
    keep_returns_after: int | None = None
    """Users' returns after this time are not netted, but kept as negative events."""


class InteractionReader:
    """Reads a table once, keeping only compact columns. Use an instance for one read."""

    def __init__(
        self, table: Table, mapping: ColumnMapping, options: ReadOptions, scope: ReadScope
    ) -> None:
        self.table, self.mapping, self.options, self.scope = table, mapping, options, scope
        self.value_column = mapping.get("rating") or mapping.get("count")
        self.kind: Kind = options.kind or ("ratings" if "rating" in mapping else "events")
        if self.kind == "ratings" and not self.value_column:
            problem = f"has no column of ratings among {quote_values(table.columns)}"
            raise CuveeError(f"{table.name} {problem}; give --rating-col")
        self.weights = parse_event_weights(options.event_weights) if options.event_weights else {}
        if self.weights and "event" not in mapping:
            raise CuveeError(f"--event-weights needs --event-col: {table.name} has no event types")
        if self.weights and self.kind == "ratings":
            raise CuveeError("--event-weights applies only to events; give --kind events")
        self.parse_value = NumberParser(
            table, self.value_column or "", options.decimal, options.not_rated, "count" in mapping
        )
        self.parse_position = NumberParser(table, mapping.get("order", ""), options.decimal)
        self.parse_time = TimeParser(table, mapping.get("time", ""), options.date_order)
        id_roles = (role for role in ("user", "item", "session", "event") if role in mapping)
        self.encoders = {role: IdEncoder(f"{role}s") for role in id_roles}
        # These grow in place, because concatenating chunks would need the memory twice.
        self.buffers = {role: bytearray() for role in ("value", "time", "order")}
        self.report = ReadReport()
        self.latest_return_time: int | None = None

    def read_ratings(self, max_batches: int | None = None) -> Ratings:
        """Return the rows of the first `max_batches` batches, or all rows."""
        self._scan_batches(max_batches)
        users, items, events, sessions = self._build_events()
        scanned_count, guest_ids, report = len(events), list[str](), self.report
        if null_items := find_null_ids(items):
            is_null = match_ids(items, events.item, null_items)
            events = report.drop_events(events, is_null, "with no item")
        if column := self.mapping.get("user"):
            is_partial = self.scope.is_partial
            guest_ids = find_guest_ids(self.table, column, users, events, self.options, is_partial)
            events = number_guest_sessions(events, users, sessions, guest_ids, report)
        events = self._apply_event_rules(self._fill_missing_times(events), len(users))
        if not self.scope.is_partial:
            self._check_distribution(events, len(users))
        kind = self._resolve_kind(events, ones_are_events=not self.scope.is_history)
        if self.scope.is_history and not events.has_order:
            events = replace(events, position=np.arange(len(events), dtype=np.int32))

        kept_count, guest_ratings, is_typed = len(events), None, self.table.is_typed
        items, item = finalize_ids(items, events.item, kept_count < scanned_count, is_typed)
        events = replace(events, item=item)
        if sessions is not None:
            events, guest_ratings = split_guests(events, users, items, sessions, kind, report)
        users, user = finalize_ids(users, events.user, len(events) < scanned_count, is_typed)
        events = replace(events, user=user)
        ratings = assemble_events(users, items, events, kind, overwrite=True)

        used_count = len(ratings) + len(guest_ratings or ())
        rule = f"the {'latest' if events.has_order else 'last'} rating counts"
        rule = "events add up" if kind == "events" else rule
        row_notes = report.summarize_rows(used_count, kept_count - used_count, rule)
        notes = (*self._describe_columns(), *row_notes)
        # An update's few rows may not suffice to infer these again.
        inferred = {
            "decimal": self.parse_value.decimal,
            "date_order": self.parse_time.date_order,
            "guest_ids": ",".join(guest_ids),
        }
        read_options: dict[str, Any] = {name: value for name, value in inferred.items() if value}
        ratings = replace(ratings, guests=guest_ratings, latest_return_time=self.latest_return_time)
        return replace(ratings, notes=notes, read_options=read_options)

    def _scan_batches(self, max_batches: int | None) -> None:
        _require_capacity(self.table.estimated_row_count, self.table.name, _BYTES_PER_ROW)
        table = orders.fill_order_lines(self.table, self.mapping)
        for batch in islice(table.iter_batches(self._select_dtypes()), max_batches):
            self.report.row_count += len(batch)
            _require_capacity(self.report.row_count, table.name, _BYTES_PER_ROW // 2)
            self._append_batch(batch)

    def _select_dtypes(self) -> Request:
        """Parsing numbers directly is fastest, but one failure makes a whole block text."""
        sample, dtypes = self.table.sample, dict[str, type[pl.DataType]]()
        for column in self.mapping.values():
            is_float = column == self.value_column and self.parse_value.point_is_decimal
            dtypes[column] = pl.Float32 if is_float else pl.Int64
            text = sample[column] if sample.schema[column] == pl.String else pl.Series([0])
            if text.cast(dtypes[column], strict=False).count() < max(text.count(), 1):
                dtypes[column] = pl.String
        return dtypes

    def _append_batch(self, batch: pl.DataFrame) -> None:
        """Rows are dropped before their other fields are parsed, so that those cannot raise."""
        table, mapping = self.table, self.mapping
        columns = pl.DataFrame({r: parse_ids(table, batch, mapping[r]) for r in self.encoders})

        def drop_rows(is_dropped: pl.Series, reason: str) -> None:
            nonlocal batch, columns
            if count := int(is_dropped.sum()):
                self.report.dropped_counts[reason] += count
                batch, columns = batch.filter(~is_dropped), columns.filter(~is_dropped)

        if "user" in columns and columns["user"].has_nulls():
            has_session = columns["session" if "session" in columns else "user"].is_not_null()
            drop_rows(columns["user"].is_null() & ~has_session, "with no user")
        drop_rows(columns["item"].is_null(), "with no item")
        if mapping.keys() & {"status", "cancellation"}:
            drop_rows(orders.find_cancelled_rows(batch, mapping), _CANCELLED)
        if "event" in columns:
            columns = columns.with_columns(event=orders.normalize_words(columns["event"]))
        if self.weights:
            weights = columns["event"].replace_strict({"": 0.0} | self.weights, default=None)
            problem = "has no weight in --event-weights; a weight of 0 leaves such events out"
            table.reject_rows(batch, weights.is_null(), mapping["event"], problem)
            drop_rows(weights == 0, "whose event type is empty or has the weight 0")
        if self.value_column:
            values = self.parse_value(batch)
            columns = columns.hstack([values.alias("value")])
            if not is_within_range(values, -MAX_VALUE, MAX_VALUE):
                problem = f"is beyond ±{MAX_VALUE:g}"
                table.reject_rows(batch, values.abs() > MAX_VALUE, self.value_column, problem)
            is_count = self.kind == "events"
            drop_rows(values.is_null(), "with no count" if is_count else "with no rating")
            if is_count:
                drop_rows(columns["value"] == 0, "with a count of zero")

        for role, encoder in self.encoders.items():
            encoder.append(columns[role])
        value = columns["value"] if self.value_column else np.ones(len(batch), np.float32)
        self.buffers["value"] += np.ascontiguousarray(value, np.float32).data
        if "time" in mapping:
            times = self.parse_time(batch).fill_null(_MISSING)
            self.buffers["time"] += np.ascontiguousarray(times, np.int32).data
        if "order" in mapping:
            self.buffers["order"] += np.ascontiguousarray(self.parse_position(batch), float).data

    def _build_events(self) -> tuple[IdMap, IdMap, Events, IdMap | None]:
        """Return the user ids, item ids, events and session ids. A missing id has the index -1."""
        ids, indices = dict[str, IdMap](), dict[str, Ints]()
        for role, encoder in self.encoders.items():
            ids[role], indices[role] = encoder.factorize()
        item, buffers, self.buffers = indices["item"], self.buffers, {}
        events = Events(
            indices["user"] if "user" in ids else np.zeros_like(item),
            item,
            np.frombuffer(buffers["value"], np.float32),
            np.frombuffer(buffers["time"], np.int32) if "time" in self.mapping else None,
            _encode_positions(buffers["order"]) if "order" in self.mapping else None,
            indices.get("session"),
        )
        is_event_column_certain = self.options.event_col or self.weights
        if len(ids.get("event", ())) > MAX_EVENT_TYPES and not is_event_column_certain:
            del self.mapping["event"]  # Its name misleads.
        elif "event" in ids:
            require_within(len(ids["event"]), MAX_EVENT_TYPES, "event types")
            names, types = ids["event"].external_ids.cast(pl.String), indices["event"]
            events = replace(events, event_type=types.astype(np.uint8), event_type_names=(*names,))
        users = ids.get("user", IdMap(pl.Series([ANONYMOUS_USER]).head(len(item))))
        return users, ids["item"], events, ids.get("session")

    def _fill_missing_times(self, events: Events) -> Events:
        """Put rows without a time or a position before their user's others, so never last."""
        for name, values in (("time", events.time), ("position", events.position)):
            if values is None or (len(values) and values.max() < _MISSING):
                continue
            if (is_missing := values == _MISSING).all():
                self.report.notes.append(f"The column of {name}s is empty.")
                events = replace(events, **{name: None})  # type: ignore[arg-type]
                continue
            earliest = np.full(events.user.max() + 1, _MISSING, np.int32)
            np.minimum.at(earliest, events.user, values)
            earliest[earliest == _MISSING] = earliest.min()
            values[is_missing] = earliest[events.user[is_missing]] - 1
            rows = format_count(int(is_missing.sum()), "row")
            self.report.notes.append(f"Put {rows} with no {name} {IMPUTED_ORDER_NOTE}.")
        return events

    def _apply_event_rules(self, events: Events, user_count: int) -> Events:
        """Net returns against purchases, and multiply counts by their event type's weight."""
        if self.kind == "ratings":
            return events
        is_return = events.value < 0
        if events.event_type is not None and not self.weights:
            is_return_type = np.isin(events.event_type_names, orders.RETURN_EVENT_TYPES)
            is_return |= is_return_type[events.event_type]
        if is_return.any():
            np.negative(np.abs(events.value), out=events.value, where=is_return)
            if events.time is not None:
                self.latest_return_time = int(events.time[is_return].max())
                if (start := self.scope.keep_returns_after) is not None:
                    is_return &= (events.time <= start) | (events.user >= user_count)
            events = replace(events, value=orders.net_returns(events, is_return))
            events = self.report.drop_events(events, is_return, RETURNS_REASON)
            events = self.report.drop_events(events, events.value == 0, "of returned purchases")
        if self.weights:
            weights = np.array([self.weights[name] for name in events.event_type_names], np.float32)
            events = replace(events, value=events.value * weights[events.event_type])
        return events

    def _check_distribution(self, events: Events, user_count: int) -> None:
        """Raise `AmbiguityError` if the values suggest that a column was misunderstood."""
        name, row_count = self.table.name, self.report.row_count
        if self.kind == "ratings":
            check_rating_scale(events.value, self.value_column or "", self.options)
        cancelled_count = 0 if self.options.status_col else self.report.dropped_counts[_CANCELLED]
        if 2 * cancelled_count > row_count >= MIN_EVIDENCE_ROWS:
            raise AmbiguityError(
                f"{cancelled_count:,} of {row_count:,} rows of {name} seem cancelled; name the "
                "column with --status-col, or give --status-col none",
                status_col="none",
            )
        if "session" in self.mapping and len(events) and events.user.min() >= user_count:
            message = f"no row of {name} has a user; give --user-col"
            raise AmbiguityError(message, user_col=self.mapping["session"])

    def _resolve_kind(self, events: Events, ones_are_events: bool) -> Kind:
        if self.options.kind:
            return self.options.kind
        if self.kind == "events":
            column = self.value_column
            reason = f"{quote_value(column)} counts them" if column else "there are no ratings"
        elif ones_are_events and len(events) and events.value.min() == events.value.max() == 1:
            reason = "every value is 1"
        else:
            return "ratings"
        self.report.notes.append(f"Took the rows as events, because {reason} (--kind).")
        if "event" in self.mapping and not self.weights:
            self.report.notes.append("All event types have the same weight (--event-weights).")
        return "events"

    def _describe_columns(self) -> list[str]:
        prefix = "" if self.table.has_header else "Found no header (--header). "
        notes = [f"{prefix}Took {format_mapping(self.mapping)}."]
        if unused := [name for name in self.table.columns if name not in self.mapping.values()]:
            notes.append(f"Did not use {quote_values(unused)}.")
        titles = find_named(unused, "title", "description")
        if titles and self.scope.needs_titles:
            notes.append(f"To show {quote_value(titles[0])} as titles, give --items this table.")
        return [*notes, *dict.fromkeys(self.table.notes)]


def _require_capacity(row_count: int, name: str, bytes_per_row: int) -> None:
    require_within(row_count, MAX_ROWS, f"rows in {name}")
    require_memory(row_count * bytes_per_row, f"reading {row_count:,} rows of {name}")


def _encode_positions(buffer: bytearray) -> Ints:
    """Keep integers that fit, so that an update can continue them, and else use their ranks."""
    positions = pl.Series(np.frombuffer(buffer), nan_to_null=True)
    if not (is_within_range(positions, -_MISSING + 1, _MISSING) and (positions % 1 == 0).all()):
        positions = positions.rank("dense")
    return positions.cast(pl.Int32).fill_null(_MISSING).to_numpy(writable=True)
