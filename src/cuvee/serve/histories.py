"""From the ids, values and histories in a request to the histories that a model scores."""

import time
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import polars as pl

from cuvee.data.events import Events
from cuvee.data.ids import IdMap, normalize_ids
from cuvee.data.ratings import EPOCH, Ratings
from cuvee.errors import CuveeError
from cuvee.recommender.fold_in import append_events, require_plausible_values
from cuvee.serve.live_state import LiveState
from cuvee.serve.live_users import EVENT_DTYPE, pack_event
from cuvee.serve.schemas import History, HistoryEntry, Id, UserRequest, to_model_time
from cuvee.tables.read_options import parse_event_weights

type _HistoryRow = tuple[Id, int | None, float | None, str | None]
"""item, time, value, type."""

_parse_event_weights = lru_cache(4)(parse_event_weights)


class QueryHistory(NamedTuple):
    """A history as a stored user's rows followed by further events."""

    user_index: int
    """-1 for a user that is unknown or erased."""
    events: bytes = b""
    """Records of `EVENT_DTYPE`."""
    unknown_items: Sequence[Id] = ()


def get_user_key(users: IdMap, user: Id) -> str:
    """Return the one spelling of `user` that the event store uses: 7, "7" and "7.0" are "7"."""
    text = str(user)
    if text.isascii() and not ("." in text and text.endswith("0")):
        return text
    normalized = normalize_ids(pl.Series([text])).item()
    index, normalized_index = users.encode([text, normalized])
    return normalized if index == normalized_index else text


def is_erased(state: LiveState, user: Id) -> bool:
    return get_user_key(state.data.users, user) in state.users.erased_users


def compute_event_value(state: LiveState, value: float | None, event_type: str | None) -> float:
    """Return `value` or its default, multiplied by the weight that `fit` gave to `event_type`."""
    data = state.data
    if data.kind == "ratings":
        return state.model.relevance_threshold if value is None else value
    count = 1.0 if value is None else value
    if event_type is None or not (option := data.read_options.get("event_weights")):
        return count
    if event_type not in (weights := _parse_event_weights(str(option))):
        raise CuveeError(f"type {event_type!r} has no weight; the model has {', '.join(weights)}")
    return count * weights[event_type]


def normalize_event_type(event_type: str | None) -> str | None:
    return event_type and (event_type.strip().lower() or None)


def validate_event_values(values: Sequence[float], data: Ratings) -> None:
    with np.errstate(over="ignore"):
        require_plausible_values(np.array(values, np.float32), data)


def resolve_users(state: LiveState, users: Sequence[Id | None]) -> list[QueryHistory]:
    """Return the current history of each user: the model's, unless erased, and live events."""
    ids = state.data.users
    keys = ["" if user is None else get_user_key(ids, user) for user in users]  # No id is empty.
    activities = map(state.users.get_activity, keys)
    return [
        QueryHistory(-1 if activity.is_erased else index, activity.events)
        for index, activity in zip(ids.encode(keys).tolist(), activities, strict=True)
    ]


def resolve_request(state: LiveState, request: UserRequest, user: QueryHistory) -> QueryHistory:
    """Return the history to score for `request`, given the resolved `request.user`."""
    if request.history is not None:
        return encode_history(state, request.history)
    if request.extra_history is None:
        return user
    extra = encode_history(state, request.extra_history, int(time.time()) - EPOCH)
    return QueryHistory(user.user_index, user.events + extra.events, extra.unknown_items)


def encode_history(
    state: LiveState, history: History, default_time: int | None = None
) -> QueryHistory:
    """Encode a request's history. By default, entries without a time are the latest."""
    model, data = state.model, state.data
    rows: list[_HistoryRow]
    if isinstance(history, dict):
        rows = [(item, None, value, None) for item, value in history.items()]
    else:
        rows = [_unpack_entry(entry) for entry in history]
    if default_time is None:
        default_time = max([data.now - 1, *(row[1] for row in rows if row[1] is not None)])
    items = model.catalogue.encode([row[0] for row in rows]).tolist()
    events, unknown_items = [], []
    for (item, event_time, value, event_type), index in zip(rows, items, strict=True):
        value = compute_event_value(state, value, event_type)
        if index < 0:
            unknown_items.append(item)
        elif value or event_type is None or data.kind == "ratings":  # A type may have weight 0.
            event_time = default_time if event_time is None else event_time
            events.append((index, event_time, value, state.users.get_type_index(event_type)))
    validate_event_values([event[2] for event in events], data)
    return QueryHistory(-1, b"".join(pack_event(*event) for event in events), unknown_items)


def build_histories(state: LiveState, histories: Sequence[QueryHistory]) -> Ratings:
    """Return a `Ratings` whose user n has `histories[n]`."""
    records = np.frombuffer(b"".join(history.events for history in histories), EVENT_DTYPE)
    counts = [len(history.events) // EVENT_DTYPE.itemsize for history in histories]
    type_names = state.users.event_type_names
    events = Events(
        np.repeat(np.arange(len(histories), dtype=np.int32), counts),
        records["item"].copy(),
        records["value"].copy(),
        records["time"].copy(),
        event_type=records["type"].copy() if type_names else None,
        event_type_names=type_names,
    )
    users = np.array([history.user_index for history in histories], np.int32)
    return append_events(state.data, users, events)


def _unpack_entry(entry: Id | HistoryEntry) -> _HistoryRow:
    if not isinstance(entry, HistoryEntry):
        return entry, None, None, None
    event_time = None if entry.time is None else to_model_time(entry.time)
    return entry.item, event_time, entry.value, normalize_event_type(entry.type)
