"""Which items each query of a batch may get."""

from dataclasses import dataclass, replace

import numpy as np

from cuvee.arrays import Floats, Ints, Longs, Mask
from cuvee.compute.kernel import inline
from cuvee.data.csr import CSRPattern

type FilterArrays = tuple[Mask, Longs, Ints]
"""`excluded_mask`, and the offsets and indices of `excluded_items`. Absent ones are empty."""


@dataclass(frozen=True)
class ItemFilter:
    """The restrictions for a batch of `row_count` queries. The patterns have a row for each."""

    row_count: int
    excluded_mask: Mask | None = None
    """True for the items that are excluded for all queries."""
    excluded_items: CSRPattern | None = None
    allowed_items: CSRPattern | None = None
    """If given, the only items of each query."""

    def restrict_to(self, allowed_mask: Mask) -> ItemFilter:
        """Return this filter, also excluding the items that are false in `allowed_mask`."""
        excluded = self.excluded_mask
        return replace(
            self, excluded_mask=~allowed_mask if excluded is None else excluded | ~allowed_mask
        )

    def mark_allowed(self, items: Ints) -> Mask:
        """Return which elements of a (row_count, n) matrix of items pass. -1 never does."""
        is_allowed = items >= 0
        if self.excluded_mask is not None:
            is_allowed &= ~self.excluded_mask[items]
        rows = np.repeat(np.arange(len(items), dtype=np.int32), items.shape[1])
        for pattern, is_required in ((self.excluded_items, False), (self.allowed_items, True)):
            if pattern is not None:
                is_present = pattern.find_entries(rows, items.reshape(-1)) >= 0
                is_allowed &= is_present.reshape(items.shape) == is_required
        return is_allowed

    def mask_scores(self, scores: Floats) -> Floats:
        """Return a (row_count, item_count) copy of `scores`, with -inf for the excluded items."""
        scores = np.broadcast_to(scores, (self.row_count, scores.shape[1]))
        if self.allowed_items is None:
            masked = scores.copy()
        else:
            allowed = self.allowed_items.row_index, self.allowed_items.indices
            masked = np.full(scores.shape, -np.inf, np.float32)
            masked[allowed] = scores[allowed]
        if self.excluded_mask is not None:
            masked[:, self.excluded_mask] = -np.inf
        if self.excluded_items is not None:
            masked[self.excluded_items.row_index, self.excluded_items.indices] = -np.inf
        return masked

    def to_arrays(self) -> FilterArrays:
        """Return the argument of `is_excluded`, which does not cover `allowed_items`."""
        mask = np.empty(0, np.bool_) if self.excluded_mask is None else self.excluded_mask
        if self.excluded_items is None:
            return mask, np.zeros(self.row_count + 1, np.int64), np.empty(0, np.int32)
        return mask, self.excluded_items.offsets, self.excluded_items.indices


@inline
def is_excluded(filter_arrays: FilterArrays, row: int, item: int) -> bool:
    """In a kernel, return whether query `row` may not get `item`."""
    mask, offsets, indices = filter_arrays
    if len(mask) and mask[item]:
        return True
    low, high = offsets[row], offsets[row + 1]
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if indices[middle] < item else (low, middle)
    return low < offsets[row + 1] and indices[low] == item
