"""Ridge regression from the decayed prefix of a history to its next item.

With a row of X for each event's prefix and Y for its item, the dense solution is
W = (X'X + penalty I)^-1 X'Y. Here each item's column is solved on its strongest predecessors only.
"""

from typing import Annotated

import numpy as np
from pydantic import Field

from cuvee.arrays import Floats
from cuvee.compute.kernel import kernel
from cuvee.compute.threads import over, split_rows_by_nnz
from cuvee.data.csr import CSRPattern
from cuvee.models.base import Search
from cuvee.models.implicit.base import transpose_weighted
from cuvee.models.sequential.counting import TransitionCounts
from cuvee.models.sequential.transitions import TransitionModel
from cuvee.retrieval.sparse_scores import CSRArrays

_GRAM_ROW_LENGTH = 800
_SWEEPS = 8


class PrefixRidge(TransitionModel):
    """Regresses each item on the items before it, so that shared predecessors count once."""

    penalty: Annotated[float, Field(gt=0, le=1e9), Search(5, 2000)] = 100.0
    """The ridge penalty, in events."""

    def compute_matrix(self, counts: TransitionCounts) -> CSRArrays:
        item_count = len(counts.item_counts)
        after, before = self.compute_step_weights()
        # Up to the ends of histories, X'X sums decay^distance / (1 - decay²) over pairs of events.
        variance = np.float32(np.sum(self.decay ** (2 * np.arange(len(after) - 1))))
        gram_weights = variance * (self.decay ** np.arange(len(after))).astype(np.float32)
        diagonal = variance * counts.item_totals + np.float32(self.penalty)
        priority = np.reciprocal(np.sqrt(diagonal))
        gram = counts.count_transitions(gram_weights, gram_weights, priority, _GRAM_ROW_LENGTH)
        offsets, sources, weights = counts.count_transitions(
            before, after, priority, self.neighbours
        )
        # Two transpositions sort the sources. The sweeps would otherwise depend on the user order.
        columns = CSRPattern(offsets, sources, item_count)
        columns, weights = transpose_weighted(*transpose_weighted(columns, weights))
        ranges = split_rows_by_nnz(offsets, max(1 << 15, item_count // 4))
        over(ranges, _solve_columns, gram, diagonal, (offsets, columns.indices, weights))
        rows, weights = transpose_weighted(columns, weights)
        return rows.offsets, rows.indices, weights


@kernel
def _solve_columns(
    start: int, stop: int, gram: CSRArrays, diagonal: Floats, columns: CSRArrays
) -> None:
    """Replace each column's right-hand sides with its solution, by Gauss-Seidel sweeps."""
    (gram_offsets, gram_items, gram_values), (offsets, sources, weights) = gram, columns
    slots, max_size = np.zeros(len(diagonal), np.int32), 0
    for target in range(start, stop):
        max_size = max(max_size, offsets[target + 1] - offsets[target])
    system, residual = np.empty((max_size, max_size + 1), np.float32), np.empty(max_size + 1, "f4")
    for target in range(start, stop):
        own_sources = sources[offsets[target] : offsets[target + 1]]
        solution, size = weights[offsets[target] : offsets[target + 1]], len(own_sources)
        for index, source in enumerate(own_sources):
            slots[source], residual[index + 1], solution[index] = index + 1, solution[index], 0
        for index, source in enumerate(own_sources):
            row = system[index]  # Column 0 takes the entries of all other items.
            for column in range(size + 1):
                row[column] = 0
            for entry in range(gram_offsets[source], gram_offsets[source + 1]):
                slot = slots[np.uint32(gram_items[np.uint64(entry)])]
                row[np.uint32(slot)] = gram_values[np.uint64(entry)]
            row[index + 1] = diagonal[source]
        for _ in range(_SWEEPS):
            for index in range(size):
                row = system[index]
                step = residual[index + 1] / row[index + 1]
                solution[index] += step
                for column in range(size + 1):
                    residual[column] -= step * row[column]
        for source in own_sources:
            slots[source] = 0
