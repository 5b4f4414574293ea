"""The reranker's features from the order of a history: sessions, event types and repeats."""

import numpy as np

from cuvee.arrays import Floats, Ints, Longs
from cuvee.compute.kernel import kernel
from cuvee.data.events import EventLog
from cuvee.data.ratings import DAY
from cuvee.retrieval.sparse_scores import get_item_slots

_MAX_FEATURE_TYPES = 4
_QUERY_FEATURE_COUNT, _REPEAT_FEATURE_COUNT = 5, 8
_MAX_EVENTS = 2000
"""Only so many of a history's latest events are read."""


def select_feature_event_types(log: EventLog) -> tuple[str, ...]:
    """Return the commonest event types, which get features of their own, if there are several."""
    counts = np.zeros(0) if log.event_type is None else np.bincount(log.event_type)
    commonest = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    names = tuple(log.event_type_names[index] for index in commonest[:_MAX_FEATURE_TYPES])
    return names if len(names) > 1 else ()


def count_history_features(event_type_count: int, repeats: bool) -> int:
    repeat_count = _REPEAT_FEATURE_COUNT + 2 * event_type_count
    return _QUERY_FEATURE_COUNT + event_type_count + repeats * repeat_count


def compute_history_features(
    log: EventLog,
    users: Ints,
    candidates: Ints,
    event_type_names: tuple[str, ...],
    repeats: bool,
    reference_time: int,
    item_count: int,
) -> Floats:
    """Return an array of shape (users, candidates, `count_history_features`).

    For a query: the log lengths of the history and of its last session, the log seconds that this
    session lasted, the share of events that repeat an item, whether the last event came after
    `reference_time`, and the type of the last event.

    With `repeats`, for a candidate that the history has: its log count; its recency in steps, in
    two forms; whether the last session has it; its share of the sessions; the log days since it;
    the log ratio of the time since it to its mean interval; its mean value; and its log count and
    recency for each event type.
    """
    type_count = len(event_type_names)
    type_index = np.array(
        [
            event_type_names.index(name) if name in event_type_names else -1
            for name in log.event_type_names or ("",)
        ]
    )
    features = np.zeros(
        (*candidates.shape, count_history_features(type_count, repeats)), np.float32
    )
    _fill_features(
        (log.offsets, log.item, log.value, log.step_index, log.session_index),
        np.empty(0, np.int32) if log.time is None else log.time,
        np.empty(0, np.uint8) if log.event_type is None else log.event_type,
        type_index,
        type_count,
        reference_time,
        users,
        np.ascontiguousarray(candidates),
        get_item_slots(item_count),
        features,
    )
    return features


@kernel
def _fill_features(
    log: tuple[Longs, Ints, Floats, Ints, Ints],
    time: Ints,
    event_type: np.ndarray,
    type_index: Longs,
    type_count: int,
    reference_time: int,
    users: Ints,
    candidates: Ints,
    slots: Ints,
    features: Floats,
) -> None:
    offsets, item, value, step, session = log
    base, width = _QUERY_FEATURE_COUNT + type_count, candidates.shape[1]
    first_event, last_event = np.empty(width, np.int64), np.empty(width, np.int64)
    for row, user in enumerate(users):
        if user < 0 or offsets[user] == offsets[user + 1]:
            continue
        stop, out = offsets[user + 1], features[row]
        start, last = max(offsets[user], stop - _MAX_EVENTS), stop - 1
        session_start, repeat_count = last, 0
        for event in range(last, start - 1, -1):
            session_start = event if session[event] == session[last] else session_start
            repeat_count += slots[item[event]]
            slots[item[event]] = 1
        for event in range(start, stop):
            slots[item[event]] = 0
        out[0, 0], out[0, 1] = np.log(step[last] - step[start] + 1), np.log(stop - session_start)
        if len(time):
            out[0, 2] = np.log1p(max(np.int64(time[last]) - time[session_start], 0))
            out[0, 4] = time[last] > reference_time
        out[0, 3] = repeat_count / (stop - start)
        if len(event_type) and type_index[event_type[last]] >= 0:
            out[0, _QUERY_FEATURE_COUNT + type_index[event_type[last]]] = 1
        for column in range(1, width):
            for feature in range(base):
                out[column, feature] = out[0, feature]
        if out.shape[1] == base:
            continue

        for column in range(width):
            if candidates[row, column] >= 0:
                slots[candidates[row, column]] = column + 1
        for event in range(start, stop):
            column = slots[item[event]] - 1
            if column < 0:
                continue
            if out[column, base] == 0:
                first_event[column] = event
            if out[column, base] == 0 or session[event] != session[last_event[column]]:
                out[column, base + 4] += 1 / (session[last] - session[start] + 1)
            last_event[column] = event
            out[column, base] += 1
            out[column, base + 7] += value[event]
            if len(event_type) and type_index[event_type[event]] >= 0:
                feature = base + _REPEAT_FEATURE_COUNT + 2 * type_index[event_type[event]]
                out[column, feature] = np.log1p(np.exp(out[column, feature]))
                out[column, feature + 1] = 1 / (1 + step[last] - step[event])
        for column in range(width):
            slots[max(candidates[row, column], 0)] = 0
            count = out[column, base]
            if count == 0:
                continue
            first, latest = first_event[column], last_event[column]
            age = float(step[last] - step[latest] + 1)
            span = float(step[latest] - step[first])
            out[column, base], out[column, base + 1] = np.log1p(count), 1 / age
            out[column, base + 2] = 1 / np.log2(1 + age)
            out[column, base + 3] = session[latest] == session[last]
            if len(time):
                age = (np.int64(max(reference_time, time[last])) - time[latest]) / DAY
                span = (np.int64(time[latest]) - time[first]) / DAY
                out[column, base + 5] = np.log1p(max(age, 0))
            if count > 1:
                out[column, base + 6] = np.log((max(age, 0) + 1) / (max(span, 0) / (count - 1) + 1))
            out[column, base + 7] = np.arcsinh(out[column, base + 7] / count)
