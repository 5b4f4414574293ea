"""Item-based k-nearest neighbours (KNN) for implicit feedback, by co-occurrence."""

from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field

from cuvee.arrays import Floats, Ints, Longs
from cuvee.data.ratings import Pairs, Ratings
from cuvee.models.base import Search, TrainingContext
from cuvee.models.implicit.base import replace_users
from cuvee.models.implicit.cooccurrence_counts import Cooccurrence, CooccurrenceCounts
from cuvee.models.implicit.item_graph import FittedItemGraph
from cuvee.models.implicit.item_to_item import Activity, Damping, FittedItemToItem, ItemToItem
from cuvee.retrieval.sparse_scores import SparseScores
from cuvee.stored import Precision, Shape


class EventKNN(ItemToItem):
    """w[j, i] = shared(j, i) / ((n_j + shrinkage)^(1 - damping) (n_i + shrinkage)^damping).

    n counts an item's users. In n and in `shared`, a user of m items has the weight m^-activity.
    """

    neighbours: Annotated[int, Field(ge=1, le=10_000), Search(10, 500)] = 40
    """How many neighbours each item keeps."""
    damping: Damping = 0.4
    """The exponent of the popularity that divides a neighbour's weight. 0.5 gives the cosine."""
    activity: Activity = 0.7
    """The exponent of the history length that divides a user's weight."""
    shrinkage: Annotated[float, Field(ge=0), Search(0.5, 100)] = 5.0
    """Average users that are added to each item's count, which lowers rare items' weights."""

    def train(self, data: Ratings, run: TrainingContext) -> FittedEventKNN:
        cooccurrence = Cooccurrence.from_sets(self.get_cooccurrence_sets(data), self.activity)
        trend_factors, history = self.compute_trend_factors(data), self.build_history_fields(data)
        return self.build_fitted(cooccurrence, trend_factors, history)

    def build_fitted(
        self, cooccurrence: CooccurrenceCounts, trend_factors: Floats, history: dict[str, Any]
    ) -> FittedEventKNN:
        """Select and normalize the neighbours. `history` is a result of `build_history_fields`."""
        degrees = cooccurrence.get_shrunk_degrees(self.shrinkage)
        target_scale = degrees**-self.damping * trend_factors
        neighbours, weights = cooccurrence.find_neighbours(self.neighbours, target_scale)
        np.maximum(weights, 0, out=weights)
        weights *= (degrees ** (self.damping - 1))[:, None]
        return FittedEventKNN(
            neighbour_indices=np.maximum(neighbours, 0, out=neighbours),
            neighbour_weights=weights,
            **history,
        )


class FittedEventKNN(FittedItemToItem, tag="fitted_event_knn"):
    """Neighbour lists of equal length. An item with fewer neighbours is padded with weight 0."""

    neighbour_indices: Annotated[Ints, Shape("items", "neighbours", below="items")]
    neighbour_weights: Annotated[Floats, Shape("items", "neighbours"), Precision(8)]

    def predict(self, pairs: Pairs) -> Floats:
        return self._graph.predict(pairs)

    def score_items(self, users: Ints, items: int, time: int) -> Floats:
        return self._graph.score_items(users, items, time)

    def score_query(self, users: Ints, item_count: int, time: int) -> SparseScores:
        return self._graph.score_query(users, item_count, time)

    def for_users(self, data: Ratings) -> Self:
        return replace_users(self, "_offsets", **self.build_user_fields(data))

    @cached_property
    def _offsets(self) -> Longs:
        item_count, width = self.neighbour_indices.shape
        return np.arange(item_count + 1, dtype=np.int64) * width

    @property
    def _graph(self) -> FittedItemGraph:
        edges = self._offsets, self.neighbour_indices.ravel(), self.neighbour_weights.ravel()
        return FittedItemGraph(self.history, self.history_weights, self.half_life, *edges)
