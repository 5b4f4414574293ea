"""A conditional logit model of the bin that a rating falls in, given its point prediction.

The logit of each bin is a weighted sum of features. They compare the bin with the prediction and
with the histograms of the user's and the item's ratings, so both the width and the shape of the
distribution vary with the user and the item.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax, softmax

from cuvee.arrays import Doubles, Floats, Longs
from cuvee.prediction.rating_bins import RatingBins

FEATURE_COUNT = 27

_PSEUDOCOUNT = 4
"""The weight of the marginal distribution in each histogram, in ratings."""
_SMOOTHING_BANDWIDTH = 0.3
"""In standard deviations of the ratings."""
_PENALTY = 5.0
"""The L2 penalty on the coefficients' distance from those of a constant-variance Gaussian."""
_MAX_NEWTON_STEPS = 20
_TOLERANCE = 1e-4
"""Newton's method stops when a step would lower the mean log loss by less than this."""


class BinInputs(NamedTuple):
    """What is known about each of some queries."""

    predictions: Floats
    user_histograms: Floats
    item_histograms: Floats


def predict_bin_probabilities(bins: RatingBins, coefficients: Doubles, inputs: BinInputs) -> Floats:
    """Return a matrix of shape (queries, bins) whose rows sum to 1."""
    logits = np.zeros(inputs.user_histograms.shape, np.float32)
    for coefficient, feature in zip(coefficients, _iter_features(bins, inputs), strict=True):
        logits += np.float32(coefficient) * feature
    return softmax(logits, axis=1)


def fit_bin_coefficients(bins: RatingBins, inputs: BinInputs, targets: Floats) -> Doubles:
    """Maximize the penalized likelihood of the bins of `targets`, by Newton's method."""
    features = np.empty((FEATURE_COUNT, *inputs.user_histograms.shape), np.float32)
    for index, feature in enumerate(_iter_features(bins, inputs)):
        features[index] = feature
    target_bins = bins.find_indices(targets)
    # Dividing the marginal distribution by its Gaussian approximation leaves a flat prior.
    error_variance = np.mean(np.square(targets - inputs.predictions)) / _get_moments(bins)[1] ** 2
    prior = np.zeros(FEATURE_COUNT)
    prior[:3] = 1, 0.5, -0.5 / max(float(error_variance), 1e-3)

    def compute_loss(coefficients: Doubles) -> tuple[float, Floats]:
        logits = np.tensordot(coefficients.astype(np.float32), features, 1)
        log_probabilities = log_softmax(logits, axis=1)
        log_loss = -log_probabilities[np.arange(len(targets)), target_bins].sum(dtype=np.float64)
        return log_loss + _PENALTY / 2 * np.square(coefficients - prior).sum(), log_probabilities

    coefficients = prior
    loss, log_probabilities = compute_loss(coefficients)
    for _ in range(_MAX_NEWTON_STEPS):
        gradient, hessian = _compute_derivatives(features, np.exp(log_probabilities), target_bins)
        gradient += _PENALTY * (coefficients - prior)
        step = np.linalg.solve(hessian + _PENALTY * np.eye(FEATURE_COUNT), gradient)
        while step @ gradient / 2 > _TOLERANCE * len(targets):
            new_loss, new_log_probabilities = compute_loss(coefficients - step)
            if new_loss < loss:
                break
            step /= 2
        else:
            break
        coefficients, loss, log_probabilities = coefficients - step, new_loss, new_log_probabilities
    return coefficients


def _compute_derivatives(
    features: Floats, probabilities: Floats, target_bins: Longs
) -> tuple[Doubles, Doubles]:
    """Return the gradient and the Hessian of the summed log loss."""
    centered = features - np.einsum("fqb,qb->fq", features, probabilities)[:, :, None]
    gradient = -centered[:, np.arange(len(target_bins)), target_bins].sum(axis=1, dtype=np.float64)
    centered *= np.sqrt(probabilities)
    matrix = centered.reshape(len(features), -1)
    return gradient, (matrix @ matrix.T).astype(np.float64)


def _get_moments(bins: RatingBins) -> tuple[float, float]:
    mean = float(bins.probabilities @ bins.centers)
    return mean, float(np.sqrt(bins.probabilities @ np.square(bins.centers - mean)))


def _iter_features(bins: RatingBins, inputs: BinInputs) -> Iterator[np.ndarray]:
    """Yield arrays that broadcast to (queries, bins). Stored coefficients rely on their order."""
    mean, std = _get_moments(bins)
    marginal = bins.probabilities.astype(np.float32)
    # Ratings and predictions are in standard deviations from the mean rating.
    rating = ((bins.centers - mean) / std).astype(np.float32)
    prediction = ((inputs.predictions - mean) / std)[:, None]
    distance = np.abs(rating - prediction)
    squared_distance = np.square(distance)
    yield from (np.log(marginal), rating**2, squared_distance)
    yield from (distance, rating, rating * prediction**2, squared_distance * prediction)
    for end_indicator in np.eye(len(bins), dtype=np.float32)[[0, -1]]:
        yield from (end_indicator, end_indicator * prediction)

    kernel = np.exp(-0.5 * np.square((rating - rating[:, None]) / _SMOOTHING_BANDWIDTH))
    for histograms in inputs.user_histograms, inputs.item_histograms:
        counts = histograms.sum(axis=1, keepdims=True)
        shares = (histograms + _PSEUDOCOUNT * marginal) / (counts + _PSEUDOCOUNT)
        own_mean = shares @ rating[:, None]
        log_variance = np.log((shares * np.square(rating - own_mean)).sum(axis=1, keepdims=True))
        log_ratio = np.log(shares / marginal)
        smoothed_log_ratio = np.log((shares @ kernel) / (marginal @ kernel))
        log_count = np.log1p(counts) / 4
        yield from (log_ratio, log_ratio * log_count, smoothed_log_ratio)
        yield from (rating * own_mean, rating * (own_mean - prediction) * log_variance)
        yield from (distance * log_variance, squared_distance * log_variance)
        yield squared_distance * log_count
