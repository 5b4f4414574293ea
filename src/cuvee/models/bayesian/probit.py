"""Ordered probit: a rating is the level whose interval contains a noisy latent score."""

from functools import cache
from typing import Annotated

import numpy as np
import scipy  # It loads scipy.special on first use.

from cuvee.arrays import Bytes, Doubles, Floats, Ints, Longs
from cuvee.compute.kernel import inline, kernel
from cuvee.compute.random import create_random_state, sample_uniform
from cuvee.compute.search import lower_bound
from cuvee.compute.threads import over, spans
from cuvee.stored import Shape, Stored

_TABLE_SIZE = 4096
_MAX_Z = 8.0
"""The CDF table covers [-_MAX_Z, _MAX_Z]."""
_TAIL_PROBABILITY = 0.01
"""The quantile table omits this much of each tail, where interpolation is inaccurate."""
_MIN_CUTPOINT_GAP = 1e-3
_INITIAL_SCORE_STD = 1.4
"""Relative to the noise, whose standard deviation is 1."""


class CutpointSampler:
    """Samples the latent scores, and estimates the cutpoints between adjacent rating levels."""

    def __init__(self, levels: Floats, ratings: Floats) -> None:
        self.level_index = np.zeros(len(ratings), np.uint8)
        for level in levels[1:]:
            self.level_index += ratings >= level
        counts = [np.count_nonzero(self.level_index <= index) for index in range(len(levels) - 1)]
        cutpoints = _INITIAL_SCORE_STD * scipy.special.ndtri(np.array(counts) / len(ratings))
        self.bounds = np.concatenate([[-100], cutpoints, [100]])
        """Level k has the interval from bounds[k] to bounds[k + 1]."""

    def compute_initial_scores(self) -> Floats:
        """Return for each rating the mean of the score distribution truncated to its interval."""
        edges = self.bounds / _INITIAL_SCORE_STD
        means = -np.diff(normal_pdf(edges)) / np.diff(scipy.special.ndtr(edges))
        return (_INITIAL_SCORE_STD * means).astype(np.float32)[self.level_index]

    def sample_scores(self, user_spans: list[tuple[int, int]], *arrays: object, seed: int) -> None:
        """Sample the scores within their intervals, and update the cutpoints.

        `arrays` are the arguments of `_sample_scores` from `offsets` to `error`.

        Sampling the cutpoints given the scores would mix very slowly, so they take half a Newton
        step on the marginal likelihood. They are few, and their posterior variance is negligible.
        """
        arguments = *arrays, self.level_index, self.bounds, *_build_normal_tables(), seed
        sums = sum(over(user_spans, _sample_scores, *arguments))
        gradient, diagonal, off_diagonal = np.asarray(sums)[:, 1:-1]
        hessian = (
            np.diag(diagonal + 1) + np.diag(off_diagonal[:-1], 1) + np.diag(off_diagonal[:-1], -1)
        )
        cutpoints = self.bounds[1:-1] + np.clip(0.5 * np.linalg.solve(hessian, gradient), -0.2, 0.2)
        gaps = np.maximum(np.diff(cutpoints), _MIN_CUTPOINT_GAP)
        self.bounds[1:-1] = cutpoints[0] + np.concatenate([[0], np.cumsum(gaps)])


class ProbitLink(Stored, tag="probit_link"):
    """Maps a latent score to the expected rating. A higher variance shrinks it to mid-scale."""

    levels: Annotated[Floats, Shape("cutpoints+1")]
    cutpoints: Annotated[Doubles, Shape("cutpoints")]
    variance: float
    """The mean variance of a score: noise plus posterior variance."""
    user_variance: Annotated[Floats, Shape("users")]
    """Each user's deviation from `variance`."""
    item_variance: Annotated[Floats, Shape("items")]

    def convert_to_ratings(self, scores: Floats, user: Ints, item: Ints) -> Floats:
        """Replace the score of each (user, item) pair by its expected rating; return `scores`."""
        variances = self.variance, self.user_variance, self.item_variance
        scale = self.levels, self.cutpoints, _build_normal_tables()[0]
        over(spans(len(scores)), _convert_scores, user, item, *variances, *scale, scores)
        return scores

    def compute_expected_errors(self, scores: Floats, ratings: Floats) -> Floats:
        """Return the expected noise of each score, conditional on its rating's level."""
        level_index = np.searchsorted((self.levels[1:] + self.levels[:-1]) / 2, ratings)
        bounds = np.concatenate([[-np.inf], self.cutpoints, [np.inf]])
        low, high = bounds[level_index] - scores, bounds[level_index + 1] - scores
        mean = (normal_pdf(low) - normal_pdf(high)) / (
            scipy.special.ndtr(high) - scipy.special.ndtr(low) + 1e-12
        )
        return np.clip(mean, low, high).astype(np.float32)


def normal_pdf(x: np.ndarray) -> np.ndarray:
    return np.exp(-x * x / 2) / np.sqrt(2 * np.pi)


@cache
def _build_normal_tables() -> tuple[Doubles, Doubles]:
    """Tabulate the normal CDF and its inverse, which are too slow to evaluate for each rating."""
    grid = np.arange(_TABLE_SIZE + 2) / _TABLE_SIZE
    return (
        scipy.special.ndtr(_MAX_Z * (2 * grid - 1)),
        scipy.special.ndtri(_TAIL_PROBABILITY + (1 - 2 * _TAIL_PROBABILITY) * grid),
    )


@inline
def _interpolate_table(table: Doubles, fraction: float) -> tuple[float, float]:
    """Return the value at `fraction` of the table's range, and the slope there per entry."""
    position = (min(fraction, 1.0) if fraction > 0 else 0.0) * _TABLE_SIZE
    index = np.uint32(np.int32(position))
    slope = table[index + np.uint32(1)] - table[index]
    return table[index] + (position - index) * slope, slope


@inline
def _invert_cdf(probability: float, cdf_table: Doubles, quantile_table: Doubles) -> float:
    if _TAIL_PROBABILITY < probability < 1 - _TAIL_PROBABILITY:
        fraction = (probability - _TAIL_PROBABILITY) / (1 - 2 * _TAIL_PROBABILITY)
        return _interpolate_table(quantile_table, fraction)[0]
    index = lower_bound(cdf_table, 1, _TABLE_SIZE, probability)
    return _MAX_Z * ((2 * index - 1) / _TABLE_SIZE - 1)


@kernel
def _sample_scores(
    start: int,
    stop: int,
    offsets: Longs,
    item: Ints,
    user_precision: Floats,
    item_precision: Floats,
    score: Floats,
    target: Floats,
    error: Floats,
    level_index: Bytes,
    bounds: Doubles,
    cdf_table: Doubles,
    quantile_table: Doubles,
    seed: int,
) -> Doubles:
    """Sample `score` in place, and shift `target` and `error` by the same amounts.

    Returns three rows with a column for each bound: the gradient of the log likelihood, and the
    diagonal and the superdiagonal of the Fisher information.
    """
    state, sums = create_random_state(seed, start), np.zeros((3, len(bounds)))
    for user in range(start, stop):
        for row in range(np.uint64(offsets[user]), np.uint64(offsets[user + 1])):
            precision = user_precision[user] * item_precision[np.uint32(item[row])]
            inverse_std = float(np.sqrt(precision))
            lower, upper = np.uint64(level_index[row]), np.uint64(level_index[row] + 1)
            mean = score[row] - error[row]
            low, high = (bounds[lower] - mean) * inverse_std, (bounds[upper] - mean) * inverse_std
            low_cdf, low_slope = _interpolate_table(cdf_table, 0.5 + low / (2 * _MAX_Z))
            high_cdf, high_slope = _interpolate_table(cdf_table, 0.5 + high / (2 * _MAX_Z))
            mass = high_cdf - low_cdf
            z = _invert_cdf(low_cdf + mass * sample_uniform(state), cdf_table, quantile_table)
            delta = np.float32(min(max(z, low), high) / inverse_std) - error[row]
            score[row] += delta
            target[row] += delta
            error[row] += delta
            scale = inverse_std * _TABLE_SIZE / (2 * _MAX_Z) / (mass + 1e-9)
            low_gradient, high_gradient = -low_slope * scale, high_slope * scale
            sums[0, lower] += low_gradient
            sums[0, upper] += high_gradient
            sums[1, lower] += low_gradient * low_gradient
            sums[1, upper] += high_gradient * high_gradient
            sums[2, lower] += low_gradient * high_gradient
    return sums


@kernel
def _convert_scores(
    start: int,
    stop: int,
    user: Ints,
    item: Ints,
    mean_variance: float,
    user_variance: Floats,
    item_variance: Floats,
    levels: Floats,
    cutpoints: Doubles,
    cdf_table: Doubles,
    scores: Floats,
) -> None:
    for n in range(start, stop):
        variance = mean_variance + (user_variance[user[n]] if user[n] >= 0 else 0.0)
        variance += item_variance[item[n]] if item[n] >= 0 else 0.0
        scale, rating = 1 / (2 * _MAX_Z * np.sqrt(max(variance, 0.1))), float(levels[0])
        for k in range(len(cutpoints)):
            probability = _interpolate_table(cdf_table, 0.5 + (scores[n] - cutpoints[k]) * scale)[0]
            rating += probability * (levels[k + 1] - levels[k])
        scores[n] = rating
