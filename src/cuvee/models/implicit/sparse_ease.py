"""EASE over the whole catalogue: each item is regressed on its nearest neighbours only."""

from functools import lru_cache
from typing import Annotated

import numpy as np
from pydantic import Field

from cuvee.arrays import Floats, Ints, compute_offsets
from cuvee.data.csr import CSRPattern
from cuvee.data.ratings import Ratings
from cuvee.models.base import Search, TrainingContext
from cuvee.models.implicit.base import transpose_weighted
from cuvee.models.implicit.cooccurrence_counts import Cooccurrence
from cuvee.models.implicit.grid_search import Grid, search_grid
from cuvee.models.implicit.item_graph import FittedItemGraph
from cuvee.models.implicit.item_to_item import Activity, ItemToItem, OpenDamping
from cuvee.models.implicit.local_regression import solve_local_regressions
from cuvee.retrieval.sparse_scores import CSRArrays

_GRIDS = {
    "penalty": Grid((1.5, 4.0, 12.0, 36.0, 100.0), default=12.0),
    "sharpness": Grid((1.0, 1.2, 1.4), default=1.0),
    "damping": Grid((0.0, 0.1, 0.2, 0.3), default=0.1),
}
_NEIGHBOUR_DAMPING = 0.4
_NEIGHBOUR_SHRINKAGE = 2.0
_MAX_OUT_DEGREE = 2048
"""A best seller is a neighbour of most items. It keeps so many weights, to bound a query's cost."""


class SparseEASE(ItemToItem):
    """A sparse item-to-item ridge regression, in which every item takes part."""

    neighbours: Annotated[int, Field(ge=1, le=1000), Search(16, 200)] = 64
    """How many items each item is regressed on. Time grows with its square or faster."""
    penalty: Annotated[Annotated[float, Field(ge=1e-3, le=1e9)] | None, Search(1, 100)] = None
    """Times the root of a neighbour's user count, its ridge penalty. Open by default."""
    sharpness: Annotated[Annotated[float, Field(ge=0.5, le=3)] | None, Search(0.8, 1.6)] = None
    """The power of the weights. Above 1, it favours few strong links. Open by default."""
    damping: OpenDamping = None
    """The exponent of the popularity that divides an item's score. Open by default."""
    activity: Activity = 0.3
    """The exponent of the history length that divides a user's weight."""

    @property
    def needs_probe(self) -> bool:
        return any(getattr(self, name) is None for name in _GRIDS)

    def train(self, data: Ratings, run: TrainingContext) -> FittedItemGraph:
        cooccurrence = Cooccurrence.from_sets(self.get_cooccurrence_sets(data), self.activity)
        neighbour_scale = (
            cooccurrence.get_shrunk_degrees(_NEIGHBOUR_SHRINKAGE) ** -_NEIGHBOUR_DAMPING
        )
        neighbours = cooccurrence.find_neighbours(self.neighbours, neighbour_scale)[0]

        grid = _GRIDS["penalty"]
        penalties = grid.values if run.probe else [grid.default]
        penalties = penalties if self.penalty is None else [self.penalty]
        counts = np.maximum(cooccurrence.sets_by_item.counts, 1).astype(np.float32)
        unit_penalty = np.sqrt(counts) * cooccurrence.mean_weight
        solutions = solve_local_regressions(
            cooccurrence, neighbours, [unit_penalty * penalty for penalty in penalties]
        )
        trend_factors, history = self.compute_trend_factors(data), self.build_history_fields(data)

        @lru_cache(maxsize=2)
        def get_edges(penalty: float) -> CSRArrays:
            return _build_edges(neighbours, solutions[penalties.index(penalty)])

        def build_model(penalty: float, sharpness: float, damping: float) -> FittedItemGraph:
            offsets, targets, weights = get_edges(penalty)
            if sharpness != 1:
                weights = np.copysign(np.abs(weights) ** sharpness, weights)
            weights = weights * (counts**-damping * trend_factors)[targets]
            return FittedItemGraph(offsets=offsets, targets=targets, weights=weights, **history)

        return search_grid(self, _GRIDS, build_model, data, run)


def _build_edges(sources: Ints, weights: Floats) -> CSRArrays:
    """Return a row for each source, from each target's sources and weights of shape (items, K)."""
    is_edge = sources >= 0
    columns = CSRPattern(compute_offsets(is_edge.sum(axis=1)), sources[is_edge], len(sources))
    rows, weights = transpose_weighted(columns, weights[is_edge])
    keep = np.ones(len(rows), np.bool_)
    for source in np.flatnonzero(rows.counts > _MAX_OUT_DEGREE):
        row = slice(rows.offsets[source], rows.offsets[source + 1])
        keep[row][np.argsort(np.abs(weights[row]), kind="stable")[:-_MAX_OUT_DEGREE]] = False
    rows = rows.take(keep)
    return rows.offsets, rows.indices, weights[keep]
