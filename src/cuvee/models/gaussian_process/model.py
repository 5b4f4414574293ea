"""A Gaussian process for each user, on the item factors of a Bayesian factor model.

A factor model gives a user one vector. Here the vector drifts on several time scales, and items
that are alike share more than a linear term, so recent ratings of similar items count most.
"""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from cuvee.arrays import Floats, Longs, rows_of
from cuvee.compute.simd import pad_matrix
from cuvee.compute.threads import over
from cuvee.data.ratings import Pairs, Ratings
from cuvee.models.base import DatasetDelta, Fitted, Model, Search, TrainingContext
from cuvee.models.bayesian.model import BayesianMF, Rank
from cuvee.models.bayesian.posterior import Posterior
from cuvee.models.epochs import Epochs
from cuvee.models.gaussian_process.covariance import (
    SIMILARITY_COUNT,
    TIME_SCALES,
    ItemFeatures,
    UserRows,
    compute_precisions,
    predict_residuals,
    solve_coefficients,
)
from cuvee.models.gaussian_process.histories import (
    MAX_HISTORY_LENGTH,
    group_queries,
    sort_histories,
    split_users,
)
from cuvee.models.gaussian_process.weights import DEFAULT_WEIGHTS, fit_weights
from cuvee.models.implicit.low_pass import LowPassFilter
from cuvee.stored import Precision, Shape

_EMBEDDING_WIDTH = 32

type _Weights = Annotated[
    tuple[Annotated[float, Field(ge=0, le=20)], ...],
    Field(min_length=DEFAULT_WEIGHTS.size, max_length=DEFAULT_WEIGHTS.size),
]


class GaussianProcess(Model):
    """`BayesianMF`, with each user's vector replaced by a Gaussian process over items and time."""

    factors: Annotated[Rank | None, Search(6, 62)] = None
    """As in `BayesianMF`."""
    epochs: Epochs | None = None
    """As in `BayesianMF`."""
    weights: _Weights | None = None
    """The variance of each product of an item similarity and a time decay, row by row. By default
    they are fitted on the validation set, and are typical values without one."""

    @property
    def _factor_model(self) -> BayesianMF:
        return BayesianMF(factors=self.factors, epochs=self.epochs)

    def estimate_seconds(self, data: Ratings) -> float:
        pair_count = np.square(np.minimum(data.rows.counts, MAX_HISTORY_LENGTH)).sum()
        return self._factor_model.estimate_seconds(data) + 2e-8 * float(pair_count)

    def train(self, data: Ratings, run: TrainingContext) -> FittedGaussianProcess:
        posterior = self._factor_model.train(data, run)
        weights = DEFAULT_WEIGHTS
        if self.weights is not None:
            weights = np.array(self.weights, np.float32).reshape(weights.shape)
        unsolved = FittedGaussianProcess(
            posterior,
            _compute_embeddings(data, run.seed),
            weights,
            data,
            np.empty(0, np.float32),
        )
        if self.weights is None and run.probe:
            residuals, validation_residuals = map(unsolved.subtract_prior_means, (data, run.probe))
            weights = fit_weights(residuals, validation_residuals, unsolved.item_features, run.seed)
            run.settled["weights"] = tuple(float(f"{weight:.2g}") for weight in weights.flat)
            weights = np.array(run.settled["weights"], np.float32).reshape(weights.shape)
        return replace(unsolved, weights=weights).solve_users()

    def update(
        self, fitted: Fitted, data: Ratings, change: DatasetDelta, run: TrainingContext
    ) -> FittedGaussianProcess:
        assert isinstance(fitted, FittedGaussianProcess)
        posterior = fitted.posterior.apply_update(data, change)
        embeddings = rows_of(fitted.embeddings, change.old_item)
        return replace(fitted, posterior=posterior, embeddings=embeddings, data=data).solve_users()


class FittedGaussianProcess(Fitted, tag="fitted_gaussian_process"):
    """The prior mean, plus the sum over the user's ratings of covariance times coefficient."""

    posterior: Posterior
    embeddings: Annotated[Floats, Shape("items", _EMBEDDING_WIDTH), Precision(7)]
    weights: Annotated[Floats, Shape(SIMILARITY_COUNT, len(TIME_SCALES))]
    data: Ratings
    coefficients: Annotated[Floats, Shape("ratings"), Precision(10)]
    """One for each row of `sort_histories(data)`."""

    def check_invariants(self) -> None:
        expected_count = np.minimum(self.data.rows.counts, MAX_HISTORY_LENGTH).sum()
        if len(self.coefficients) != expected_count:
            raise ValueError(
                f"FittedGaussianProcess has {len(self.coefficients)} coefficients "
                f"for {expected_count} ratings"
            )

    def predict(self, pairs: Pairs) -> Floats:
        histories, _ = self._sorted_histories
        users, queries, order = group_queries(pairs, self.data)
        lengths = histories.offsets[users + 1] - histories.offsets[users]
        residuals = np.empty(len(order), np.float32)
        over(
            split_users(np.diff(queries.offsets) * lengths),
            predict_residuals,
            *(users, queries, histories, self.item_features, self.weights, self.coefficients),
            residuals,
        )
        predictions = self._prior.predict(pairs)
        predictions[order] += residuals
        return predictions

    def predict_training(self, data: Ratings) -> Floats:
        """Return each rating's prediction from the user's other ratings."""
        histories, rows = self._sorted_histories
        precisions = np.empty(len(rows), np.float32)
        arguments = histories, self.item_features, self.weights, precisions
        over(split_users(np.diff(histories.offsets) ** 2), compute_precisions, *arguments)
        predictions = self.predict(data.to_pairs())
        predictions[rows] = data.value[rows] - self.coefficients / precisions
        return predictions

    def for_users(self, data: Ratings) -> Self:
        return replace(self, posterior=self.posterior.for_users(data), data=data).solve_users()

    def solve_users(self) -> Self:
        """Return the model with the `coefficients` that its other fields imply."""
        histories, rows = self._sorted_histories
        coefficients = self.subtract_prior_means(self.data).value[rows]
        arguments = histories, self.item_features, self.weights, coefficients
        over(split_users(np.diff(histories.offsets) ** 2), solve_coefficients, *arguments)
        return replace(self, coefficients=coefficients)

    def subtract_prior_means(self, rows: Ratings) -> Ratings:
        """Return `rows` with the residuals that the Gaussian process models."""
        return rows.replace_values(rows.value - self._prior.predict(rows.to_pairs()))

    @cached_property
    def item_features(self) -> ItemFeatures:
        """With one more row, for an unknown item."""
        posterior = self.posterior
        items = np.append(np.arange(len(self.embeddings)), -1).astype(np.int32)
        prior_std = np.sqrt(posterior.noise_variance / posterior.user_prior.penalty)
        factors = pad_matrix(rows_of(posterior.item_factors, items) * prior_std)
        counts = rows_of(posterior.item_rating_counts, items)
        popularity = np.log1p(counts) - np.log1p(counts) @ counts / max(counts.sum(), 1)
        return ItemFeatures(
            factors,
            _compute_inverse_norms(factors),
            pad_matrix(rows_of(self.embeddings, items)),
            rows_of(posterior.item_bias, items),
            popularity.astype(np.float32),
        )

    @cached_property
    def _prior(self) -> Posterior:
        return self.posterior.reset_users(self.data.known)

    @cached_property
    def _sorted_histories(self) -> tuple[UserRows, Longs]:
        return sort_histories(self.data)


def _compute_embeddings(data: Ratings, seed: int) -> Floats:
    """Return unit vectors that are close for items which the same users rate."""
    low_pass = LowPassFilter(factors=_EMBEDDING_WIDTH, damping=0).train(data, TrainingContext(seed))
    embeddings = np.zeros((len(data.items), _EMBEDDING_WIDTH), np.float32)
    embeddings[:, : low_pass.item_factors.shape[1]] = low_pass.item_factors
    return embeddings * _compute_inverse_norms(embeddings)[:, None]


def _compute_inverse_norms(matrix: Floats) -> Floats:
    return 1 / (np.linalg.norm(matrix, axis=1) + np.float32(1e-12))
