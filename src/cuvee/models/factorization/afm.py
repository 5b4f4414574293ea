"""The asymmetric factor model: r = mean + b_u + b_i + q_i . s_u, with no free user factors.

s_u sums a vector y for each item that the user rated and, optionally, one for each
(item, rating bin).
"""

from dataclasses import replace
from typing import Annotated, Self

import numpy as np

from cuvee.arrays import Floats, Ints, rows_of
from cuvee.data.ratings import Ratings
from cuvee.models.base import TrainingContext
from cuvee.models.factorization.extended import ExtendedFactors, get_base_fields
from cuvee.models.factorization.implicit_factors import (
    ImplicitFactorTrainer,
    build_binned_pattern,
    compute_sqrt_counts,
    sum_binned_factors,
)
from cuvee.models.factorization.sgd import SGDFactorization, SGDTrainer
from cuvee.models.factorization.sgd_steps import RATE, WEIGHT_DECAY
from cuvee.models.factorization.svdpp import ImplicitPenalty
from cuvee.models.factors import Factors
from cuvee.models.least_squares import FREEZING_PENALTY
from cuvee.stored import Precision, Shape

_MAX_BIN_COUNT = 5
"""Values with more distinct levels than this are split into this many quantile bins."""


class AFM(SGDFactorization):
    """The asymmetric factor model, which represents a user by the items that they rated."""

    values: bool = False
    """Also learn a vector for each (item, rating bin)."""
    implicit_penalty: ImplicitPenalty = 10.0
    """The L2 penalty on each item's implicit factors y."""
    value_penalty: ImplicitPenalty = 30.0
    """The L2 penalty on the vector of each (item, rating bin)."""

    def _train_with_penalty(self, data: Ratings, run: TrainingContext, penalty: float) -> Factors:
        trainer = SGDTrainer(self, data, run, penalty)
        trainer.user_state[:, WEIGHT_DECAY] = 0
        feature_groups = [(data.known, self.implicit_penalty)]
        if self.values:
            bin_edges = _compute_bin_edges(data)
            pattern = build_binned_pattern(
                data.rows, _assign_bins(data, bin_edges), len(bin_edges) + 1
            )
            feature_groups.append((pattern, self.value_penalty))
        implicit_trainer = ImplicitFactorTrainer(data, feature_groups, self.factors)
        prior_means, no_tracking = np.zeros_like(trainer.p), np.zeros(len(data.users), np.float32)
        user_weights = np.where(data.rows.counts, 1 / trainer.user_state[:, RATE], np.float32(1e-6))

        def train_epoch(epoch: int) -> float:
            # Take gradient steps from s_u, fit y to the result, and reset to the new s_u.
            error = trainer.train_epoch(epoch)
            implicit_trainer.set_user_weights(
                user_weights / max(trainer.get_rate_scale(epoch), 1e-3)
            )
            implicit_trainer.refit(trainer.p, prior_means, no_tracking, 1.0)
            return error

        def get_model() -> Factors:
            freezing_penalty = np.full(prior_means.shape[1], FREEZING_PENALTY, np.float32)
            prior = replace(
                trainer.user_prior,
                penalty=freezing_penalty,
                implicit_factors=implicit_trainer.get_factors(0),
            )
            base_model = replace(trainer.get_model(), user_prior=prior)
            if not self.values:
                return base_model
            value_factors = implicit_trainer.get_factors(1).reshape(
                len(data.items), len(bin_edges) + 1, prior_means.shape[1]
            )
            return FittedValueAFM(
                **get_base_fields(base_model), bin_edges=bin_edges, value_factors=value_factors
            )

        return self.run_epochs(data, run, train_epoch, get_model)


class FittedValueAFM(ExtendedFactors, tag="fitted_value_afm"):
    """A fitted AFM whose s_u also depends on the rating values."""

    bin_edges: Annotated[Floats, Shape("edges")]
    """The boundaries between rating bins."""
    value_factors: Annotated[Floats, Shape("items", "edges+1", "k"), Precision(8)]

    def predict_training(self, data: Ratings) -> Floats:
        """Predict leave-one-out: subtract the vector that each row's own rating adds to s_u."""
        self_scores = np.einsum("ick,ik->ic", self.value_factors, self.item_factors) * self.std
        leakage = (
            self_scores[data.item, _assign_bins(data, self.bin_edges)]
            / compute_sqrt_counts(data)[data.user]
        )
        return self.predict(data.to_pairs()) - leakage

    def for_users(self, data: Ratings) -> Self:
        prior_means = self.user_prior.compute_means(data.known)
        prior_means += sum_binned_factors(
            data, _assign_bins(data, self.bin_edges), self.value_factors
        )
        return self._solve_around_means(data, data.value, prior_means)

    def _reindex_items(self, old_item: Ints) -> Self:
        value_factors = rows_of(self.value_factors, old_item)
        return replace(super()._reindex_items(old_item), value_factors=value_factors)


def _compute_bin_edges(data: Ratings) -> Floats:
    levels = data.levels
    if levels is not None and len(levels) <= _MAX_BIN_COUNT:
        return (levels[1:] + levels[:-1]) / 2
    bin_edges = np.unique(np.quantile(data.value, np.arange(1, _MAX_BIN_COUNT) / _MAX_BIN_COUNT))
    return bin_edges.astype(np.float32)


def _assign_bins(data: Ratings, bin_edges: Floats) -> np.ndarray:
    bins = np.zeros(len(data), np.uint8)
    for edge in bin_edges:
        bins += data.value > edge
    return bins
