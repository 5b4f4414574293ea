"""The weights of the covariance: their defaults, and their fit to a validation set."""

import numpy as np

from cuvee.arrays import Floats
from cuvee.compute.random import create_generator
from cuvee.compute.threads import over
from cuvee.data.ratings import Ratings
from cuvee.models.gaussian_process.covariance import (
    SIMILARITY_COUNT,
    TIME_SCALES,
    ItemFeatures,
    differentiate_predictions,
)
from cuvee.models.gaussian_process.histories import group_queries, sort_histories, split_users

DEFAULT_WEIGHTS = np.outer(
    [0.02, 0.06, 0.003, 0.005, 0.004, 0.006, 0.002, 0.0005], [6, 0.7, 0.9, 1.5, 1.5, 0.7, 0.6, 1]
).astype(np.float32)
"""A row for each item similarity, and a column for each time scale."""

_STEP_COUNT = 4
_DAMPING = 1.0
_MAX_QUERY_COUNT = 30_000
_MAX_PAIR_COUNT = 30_000_000
"""A step evaluates at most so many pairs of ratings, in a random sample of the users."""
_MAX_HISTORY_LENGTH = 400
"""Longer histories would use up the pairs for few queries."""


def fit_weights(
    residuals: Ratings, validation_residuals: Ratings, features: ItemFeatures, seed: int
) -> Floats:
    """Return the weights that minimize the validation set's squared error, under a prior.

    It takes Gauss-Newton steps on their logarithms. Both arguments hold ratings minus prior means.
    """
    histories, rows = sort_histories(residuals)
    validation_set = _sample_users(validation_residuals, np.diff(histories.offsets), seed)
    users, queries, order = group_queries(validation_set.to_pairs(), residuals)
    tasks = split_users(np.diff(histories.offsets)[users] ** 2)
    target, values = validation_set.value[order], residuals.value[rows]
    prior_precision = np.linalg.inv(_build_prior_covariance())
    damping = _DAMPING * np.eye(DEFAULT_WEIGHTS.size)
    log_ratios, weights = np.zeros(DEFAULT_WEIGHTS.size), DEFAULT_WEIGHTS
    for _ in range(_STEP_COUNT):
        predictions = np.zeros(len(target), np.float32)
        jacobian = np.zeros((len(target), weights.size), np.float32)
        arguments = users, queries, histories, features, weights, values, predictions, jacobian
        over(tasks, differentiate_predictions, *arguments)
        errors = (target - predictions).astype(np.float64)
        if not errors.any():
            break
        error_std = np.sqrt(np.mean(errors**2))
        design = jacobian * (weights.ravel() / error_std)
        gradient = design.T @ errors / error_std - prior_precision @ log_ratios
        step = np.linalg.solve(design.T @ design + prior_precision + damping, gradient)
        log_ratios += np.clip(step, -1, 1)
        weights = DEFAULT_WEIGHTS * np.exp(log_ratios, dtype=np.float32).reshape(weights.shape)
    return weights


def _sample_users(validation_set: Ratings, history_lengths: np.ndarray, seed: int) -> Ratings:
    """Return the validation rows of as many random users as the limits allow."""
    query_counts = validation_set.rows.counts
    users = np.flatnonzero((query_counts > 0) & (history_lengths <= _MAX_HISTORY_LENGTH))
    create_generator(seed, "covariance weights").shuffle(users)
    is_selected = np.zeros(len(query_counts), np.bool_)
    is_selected[users] = (np.cumsum(query_counts[users]) <= _MAX_QUERY_COUNT) & (
        np.cumsum(history_lengths[users] ** 2) <= _MAX_PAIR_COUNT
    )
    return validation_set.take(is_selected[validation_set.user])


def _build_prior_covariance() -> np.ndarray:
    """Return the covariance of the log weights. Those of one row or column are correlated."""
    by_similarity, by_time_scale = (
        np.eye(count) + 0.5 for count in (SIMILARITY_COUNT, len(TIME_SCALES))
    )
    return np.kron(by_similarity, by_time_scale)
