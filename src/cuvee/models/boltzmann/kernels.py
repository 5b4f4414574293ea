"""The kernels of the restricted Boltzmann machine.

An item has one row of weights for each rating level, or a single row if its unit is Gaussian. The
state of a visible unit is its level index, or its standardised residual. A baseline logit biases a
softmax unit towards the rating that the user and item biases predict. Hidden units are -1/2 or 1/2,
not 0 or 1, so that their weights do not also act as biases.
"""

import math

import numpy as np

from cuvee.arrays import Floats, Ints, Longs
from cuvee.compute.kernel import inline, kernel
from cuvee.compute.random import create_random_state, sample_uniform
from cuvee.compute.simd import LANES, add_scaled, dot, load, store

type Parameters = tuple[Floats, Floats, Floats, Floats, Floats, int]
"""Weights, visible biases, implicit weights, hidden biases, level values, hidden unit count."""

type VisibleStates = tuple[Longs, Ints, Floats, Floats, Longs, Ints]
"""CSR offsets, items, states and baseline logits of the ratings; CSR offsets and items of N(u)."""


@inline
def _decode_state(item: int, state: np.float32, level_count: int) -> tuple[int, int, float]:
    """Return a visible state's row of weights, level index and activation."""
    level = int(state) if level_count > 1 else 0
    return item * level_count + level, level, np.float32(1) if level_count > 1 else state  # type: ignore[return-value]


@kernel
def _infer_user(
    parameters: Parameters, items: Ints, states: Floats, known_items: Ints, hidden: Floats, row: int
) -> None:
    """Set `hidden[row]` to the hidden units' means, given one user's visible states."""
    weights, visible_bias, implicit_weights, hidden_bias, _, hidden_count = parameters
    hidden[row] = 0
    add_scaled(hidden, row, 1, hidden_bias, 0)
    for item in known_items:
        add_scaled(hidden, row, 1, implicit_weights, item)
    for n in range(len(items)):
        unit, _, activation = _decode_state(items[n], states[n], visible_bias.shape[1])
        add_scaled(hidden, row, activation, weights, unit)
    for j in range(hidden.shape[1]):
        hidden[row, j] = 1 / (1 + math.exp(-hidden[row, j])) - 0.5 if j < hidden_count else 0


@inline
def _compute_softmax(
    parameters: Parameters,
    item: int,
    baseline_logit: np.float32,
    hidden: Floats,
    row: int,
    out: Floats,
) -> np.float32:
    """Write the unnormalised probability of each of an item's levels to `out`; return their sum."""
    weights, bias, _, _, level_values, _ = parameters
    max_logit, total = np.float32(-np.inf), np.float32(0)
    for level in range(len(out)):
        interaction = dot(weights, item * len(out) + level, hidden, row)
        out[level] = bias[item, level] + baseline_logit * level_values[level] + interaction
        max_logit = max(max_logit, out[level])
    for level in range(len(out)):
        out[level] = math.exp(out[level] - max_logit)
        total += out[level]
    return total


@kernel
def infer_hidden_units(
    start: int, stop: int, parameters: Parameters, visible: VisibleStates, hidden: Floats
) -> None:
    """Write the hidden means of the users from `start` to `stop` to `hidden`."""
    offsets, item, state, _, known_offsets, known = visible
    for user in range(start, stop):
        first, last = offsets[user], offsets[user + 1]
        known_items = known[known_offsets[user] : known_offsets[user + 1]]
        _infer_user(parameters, item[first:last], state[first:last], known_items, hidden, user)


@kernel
def predict_ratings(
    start: int,
    stop: int,
    user: Ints,
    item: Ints,
    parameters: Parameters,
    hidden: Floats,
    residual_precision: float,
    out: Floats,
) -> None:
    """Replace the standardised baselines in `out` by expected ratings, where both ids are known."""
    weights, bias, _, _, level_values, _ = parameters
    softmax = np.empty(len(level_values), np.float32)
    for n in range(start, stop):
        u, i = user[n], item[n]
        if u < 0 or i < 0:
            continue
        if len(softmax) == 1:
            out[n] += bias[i, 0] + dot(weights, i, hidden, u)
            continue
        baseline_logit = np.float32(residual_precision * out[n])
        total = _compute_softmax(parameters, i, baseline_logit, hidden, u, softmax)
        out[n] = 0
        for level in range(len(softmax)):
            out[n] += level_values[level] * softmax[level] / total


@kernel
def run_gibbs_chains(
    start: int,
    stop: int,
    users: Ints,
    parameters: Parameters,
    visible: VisibleStates,
    step_count: int,
    seed: int,
    positive_hidden: Floats,
    negative_hidden: Floats,
    reconstruction: Floats,
) -> float:
    """Run each user's Gibbs chain from their ratings; return the first step's squared error.

    `positive_hidden` and `negative_hidden` receive the hidden means at the chain's start and end,
    with a row for each of `users`. `reconstruction` receives the final visible states.
    """
    weights, bias, _, _, level_values, hidden_count = parameters
    offsets, item, state, baseline_logit, known_offsets, known = visible
    softmax = np.empty(len(level_values), np.float32)
    sample = np.zeros((1, positive_hidden.shape[1]), np.float32)
    squared_error = 0.0
    for row in range(start, stop):
        user = users[row]
        first, last, rng = offsets[user], offsets[user + 1], create_random_state(seed, user)
        items, known_items = item[first:last], known[known_offsets[user] : known_offsets[user + 1]]
        _infer_user(parameters, items, state[first:last], known_items, positive_hidden, row)
        for step in range(step_count):
            for j in range(hidden_count):
                mean = negative_hidden[row, j] if step else positive_hidden[row, j]
                sample[0, j] = (sample_uniform(rng) < mean + 0.5) - 0.5
            for n in range(first, last):
                if len(softmax) == 1:  # For a Gaussian unit, the mean works better than a sample.
                    reconstruction[n] = bias[item[n], 0] + dot(weights, item[n], sample, 0)
                    squared_error += (step == 0) * (state[n] - reconstruction[n]) ** 2
                    continue
                total = _compute_softmax(parameters, item[n], baseline_logit[n], sample, 0, softmax)
                remainder, level = sample_uniform(rng) * total, 0
                for lower_level in range(len(softmax) - 1):
                    remainder -= softmax[lower_level]
                    level += remainder > 0
                reconstruction[n] = level
                # A sample has twice the squared error of the mean.
                error = level_values[int(state[n])] - level_values[level]
                squared_error += (step == 0) * error**2 / 2
            states = reconstruction[first:last]
            _infer_user(parameters, items, states, known_items, negative_hidden, row)
    return squared_error


@kernel
def update_weights(
    start: int,
    stop: int,
    users: Ints,
    parameters: Parameters,
    visible: VisibleStates,
    learning_rates: Floats,
    positive_hidden: Floats,
    negative_hidden: Floats,
    reconstruction: Floats,
) -> None:
    """Apply the contrastive divergence gradient to the items from `start` to `stop`."""
    weights, bias, implicit_weights, _, _, _ = parameters
    offsets, item, state, _, known_offsets, known = visible
    for row, user in enumerate(users):
        for n in range(offsets[user], offsets[user + 1]):
            i = item[n]
            if start <= i < stop:
                unit, level, activation = _decode_state(i, state[n], bias.shape[1])
                add_scaled(weights, unit, learning_rates[i] * activation, positive_hidden, row)
                bias[i, level] += learning_rates[i] * activation
                unit, level, activation = _decode_state(i, reconstruction[n], bias.shape[1])
                add_scaled(weights, unit, -learning_rates[i] * activation, negative_hidden, row)
                bias[i, level] -= learning_rates[i] * activation
        for i in known[known_offsets[user] : known_offsets[user + 1]]:
            if start <= i < stop:
                for f in range(0, positive_hidden.shape[1], LANES):
                    gradient = load(positive_hidden, row, f) - load(negative_hidden, row, f)
                    updated = load(implicit_weights, i, f) + learning_rates[i] * gradient
                    store(implicit_weights, i, f, updated)
