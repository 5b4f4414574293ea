"""The time-dependent terms of SVDe, and the kernel that both predicts and trains them.

    r = b_u + drift * a_u + b_ut + (b_i + b_ip) * (1 + c_u + c_ut) + b_if
        + (p_u + drift * A_u + p_ut) . (q_i + q_ip + q_if)

t is the user's day, p the period, and f the bin of the user's rating count on that day.
"""

from typing import NamedTuple

import numpy as np

from cuvee.arrays import Floats, Longs
from cuvee.compute.kernel import inline, kernel
from cuvee.compute.simd import LANES, lane_sum, load, splat, store
from cuvee.models.factorization.timeline import FREQUENCY_BIN_COUNT, TimeFeatures

TERMS = (
    "drift",
    "scale",
    "day_bias",
    "day_scale",
    "drift_factors",
    "day_factors",
    "period_bias",
    "frequency_bias",
    "period_factors",
    "frequency_factors",
)
"""The row order of the hyperparameter matrix [learning rate, penalty]. User terms come first."""

USER_TERM_COUNT = 6
(_DRIFT, _SCALE, _DAY_BIAS, _DAY_SCALE, _DRIFT_FACTORS, _DAY_FACTORS) = range(USER_TERM_COUNT)
(_PERIOD_BIAS, _FREQUENCY_BIAS, _PERIOD_FACTORS, _FREQUENCY_FACTORS) = range(
    USER_TERM_COUNT, len(TERMS)
)


class TimeWeights(NamedTuple):
    """Every parameter of the formula, as matrices. A disabled term's matrix has no rows."""

    user_bias: Floats
    """The biases are in the first column."""
    item_bias: Floats
    p: Floats
    q: Floats
    user_terms: Floats
    """a_u and c_u."""
    day_terms: Floats
    """b_ut and c_ut."""
    item_terms: Floats
    """b_if for each frequency, then b_ip for each period."""
    drift_factors: Floats
    day_factors: Floats
    period_factors: Floats
    """A row for each item and period."""
    frequency_factors: Floats


@inline
def _apply_sgd_step(hyperparameters: Floats, term: int, weight: float, direction: float) -> float:
    """Return `weight`, a scalar or a SIMD vector, after one SGD step with weight decay."""
    return weight + hyperparameters[term, 0] * (direction - hyperparameters[term, 1] * weight)


@kernel
def apply_time_terms(
    row_ranges: Longs,
    features: TimeFeatures,
    weights: TimeWeights,
    hyperparameters: Floats,
    target: Floats,
    out: Floats,
) -> None:
    """Write the time terms' contribution to `out`, for each (start, stop) in `row_ranges`.

    If `target` is not empty, also take an SGD step on the terms that have a row in
    `hyperparameters`, and write `target` minus the contribution: the static terms' target.
    """
    user, item, day, drift, period, frequency = features
    user_bias, item_bias, p, q, user_terms, day_terms, item_terms = weights[:7]
    drift_factors, day_factors, period_factors, frequency_factors = weights[7:]
    period_count, zero = item_terms.shape[1] - FREQUENCY_BIN_COUNT, np.float32(0)
    has_drift, has_days = len(drift_factors) > 0, len(day_factors) > 0
    has_periods, has_frequencies = len(period_factors) > 0, len(frequency_factors) > 0
    is_training, trains_items = len(target) > 0, len(hyperparameters) > USER_TERM_COUNT
    vectors = np.empty((2, p.shape[1]), np.float32)
    for range_index in range(len(row_ranges)):
        for row in range(row_ranges[range_index, 0], row_ranges[range_index, 1]):
            n = np.uint64(row)
            u, i, t, dev = user[n], item[n], day[n], drift[n]
            period_column, frequency_column = FREQUENCY_BIN_COUNT + period[n], frequency[n]
            ip, iq = i * period_count + period[n], i * FREQUENCY_BIN_COUNT + frequency[n]
            static_score, time_score, bias_scale, item_effect = zero, zero, zero, zero
            if u >= 0:
                static_score, time_score, bias_scale = (
                    user_bias[u, 0],
                    dev * user_terms[u, 0],
                    user_terms[u, 1],
                )
            if t >= 0:
                time_score += day_terms[t, 0]
                bias_scale += day_terms[t, 1]
            if i >= 0:
                static_score += item_bias[i, 0]
                item_effect = item_bias[i, 0] + item_terms[i, period_column]
                time_score += (
                    item_terms[i, period_column]
                    + item_terms[i, frequency_column]
                    + bias_scale * item_effect
                )
            if u >= 0 and i >= 0:
                static_product, full_product = splat(0), splat(0)
                for f in range(0, p.shape[1], LANES):
                    user_vector, item_vector = load(p, u, f), load(q, i, f)
                    static_product += user_vector * item_vector
                    if has_drift:
                        user_vector += dev * load(drift_factors, u, f)
                    if has_days and t >= 0:
                        user_vector += load(day_factors, t, f)
                    if has_periods:
                        item_vector += load(period_factors, ip, f)
                    if has_frequencies:
                        item_vector += load(frequency_factors, iq, f)
                    full_product += user_vector * item_vector
                    store(vectors, 0, f, user_vector)
                    store(vectors, 1, f, item_vector)
                static_score += lane_sum(static_product)
                time_score += lane_sum(full_product - static_product)
            if not is_training:
                out[n] = time_score
                continue

            out[n] = target[n] - time_score
            error = target[n] - time_score - static_score
            user_terms[u, 0] = _apply_sgd_step(
                hyperparameters, _DRIFT, user_terms[u, 0], error * dev
            )
            user_terms[u, 1] = _apply_sgd_step(
                hyperparameters, _SCALE, user_terms[u, 1], error * item_effect
            )
            day_terms[t, 0] = _apply_sgd_step(hyperparameters, _DAY_BIAS, day_terms[t, 0], error)
            day_terms[t, 1] = _apply_sgd_step(
                hyperparameters, _DAY_SCALE, day_terms[t, 1], error * item_effect
            )
            if trains_items:
                old, direction = item_terms[i, period_column], error + error * bias_scale
                item_terms[i, period_column] = _apply_sgd_step(
                    hyperparameters, _PERIOD_BIAS, old, direction
                )
                old = item_terms[i, frequency_column]
                item_terms[i, frequency_column] = _apply_sgd_step(
                    hyperparameters, _FREQUENCY_BIAS, old, error
                )
            for f in range(0, p.shape[1], LANES):
                item_direction, user_direction = (
                    error * load(vectors, 0, f),
                    error * load(vectors, 1, f),
                )
                if has_drift:
                    new = _apply_sgd_step(
                        hyperparameters,
                        _DRIFT_FACTORS,
                        load(drift_factors, u, f),
                        dev * user_direction,
                    )
                    store(drift_factors, u, f, new)
                if has_days:
                    new = _apply_sgd_step(
                        hyperparameters, _DAY_FACTORS, load(day_factors, t, f), user_direction
                    )
                    store(day_factors, t, f, new)
                if has_periods and trains_items:
                    new = _apply_sgd_step(
                        hyperparameters,
                        _PERIOD_FACTORS,
                        load(period_factors, ip, f),
                        item_direction,
                    )
                    store(period_factors, ip, f, new)
                if has_frequencies and trains_items:
                    new = _apply_sgd_step(
                        hyperparameters,
                        _FREQUENCY_FACTORS,
                        load(frequency_factors, iq, f),
                        item_direction,
                    )
                    store(frequency_factors, iq, f, new)
