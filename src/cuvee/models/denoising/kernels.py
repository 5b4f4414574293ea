"""The forward and backward passes of the denoising autoencoder.

All weights are rows of one padded matrix, with a column for each hidden unit:

    3 rows for each item    the embeddings of its rating and of its presence, and its output weights
    `SUMMARY_COUNT` rows    the weights of the history's mean, spread and length, and a bias
    a row for each unit     the second layer

The last unit of each layer is the constant 1, which gives the next layer its biases.
"""

import math
from typing import NamedTuple

import numpy as np

from cuvee.arrays import Floats, Ints, Longs, Mask
from cuvee.compute.adam import apply_adam_step
from cuvee.compute.kernel import inline, kernel
from cuvee.compute.random import create_random_state, sample_uniform
from cuvee.compute.simd import add_scaled, dot

ROWS_PER_ITEM, SUMMARY_COUNT = 3, 4
OUTPUT_ROW = 2
"""Among the rows of an item."""

_MIN_MASKED_FRACTION, _MAX_MASKED_FRACTION = 0.03, 0.5
_PRESENCE_SCALE = 0.3


class Histories(NamedTuple):
    """Each user's items, and their standardized ratings minus the items' biases."""

    offsets: Longs
    item: Ints
    residual: Floats


class _Activations(NamedTuple):
    """The forward pass of a batch, with a row for each user."""

    summaries: Floats
    scales: Floats
    """The mean and the standard deviation of the visible residuals, and the embeddings' weight."""
    first: Floats
    first_slopes: Floats
    second: Floats
    second_slopes: Floats


@inline
def _get_summary_row(weights: Floats) -> int:
    return len(weights) - weights.shape[1] - SUMMARY_COUNT


@kernel
def _activate(values: Floats) -> Floats:
    """Apply x * sigmoid(x) in place, with an algebraic sigmoid that vectorizes; return slopes."""
    slopes, half = np.empty_like(values), np.float32(0.5)
    for row in range(len(values)):
        for unit in range(values.shape[1]):
            x = values[row, unit]
            inverse_root = np.float32(1) / np.sqrt(np.float32(4) + x * x)
            gate = half + half * x * inverse_root
            values[row, unit] = x * gate
            slopes[row, unit] = gate + np.float32(2) * x * inverse_root**3
        values[row, -1], slopes[row, -1] = 1, 0
    return slopes


@kernel
def encode_users(users: Ints, histories: Histories, masked: Mask, weights: Floats) -> _Activations:
    """Return the forward pass of `users`, without their ratings that are `masked`."""
    offsets, item, residual = histories
    summary_row = _get_summary_row(weights)
    first = np.zeros((len(users), weights.shape[1]), np.float32)
    summaries = np.ones((len(users), SUMMARY_COUNT), np.float32)
    scales = np.empty((len(users), 3), np.float32)
    for row, user in enumerate(users):
        count = total = squared_total = 0.0
        for entry in range(offsets[user], offsets[user + 1]):
            is_visible = 1 - masked[entry]
            count += is_visible
            total += is_visible * residual[entry]
            squared_total += is_visible * residual[entry] ** 2
        mean = total / (count + 1)
        std = math.sqrt((squared_total - mean * mean * (count + 2) + 1) / (count + 2))
        norm = math.sqrt(60 / (count + 12))
        scales[row, 0], scales[row, 1], scales[row, 2] = mean, std, norm
        summaries[row, 0], summaries[row, 1] = 3 * mean, 3 * math.log(std)
        summaries[row, 2] = 4 * math.log(norm)
        for entry in range(offsets[user], offsets[user + 1]):
            if not masked[entry]:
                item_row = ROWS_PER_ITEM * item[entry]
                add_scaled(first, row, norm * (residual[entry] - mean) / std, weights, item_row)
                add_scaled(first, row, norm * _PRESENCE_SCALE, weights, item_row + 1)
        for index in range(SUMMARY_COUNT):
            add_scaled(first, row, summaries[row, index], weights, summary_row + index)
    first_slopes = _activate(first)
    second = first @ weights[summary_row + SUMMARY_COUNT :]
    return _Activations(summaries, scales, first, first_slopes, second, _activate(second))


@kernel
def compute_gradient(
    users: Ints, histories: Histories, masked: Mask, weights: Floats, gradient: Floats
) -> None:
    """Add to `gradient` that of half the squared error of the `masked` ratings of `users`."""
    offsets, item, residual = histories
    summaries, scales, first, first_slopes, second, second_slopes = encode_users(
        users, histories, masked, weights
    )
    summary_row, second_deltas = _get_summary_row(weights), np.zeros_like(second)
    for row, user in enumerate(users):
        mean, std = scales[row, 0], scales[row, 1]
        for entry in range(offsets[user], offsets[user + 1]):
            if masked[entry]:
                output_row = ROWS_PER_ITEM * item[entry] + OUTPUT_ROW
                error = mean + std * dot(second, row, weights, output_row) - residual[entry]
                add_scaled(gradient, output_row, error * std, second, row)
                add_scaled(second_deltas, row, error * std, weights, output_row)
    second_deltas *= second_slopes
    layer_gradient = gradient[summary_row + SUMMARY_COUNT :]
    layer_gradient += first.T @ second_deltas
    deltas = second_deltas @ weights[summary_row + SUMMARY_COUNT :].T
    deltas *= first_slopes
    for row, user in enumerate(users):
        mean, std, norm = scales[row, 0], scales[row, 1], scales[row, 2]
        for entry in range(offsets[user], offsets[user + 1]):
            if not masked[entry]:
                item_row = ROWS_PER_ITEM * item[entry]
                add_scaled(gradient, item_row, norm * (residual[entry] - mean) / std, deltas, row)
                add_scaled(gradient, item_row + 1, norm * _PRESENCE_SCALE, deltas, row)
        for index in range(SUMMARY_COUNT):
            add_scaled(gradient, summary_row + index, summaries[row, index], deltas, row)


@kernel
def run_step(
    users: Ints,
    histories: Histories,
    seed: int,
    step: int,
    learning_rate: float,
    weight_decay: float,
    masked: Mask,
    weights: Floats,
    gradient: Floats,
    moments: Floats,
) -> None:
    """Mask a random fraction of the ratings of each of `users`, and take one step of Adam."""
    state = create_random_state(seed, step)
    for user in users:
        fraction = _MIN_MASKED_FRACTION
        fraction += (_MAX_MASKED_FRACTION - _MIN_MASKED_FRACTION) * sample_uniform(state)
        for entry in range(histories.offsets[user], histories.offsets[user + 1]):
            masked[entry] = sample_uniform(state) < fraction
    gradient[:] = 0
    compute_gradient(users, histories, masked, weights, gradient)
    apply_adam_step(weights, gradient, moments, step, learning_rate, weight_decay)
