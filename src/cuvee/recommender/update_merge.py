"""Merging new events into a model's data, and removing users and items from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from cuvee import progress
from cuvee.arrays import Ints, Mask
from cuvee.data.assemble import assemble_events
from cuvee.data.attributes import SideFeatures
from cuvee.data.csr import CSRPattern
from cuvee.data.events import EventLog, Events
from cuvee.data.ids import IdMap
from cuvee.data.ratings import DAY, Kind, Ratings
from cuvee.errors import CuveeError
from cuvee.models.base import DatasetDelta
from cuvee.recommender.update_duplicates import find_duplicates, find_order_column
from cuvee.tables.features import rebuild_features
from cuvee.tables.messages import format_count
from cuvee.tables.orders import net_returns

NO_IDS = pl.Series(dtype=pl.String)


@dataclass(frozen=True)
class Addition:
    """Events and attributes to add. The indices refer to its own `users` and `items`."""

    users: IdMap
    items: IdMap
    events: Events
    guest_events: Events | None = None
    item_attributes: SideFeatures | None = None
    may_overlap: bool = True
    """Whether rows that the model already has are to be skipped."""
    has_returns: bool = False
    """Whether returns have been subtracted from the values of purchases."""
    user_attributes: SideFeatures | None = None
    returns: Events | None = None
    """Negative events that the model has not seen. They cancel earlier purchases."""


def merge_interactions(
    old: Ratings, additions: Sequence[Addition], removed_users: pl.Series, removed_items: pl.Series
) -> tuple[Ratings, DatasetDelta]:
    """Return the updated data, with ids sorted as after a full read, and its relation to `old`.

    The result has the optional event columns of `old`. Of a pair's ratings the latest counts, and
    events add up.

    Args:
        old: The model's data.
        additions: Applied in order. A user is added only with an event or with attributes; every
            item is added.
        removed_users: External ids to remove from `old`. An addition may add them as new users.
        removed_items: External ids to remove from `old` and from the additions.

    Raises:
        CuveeError: No interaction would remain.
    """
    new_users = [addition.users.decode(np.unique(addition.events.user)) for addition in additions]
    new_users += [part.users.external_ids for part in additions if part.user_attributes]
    new_items = [
        addition.items.external_ids.filter(~mark_ids(addition.items, removed_items))
        for addition in additions
    ]
    users, user_indices = _merge_ids(old.users, removed_users, new_users)
    items, item_indices = _merge_ids(old.items, removed_items, new_items)

    events, removed_events = _reindex_events(old.to_events(), user_indices, item_indices)
    guest_events = None
    if old.guests is not None:
        guest_events = _reindex_events(old.guests.to_events(), None, item_indices)[0]
    changed_parts, latest_return_time = [removed_events], old.latest_return_time
    for addition in additions:
        added_items = items.encode(addition.items.external_ids)
        added_users = users.encode(addition.users.external_ids)
        added = _reindex_events(addition.events, added_users, added_items)[0]
        if addition.may_overlap:
            added = _drop_duplicates(events, added, ["user"], old.kind, addition.has_returns)
        changed_parts.append(added)
        if len(added):
            events = Events.concatenate([events, _align_columns(added, events, old.now - DAY)])
        if (returns := addition.returns) is not None:
            assert returns.time is not None
            latest_return_time = int(returns.time.max())
            returns = _reindex_events(returns, added_users, added_items)[0]
            changed_parts.append(returns)
            events = _subtract_returns(events, returns) if len(returns) else events
        if addition.guest_events is not None:
            added = _reindex_events(addition.guest_events, None, added_items)[0]
            guest_events, added = _append_guest_events(
                guest_events, added, events, old, addition.has_returns
            )
            changed_parts.append(replace(added, user=np.full_like(added.user, -1)))
    if not len(events):
        raise CuveeError(
            f"remove_users ({len(removed_users):,} ids) and remove_items ({len(removed_items):,} "
            f"ids) would remove all {len(old):,} interactions"
        )

    old_user, old_item = _invert_indices(user_indices, users), _invert_indices(item_indices, items)
    user_tables = [(part.users, part.user_attributes) for part in additions if part.user_attributes]
    item_tables = [(part.items, part.item_attributes) for part in additions if part.item_attributes]
    data = replace(
        assemble_events(users, items, events, old.kind),
        guests=_assemble_guests(guest_events, items, old),
        hidden=_reindex_hidden(old, users, items, user_indices, item_indices),
        user_attributes=_merge_attributes(old.user_attributes, old_user, users, user_tables),
        item_attributes=_merge_attributes(old.item_attributes, old_item, items, item_tables),
        read_options=old.read_options,
        latest_return_time=latest_return_time,
    )
    changed_users = _select_known_indices([part.user for part in changed_parts])
    changed_items = _select_known_indices([part.item for part in changed_parts])
    return data, DatasetDelta(old_user, old_item, changed_users, changed_items)


def mark_ids(id_map: IdMap, external_ids: pl.Series) -> Mask:
    """Return, for each id of `id_map`, whether it is among `external_ids` in any spelling."""
    if not len(external_ids):
        return np.zeros(len(id_map), np.bool_)
    # Both directions, since a model of format 1 may hold one id in several spellings.
    is_marked = IdMap.factorize(external_ids)[0].encode(id_map.external_ids) >= 0
    indices = id_map.encode(external_ids)
    is_marked[indices[indices >= 0]] = True
    return is_marked


def _merge_ids(old: IdMap, removed: pl.Series, added: list[pl.Series]) -> tuple[IdMap, Ints]:
    """Return the new map, and the new index of each old id; -1 if it was removed."""
    is_kept = ~mark_ids(old, removed)
    unsorted = IdMap(old.external_ids.filter(is_kept))
    for external_ids in added:
        unsorted = unsorted.append_ids(external_ids)
    id_map, sorted_indices = IdMap.factorize(unsorted.external_ids)
    indices = np.full(len(old), -1, np.int32)
    indices[is_kept] = sorted_indices[: np.count_nonzero(is_kept)]
    return id_map, indices


def _invert_indices(new_indices: Ints, id_map: IdMap) -> Ints:
    old_indices = np.full(len(id_map), -1, np.int32)
    old_indices[new_indices[new_indices >= 0]] = np.flatnonzero(new_indices >= 0)
    return old_indices


def _select_known_indices(parts: list[Ints]) -> Ints:
    indices = np.unique(np.concatenate(parts))
    return indices[indices >= 0].astype(np.int32)


def _reindex_events(
    events: Events, user_indices: Ints | None, item_indices: Ints
) -> tuple[Events, Events]:
    """Map the indices, and return the kept events and those whose user or item maps to -1."""
    user = events.user if user_indices is None else user_indices[events.user]
    events = replace(events, user=user, item=item_indices[events.item])
    is_removed = (events.user < 0) | (events.item < 0)
    return events.take(~is_removed) if is_removed.any() else events, events.take(is_removed)


def _drop_duplicates(
    old: Events, new: Events, owner_columns: list[str], kind: Kind, has_returns: bool
) -> Events:
    order_column = find_order_column(old, new)
    if order_column is None and kind == "events":
        return new
    key_columns = [*owner_columns, "item", *filter(None, [order_column])]
    is_duplicate = find_duplicates(old, new, key_columns, has_returns)
    if duplicate_count := np.count_nonzero(is_duplicate):
        rows = format_count(int(duplicate_count), kind.removesuffix("s"))
        rows += "" if "user" in owner_columns else " of guests"
        progress.log_message(f"Left out {rows} that the model already has.")
    return new.take(~is_duplicate)


def _subtract_returns(events: Events, returns: Events) -> Events:
    """Return `events` with lower quantities, and without the purchases that are fully returned."""
    combined = Events.concatenate([events, _align_columns(returns, events, 0)])
    value = net_returns(combined, np.arange(len(combined)) >= len(events))[: len(events)]
    return replace(events, value=value).take(value != 0)


def _align_columns(new: Events, old: Events, latest_time: int) -> Events:
    """Give `new`, whose events are in order for each user, the optional columns of `old`.

    Events without a time or a position follow their user's old events.
    """
    new = new.take(np.argsort(new.user, kind="stable"))
    time, position, session = new.time, new.position, new.session
    if old.session is None:
        session = None
    elif session is None:
        is_start = np.append(True, new.user[1:] != new.user[:-1])
        offsets = np.append(np.flatnonzero(is_start), len(new))
        log = EventLog(offsets, new.item, new.value, new.time, new.position)
        session = log.session_index + old.session.max(initial=0) + np.int32(1)
    if old.position is None:
        position = None
    elif position is None:
        last_positions = np.full(max(old.user.max(initial=0), new.user.max()) + 1, -1, np.int32)
        np.maximum.at(last_positions, old.user, old.position)
        position = last_positions[new.user] + np.int32(1)
        if new.has_order:  # Otherwise a user's new events are one basket.
            position += (np.arange(len(new)) - np.searchsorted(new.user, new.user)).astype(np.int32)
    if old.time is None:
        time = None
    elif time is None:
        time = np.full(len(new), old.time.max(initial=latest_time), np.int32)
    return replace(new, time=time, position=position, session=session)


def _append_guest_events(
    old: Events | None, new: Events, user_events: Events, data: Ratings, has_returns: bool
) -> tuple[Events | None, Events]:
    """Return all guest events, with the new sessions numbered last, and the added ones."""
    if old is not None:
        owner_columns = ["session"] if old.session is not None and new.session is not None else []
        new = _drop_duplicates(old, new, owner_columns, data.kind, has_returns)
    if not len(new):
        return old, new
    new = _align_columns(new, user_events if old is None else old, data.now - DAY)
    if old is None:
        return new, new
    new = replace(new, user=new.user + old.user.max(initial=-1) + np.int32(1))
    return Events.concatenate([old, new]), new


def _assemble_guests(events: Events | None, items: IdMap, old: Ratings) -> Ratings | None:
    if events is None or not len(events):
        return None
    sessions, session_indices = np.unique(events.user, return_inverse=True)
    events = replace(events, user=session_indices.astype(np.int32))
    return assemble_events(IdMap.from_count(len(sessions)), items, events, old.kind)


def _reindex_hidden(
    old: Ratings, users: IdMap, items: IdMap, user_indices: Ints, item_indices: Ints
) -> CSRPattern | None:
    if old.hidden is None:
        return None
    pairs = Events(old.hidden.row_index, old.hidden.indices, np.ones(len(old.hidden), np.float32))
    pairs = _reindex_events(pairs, user_indices, item_indices)[0]
    return assemble_events(users, items, pairs, "ratings").rows


def _merge_attributes(
    old: SideFeatures | None,
    old_indices: Ints,
    ids: IdMap,
    tables: list[tuple[IdMap, SideFeatures]],
) -> SideFeatures | None:
    """Return the attributes of `ids`. The values of each of `tables` replace earlier ones."""
    merged = old and old.select_rows(old_indices)
    if not tables:
        return merged
    merged = merged or SideFeatures.create_empty(len(ids))
    for table_ids, attributes in tables:
        rows = _invert_indices(ids.encode(table_ids.external_ids), ids)
        merged = merged.merge_columns(attributes.select_rows(rows))
    return rebuild_features(merged)
