"""A linear or polynomial filter on the degree-normalized item graph."""

from typing import Annotated

import numpy as np
from pydantic import Field, FiniteFloat

from cuvee.arrays import compute_offsets
from cuvee.data.ratings import Ratings
from cuvee.models.base import Search, TrainingContext
from cuvee.models.implicit.cooccurrence_counts import Cooccurrence
from cuvee.models.implicit.grid_search import Grid, search_grid
from cuvee.models.implicit.item_graph import MAX_DEGREE, FittedItemGraph
from cuvee.models.implicit.item_to_item import Activity, ItemToItem, OpenDamping

Coefficients = Annotated[tuple[FiniteFloat, ...], Field(min_length=1, max_length=MAX_DEGREE)]

_GRIDS = {
    # A negative second hop discounts what the first explains twice, as a regression would. A
    # positive one reaches items that share no user with the history, which sparse data needs.
    "coefficients": Grid(
        [(1.0, -1.2), (1.0, -0.8), (1.0, -0.4), (1.0,), (1.0, 1.0), (1.0, 4.0)], default=(1.0,)
    ),
    "damping": Grid((0.0, 0.1, 0.2, 0.3, 0.4, 0.5), default=0.3),
}
_NEIGHBOUR_DAMPING = 0.35
_SHRINKAGE = 1.0


class GraphFilter(ItemToItem):
    """Scores a history x by x (c[0] W + c[1] W^2 + ...), where W is the normalized item graph.

    W[j, i] is proportional to shared(j, i) / (n_j^(1 - damping) n_i^damping), as in `EventKNN`.
    """

    neighbours: Annotated[int, Field(ge=1, le=10_000), Search(20, 500)] = 100
    """How many edges each item keeps."""
    coefficients: Coefficients | None = None
    """c. One coefficient gives the linear filter. Open by default, up to degree 2."""
    damping: OpenDamping = None
    """The exponent of the popularity that divides an item's score. Open by default."""
    activity: Activity = 0.6
    """The exponent of the history length that divides a user's weight."""

    @property
    def needs_probe(self) -> bool:
        return self.coefficients is None or self.damping is None

    def train(self, data: Ratings, run: TrainingContext) -> FittedItemGraph:
        cooccurrence = Cooccurrence.from_sets(self.get_cooccurrence_sets(data), self.activity)
        degrees = cooccurrence.get_shrunk_degrees(_SHRINKAGE)
        neighbour_scale = degrees**-_NEIGHBOUR_DAMPING
        neighbours, scores = cooccurrence.find_neighbours(self.neighbours, neighbour_scale)
        is_edge = neighbours >= 0
        out_degrees, targets = is_edge.sum(axis=1), neighbours[is_edge]
        shared = scores[is_edge] / neighbour_scale[targets]
        del neighbours, scores
        # This estimates the top eigenvalue, so that coefficients mean the same on all data.
        shared /= max(shared.sum(dtype=np.float64) / degrees.sum(), 1e-30)
        trend_factors = self.compute_trend_factors(data)
        fields = self.build_history_fields(data)
        fields |= {"offsets": compute_offsets(out_degrees), "targets": targets}

        def build_model(coefficients: tuple[float, ...], damping: float) -> FittedItemGraph:
            weights = (degrees**-damping * trend_factors)[targets]
            weights *= shared
            weights *= (degrees ** (damping - 1)).repeat(out_degrees)
            return FittedItemGraph(weights=weights, coefficients=coefficients, **fields)

        return search_grid(self, _GRIDS, build_model, data, run)
