"""Networks, forests, kernels and neighbours against NumPy references."""

from dataclasses import replace

import lightgbm
import numpy as np
import pytest

from cuvee import store
from cuvee.blend import KernelRidge, Neighbours, NeuralNet, Trees
from cuvee.blend.backpropagation import run_gradient_steps
from cuvee.blend.forest import Forest
from cuvee.errors import CuveeError
from tests.blend.tables import make_noise_table, make_switching_table


def compute_reference_output(table, matrix, gain):
    layer_input, weight_row = table.astype(float), 0
    while weight_row < len(matrix) - 1:
        layer = matrix[weight_row : weight_row + layer_input.shape[1]]
        layer_input, weight_row = np.tanh(layer_input @ layer), weight_row + len(layer)
        layer_input[:, -1] = 1
    return np.tanh(gain * layer_input @ matrix[-1])


@pytest.mark.parametrize("hidden", [(5,), (20, 7)])
def test_network_and_its_gradient_equal_the_reference(hidden):
    inputs, target = make_switching_table(11)
    network = NeuralNet(hidden=hidden, epochs=2, from_ridge=False).train(inputs, target, 0)
    table, matrix = network.transform_inputs(inputs.values), network.weight_matrix.astype(float)
    expected = network.offset + network.scale * compute_reference_output(
        table, matrix, network.gain
    )
    np.testing.assert_allclose(network.predict(inputs.values), expected, atol=1e-3)

    def compute_loss(weights):
        return np.mean((2 * compute_reference_output(table, weights, 0.5) - target) ** 2) / 2

    stepped, no_moments = network.weight_matrix.copy(), np.zeros((0, *matrix.shape), np.float32)
    rows, no_weight_sum = np.arange(11), stepped[:0]
    run_gradient_steps(
        table, target, rows, 11, stepped, 0.5, 2.0, 1.0, 0.0, no_moments, 0, no_weight_sum
    )
    for direction in np.random.default_rng(0).normal(0, 1e-5, (5, *matrix.shape)):
        change = (compute_loss(matrix + direction) - compute_loss(matrix - direction)) / 2
        assert np.sum((matrix - stepped) * direction) == pytest.approx(change, rel=0.02, abs=2e-8)


def test_network_output_has_the_papers_scale():
    inputs, _ = make_switching_table(10)
    stars = np.arange(10, dtype=np.float32) % 5 + 1
    network = NeuralNet(schedule="paper", epochs=1, from_ridge=False).train(inputs, stars, 0)
    assert (network.scale, network.offset, network.gain) == (3.6, 3, 1)


@pytest.mark.parametrize("leaves", [2, 31, 200])
def test_forest_equals_lightgbm_even_at_its_thresholds(leaves):
    inputs, target = make_noise_table(1001, 4)
    parameters = {"num_leaves": leaves, "min_data_in_leaf": 1, "num_threads": 1, "verbosity": -1}
    booster = lightgbm.train(parameters, lightgbm.Dataset(inputs.values, target), 5)
    forest = Forest.from_booster(booster)
    at_thresholds = forest.threshold[:, None].repeat(4, axis=1)
    values = np.vstack([inputs.values, at_thresholds, np.nextafter(at_thresholds, np.float32(9))])
    np.testing.assert_allclose(forest.predict(values), booster.predict(values, num_threads=1), 1e-6)


def test_trees_follow_their_settings():
    trees = Trees(trees=7, splits="best", leaves=5, leaf_rows=5, from_ridge=False)
    assert np.diff(trees.train(*make_switching_table(500), 0).tree_offsets).tolist() == [9] * 7


def test_corrupted_blenders_do_not_load(tmp_path):
    forest = Trees(trees=2, from_ridge=False).train(*make_switching_table(300), 0)
    network = NeuralNet(epochs=1, from_ridge=False).train(*make_switching_table(300), 0)
    for corrupted in (
        replace(forest, children=forest.children + 1000),
        replace(forest, feature=forest.feature + 3),
        replace(forest, tree_offsets=np.append(forest.tree_offsets, forest.tree_offsets[-1])),
        replace(network, weight_matrix=network.weight_matrix[1:]),
        replace(network, weight_matrix=network.weight_matrix[:, :24].copy()),
    ):
        store.save(corrupted, tmp_path / "blender")
        with pytest.raises(CuveeError, match="cannot be loaded"):
            store.load(tmp_path / "blender", type(corrupted))


def test_kernel_ridge_and_neighbours_equal_their_formulas():
    inputs, target = make_switching_table(80)
    queries = inputs.values[:20] * 0.7 + inputs.values[20:40] * 0.3
    std = inputs.values.std(axis=0)

    def compute_squared_distances(values):
        return (((values[:, None] - inputs.values) / std) ** 2).mean(axis=2)

    gram = np.exp(-compute_squared_distances(inputs.values) / 4) + 0.5 * np.eye(80)
    expected = np.exp(-compute_squared_distances(queries) / 4) @ np.linalg.solve(
        gram, target - target.mean()
    )
    fitted = KernelRidge(width=2, penalty=0.5, from_ridge=False).train(inputs, target, 0)
    np.testing.assert_allclose(fitted.predict(queries), expected + target.mean(), rtol=1e-4)

    nearest = compute_squared_distances(queries).argsort(axis=1)[:, :6]
    weights = np.take_along_axis(compute_squared_distances(queries), nearest, 1) ** -0.5
    fitted = Neighbours(neighbours=6, from_ridge=False).train(inputs, target, 0)
    expected = np.average(target[nearest], axis=1, weights=weights)
    np.testing.assert_allclose(fitted.predict(queries), expected, rtol=1e-4)
    np.testing.assert_allclose(fitted.predict(inputs.values), target, atol=1e-3)
