"""Weighted co-occurrence counts of items, computed one item at a time and never stored whole."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from cuvee.arrays import Floats, Ints, Longs
from cuvee.compute.kernel import kernel
from cuvee.compute.memory import require_memory
from cuvee.compute.threads import over, split_rows_by_nnz
from cuvee.compute.topk import clear_heap, push_heap
from cuvee.data.csr import CSRPattern
from cuvee.models.implicit.base import transpose_weighted
from cuvee.retrieval.sparse_scores import CSRArrays

type CooccurrenceArrays = tuple[Longs, Ints, Longs, Ints, Floats]


class CooccurrenceCounts(ABC):
    """shared(j, i): the total weight of the sets, such as histories, that hold both j and i.

    The sets are in this process, or in partitions on a cluster's workers.
    """

    @property
    @abstractmethod
    def degrees(self) -> Floats:
        """shared(i, i) for each item."""

    @property
    @abstractmethod
    def entry_count(self) -> int:
        """The total size of the sets."""

    @abstractmethod
    def find_neighbours(self, count: int, target_scale: Floats) -> tuple[Ints, Floats]:
        """Return for each item j the other items i with the highest shared(j, i) target_scale[i].

        Returns:
            The indices and those products, of shape (items, min(`count`, items)) and in no order.
            A row with fewer neighbours is padded with index -1 and product -inf.
        """

    @property
    def mean_weight(self) -> float:
        """The weight of an average interaction, or 1 if there is none."""
        return float(self.degrees.sum()) / self.entry_count if self.entry_count else 1.0

    def get_shrunk_degrees(self, shrinkage: float) -> Floats:
        """Return `degrees` plus `shrinkage` interactions of average weight. All are positive."""
        return self.degrees + (shrinkage * self.mean_weight + 1e-9)


@dataclass(frozen=True)
class Cooccurrence(CooccurrenceCounts):
    """The counts of sets in this process."""

    sets: CSRPattern
    set_weights: Floats
    sets_by_item: CSRPattern

    @classmethod
    def from_sets(cls, sets: CSRPattern, activity: float) -> Self:
        """Give a set of n items the weight n^-`activity`."""
        return cls(sets, compute_set_weights(sets, activity), transpose_weighted(sets)[0])

    @cached_property
    def degrees(self) -> Floats:
        return self.sets_by_item.to_scipy() @ self.set_weights

    @property
    def entry_count(self) -> int:
        return len(self.sets)

    @property
    def arrays(self) -> CooccurrenceArrays:
        """The argument of `count_cooccurrences`."""
        by_item, sets = self.sets_by_item, self.sets
        return by_item.offsets, by_item.indices, sets.offsets, sets.indices, self.set_weights

    def split_items(self) -> list[tuple[int, int]]:
        """Return item ranges for parallel tasks, each large enough to pay for its own buffers."""
        task_size = max(1 << 15, self.sets.column_count // 8)
        return split_rows_by_nnz(self.sets_by_item.offsets, task_size)

    def find_neighbours(self, count: int, target_scale: Floats) -> tuple[Ints, Floats]:
        item_count = self.sets.column_count
        shape = item_count, min(count, item_count)
        require_memory(8 * item_count * shape[1], f"{count} neighbours of {item_count:,} items")
        neighbours, scores = np.empty(shape, np.int32), np.empty(shape, np.float32)
        scale = target_scale.astype(np.float32, copy=False)
        over(self.split_items(), _find_neighbours, self.arrays, scale, neighbours, scores)
        return neighbours, scores

    @cached_property
    def row_bounds(self) -> Longs:
        """For each item, how many others it co-occurs with at most."""
        sizes = self.sets_by_item.to_scipy() @ self.sets.counts
        return np.minimum(sizes, self.sets.column_count).astype(np.int64)

    def count_rows(self, start: int, stop: int) -> CSRArrays:
        """Return shared(j, i) for the items j from `start` up to `stop`, and all other items i."""
        capacity = int(self.row_bounds[start:stop].sum())
        return _count_rows(start, stop, self.arrays, self.sets.column_count, capacity)


def compute_set_weights(sets: CSRPattern, activity: float) -> Floats:
    """Return n^-`activity` for each set of n items."""
    return (np.maximum(sets.counts, 1) ** -activity).astype(np.float32)


@kernel
def count_cooccurrences(
    item: int, arrays: CooccurrenceArrays, shared: Floats, nonzero: Ints
) -> int:
    """Write shared(`item`, i) to `shared[i]`, and return the number of such items i.

    Args:
        shared: Zeros, one for each item.
        nonzero: Receives those items. It needs one element more than `shared`.
    """
    item_offsets, set_indices, set_offsets, item_indices, set_weights = arrays
    count = 0
    for set_index in set_indices[item_offsets[item] : item_offsets[item + 1]]:
        weight = set_weights[set_index]
        for other in item_indices[set_offsets[set_index] : set_offsets[set_index + 1]]:
            nonzero[np.uint64(count)] = other
            count += shared[np.uint32(other)] == 0
            shared[np.uint32(other)] += weight
    return count


@kernel
def _count_rows(
    start: int, stop: int, arrays: CooccurrenceArrays, item_count: int, capacity: int
) -> CSRArrays:
    shared, nonzero = np.zeros(item_count, np.float32), np.empty(item_count + 1, np.int32)
    offsets, size = np.zeros(stop - start + 1, np.int64), 0
    indices, values = np.empty(capacity, np.int32), np.empty(capacity, np.float32)
    for item in range(start, stop):
        for other in nonzero[: count_cooccurrences(item, arrays, shared, nonzero)]:
            if other != item:
                indices[size], values[size] = other, shared[other]
                size += 1
            shared[other] = 0
        offsets[item - start + 1] = size
    return offsets, indices[:size], values[:size]


@kernel
def _find_neighbours(
    start: int,
    stop: int,
    arrays: CooccurrenceArrays,
    target_scale: Floats,
    neighbours: Ints,
    scores: Floats,
) -> None:
    shared = np.zeros(len(target_scale), np.float32)
    nonzero = np.empty(len(target_scale) + 1, np.int32)
    for item in range(start, stop):
        heap_scores, heap_items = scores[item], neighbours[item]
        clear_heap(heap_scores, heap_items)
        for other in nonzero[: count_cooccurrences(item, arrays, shared, nonzero)]:
            if other != item:
                push_heap(heap_scores, heap_items, shared[other] * target_scale[other], other)
            shared[other] = 0
