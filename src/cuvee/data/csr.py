"""The sparsity pattern of a matrix in compressed sparse row (CSR) form."""

from functools import cached_property
from typing import Annotated

import numpy as np
import scipy.sparse

from cuvee.arrays import Floats, Ints, Longs, Mask, compute_offsets
from cuvee.compute.kernel import kernel
from cuvee.stored import Shape, Stored


class CSRPattern(Stored, tag="csr_pattern"):
    """Row n has the columns `indices[offsets[n] : offsets[n + 1]]`, in increasing order."""

    offsets: Annotated[Longs, Shape("rows+1", splits="entries")]
    indices: Annotated[Ints, Shape("entries", below="column_count")]
    column_count: int

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def row_count(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def counts(self) -> Longs:
        """The number of entries in each row."""
        return np.diff(self.offsets)

    @cached_property
    def column_counts(self) -> Longs:
        """The number of entries in each column."""
        return count_keys(self.indices, self.column_count)

    @cached_property
    def row_index(self) -> Ints:
        """The row of each entry."""
        return np.repeat(np.arange(self.row_count, dtype=np.int32), self.counts)

    @cached_property
    def transpose(self) -> tuple[CSRPattern, Ints]:
        """The transposed pattern and, for each of its entries, that entry's index here."""
        offsets, order = group_by_key(self.indices, self.column_count)
        return CSRPattern(offsets, self.row_index[order], self.row_count), order

    def take(self, keep: Mask) -> CSRPattern:
        """Return a pattern of the same shape with only the entries in `keep`."""
        offsets = compute_kept_offsets(self.offsets, keep)
        return CSRPattern(offsets, self.indices[keep], self.column_count)

    def select_rows(self, rows: Ints) -> tuple[CSRPattern, Longs]:
        """Return the pattern of `rows` (-1 is an empty row), and its entries' indices here."""
        offsets, entries = select_ranges(self.offsets, rows)
        return CSRPattern(offsets, self.indices[entries], self.column_count), entries

    def find_entries(self, rows: Ints, columns: Ints) -> Ints:
        """Return the index of each (row, column) entry, or -1 where there is none."""
        return _find_entries(self.offsets, self.indices, rows, columns)

    def subtract_pattern(self, other: CSRPattern) -> CSRPattern:
        """Return the entries that `other`, of the same shape, lacks."""
        return self.take(other.find_entries(self.row_index, self.indices) < 0)

    def unite_pattern(self, other: CSRPattern) -> CSRPattern:
        """Return the entries of this pattern and of `other`, which has the same shape."""
        union = self.to_scipy() + other.to_scipy()
        offsets, indices = union.indptr.astype(np.int64), union.indices.astype(np.int32)
        return CSRPattern(offsets, indices, self.column_count)

    def to_scipy(self, values: Floats | None = None) -> scipy.sparse.csr_array:
        """Return a SciPy matrix of `values`, by default of ones."""
        values = np.ones(len(self), np.float32) if values is None else values
        arrays = values, self.indices, self.offsets.astype(np.int32)
        return scipy.sparse.csr_array(arrays, (self.row_count, self.column_count))


def select_ranges(offsets: Longs, rows: Ints) -> tuple[Longs, Longs]:
    """Return the offsets of only `rows` (-1 is an empty row), and the indices of their entries."""
    starts = offsets[rows]
    counts = np.where(rows >= 0, offsets[rows + 1] - starts, 0)
    new_offsets = compute_offsets(counts)
    return new_offsets, np.repeat(starts - new_offsets[:-1], counts) + np.arange(new_offsets[-1])


@kernel
def compute_kept_offsets(offsets: Longs, keep: Mask) -> Longs:
    """Return the offsets that remain when only the entries in `keep` do."""
    kept_offsets = np.zeros(len(offsets), np.int64)
    for row in range(len(offsets) - 1):
        total = kept_offsets[row]
        for entry in range(offsets[row], offsets[row + 1]):
            total += keep[entry]
        kept_offsets[row + 1] = total
    return kept_offsets


@kernel
def count_keys(keys: Ints, limit: int) -> Longs:
    """Return how often each key from 0 up to `limit` occurs."""
    counts = np.zeros(limit, np.int64)
    for key in keys:
        counts[key] += 1
    return counts


def group_by_key(keys: Ints, limit: int) -> tuple[Longs, Ints]:
    """Sort stably by counting: key k is at the indices `order[offsets[k] : offsets[k + 1]]`."""
    offsets = compute_offsets(count_keys(keys, limit))
    order = np.empty(len(keys), np.int32)
    _scatter_indices(keys, offsets.copy(), order)
    return offsets, order


@kernel
def _scatter_indices(keys: Ints, cursors: Longs, order: Ints) -> None:
    for index, key in enumerate(keys):
        order[cursors[key]] = index
        cursors[key] += 1


@kernel
def _find_entries(offsets: Longs, indices: Ints, rows: Ints, columns: Ints) -> Ints:
    entries = np.full(len(rows), -1, np.int32)
    for query, row in enumerate(rows):
        if row < 0:
            continue
        low, high = offsets[row], offsets[row + 1]
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if indices[middle] < columns[query] else (low, middle)
        if low < offsets[row + 1] and indices[low] == columns[query]:
            entries[query] = low
    return entries
