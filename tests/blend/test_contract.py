"""The contract of all blenders."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from cuvee import store
from cuvee.blend import (
    Bagged,
    Binned,
    Blender,
    CrossValidated,
    FeatureWeighted,
    FittedBlender,
    KernelRidge,
    Neighbours,
    NeuralNet,
    Polynomial,
    Ridge,
    Stack,
    Trees,
)
from cuvee.compute.jobs import use_dispatcher
from cuvee.compute.threads import limit_threads
from cuvee.errors import CuveeError
from cuvee.metrics.rating import rmse
from tests.blend.tables import make_switching_table

NONLINEAR_BLENDERS = [
    Binned(),
    Polynomial(),
    FeatureWeighted(),
    NeuralNet(horizon=100),
    NeuralNet(hidden=(12, 8), from_ridge=False, learning_rate=0.01, epochs=60),
    NeuralNet(schedule="paper", learning_rate=0.003, horizon=60),
    Trees(learning_rate=0.3),
    KernelRidge(subsets=2, subset_rows=200),
    Neighbours(subsets=2, subset_rows=300),
    Bagged(Trees(trees=20, splits="best", subspace=2), bags=3),
    CrossValidated(NeuralNet(horizon=100), folds=2, final="retraining"),
    Stack([Ridge(), Bagged(Polynomial(), bags=3), Binned(FeatureWeighted(), bins=2)]),
]
for_each_blender = pytest.mark.parametrize("blender", [Ridge(), *NONLINEAR_BLENDERS], ids=repr)
INPUTS, TARGET = make_switching_table(1500)
TEST_INPUTS, TEST_TARGET = make_switching_table(1500, seed=1)


@pytest.mark.parametrize("blender", NONLINEAR_BLENDERS, ids=repr)
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (25, -400)])
def test_beats_ridge_on_any_scale_when_weights_depend_on_support(blender, scale, shift):
    def rescale_values(values):
        return values * np.float32([scale, scale, 1]) + np.float32([shift, shift, 0])

    def compute_rmse(candidate):
        fitted = candidate.train(
            replace(INPUTS, values=rescale_values(INPUTS.values)), TARGET * scale + shift, 0
        )
        return rmse(
            (fitted.predict(rescale_values(TEST_INPUTS.values)) - shift) / scale, TEST_TARGET
        )

    assert compute_rmse(blender) < 0.93 * compute_rmse(Ridge())


@for_each_blender
def test_predictions_are_independent_of_threads_dispatch_and_storage(blender, tmp_path):
    def dispatch_by_pickle(job, arguments, done):
        return [
            pickle.loads(pickle.dumps(job(*pickle.loads(pickle.dumps(job_arguments)))))
            for job_arguments in arguments
        ]

    inputs, target = INPUTS.take(slice(400)), TARGET[:400]
    with limit_threads(1), use_dispatcher(dispatch_by_pickle):
        expected = blender.train(inputs, target, 3).predict(TEST_INPUTS.values)
    with limit_threads(3):
        store.save(blender.train(inputs, target, 3), tmp_path / "blender")
        loaded = store.load(tmp_path / "blender", FittedBlender)
        np.testing.assert_array_equal(loaded.predict(TEST_INPUTS.values), expected)
    assert expected.dtype == np.float32
    np.testing.assert_allclose(loaded.predict(TEST_INPUTS.values[7:8]), expected[7:8], rtol=1e-5)
    assert loaded.predict(TEST_INPUTS.values[:0]).shape == (0,)
    with pytest.raises(CuveeError, match="3 inputs"):
        loaded.predict(TEST_INPUTS.values[:, :2])


@for_each_blender
def test_learns_a_constant_from_five_rows_with_constant_and_equal_columns(blender):
    inputs = replace(INPUTS, values=INPUTS.values[:5, [0, 0, 2]].copy())
    inputs.values[:, 2] = 0.1
    fitted = blender.train(inputs, np.full(5, 4, np.float32), 0)
    np.testing.assert_allclose(fitted.predict(TEST_INPUTS.values), 4, atol=1e-4)
    predictions = blender.train(inputs, TARGET[:5], 0).predict(inputs.values)
    assert np.abs(predictions - TARGET[:5]).max() < 2


@for_each_blender
def test_config_round_trips_through_a_dict(blender):
    assert Blender.from_dict(blender.to_dict()) == blender
