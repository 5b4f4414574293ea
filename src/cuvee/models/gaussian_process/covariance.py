"""The covariance between two ratings of one user, and the kernels that solve and predict with it.

    covariance = sum over a and b of weights[a, b] * similarity_a(items) * decay_b(time difference)

The decays of one pair of ratings fill one SIMD vector. They are exponential, so along a history in
time order each is the previous one times a precomputed factor.
"""

import math
from typing import NamedTuple

import numpy as np

from cuvee.arrays import Floats, Ints, Longs
from cuvee.compute.kernel import inline, kernel
from cuvee.compute.search import lower_bound
from cuvee.compute.simd import LANES, dot, lane_max, lane_sum, load, splat, store
from cuvee.data.ratings import DAY

SIMILARITY_COUNT = 8
TIME_SCALES = (math.inf, 0.3, 30.0, 300.0, 3600.0, 1.0 * DAY, 10.0 * DAY, 150.0 * DAY)
"""The seconds in which each decay falls by a factor of e. There is one for each SIMD lane."""
NOISE_VARIANCE = 0.5
"""It is fixed, because predictions depend only on its ratio to the weights."""

_MIN_DECAY = 1e-12
"""It keeps products of decays clear of denormal numbers."""


class ItemFeatures(NamedTuple):
    """What item similarities are computed from. The matrices are padded."""

    factors: Floats
    """From the ratings, scaled so that a dot product is a covariance."""
    inverse_norms: Floats
    """Of the rows of `factors`."""
    embeddings: Floats
    """From the implicit feedback, with unit length."""
    bias: Floats
    popularity: Floats
    """The centred log rating count."""


class UserRows(NamedTuple):
    """(item, time) rows, grouped by user. A history is in time order within each user."""

    offsets: Longs
    item: Ints
    time: Ints


class _Workspace(NamedTuple):
    """One user's history, and buffers for the terms between one row and each of its ratings."""

    item: Ints
    time: Ints
    step_decays: Floats
    """Row n holds the decays from rating n - 1 to rating n."""
    similarities: Floats
    decays: Floats


@inline
def _fill_decays(out: Floats, row: int, seconds: int) -> None:
    for lane in range(LANES):
        out[row, lane] = max(math.exp(-seconds / TIME_SCALES[lane]), _MIN_DECAY) if seconds else 1


@kernel
def _create_workspace(histories: UserRows, user: int) -> _Workspace:
    start, stop = histories.offsets[user], histories.offsets[user + 1]
    time, count = histories.time[start:stop], stop - start
    step_decays = np.ones((count + 1, LANES), np.float32)
    for n in range(1, count):
        _fill_decays(step_decays, n, time[n] - time[n - 1])
    similarities = np.empty((count, SIMILARITY_COUNT), np.float32)
    decays = np.empty((count, LANES), np.float32)
    return _Workspace(histories.item[start:stop], time, step_decays, similarities, decays)


@kernel
def _fill_terms(work: _Workspace, count: int, item: int, time: int, features: ItemFeatures) -> None:
    """Fill `work.similarities` and `work.decays` for the first `count` ratings of the history."""
    history, times, step_decays, similarities, decays = work
    factors, inverse_norms, embeddings, bias, popularity = features
    half, one = np.float32(0.5), np.float32(1)
    for n in range(count):
        other = history[n]
        product = dot(factors, item, factors, other)
        cosine = dot(embeddings, item, embeddings, other)
        # Powers of (1 + cosine) / 2 are positive definite, and cheaper than a Gaussian kernel.
        by_rating = (half + half * product * inverse_norms[item] * inverse_norms[other]) ** 4
        by_feedback = (half + half * cosine) ** 4
        distance = np.float32(4) * (bias[item] - bias[other]) ** 2
        distance += np.float32(0.3) * (popularity[item] - popularity[other]) ** 2
        similarities[n, 0], similarities[n, 1], similarities[n, 2] = one, product, cosine
        similarities[n, 3] = by_rating * by_rating
        similarities[n, 4] = by_feedback * by_feedback * by_feedback
        similarities[n, 5] = by_rating * by_feedback
        similarities[n, 6] = one / (one + distance)
        similarities[n, 7] = popularity[item] * popularity[other]

    position, floor = lower_bound(times, 0, count, time), splat(_MIN_DECAY)
    if position > 0:
        _fill_decays(decays, position - 1, time - times[position - 1])
        decay = load(decays, position - 1, 0)
        for n in range(position - 1, 0, -1):
            decay = lane_max(decay * load(step_decays, n, 0), floor)
            store(decays, n - 1, 0, decay)
    if position < count:
        _fill_decays(decays, position, times[position] - time)
        decay = load(decays, position, 0)
        for n in range(position + 1, count):
            decay = lane_max(decay * load(step_decays, n, 0), floor)
            store(decays, n, 0, decay)


@kernel
def _combine_terms(work: _Workspace, weights: Floats, covariances: Floats) -> None:
    """Fill `covariances` from as many rows of the terms in `work`."""
    similarities, decays = work.similarities, work.decays
    for n in range(len(covariances)):
        total = splat(0)
        for index in range(SIMILARITY_COUNT):
            total += similarities[n, index] * load(weights, index, 0)
        covariances[n] = lane_sum(total * load(decays, n, 0))


@kernel
def _sum_terms(work: _Workspace, coefficients: Floats, out: Floats, row: int) -> None:
    """Add to `out[row]` the derivative of covariances . `coefficients` by each weight."""
    similarities, decays = work.similarities, work.decays
    for n in range(len(coefficients)):
        scaled = coefficients[n] * load(decays, n, 0)
        for index in range(SIMILARITY_COUNT):
            column = index * LANES
            store(out, row, column, load(out, row, column) + similarities[n, index] * scaled)


@kernel
def _factorize_covariance(work: _Workspace, features: ItemFeatures, weights: Floats) -> Floats:
    """Return the lower Cholesky factor of the covariance matrix of the history's ratings."""
    count = len(work.item)
    matrix = np.zeros((count, count), np.float32)
    for n in range(count):
        _fill_terms(work, n + 1, work.item[n], work.time[n], features)
        _combine_terms(work, weights, matrix[n, : n + 1])
        matrix[n, n] += NOISE_VARIANCE
    return np.linalg.cholesky(matrix)  # It reads only the lower triangle.


@kernel
def _solve_factorized(lower: Floats, vector: Floats) -> None:
    """Replace `vector` by the solution x of lower lower' x = `vector`."""
    for row in range(len(vector)):
        total = vector[row]
        for column in range(row):
            total -= lower[row, np.uint64(column)] * vector[np.uint64(column)]
        vector[row] = total / lower[row, row]
    for row in range(len(vector) - 1, -1, -1):
        solution = vector[row] = vector[row] / lower[row, row]
        for column in range(row):
            vector[np.uint64(column)] -= solution * lower[row, np.uint64(column)]


@kernel
def solve_coefficients(
    start: int, stop: int, histories: UserRows, features: ItemFeatures, weights: Floats, out: Floats
) -> None:
    """Multiply each user's residuals in `out` by their inverse covariance matrix, in place."""
    for user in range(start, stop):
        lower = _factorize_covariance(_create_workspace(histories, user), features, weights)
        _solve_factorized(lower, out[histories.offsets[user] : histories.offsets[user + 1]])


@kernel
def compute_precisions(
    start: int, stop: int, histories: UserRows, features: ItemFeatures, weights: Floats, out: Floats
) -> None:
    """Fill `out` with the diagonal of each user's inverse covariance matrix."""
    for user in range(start, stop):
        lower = _factorize_covariance(_create_workspace(histories, user), features, weights)
        for n in range(len(lower)):
            column = np.zeros(len(lower), np.float32)
            column[n] = 1
            _solve_factorized(lower, column)
            out[histories.offsets[user] + n] = column[n]


@kernel
def predict_residuals(
    start: int,
    stop: int,
    users: Ints,
    queries: UserRows,
    histories: UserRows,
    features: ItemFeatures,
    weights: Floats,
    coefficients: Floats,
    out: Floats,
) -> None:
    """Fill `out` with the posterior mean of each query. Group n of `queries` is of `users[n]`."""
    for group in range(start, stop):
        work, first = _create_workspace(histories, users[group]), histories.offsets[users[group]]
        covariances = np.empty(len(work.item), np.float32)
        for query in range(queries.offsets[group], queries.offsets[group + 1]):
            _fill_terms(work, len(work.item), queries.item[query], queries.time[query], features)
            _combine_terms(work, weights, covariances)
            total = np.float32(0)
            for n in range(len(covariances)):
                total += covariances[n] * coefficients[np.uint64(first + n)]
            out[query] = total


@kernel
def differentiate_predictions(
    start: int,
    stop: int,
    users: Ints,
    queries: UserRows,
    histories: UserRows,
    features: ItemFeatures,
    weights: Floats,
    residuals: Floats,
    predictions: Floats,
    jacobian: Floats,
) -> None:
    """Fill `predictions`, and the zeroed `jacobian` with their derivatives by the flat weights.

    A prediction is k' c, with c = K^-1 `residuals`, so its derivative is (dk - dK K^-1 k)' c.
    """
    for group in range(start, stop):
        work, first = _create_workspace(histories, users[group]), histories.offsets[users[group]]
        lower, count = _factorize_covariance(work, features, weights), len(work.item)
        coefficients = residuals[first : first + count].copy()
        _solve_factorized(lower, coefficients)
        derivatives = np.zeros((count, weights.size), np.float32)
        for n in range(count):
            _fill_terms(work, count, work.item[n], work.time[n], features)
            _sum_terms(work, coefficients, derivatives, n)
        covariances = np.empty(count, np.float32)
        for query in range(queries.offsets[group], queries.offsets[group + 1]):
            _fill_terms(work, count, queries.item[query], queries.time[query], features)
            _sum_terms(work, coefficients, jacobian, query)
            _combine_terms(work, weights, covariances)
            _solve_factorized(lower, covariances)
            for n in range(count):
                predictions[query] += covariances[n] * residuals[first + n]
                for column in range(weights.size):
                    jacobian[query, column] -= covariances[n] * derivatives[n, column]
