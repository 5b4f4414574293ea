"""EASE (Steck): `item_regression` on the binary interaction matrix."""

from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import Field

from cuvee.data.csr import CSRPattern
from cuvee.data.ratings import Ratings
from cuvee.models.base import Search, TrainingContext
from cuvee.models.implicit.base import NO_WEIGHTS
from cuvee.models.implicit.cooccurrence_counts import compute_set_weights
from cuvee.models.implicit.grid_search import Grid, search_grid
from cuvee.models.implicit.item_regression import FittedItemRegression, fit_item_regression
from cuvee.models.implicit.item_to_item import Activity, ItemToItem, OpenDamping

_GRIDS = {"damping": Grid((0.0, 0.1, 0.2, 0.3), default=0.1)}


class EASE(ItemToItem):
    """A dense item-to-item ridge regression among the most popular items."""

    penalty: Annotated[Annotated[float, Field(gt=0)] | None, Search(5, 5000)] = None
    """The ridge penalty. By default, it grows with the length of users' histories."""
    max_items: int = Field(default=4000, ge=1, le=50_000)
    """Only so many items take part, and the rest score 0. Time grows with its cube."""
    activity: Activity = 0.0
    """The exponent of the history length that divides a user's weight."""
    penalty_exponent: Annotated[float, Field(ge=0, le=1), Search(0, 1, log=False)] = 0.0
    """An item's penalty is proportional to this power of its popularity."""
    damping: OpenDamping = 0.0
    """The exponent of the popularity that divides an item's score. None leaves it open."""

    @property
    def needs_probe(self) -> bool:
        return self.damping is None

    def train(self, data: Ratings, run: TrainingContext) -> FittedItemRegression:
        sets = self.get_cooccurrence_sets(data)
        counts = np.maximum(sets.column_counts, 1).astype(np.float32)
        # Both weightings average 1 over the interactions, so `penalty` keeps its scale.
        values = NO_WEIGHTS
        if self.activity and len(sets):
            values = compute_set_weights(sets, self.activity).repeat(sets.counts)
            values = np.sqrt(values / values.mean())
        penalties = counts**self.penalty_exponent
        penalties /= np.average(penalties, weights=counts)
        penalties *= self.penalty or _compute_default_penalty(sets)
        fitted = fit_item_regression("EASE", sets, values, self.max_items, lambda _: 1.0, penalties)
        fitted = replace(fitted, **self.build_history_fields(data))
        scale = fitted.scale * self.compute_trend_factors(data)[fitted.head_items]

        def build_model(damping: float) -> FittedItemRegression:
            return replace(fitted, scale=scale * counts[fitted.head_items] ** -damping)

        return search_grid(self, _GRIDS, build_model, data, run)


def _compute_default_penalty(sets: CSRPattern) -> float:
    return 10 + 4 * len(sets) / max(int(np.count_nonzero(sets.counts)), 1)
