"""Histories as queries: of users who were not in training, or with events that came after it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from cuvee import progress, tables
from cuvee.arrays import Floats, Ints, Mask
from cuvee.data.assemble import assemble_events
from cuvee.data.catalogue import Catalogue
from cuvee.data.events import Events
from cuvee.data.ids import IdMap
from cuvee.data.metadata import Dataset, DatasetMetadata
from cuvee.data.ratings import Ratings
from cuvee.errors import CuveeError
from cuvee.recommender.update_inputs import read_history_rows
from cuvee.tables.interactions import ANONYMOUS_USER

_MAX_EVENT_VALUE = 1e12


def read_histories(
    history: Any, data: Dataset, catalogue: Catalogue, liked: float, **read_options: Any
) -> Ratings:
    """Return `history` over the items of `data`. An item without a rating counts as `liked`.

    Without times or positions of its own, a history is in the order given, and has just happened.
    """
    default_value, user_attributes = liked if data.kind == "ratings" else 1.0, None
    if isinstance(history, set) and all(map(is_scalar_id, history)):
        history = sorted(history, key=str)
    # One user's items bypass the table reader, which would take longer than their ranking.
    if isinstance(history, list | tuple) and all(map(is_scalar_id, history)):
        users, events = _build_one_history(catalogue, history, [default_value] * len(history))
    elif isinstance(history, Mapping) and all(isinstance(each, Real) for each in history.values()):
        users, events = _build_one_history(catalogue, history, list(history.values()))
    else:
        table = _read_history_table(history, data, read_options)
        if not len(table.users):
            return read_histories([], data, catalogue, liked)
        users, events = table.users, table.to_events()
        value = events.value if table.kind == data.kind else np.full(len(events), default_value)
        item = catalogue.encode(table.items.external_ids)[events.item]
        events = replace(events, item=item, value=value.astype(np.float32, copy=False))
    require_plausible_values(events.value, data)

    is_known = events.item >= 0
    if unknown_count := int(np.count_nonzero(~is_known)):
        progress.log_message(
            f"{unknown_count:,} of {len(events):,} rows of the history have an unknown item."
        )
    if data.user_attributes:
        user_attributes = data.user_attributes.select_rows(np.full(len(users), -1, np.int32))
    events = _match_order_columns(events.take(is_known), data)
    histories = assemble_events(users, data.items, events, data.kind)
    return replace(histories, user_attributes=user_attributes, item_attributes=data.item_attributes)


def append_events(data: Ratings, users: Ints, events: Events) -> Ratings:
    """Return the histories of `users` in `data`, followed by `events`.

    Args:
        users: Indices into `data`; -1 has no stored history.
        events: Its `user` column indexes `users`, and so does the result. Events without times or
            positions follow the stored ones in the order given.
    """
    if data.events is None:
        rows, entries = data.rows.select_rows(users)
        time = None if data.time is None else data.time[entries]
        stored = Events(rows.row_index, rows.indices, data.value[entries], time)
    else:
        stored = data.events.select_users(users).to_events()
    events = _match_order_columns(events, data)
    if data.time is None and data.has_order:
        # The stored steps, and after them the new events in the order of their own keys.
        assert data.events is not None
        steps = data.events.select_users(users).step_index
        events = events.take(events.compute_order())
        positions = len(steps) + np.arange(len(events), dtype=np.int32)
        stored, events = replace(stored, position=steps), replace(events, position=positions)
    elif stored.position is not None and events.position is None:
        positions = stored.position.max(initial=0) + 1 + np.arange(len(events), dtype=np.int32)
        events = replace(events, position=positions)
    if stored.session is not None and events.session is None:
        events = replace(events, session=np.zeros(len(events), np.int32))
    events = Events.concatenate([stored, events])
    return replace(
        assemble_events(_get_numbered_users(len(users)), data.items, events, data.kind),
        hidden=None if data.hidden is None else data.hidden.select_rows(users)[0],
        user_attributes=data.user_attributes and data.user_attributes.select_rows(users),
        item_attributes=data.item_attributes,
    )


def find_history_users(histories: Ratings, users: pl.Series, is_in_model: Mask) -> Ints:
    """Return the index of each of `users` in `histories`. A nameless one is all unknown users."""
    if histories.users.external_ids.to_list() == [ANONYMOUS_USER]:
        return np.where(is_in_model, -1, 0).astype(np.int32)
    return histories.users.encode(users)


def is_scalar_id(value: Any) -> bool:
    """Return whether `value` is one id, and not a collection or a table."""
    return isinstance(value, str | Real)


def require_plausible_values(values: Floats, data: Dataset) -> None:
    """Raise CuveeError for event values of 0, and for ratings far outside the scale of `data`."""
    if data.kind == "events":
        is_valid = (values != 0) & (np.abs(values) <= _MAX_EVENT_VALUE)
        expected = "a count above 0, or a negative weight"
    else:
        low, high = data.scale
        margin = (high - low) / 2 or abs(high) + 1
        is_valid = (values >= low - margin) & (values <= high + margin)
        expected = f"on the model's scale, {low:g} to {high:g}"
    if not is_valid.all():
        raise CuveeError(f"the value {values[~is_valid][0]:g} is not {expected}")


def _match_order_columns(events: Events, data: Dataset) -> Events:
    """Give `events` times exactly if `data` has them, and an order if `data` has one."""
    if data.time is not None:
        if events.time is not None:
            return events
        return replace(events, time=np.full(len(events), data.now - 1, np.int32))
    if isinstance(data, DatasetMetadata) and events.time is not None:
        return events  # It keeps no times, though its model may decay a history by them.
    if events.time is not None or (data.has_order and not events.has_order):
        position = np.empty(len(events), np.int32)
        position[events.compute_order()] = np.arange(len(events))
        return replace(events, time=None, position=position)
    return events


@lru_cache(maxsize=256)
def _get_numbered_users(count: int) -> IdMap:
    """Cached, because a server calls this for every batch."""
    return IdMap.from_count(count)


def _build_one_history(catalogue: Catalogue, items: Any, values: list[Any]) -> tuple[IdMap, Events]:
    with np.errstate(over="ignore"):
        value = np.array(values, np.float32)
    events = Events(np.zeros(len(value), np.int32), catalogue.encode(list(items)), value)
    return IdMap(pl.Series([ANONYMOUS_USER])), events


def _read_history_table(history: Any, data: Dataset, read_options: dict[str, Any]) -> Ratings:
    if isinstance(history, Ratings):
        return history
    if data.kind == "ratings" and data.scale[0] > 0:
        read_options = {"not_rated": 0} | read_options  # On a scale from 1, 0 is no rating.
    try:
        return read_history_rows(data, history, {"kind": data.kind} | read_options)
    except CuveeError:
        if data.kind == "events":
            raise
        read_options.pop("not_rated", None)
        return tables.read_history(history, **read_options)  # It may have items without ratings.
