"""Weighted counts of the items that come shortly before and after each item."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from cuvee.arrays import Floats, Ints, Longs, compute_offsets
from cuvee.compute.kernel import kernel
from cuvee.compute.memory import require_memory
from cuvee.compute.threads import over, split_rows_by_nnz
from cuvee.data.csr import count_keys, group_by_key
from cuvee.data.events import EventLog
from cuvee.retrieval.sparse_scores import CSRArrays, SparseScores

_MAX_DISTANCE_EVENTS = 40
"""Bounds the work for each event where baskets are large."""


class TransitionCounts(Protocol):
    """The transitions of a log in this process, or of partitions on a cluster's workers."""

    @property
    def item_totals(self) -> Floats:
        """The total weight of each item's events."""

    @property
    def item_counts(self) -> Longs:
        """The number of each item's events."""

    def count_transitions(
        self, after: Floats, before: Floats, priority: Floats, max_count: int
    ) -> CSRArrays:
        """Return a row for each item, with the weighted counts of the items around its events.

        Args:
            after: The weight of an item 0, 1, 2... steps later. Step 0 is the same basket.
            before: The same for earlier items.
            priority: A row keeps the `max_count` items with the highest count times this.
        """


@dataclass(frozen=True)
class TransitionCounter:
    """The `TransitionCounts` of one log."""

    log: EventLog
    item_count: int
    event_weights: Floats
    """Each transition counts as much as the later of its two events."""
    gap_seconds: float | None = None
    """A transition counts 1 / (1 + the time between its events / this)."""

    @cached_property
    def item_totals(self) -> Floats:
        return np.bincount(self.log.item, self.event_weights, self.item_count).astype(np.float32)

    @cached_property
    def item_counts(self) -> Longs:
        return count_keys(self.log.item, self.item_count)

    def count_transitions(
        self,
        after: Floats,
        before: Floats,
        priority: Floats,
        max_count: int,
        item_range: tuple[int, int] | None = None,
    ) -> CSRArrays:
        """With `item_range`, return only the rows from its start up to its stop."""
        log, (item_offsets, events) = self.log, self._events_by_item
        first, last = item_range or (0, self.item_count)
        capacity = np.minimum(self.compute_row_bounds(len(after)), min(max_count, self.item_count))
        byte_count = 16 * int(capacity[first:last].sum())
        require_memory(byte_count, f"the transitions of {last - first:,} items")
        has_gaps = self.gap_seconds is not None and log.time is not None
        sequence = log.user, log.item, log.step_index, log.time if has_gaps else log.item[:0]
        inputs = sequence, self.event_weights, 1 / (self.gap_seconds or 1), item_offsets, events
        task_size = max(1 << 15, self.item_count // 4)
        ranges = split_rows_by_nnz(item_offsets[first : last + 1] - item_offsets[first], task_size)
        ranges = [(first + start, first + stop) for start, stop in ranges]
        arguments = after, before, priority, compute_offsets(capacity)
        return concatenate_rows(over(ranges, _count_transitions, *inputs, *arguments))

    def compute_row_bounds(self, step_count: int) -> Longs:
        """Return for each item how many events at most lie within `step_count` steps of its own."""
        distance = len(self.log) if self.log.has_baskets else step_count
        return self.item_counts * (2 * min(_MAX_DISTANCE_EVENTS, distance))

    @cached_property
    def _events_by_item(self) -> tuple[Longs, Ints]:
        return group_by_key(self.log.item, self.item_count)


def concatenate_rows(parts: list[CSRArrays]) -> CSRArrays:
    offsets, indices, values = zip(*parts, strict=True)
    counts = np.concatenate([np.diff(each) for each in offsets])
    return compute_offsets(counts), np.concatenate(indices), np.concatenate(values)


def prune_rows(scores: SparseScores, max_count: int, priority: Floats | None = None) -> CSRArrays:
    """Return the `max_count` highest entries of each row, after any `priority` of their columns."""
    offsets, indices, values = scores.arrays
    keys = values if priority is None else values * priority[indices]
    return _prune_rows(offsets, indices, values, keys, max_count)


@kernel
def _find_threshold(keys: Floats, count: int) -> np.float32:
    """Return a value that at most `count` of the positive `keys` exceed, and about that many do."""
    if len(keys) <= count:
        return np.float32(0)
    low, high = np.float32(0), np.float32(0)
    for key in keys:
        high = max(high, key)
    for _ in range(24):
        middle, above = (low + high) / np.float32(2 if low > 0 else 8), 0
        for key in keys:
            above += key > middle
        low, high = (middle, high) if above > count else (low, middle)
        if count - count // 16 <= above <= count:
            break
    return high


@kernel
def _prune_rows(
    offsets: Longs, indices: Ints, values: Floats, keys: Floats, max_count: int
) -> CSRArrays:
    out_offsets, count = np.zeros(len(offsets), np.int64), 0
    out_indices, out_values = np.empty_like(indices), np.empty_like(values)
    for row in range(len(offsets) - 1):
        threshold = _find_threshold(keys[offsets[row] : offsets[row + 1]], max_count)
        for entry in range(offsets[row], offsets[row + 1]):
            if keys[entry] > threshold:
                out_indices[count], out_values[count] = indices[entry], values[entry]
                count += 1
        out_offsets[row + 1] = count
    return out_offsets, out_indices[:count].copy(), out_values[:count].copy()


@kernel
def _count_transitions(
    start: int,
    stop: int,
    sequence: tuple[Ints, Ints, Ints, Ints],
    event_weights: Floats,
    inverse_gap: float,
    item_offsets: Longs,
    events: Ints,
    after: Floats,
    before: Floats,
    priority: Floats,
    capacity: Longs,
) -> CSRArrays:
    user, item, step, time = sequence
    offsets, size = np.zeros(stop - start + 1, np.int64), 0
    indices = np.empty(capacity[stop] - capacity[start], np.int32)
    values, keys = np.empty(len(indices), np.float32), np.empty(len(priority), np.float32)
    totals, nonzero = np.zeros(len(priority), np.float32), np.empty(len(priority) + 1, np.int32)
    for source in range(start, stop):
        count = 0
        for event in events[item_offsets[source] : item_offsets[source + 1]]:
            for direction in (1, -1):
                table = after if direction == 1 else before
                for distance in range(1, _MAX_DISTANCE_EVENTS + 1):
                    other = event + direction * distance
                    if other < 0 or other >= len(item) or user[other] != user[event]:
                        break
                    steps = direction * (step[other] - step[event])
                    if steps >= len(table):
                        break
                    weight = table[steps] * event_weights[max(event, other)]
                    if len(time):
                        weight /= np.float32(
                            1 + abs(float(time[other]) - time[event]) * inverse_gap
                        )
                    target = item[other]
                    if weight > 0 and target != source:
                        nonzero[count] = target
                        count += totals[target] == 0
                        totals[target] += weight
        for index in range(count):
            keys[index] = totals[nonzero[index]] * priority[nonzero[index]]
        threshold = _find_threshold(keys[:count], capacity[source + 1] - capacity[source])
        for index in range(count):
            if keys[index] > threshold:
                indices[size], values[size] = nonzero[index], totals[nonzero[index]]
                size += 1
            totals[nonzero[index]] = 0
        offsets[source - start + 1] = size
    return offsets, indices[:size], values[:size]
