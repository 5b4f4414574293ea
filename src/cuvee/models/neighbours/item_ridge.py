"""Ridge regression of each item's residuals on those of all other items: EASE, for ratings.

Unlike a factor model it has full rank, so it captures correlations between a few items, such as
sequels.
"""

from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import Field

from cuvee.arrays import Floats
from cuvee.data.ratings import Pairs, Ratings
from cuvee.models.base import Fitted, Model, Search, TrainingContext
from cuvee.models.effects.model import FittedGlobalEffects, GlobalEffects
from cuvee.models.implicit.item_regression import FittedItemRegression, fit_item_regression
from cuvee.models.precision import round_if_large

_RESIDUAL_BITS = 6


class ItemRidge(Model):
    """Biases, plus a weighted sum of the user's residuals on other items."""

    penalty: Annotated[float, Field(gt=0), Search(0.5, 30)] = 4
    """The ridge penalty, as a multiple of the noise level of the Gram matrix."""
    gain: Annotated[Annotated[float, Field(ge=0)] | None, Search(0.3, 5)] = None
    """The multiplier of the sum, which treating missing ratings as zeros shrinks. By default it is
    fitted on the validation set, and is 2 without one."""
    max_items: int = Field(default=2000, ge=1, le=50_000)
    """The number of most-rated items in the regression. Training time is cubic in it."""

    def train(self, data: Ratings, run: TrainingContext) -> FittedItemRidge:
        baseline = GlobalEffects(effects=2).train(data, run)
        residual = data.value - baseline.predict_training(data)
        ratings_per_user = len(data) / max(int(np.count_nonzero(data.rows.counts)), 1)

        def compute_penalty(diagonal: Floats) -> float:
            noise = np.sqrt(diagonal.mean() * ratings_per_user * np.mean(residual * residual))
            return self.penalty * float(noise) or 1.0

        item_weights = fit_item_regression(
            "ItemRidge", data.rows, residual, self.max_items, compute_penalty
        )
        gain = 2.0 if self.gain is None else self.gain
        if self.gain is None and run.probe:
            pairs = run.probe.to_pairs()
            x, y = item_weights.predict(pairs), run.probe.value - baseline.predict(pairs)
            gain = run.settled["gain"] = round(float(np.clip(x @ y / (x @ x + 1e-30), 0.01, 10)), 3)
        return FittedItemRidge(baseline, item_weights, gain)


class FittedItemRidge(Fitted, tag="fitted_item_ridge"):
    """baseline + gain * (the weighted sum of the user's residuals)"""

    baseline: FittedGlobalEffects
    item_weights: FittedItemRegression
    gain: float

    def predict(self, pairs: Pairs) -> Floats:
        correction = np.float32(self.gain) * self.item_weights.predict(pairs)
        return self.baseline.predict(pairs) + correction

    def quantize_weights(self) -> FittedItemRidge:
        residual = round_if_large(self.item_weights.history_weights, _RESIDUAL_BITS)
        return replace(self, item_weights=replace(self.item_weights, history_weights=residual))

    def for_users(self, data: Ratings) -> FittedItemRidge:
        baseline = self.baseline.for_users(data)
        residual = data.value - baseline.predict_training(data)
        return replace(
            self,
            baseline=baseline,
            item_weights=replace(self.item_weights, history=data.rows, history_weights=residual),
        )
