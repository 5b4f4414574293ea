"""Keeping the rows of erased users out of updates and of later fits."""

import time
from dataclasses import replace

import numpy as np
import polars as pl

from cuvee import progress
from cuvee.data.ids import IdMap
from cuvee.data.ratings import EPOCH, Ratings
from cuvee.recommender.update_merge import NO_IDS, Addition, mark_ids, merge_interactions
from cuvee.recommender.update_state import NEVER_ERASED, UpdateState
from cuvee.tables.messages import format_count


def get_erasure_time(users: pl.Series, old: Ratings, additions: list[Addition]) -> int:
    """Return the current Unix time, or that of the users' last event if its clock was ahead."""
    histories = old.select_users(np.flatnonzero(mark_ids(old.users, users)).astype(np.int32))
    parts = [histories.to_events()]
    parts += [part.events.take(mark_ids(part.users, users)[part.events.user]) for part in additions]
    last_times = [int(part.time.max()) for part in parts if part.time is not None and len(part)]
    return max(int(time.time()), max(last_times, default=0) + EPOCH)


def drop_users(addition: Addition, users: pl.Series) -> Addition:
    is_dropped = mark_ids(addition.users, users)[addition.events.user]
    return replace(addition, events=addition.events.take(~is_dropped))


def drop_erased_events(addition: Addition, state: UpdateState) -> Addition:
    """Drop erased users' events, unless their time shows that they followed the erasure."""
    events = addition.events
    erasure_times = state.get_erasure_times(addition.users.external_ids)[events.user]
    is_dropped = erasure_times != NEVER_ERASED
    if events.time is not None:
        is_dropped &= events.time.astype(np.int64) + EPOCH <= erasure_times
    if not is_dropped.any():
        return addition
    rows = format_count(int(is_dropped.sum()), "row")
    progress.log_message(f"Left out {rows} of erased users, not dated after their erasure.")
    return replace(addition, events=events.take(~is_dropped))


def remove_erased_users(data: Ratings, state: UpdateState) -> Ratings:
    """Return `data` without the users that `state` has erased, but for their later events."""
    is_erased = state.get_erasure_times(data.users.external_ids) != NEVER_ERASED
    if not is_erased.any():
        return data
    erased = data.select_users(np.flatnonzero(is_erased).astype(np.int32))
    later = Addition(erased.users, data.items, erased.to_events(), may_overlap=False)
    additions = [later := drop_erased_events(later, state)]
    if erased.user_attributes and len(returned := np.unique(later.events.user)):
        users, no_events = IdMap(erased.users.decode(returned)), later.events.take(slice(0))
        attributes = erased.user_attributes.select_rows(returned)
        additions.append(Addition(users, data.items, no_events, user_attributes=attributes))
    merged = merge_interactions(data, additions, erased.users.external_ids, NO_IDS)[0]
    return replace(merged, notes=data.notes)
