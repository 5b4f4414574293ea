"""Retrieval among the few items that a rule singles out, such as the pinned or the new ones."""

from dataclasses import dataclass
from typing import override

import numpy as np

from cuvee.arrays import Floats, Ints
from cuvee.compute.kernel import kernel
from cuvee.compute.selection import TopK, select_from_candidates
from cuvee.retrieval.filters import FilterArrays, ItemFilter, is_excluded
from cuvee.retrieval.scores import Scores


@dataclass(frozen=True)
class SubsetScores(Scores):
    """The scores of `source`, of which a search returns only `items`, whatever their scores."""

    source: Scores
    items: Ints

    @override
    def search_items(self, count: int, item_filter: ItemFilter) -> TopK:
        # The last column tells a caller that asks for more that there are no more.
        items = np.full((item_filter.row_count, len(self.items) + 1), -1, np.int32)
        _fill_allowed_items(self.items, item_filter.to_arrays(), items)
        return select_from_candidates(items, self.score_candidates(items), count)

    @override
    def score_candidates(self, items: Ints) -> Floats:
        return self.source.score_candidates(items)

    @override
    def compute_rms(self) -> Floats:
        return self.source.compute_rms()

    @override
    def to_dense(self) -> Floats:
        return self.source.to_dense()


@kernel
def _fill_allowed_items(items: Ints, filter_arrays: FilterArrays, out: Ints) -> None:
    """Copy to each row of `out` those of `items` that pass the row's filter."""
    for row in range(len(out)):
        for column, item in enumerate(items):
            if not is_excluded(filter_arrays, row, item):
                out[row, column] = item
