"""Cutting an event log into rows of consecutive events, for training and for queries."""

import numpy as np

from cuvee.arrays import Floats, Ints, Longs
from cuvee.compute.kernel import kernel
from cuvee.data.csr import select_ranges
from cuvee.data.events import EventLog
from cuvee.models.transformer.network import MASKED_LOGIT, Windows

GAP_BUCKET_COUNT = 18
"""Bucket 0 is an unknown gap and bucket 1 no gap. Each later one is four times as long."""

_STEEPEST_SLOPE, _FLATTEST_SLOPE = 1 / 4, 1 / 64
"""The range, over the heads, of the attention penalty for each step of distance (ALiBi)."""
_MAX_MASKED_EVENTS = 2000


def sample_training_rows(log: EventLog, length: int, generator: np.random.Generator) -> Longs:
    """Return shuffled rows of `length` + 1 event indices that cover the log.

    Histories are packed end to end in random order, so that nothing is spent on padding and each
    epoch cuts them elsewhere. A row's last event is also the first of another, where it is no
    target. The last row wraps around.
    """
    users = generator.permutation(np.flatnonzero(log.counts > 1)).astype(np.int32)
    events = select_ranges(log.offsets, users)[1]
    starts = generator.permutation(np.arange(0, len(events) - 1, length))
    return events.take(starts[:, None] + np.arange(length + 1), mode="wrap")


def select_latest_events(log: EventLog, users: Ints, max_length: int) -> Longs:
    """Return a row of event indices for each of `users`, who must have events.

    A short history is padded on the left with its first event, which `build_windows` keeps apart.
    """
    starts, stops = log.offsets[users, None], log.offsets[users + 1, None]
    length = min(int((stops - starts).max()), max_length)
    return np.maximum(stops + np.arange(-length, 0), starts)


def build_windows(log: EventLog, events: Longs, head_count: int, gap_bucket_count: int) -> Windows:
    """Return the inputs for rows of `events`.

    An event sees its own step and the earlier ones, back to where the user changes or the indices
    stop being consecutive. Distances count steps, so the order within a basket has no effect.
    """
    length, steps, users = events.shape[1], log.step_index[events], log.user[events]
    is_continued = (np.diff(events) == 1) & (np.diff(users) == 0)
    positions = np.zeros(events.shape, np.float32)
    np.cumsum(np.where(is_continued, np.diff(steps), length), axis=1, out=positions[:, 1:])
    distances = positions[:, :, None] - positions[:, None, :]
    slopes = _STEEPEST_SLOPE * (_FLATTEST_SLOPE / _STEEPEST_SLOPE) ** (
        np.arange(head_count, dtype=np.float32) / max(head_count - 1, 1)
    )
    masks = ((distances < 0) | (distances >= length)) * np.float32(MASKED_LOGIT)
    attention_bias = masks[:, None] - slopes[:, None, None] * distances.clip(0)[:, None]
    previous_step = (distances == 1).astype(np.float32)
    if log.has_baskets:
        previous_step /= np.maximum(previous_step.sum(axis=2, keepdims=True), 1)
    gap_buckets = np.zeros(events.shape, np.int64)
    if log.time is not None and gap_bucket_count > 1:
        previous = (np.searchsorted(log.step_index, steps) if log.has_baskets else events) - 1
        seconds = np.maximum(log.time[events].astype(np.int64) - log.time[previous], 0)
        buckets = np.minimum((np.frexp(seconds)[1] + 3) // 2, gap_bucket_count - 1)
        np.copyto(gap_buckets, buckets, where=previous >= log.offsets[users])
    return Windows(gap_buckets, attention_bias, previous_step)


@kernel
def mask_known_items(
    events: Longs, negatives: Ints, item: Ints, step: Ints, group: Ints, offsets: Floats
) -> Floats:
    """Return the logit offsets of the sorted `negatives`, with a row for each of `events`.

    They are `offsets`, or `MASKED_LOGIT` for an item that the event's `group` has had up to and
    including the event's step. `item`, `step` and `group` are columns of the log.
    """
    result, cursor = np.empty((len(events), len(negatives)), np.float32), 0
    for row, event in enumerate(events):
        continues = row > 0 and event == events[row - 1] + 1 and group[event] == group[event - 1]
        source = result[row - 1] if continues else offsets
        for column in range(len(negatives)):
            result[row, column] = source[column]
        if not continues:
            cursor = event
            while cursor > max(event - _MAX_MASKED_EVENTS, 0) and group[cursor - 1] == group[event]:
                cursor -= 1
        while cursor < min(event + _MAX_MASKED_EVENTS, len(item)) and step[cursor] <= step[event]:
            column = np.searchsorted(negatives, item[cursor])
            while column < len(negatives) and negatives[column] == item[cursor]:
                result[row, column] = MASKED_LOGIT
                column += 1
            cursor += 1
    return result
