"""`Recommender.update`: adding rows, erasing users and removing items without a full fit."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from cuvee import progress, tables
from cuvee.arrays import Mask
from cuvee.data.events import Events
from cuvee.data.ids import IdMap, cast_to_ids
from cuvee.data.metadata import require_histories
from cuvee.data.ratings import EPOCH, Ratings
from cuvee.databases.url import DatabaseURL
from cuvee.errors import CuveeError
from cuvee.limits import MAX_EVENT_TYPES, require_within
from cuvee.models.base import DatasetDelta
from cuvee.models.content.text_embeddings import update_text_embeddings
from cuvee.recommender.fold_in import require_plausible_values
from cuvee.recommender.request import read_external_ids
from cuvee.recommender.update_duplicates import compute_content_digest, find_order_column
from cuvee.recommender.update_erasures import (
    drop_erased_events,
    drop_users,
    get_erasure_time,
    remove_erased_users,
)
from cuvee.recommender.update_inputs import Options, read_new_rows
from cuvee.recommender.update_merge import NO_IDS, Addition, mark_ids, merge_interactions
from cuvee.recommender.update_state import NEVER_ERASED, UpdateState
from cuvee.tables import is_table_source
from cuvee.tables.accounting import RETURNS_REASON, has_note
from cuvee.tables.attributes import AttributeReadResult, read_attributes
from cuvee.tables.id_lists import IdRole
from cuvee.tables.messages import format_count, quote_value
from cuvee.tables.read_options import ReadOptions, parse_event_weights
lazy from cuvee.event_store import EventChanges, read_changes

if TYPE_CHECKING:
    from cuvee.recommender.model import Recommender

_ID_SEPARATOR = r"[\s,;]+"
_NO_INDICES = np.empty(0, np.int32)


def update_recommender(
    model: Recommender,
    data: Any = None,
    *,
    remove_users: Any = None,
    remove_items: Any = None,
    items: Any = None,
    users: Any = None,
    event_store: Any = None,
    encode_text: bool = True,
    **read_options: Any,
) -> Recommender:
    """Return the updated model. `Recommender.update` documents the other arguments.

    Args:
        encode_text: False leaves new or changed text to a later update, and so needs no PyTorch.
    """
    old, state = require_histories(model.ratings), model.update_state or UpdateState()
    options = {name: value for name, value in read_options.items() if value is not None}
    has_main_table = data is not None or items is not None or users is not None
    if data is None:
        _require_usable_options(options, items, users, remove_users, remove_items)
    erased_users = _read_removed_ids(remove_users, "user", old, options, has_main_table)
    removed_items = _read_removed_ids(remove_items, "item", old, options, has_main_table)

    additions: list[Addition] = []
    store_additions: list[Addition] = []
    store_erased_users = NO_IDS
    if event_store is not None:
        store_additions, store_erased_users, state = _read_event_store(old, event_store, state)
    if data is not None:
        addition, state = _read_interactions(old, data, options, state)
        additions.append(addition)
    if items is not None:
        additions.append(_read_item_table(old, items, options))
    additions += store_additions

    new_erasures = erased_users.filter(state.get_erasure_times(erased_users) == NEVER_ERASED)
    _check_unknown_ids(new_erasures, "user", [old.users, *(part.users for part in additions)])
    _check_unknown_ids(removed_items, "item", [old.items, *(part.items for part in additions)])
    state = state.add_erasures(erased_users, get_erasure_time(erased_users, old, additions))
    additions = [drop_users(addition, erased_users) for addition in additions]
    erased_users = pl.concat([erased_users.cast(pl.String), store_erased_users])
    if users is not None:
        additions.append(_read_user_table(old, users, options, state, erased_users))
    ratings, delta = merge_interactions(old, additions, erased_users, removed_items)
    _report_unranked_items(model, ratings, delta)

    has_attributes = any(part.item_attributes or part.user_attributes for part in additions)
    item_attributes = update_text_embeddings(
        old.item_attributes, ratings.item_attributes, delta.old_item, encode_text
    )
    if item_attributes is not ratings.item_attributes:
        ratings, has_attributes = replace(ratings, item_attributes=item_attributes), True
    if not has_attributes and _is_unchanged(old, delta):
        return replace(model, update_state=state)
    has_lost_users = np.count_nonzero(delta.old_user >= 0) < len(old.users)
    return replace(
        model,
        ratings=ratings,
        predictor=model.predictor and model.predictor.apply_update(ratings, delta, model.seed),
        ranker=model.ranker and model.ranker.apply_update(ratings, delta, model.seed),
        # Its rows have no ids, but some may be ratings of the erased users.
        summary=None if has_lost_users else model.summary,
        update_state=state,
    )


def merge_event_store(
    data: Ratings, event_store: Any, earlier: UpdateState | None = None
) -> tuple[Ratings, UpdateState | None]:
    """Return the data for a full fit, and the state to save with it.

    Args:
        data: The rows that were read.
        event_store: None, or the location of a store whose changes are all applied.
        earlier: The state of an earlier model, of which the erasures carry over.
    """
    state = earlier and UpdateState(earlier.erased_user_hashes, earlier.erasure_times)
    data = remove_erased_users(data, state) if state else data
    if event_store is None:
        return data, state
    additions, erased_users, state = _read_event_store(data, event_store, state or UpdateState())
    merged = merge_interactions(data, additions, erased_users, NO_IDS)[0]
    return replace(merged, notes=data.notes), state


def _require_usable_options(options: Options, items: Any, users: Any, *id_sources: Any) -> None:
    """Reject the read options that would have no effect in an update without `data`."""
    has_id_table = any(map(is_table_source, id_sources))
    if items is None and users is None and has_id_table:
        return
    usable = {"kind", *["user_col"] * has_id_table}
    for source, id_option in ((items, "item_col"), (users, "user_col")):
        usable |= set() if source is None else {"encoding", id_option}
    if unusable := sorted(options.keys() - usable):
        raise CuveeError(f"the read options {', '.join(unusable)} require a table of new rows")


def _read_interactions(
    old: Ratings, source: Any, options: Options, state: UpdateState
) -> tuple[Addition, UpdateState]:
    new = read_new_rows(old, source, options)
    for note in new.notes:
        progress.log_message(note)
    if new.kind != old.kind:
        raise CuveeError(f"the model was fitted on {old.kind}, but the new rows are {new.kind}")
    events, guest_events = new.to_events(), new.guests and new.guests.to_events()
    is_return = _find_returns(new, events)
    events, returns = events.take(~is_return), events.take(is_return)
    require_plausible_values(events.value, old)

    # In memory, equal events without times are a program's own doing, and add up.
    is_stored = isinstance(source, str | os.PathLike | DatabaseURL)
    has_rows = len(new) > 0 or new.guests is not None
    if old.kind == "events" and is_stored and has_rows and not _has_common_order(old, events):
        digest = compute_content_digest(new)
        is_training_data = len(new) == len(old) and digest == compute_content_digest(old)
        if is_training_data or digest in state.applied_digests:
            progress.log_message(
                "Left out all rows: a table with the same content was applied before. "
                "With times in the model and in the table, events are compared one by one."
            )
            events, guest_events = events.take(slice(0)), None
        else:
            state = replace(state, applied_digests=(*state.applied_digests, digest))
    addition = Addition(
        new.users,
        new.items,
        events,
        guest_events or None,
        new.item_attributes,
        has_returns=has_note(new.notes, RETURNS_REASON),
        returns=returns or None,
    )
    return drop_erased_events(addition, state), state


def _find_returns(new: Ratings, events: Events) -> Mask:
    """Mark the negative events that the reader has kept as returns, and that are not dislikes."""
    is_return = (events.value < 0) & (new.latest_return_time is not None)
    if events.event_type is not None and (text := new.read_options.get("event_weights")):
        weights = parse_event_weights(str(text))
        is_return &= np.array([weights[n] > 0 for n in events.event_type_names])[events.event_type]
    return is_return


def _has_common_order(old: Ratings, new: Events) -> bool:
    old_columns = old.select_users(_NO_INDICES).to_events()
    return find_order_column(old_columns, new) is not None


def _read_item_table(old: Ratings, source: Any, options: Options) -> Addition:
    table = _read_attribute_table(old, source, "item", options)
    no_events = old.select_users(_NO_INDICES).to_events()
    return Addition(IdMap(NO_IDS), table.ids, no_events, item_attributes=table.attributes)


def _read_user_table(
    old: Ratings, source: Any, options: Options, state: UpdateState, erased_now: pl.Series
) -> Addition:
    """Read user attributes. An old export of them must not bring back an erased user."""
    table = _read_attribute_table(old, source, "user", options)
    external_ids = table.ids.external_ids
    is_kept = state.get_erasure_times(external_ids) == NEVER_ERASED
    is_kept |= old.users.encode(external_ids) >= 0  # They have returned since their erasure.
    kept = np.flatnonzero(is_kept & ~mark_ids(table.ids, erased_now)).astype(np.int32)
    no_events = old.select_users(_NO_INDICES).to_events()
    users, attributes = IdMap(table.ids.decode(kept)), table.attributes.select_rows(kept)
    return Addition(users, IdMap(NO_IDS), no_events, user_attributes=attributes)


def _read_attribute_table(
    old: Ratings, source: Any, role: IdRole, options: Options
) -> AttributeReadResult:
    options = old.read_options | options
    options = {name: options[name] for name in ("encoding", f"{role}_col") if name in options}
    ids = old.items if role == "item" else old.users
    return read_attributes(source, ids, role, ReadOptions.from_keywords(options), True)


def _report_unranked_items(model: Recommender, data: Ratings, delta: DatasetDelta) -> None:
    base_models = model.ranker.scorer.members.graph.models if model.ranker else ()
    count = np.count_nonzero((delta.old_item < 0) & (data.rows.column_counts == 0))
    if count and base_models and not any(each.uses_content for each in base_models):
        new_items = format_count(int(count), "new item")
        progress.log_message(
            f"No base model uses content, so lists cannot rank {new_items} without events. "
            "Fit with --items and, in a custom recipe, with ContentRidge."
        )


def _read_event_store(
    old: Ratings, location: Any, state: UpdateState
) -> tuple[list[Addition], pl.Series, UpdateState]:
    """Return a store's unapplied additions and erased users, and the state that includes them."""
    changes = read_changes(location, state.event_cursors)
    # The store deletes an erased user's events itself, so its erasures do not filter the rest.
    additions = [drop_erased_events(_convert_store_events(changes), state)]
    require_plausible_values(additions[0].events.value, old)
    if changes.items is not None:
        additions.append(_read_item_table(old, changes.items, {}))
    state = state.add_erasures(changes.erasures["user"], changes.erasures["time"].to_numpy())
    cursors = state.event_cursors | {changes.store_id: changes.cursor}
    return additions, changes.erasures["user"], replace(state, event_cursors=cursors)


def _convert_store_events(changes: EventChanges) -> Addition:
    rows = changes.events
    (users, user), (items, item) = IdMap.factorize(rows["user"]), IdMap.factorize(rows["item"])
    times = (rows["time"] - EPOCH).cast(pl.Int32).to_numpy()
    events = Events(user, item, rows["value"].cast(pl.Float32).to_numpy(), times)
    if rows["type"].count():
        types = rows["type"].fill_null("").str.strip_chars().str.to_lowercase()
        names, type_indices = IdMap.factorize(types)
        require_within(len(names), MAX_EVENT_TYPES, "event types")
        type_names = tuple(names.external_ids)
        events = replace(
            events, event_type=type_indices.astype(np.uint8), event_type_names=type_names
        )
    # The cursor already makes this exactly-once, and two equal events in one second are two.
    return Addition(users, items, events.take(events.compute_order()), may_overlap=False)


def _read_removed_ids(
    source: Any, role: IdRole, old: Ratings, options: Options, has_main_table: bool
) -> pl.Series:
    if not is_table_source(source):
        known_ids = old.users if role == "user" else old.items
        # An id may come from an untrusted request, so it never selects a file of further ids.
        if isinstance(source, str) and Path(source).is_file() and known_ids.encode([source])[0] < 0:
            raise CuveeError(
                f"remove_{role}s={quote_value(source)} is an unknown id and names a file; "
                "give a pathlib.Path for the file, or a list for the id"
            )
        return cast_to_ids(read_external_ids(source)).drop_nulls()
    # Beside a main table, the options describe that one, and a column name is only a hint here.
    hint = (old.read_options | options).get(f"{role}_col")
    hint = None if hint is None else str(hint)
    return tables.read_ids(source, of=role, column_hint=hint, **{} if has_main_table else options)


def _check_unknown_ids(external_ids: pl.Series, role: IdRole, id_maps: list[IdMap]) -> None:
    """Report ids that none of `id_maps` has, and reject one that is a list of known ids."""
    for id_map in id_maps:
        external_ids = external_ids.filter(id_map.encode(external_ids) < 0)
    texts = external_ids.cast(pl.String)
    for text in texts.filter(texts.str.contains(_ID_SEPARATOR)):
        if (id_maps[0].encode(re.split(_ID_SEPARATOR, text.strip())) >= 0).all():
            raise CuveeError(
                f"{quote_value(text)} is a list of {role}s; give one id per line or per flag"
            )
    if len(external_ids):
        unknown = format_count(len(external_ids), f"unknown {role}")
        progress.log_message(f"Cannot remove {unknown}, such as {quote_value(external_ids[0])}.")


def _is_unchanged(old: Ratings, delta: DatasetDelta) -> bool:
    return (
        not (len(delta.changed_users) or len(delta.changed_items))
        and (len(delta.old_user), len(delta.old_item)) == old.shape
        and bool((delta.old_user >= 0).all() and (delta.old_item >= 0).all())
    )
