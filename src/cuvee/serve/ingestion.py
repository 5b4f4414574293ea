"""Validating writes against the served model, so that nothing stored can fail a later `update`."""

import time
from collections.abc import Sequence

import numpy as np

from cuvee.data.ratings import DAY
from cuvee.errors import CuveeError
from cuvee.event_store import Event
from cuvee.event_store.store import ItemAttributes
from cuvee.serve.histories import (
    compute_event_value,
    get_user_key,
    normalize_event_type,
    resolve_users,
    validate_event_values,
)
from cuvee.serve.live_items import is_stock_attribute
from cuvee.serve.live_state import LiveState
from cuvee.serve.live_users import EVENT_DTYPE
from cuvee.serve.schemas import Id, ItemUpdate, LiveEvent

_MAX_EVENT_TYPES = 100
_MAX_ITEM_ATTRIBUTES = 100


def prepare_events(state: LiveState, posted: Sequence[LiveEvent]) -> tuple[list[Event], list[str]]:
    """Return the events to store, without those of weight 0, and the items that are unknown.

    Raises:
        CuveeError: An event has a future time, an unknown type or an implausible value.
    """
    model, data, now = state.model, state.data, int(time.time())
    indices = model.catalogue.encode([event.item for event in posted]).tolist()
    ratings = _CurrentRatings(state) if data.kind == "ratings" else None
    events, unknown_items = [], []
    for number, (event, index) in enumerate(zip(posted, indices, strict=True)):
        event_time = now if event.time is None else int(event.time.timestamp())
        if event_time > now + DAY:  # It would make every other event look old.
            raise CuveeError(f"events.{number}.time: {event.time} is in the future")
        user, event_type = get_user_key(data.users, event.user), normalize_event_type(event.type)
        item = str(event.item if index < 0 else data.items.external_ids[index])
        if not (user.strip() and item.strip()):
            raise CuveeError(f"events.{number}: user and item must not be blank")
        if index < 0:
            unknown_items.append(item)
        value = (
            event.value
            if ratings is None
            else ratings.record_rating(user, item, index, event.value)
        )
        value = compute_event_value(state, value, event_type)
        if value or ratings or event.value == 0:
            event_id = None if event.event_id is None else str(event.event_id)
            events.append(Event(user, item, event_time, value, event_type, event_id))
    validate_event_values([event.value for event in events], data)
    new_types = {event.type for event in events if event.type} - state.users.event_types
    if new_types and len(new_types) + len(state.users.event_types) > _MAX_EVENT_TYPES:
        raise CuveeError(f"there must be at most {_MAX_EVENT_TYPES} distinct event types")
    return events, list(dict.fromkeys(unknown_items))


def prepare_items(
    state: LiveState, posted: Sequence[ItemUpdate]
) -> tuple[ItemAttributes, list[str]]:
    """Return the attribute changes to store by item id, and the items that are unknown.

    Raises:
        CuveeError: The server's rules would be invalid for the new attributes.
    """
    data = state.data
    embeddings = data.item_attributes.embedding_columns if data.item_attributes else {}
    changes: ItemAttributes = {}
    merged: ItemAttributes = {}
    unknown_items = []
    indices = state.model.catalogue.encode([update.item for update in posted]).tolist()
    for update, index in zip(posted, indices, strict=True):
        item = str(update.item if index < 0 else data.items.external_ids[index])
        if not item.strip():
            raise CuveeError("item must not be blank")
        if index < 0:
            unknown_items.append(item)
        attributes = update.model_dump(exclude={"item"}, exclude_unset=True)
        for name, value in attributes.items():
            if is_stock_attribute(name) and isinstance(value, str | list) and update.stock is None:
                raise CuveeError(f"attribute {name!r} must be a number or a boolean, or give stock")
            if name != name.strip().lower() or name in map(str.lower, embeddings):
                raise CuveeError(f"attribute {name!r} must be in lower case, and not an embedding")
        changes[item] = changes.get(item, {}) | attributes
        current = state.items.attributes.get(index, {}) | changes[item]
        merged[item] = {name: value for name, value in current.items() if value is not None}
    if len({name for attributes in merged.values() for name in attributes}) > _MAX_ITEM_ATTRIBUTES:
        raise CuveeError(f"items must have at most {_MAX_ITEM_ATTRIBUTES} distinct attributes")
    state.items.update_attributes(merged)
    return changes, list(dict.fromkeys(unknown_items))


class _CurrentRatings:
    """The latest rating counts, so an event without a value must repeat an existing rating."""

    def __init__(self, state: LiveState) -> None:
        self._state = state
        self._posted: dict[tuple[str, str], float] = {}

    def record_rating(self, user: str, item: str, index: int, value: float | None) -> float | None:
        """Return `value`, or else the user's current rating of the item, or else None."""
        if value is not None:
            self._posted[user, item] = value
            return value
        if (user, item) in self._posted or index < 0:
            return self._posted.get((user, item))
        return self._find_rating(user, index)

    def _find_rating(self, user: Id, item_index: int) -> float | None:
        [history], data = resolve_users(self._state, [user]), self._state.data
        if history.events:
            events = np.frombuffer(history.events, EVENT_DTYPE)
            if len(matches := events[events["item"] == item_index][::-1]):
                return float(matches["value"][matches["time"].argmax()])
        if history.user_index >= 0:
            start, stop = data.rows.offsets[history.user_index : history.user_index + 2]
            entry = start + data.item[start:stop].searchsorted(item_index)
            if entry < stop and data.item[entry] == item_index:
                return float(data.value[entry])
        return None
