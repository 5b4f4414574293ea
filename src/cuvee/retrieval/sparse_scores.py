"""Scores that are zero for most items, at a cost that does not depend on the catalogue's size."""

import threading
from dataclasses import dataclass

import numpy as np

from cuvee.arrays import Floats, Ints, Longs
from cuvee.compute.kernel import kernel
from cuvee.compute.selection import TopK, allocate_top_k
from cuvee.compute.topk import clear_heap, push_heap, sort_heap
from cuvee.retrieval.filters import FilterArrays, ItemFilter, is_excluded
from cuvee.retrieval.scores import Scores

type CSRArrays = tuple[Longs, Ints, Floats]
"""Offsets, column indices and values. The indices of a row may be in any order."""

_thread_state = threading.local()


def get_item_slots(item_count: int) -> Ints:
    """Return this thread's scratch array of a zero for each item. A kernel must restore them."""
    if len(getattr(_thread_state, "slots", ())) < max(item_count, 1):
        _thread_state.slots = np.zeros(max(item_count, 1), np.int32)
    return _thread_state.slots


@dataclass(frozen=True)
class SparseScores(Scores):
    """A CSR matrix whose rows have distinct items. Only positive scores are retrieved."""

    offsets: Longs
    items: Ints
    values: Floats
    item_count: int

    def search_items(self, count: int, item_filter: ItemFilter) -> TopK:
        best = allocate_top_k(item_filter.row_count, min(count, self.item_count))
        _select_entries(self.arrays, item_filter.to_arrays(), *best)
        return best

    def score_candidates(self, items: Ints) -> Floats:
        slots = get_item_slots(self.item_count)
        return _gather_entries(self.arrays, np.ascontiguousarray(items), slots)

    def compute_rms(self) -> Floats:
        return _compute_rms(self.offsets, self.values, self.item_count)

    def to_dense(self) -> Floats:
        matrix = np.zeros((len(self.offsets) - 1, self.item_count), np.float32)
        self.add_to(matrix, np.ones(len(matrix), np.float32))
        return matrix

    def add_to(self, total: Floats, weights: Floats) -> None:
        _scatter_entries(self.arrays, weights, total)

    @property
    def arrays(self) -> CSRArrays:
        return self.offsets, self.items, self.values


def sum_item_rows(histories: CSRArrays, matrix: CSRArrays, item_count: int) -> SparseScores:
    """Return the product of weighted histories, one for each query, and an item × item matrix."""
    slots = get_item_slots(item_count)
    return SparseScores(*_multiply_sparse(histories, matrix, slots[:item_count]), item_count)


@kernel
def _multiply_sparse(left: CSRArrays, right: CSRArrays, slots: Ints) -> CSRArrays:
    (offsets, sources, weights), (right_offsets, right_items, right_values) = left, right
    capacity, term_counts = 0, np.zeros(len(offsets) - 1, np.int64)
    for row in range(len(term_counts)):
        for source in sources[offsets[row] : offsets[row + 1]]:
            term_counts[row] += right_offsets[source + 1] - right_offsets[source]
        capacity += min(term_counts[row], len(slots))
    out_offsets = np.zeros(len(offsets), np.int64)
    items, values = np.empty(capacity + 1, np.int32), np.zeros(capacity + 1, np.float32)
    for row in range(len(offsets) - 1):
        first, count = out_offsets[row], np.int32(0)
        if term_counts[row] >= len(slots):
            # With more terms than items, summing by item index costs less than tracking slots.
            totals = np.zeros(len(slots), np.float32)
            for entry in range(offsets[row], offsets[row + 1]):
                source, weight = sources[entry], weights[entry]
                start, stop = right_offsets[source], right_offsets[source + 1]
                for link in range(np.uint64(start), np.uint64(stop)):
                    totals[np.uint32(right_items[link])] += weight * right_values[link]
            for item in range(len(totals)):
                position = np.uint64(first + count)
                items[position], values[position] = item, totals[item]
                count += np.int32(totals[item] != 0)
            out_offsets[row + 1] = first + count
            continue
        for entry in range(offsets[row], offsets[row + 1]):
            source, weight = sources[entry], weights[entry]
            for link in range(right_offsets[source], right_offsets[source + 1]):
                item = right_items[np.uint64(link)]
                slot = slots[np.uint32(item)]
                items[np.uint64(first + count)] = item
                count += np.int32(slot == 0)  # Without a branch, which would be unpredictable.
                slot = slot if slot else count
                slots[np.uint32(item)] = slot
                values[np.uint64(first + slot - 1)] += weight * right_values[np.uint64(link)]
        for item in items[first : first + count]:
            slots[np.uint32(item)] = 0
        out_offsets[row + 1] = first + count
    return out_offsets, items[: out_offsets[-1]], values[: out_offsets[-1]]


@kernel
def _select_entries(
    scores: CSRArrays, filter_arrays: FilterArrays, items: Ints, best: Floats
) -> None:
    offsets, indices, values = scores
    for row in range(len(items)):
        heap_scores, heap_items = best[row], items[row]
        clear_heap(heap_scores, heap_items)
        for entry in range(offsets[row], offsets[row + 1]):
            score, item = values[entry], indices[entry]
            if score > 0 and score >= heap_scores[0] and not is_excluded(filter_arrays, row, item):
                push_heap(heap_scores, heap_items, score, item)
        sort_heap(heap_scores, heap_items)


@kernel
def _gather_entries(scores: CSRArrays, items: Ints, slots: Ints) -> Floats:
    offsets, indices, values = scores
    gathered, buffer = np.empty(items.shape, np.float32), np.empty(items.shape[1] + 1, np.float32)
    for row in range(len(items)):
        for column, item in enumerate(items[row]):
            buffer[column + 1] = 0
            if item >= 0:
                slots[item] = column + 1
        for entry in range(offsets[row], offsets[row + 1]):
            buffer[np.uint32(slots[np.uint32(indices[entry])])] = values[entry]
        for column, item in enumerate(items[row]):
            gathered[row, column] = buffer[column + 1]
            slots[max(item, 0)] = 0
    return gathered


@kernel
def _compute_rms(offsets: Longs, values: Floats, item_count: int) -> Floats:
    rms = np.empty(len(offsets) - 1, np.float32)
    for row in range(len(rms)):
        total = np.float32(0)
        for value in values[offsets[row] : offsets[row + 1]]:
            total += value * value
        rms[row] = np.sqrt(total / item_count)
    return rms


@kernel
def _scatter_entries(scores: CSRArrays, weights: Floats, total: Floats) -> None:
    offsets, indices, values = scores
    for row in range(len(total)):
        for entry in range(offsets[row], offsets[row + 1]):
            total[row, np.uint32(indices[entry])] += weights[row] * values[entry]
