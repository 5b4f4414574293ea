"""The forward and backward pass of a small tanh network, on batches of rows.

All weights are in one matrix with a column for each hidden unit: first a row for each input, then a
row for each unit that feeds a second hidden layer, and last the output weights. The last input and
the last unit of each layer are always 1, which provides the biases. Padding units stay 0.
"""

import numpy as np

from cuvee.arrays import Floats, Longs
from cuvee.compute.adam import apply_adam_step
from cuvee.compute.kernel import inline, kernel
from cuvee.compute.simd import LANES, add_scaled, dot, load, splat, store

TILE_ROWS, TILE_COLUMNS = 4, 2 * LANES
"""Matrices are padded to whole tiles."""

_INFERENCE_BATCH_SIZE = 64
_TANH_LIMIT = np.float32(4.97)


@kernel
def _multiply_tiled(out: Floats, left: Floats, right: Floats, row_count: int, depth: int) -> None:
    """Set out[:row_count] = left[:row_count, :depth] @ right[:depth], in register tiles."""
    for first_row in range(0, row_count, TILE_ROWS):
        r0, r1 = np.uint64(first_row), np.uint64(first_row + 1)
        r2, r3 = np.uint64(first_row + 2), np.uint64(first_row + 3)
        for column in range(0, out.shape[1], TILE_COLUMNS):
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = splat(0)
            for k in range(depth):
                a, b = load(right, k, column), load(right, k, column + LANES)
                a0, b0 = a0 + left[r0, k] * a, b0 + left[r0, k] * b
                a1, b1 = a1 + left[r1, k] * a, b1 + left[r1, k] * b
                a2, b2 = a2 + left[r2, k] * a, b2 + left[r2, k] * b
                a3, b3 = a3 + left[r3, k] * a, b3 + left[r3, k] * b
            store(out, r0, column, a0)
            store(out, r1, column, a1)
            store(out, r2, column, a2)
            store(out, r3, column, a3)
            store(out, r0, column + LANES, b0)
            store(out, r1, column + LANES, b1)
            store(out, r2, column + LANES, b2)
            store(out, r3, column + LANES, b3)


@inline
def _approximate_tanh(x):  # type: ignore[no-untyped-def]  # A scalar or a SIMD vector.
    """Use the [7/6] Padé approximant, which is within 0.0001 up to ±_TANH_LIMIT."""
    s = x * x
    return x * (135135 + s * (17325 + s * (378 + s))) / (135135 + s * (62370 + s * (3150 + 28 * s)))


@inline
def _clip_tanh_input(x: np.float32) -> np.float32:
    x = _TANH_LIMIT if x > _TANH_LIMIT else x
    return -_TANH_LIMIT if x < -_TANH_LIMIT else x


@kernel
def _run_forward_pass(
    batch: Floats, row_count: int, weights: Floats, gain: float, hidden: Floats, out: Floats
) -> None:
    """Fill `hidden` (layers × rows × units), and `out` with tanh(gain × output sum)."""
    width, weight_row, layer_input = weights.shape[1], 0, batch
    for layer in range(len(hidden)):
        units = hidden[layer]
        _multiply_tiled(units, layer_input, weights[weight_row:], row_count, layer_input.shape[1])
        flat = units.reshape(-1)
        for index in range(row_count * width):
            flat[index] = _clip_tanh_input(flat[index])
        for row in range(row_count):
            for column in range(0, width, LANES):
                store(units, row, column, _approximate_tanh(load(units, row, column)))
            units[row, width - 1] = 1
        weight_row, layer_input = weight_row + layer_input.shape[1], units
    for row in range(row_count):
        out[row] = _approximate_tanh(
            _clip_tanh_input(np.float32(gain) * dot(layer_input, row, weights, weight_row))
        )


@kernel
def _run_backward_pass(
    batch: Floats,
    row_count: int,
    weights: Floats,
    hidden: Floats,
    output_gradients: Floats,
    deltas: Floats,
    gradient: Floats,
) -> None:
    """Fill `gradient` from the derivatives with respect to the output sums.

    `deltas` is a scratch buffer with the shape of `hidden`.
    """
    width, weight_row, last_layer = weights.shape[1], len(weights) - 1, len(hidden) - 1
    units, delta = hidden[last_layer], deltas[last_layer]
    for column in range(0, width, LANES):
        total = splat(0)
        for row in range(row_count):
            total += output_gradients[row] * load(units, row, column)
            store(delta, row, column, output_gradients[row] * load(weights, weight_row, column))
        store(gradient, weight_row, column, total)
    for layer in range(last_layer, -1, -1):
        units, delta = hidden[layer], deltas[layer]
        for row in range(row_count):
            for column in range(0, width, LANES):
                activation = load(units, row, column)
                store(delta, row, column, load(delta, row, column) * (1 - activation * activation))
        layer_input = hidden[layer - 1] if layer else batch
        weight_row -= layer_input.shape[1]
        _multiply_tiled(
            gradient[weight_row:], layer_input.T, delta, layer_input.shape[1], row_count
        )
        if layer:
            transposed = np.empty((width, width), np.float32)
            for input_unit in range(width):
                for column in range(width):
                    transposed[column, input_unit] = weights[weight_row + input_unit, column]
            _multiply_tiled(deltas[layer - 1], delta, transposed, row_count, width)


@inline
def _count_hidden_layers(inputs: Floats, weights: Floats) -> int:
    return 1 + (len(weights) - 1 - inputs.shape[1]) // weights.shape[1]


@inline
def _copy_row(batch: Floats, row: int, inputs: Floats, source_row: int) -> None:
    for column in range(0, inputs.shape[1], LANES):
        store(batch, row, column, load(inputs, source_row, column))


@kernel
def compute_outputs(
    start: int, stop: int, inputs: Floats, weights: Floats, gain: float, out: Floats
) -> None:
    """Fill out[start:stop] with the output of the network, between -1 and 1."""
    batch = np.zeros((_INFERENCE_BATCH_SIZE, inputs.shape[1]), np.float32)
    hidden = np.zeros(
        (_count_hidden_layers(inputs, weights), _INFERENCE_BATCH_SIZE, weights.shape[1]), np.float32
    )
    for first_row in range(start, stop, _INFERENCE_BATCH_SIZE):
        row_count = min(_INFERENCE_BATCH_SIZE, stop - first_row)
        for row in range(row_count):
            _copy_row(batch, row, inputs, first_row + row)
        _run_forward_pass(batch, row_count, weights, gain, hidden, out[first_row:])


@kernel
def run_gradient_steps(
    inputs: Floats,
    target: Floats,
    order: Longs,
    batch_size: int,
    weights: Floats,
    gain: float,
    output_scale: float,
    learning_rate: float,
    weight_decay: float,
    moments: Floats,
    step_count: int,
    weight_sum: Floats,
) -> int:
    """Take a step for each batch of `order`, on the squared error of output_scale × output.

    `moments` holds Adam's two moments, or is empty for plain SGD. The weights after each step are
    added to `weight_sum`. Returns the new `step_count`.
    """
    padded_size = batch_size + -batch_size % TILE_ROWS
    batch = np.zeros((padded_size, inputs.shape[1]), np.float32)
    hidden = np.zeros(
        (_count_hidden_layers(inputs, weights), padded_size, weights.shape[1]), np.float32
    )
    deltas = np.zeros(hidden.shape, np.float32)
    output_gradients = np.zeros(padded_size, np.float32)
    gradient = np.zeros(weights.shape, np.float32)
    for first_row in range(0, len(order), batch_size):
        row_count = min(batch_size, len(order) - first_row)
        for row in range(row_count):
            _copy_row(batch, row, inputs, order[first_row + row])
        _run_forward_pass(batch, row_count, weights, gain, hidden, output_gradients)
        for row in range(row_count):
            output = output_gradients[row]
            error = output_scale * output - target[order[first_row + row]]
            output_gradients[row] = error * output_scale * gain * (1 - output * output) / batch_size
        _run_backward_pass(batch, row_count, weights, hidden, output_gradients, deltas, gradient)
        step_count += 1
        if len(moments):
            apply_adam_step(weights, gradient, moments, step_count, learning_rate, weight_decay)
        else:
            for row in range(len(weights)):
                add_scaled(weights, row, -learning_rate, gradient, row)
        for row in range(len(weight_sum)):
            add_scaled(weight_sum, row, 1.0, weights, row)
    return step_count
