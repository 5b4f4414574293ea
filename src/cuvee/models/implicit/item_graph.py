"""Scoring with a sparse item × item matrix, or with a polynomial of one."""

from typing import Annotated

import numpy as np

from cuvee.arrays import Floats, Ints, Longs, compute_offsets
from cuvee.compute.kernel import kernel
from cuvee.compute.threads import over, spans
from cuvee.data.ratings import Pairs
from cuvee.models.implicit.item_to_item import FittedItemToItem
from cuvee.retrieval.filters import ItemFilter
from cuvee.retrieval.sparse_scores import CSRArrays, SparseScores, get_item_slots, sum_item_rows
from cuvee.stored import Precision, Shape

MAX_DEGREE = 8
FRONTIER_SIZE = 256
"""Only so many items pass from one hop to the next, so the cost is independent of the graph."""

_BATCH_USER_COUNT = 128


class FittedItemGraph(FittedItemToItem, tag="fitted_item_graph"):
    """Scores a history x by x (c[0] W + c[1] W^2 + ...). W is in CSR form, with unsorted rows."""

    offsets: Annotated[Longs, Shape("items+1", splits="edges")]
    targets: Annotated[Ints, Shape("edges", below="items")]
    weights: Annotated[Floats, Shape("edges"), Precision(8)]
    coefficients: tuple[float, ...] = (1.0,)

    def check_invariants(self) -> None:
        super().check_invariants()
        if not 1 <= len(self.coefficients) <= MAX_DEGREE:
            raise ValueError(
                f"there must be 1 to {MAX_DEGREE} coefficients; got {len(self.coefficients)}"
            )

    def predict(self, pairs: Pairs) -> Floats:
        predictions, order = np.zeros(len(pairs), np.float32), pairs.sort_known_by_user()
        users, starts = np.unique(pairs.user[order], return_index=True)
        pair_offsets, item_count = np.append(starts, len(order)), len(self.offsets) - 1

        def predict_batch(start: int, stop: int) -> None:
            scores = self.score_query(users[start:stop], item_count, 0).arrays
            slots = get_item_slots(item_count)
            _gather_pairs(scores, pair_offsets[start:], order, pairs.item, slots, predictions)

        over(spans(len(users), _BATCH_USER_COUNT), predict_batch)
        return predictions

    def score_items(self, users: Ints, items: int, time: int) -> Floats:
        return self.score_query(users, items, time).to_dense()

    def score_query(self, users: Ints, item_count: int, time: int) -> SparseScores:
        matrix = self.offsets, self.targets, self.weights
        offsets, items, weights = frontier = self.select_histories(users)
        # Collect c[0] x + c[1] x W + ..., so that one last product with W gives the whole sum.
        weights = weights * np.float32(self.coefficients[0])
        for coefficient in self.coefficients[1:]:
            hop = sum_item_rows(frontier, matrix, item_count)
            best = hop.search_items(FRONTIER_SIZE, ItemFilter(len(users)))
            is_filled = best.items >= 0
            counts = is_filled.sum(axis=1)
            frontier = compute_offsets(counts), best.items[is_filled], best.scores[is_filled]
            row_ends = offsets[1:].repeat(counts)
            items = np.insert(items, row_ends, frontier[1])
            weights = np.insert(weights, row_ends, frontier[2] * np.float32(coefficient))
            offsets = offsets + frontier[0]
        return sum_item_rows((offsets, items, weights), matrix, item_count)


@kernel
def _gather_pairs(
    scores: CSRArrays, pair_offsets: Longs, order: Longs, items: Ints, slots: Ints, out: Floats
) -> None:
    offsets, indices, values = scores
    for row in range(len(offsets) - 1):
        first = offsets[row]
        for entry in range(first, offsets[row + 1]):
            slots[indices[entry]] = entry - first + 1
        for pair in order[pair_offsets[row] : pair_offsets[row + 1]]:
            slot = slots[items[pair]]
            if slot > 0:
                out[pair] = values[first + slot - 1]
        for entry in range(first, offsets[row + 1]):
            slots[indices[entry]] = 0
