"""SVD's options, ALS and the full-batch optimizers."""

import numpy as np
import pytest

from cuvee.compute.simd import pad_matrix
from cuvee.errors import CuveeError, DivergedError
from cuvee.metrics.rating import rmse
from cuvee.models import AFM, ALS, AUF, SVD, Baseline, BatchMF, Stopping, SVDe, SVDpp, Term
from cuvee.models.base import TrainingContext
from cuvee.models.factorization import sgd_steps
from cuvee.models.factorization.batch import Objective
from cuvee.models.factorization.gradient import SquaredError, Weights
from cuvee.models.factorization.tiles import Tiles
from cuvee.models.validation import NDCG, RMSE
from tests.synthetic import make_ratings, split

TRAIN, TEST = split(make_ratings())


def compute_test_rmse(model, run=None):
    return rmse(model.train(TRAIN, run or TrainingContext()).predict(TEST.to_pairs()), TEST.value)


def create_random_weights(rank):
    rng = np.random.default_rng(0)
    biases = (rng.normal(0, 0.3, size).astype(np.float32) for size in TRAIN.shape)
    return Weights(*biases, *(pad_matrix(rng.normal(0, 0.3, (size, rank))) for size in TRAIN.shape))


@pytest.mark.parametrize("min_unrolled_ratings", [0, 10**9])
def test_sgd_block_equals_sequential_steps(min_unrolled_ratings, monkeypatch):
    """With so few users and items, consecutive ratings often share one."""
    monkeypatch.setattr(sgd_steps, "_MIN_UNROLLED_RATINGS", min_unrolled_ratings)
    data, rng = make_ratings(users=60, items=12, density=0.8), np.random.default_rng(0)
    tiles, band = Tiles.from_ratings(data, 64, seed=0, keep_order=True), 1
    states = [rng.uniform(0, 0.2, (size, 4)).astype(np.float32) for size in data.shape]
    factors = [pad_matrix(rng.normal(0, 0.3, (size, 16))) for size in data.shape]
    user_state, item_state, p, q = (array.astype(np.float64) for array in (*states, *factors))
    squared_error = 0
    for start, stop in tiles.tile_start[:, band : band + 2]:
        for row in tiles.order[start:stop]:
            u, i = data.user[row], tiles.item_position[data.item[row]]
            error = (data.value[row] - data.mean) / data.std - p[u] @ q[i]
            error -= user_state[u, 0] + item_state[i, 0]
            squared_error += error**2
            sides = (user_state[u], p[u], q[i].copy()), (item_state[i], q[i], p[u].copy())
            for state, own, other in sides:
                bias, rate, weight_decay, bias_decay = state
                state[0] += 0.8 * 0.5 * rate * (error - bias_decay * bias)
                own += 0.8 * (rate * error * other - weight_decay * own)
    weights = states[0], factors[0], None, states[1], factors[1]
    chunks = np.arange(len(tiles.tile_start))
    actual_error = sgd_steps.train_block(tiles, chunks, band, 0.8, True, *weights)
    assert actual_error == pytest.approx(squared_error, rel=1e-4)
    for actual, expected in zip([*states, *factors], (user_state, item_state, p, q), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_loss_matches_numpy_and_is_additive_over_users():
    weights, (u, i) = create_random_weights(11), (TRAIN.user, TRAIN.item)
    user_bias, item_bias, p, q = weights
    errors = user_bias[u] + item_bias[i] + (p[u] * q[i]).sum(1) - (TRAIN.value - 3) / 2
    loss, gradient = SquaredError(TRAIN, 3, 2)(weights)
    assert loss == pytest.approx((errors**2).sum() / 2, rel=1e-5)
    np.testing.assert_allclose(gradient.item_factors, TRAIN.rows.to_scipy(errors).T @ p, atol=1e-3)
    halves = [SquaredError(TRAIN.take(half), 3, 2)(weights) for half in (u < 100, u >= 100)]
    assert halves[0][0] + halves[1][0] == pytest.approx(loss)
    np.testing.assert_allclose(sum(s.item_bias for _, s in halves), gradient.item_bias, atol=1e-3)


def test_gradient_matches_finite_differences():
    objective = Objective(TRAIN, BatchMF(factors=5).build_priors(TRAIN, 0.1))
    point = objective.pack_weights(create_random_weights(5))
    gradient = objective(point)[1]
    for direction in np.random.default_rng(1).normal(0, 0.01, (3, len(point))):
        difference = objective(point + direction)[0] - objective(point - direction)[0]
        assert difference / 2 == pytest.approx(gradient @ direction, rel=0.01, abs=0.005)


@pytest.mark.parametrize("method", ["cg", "lbfgs"])
def test_the_baseline_is_the_ridge_solution(method):
    users, items = TRAIN.shape
    design = np.hstack([np.eye(users)[TRAIN.user], np.eye(items)[TRAIN.item]])
    gram = design.T @ design + 7 * np.eye(users + items)
    expected = design @ np.linalg.solve(gram, design.T @ (TRAIN.value - TRAIN.mean)) + TRAIN.mean
    fitted = Baseline(penalty=7, method=method).train(TRAIN, TrainingContext())
    np.testing.assert_allclose(fitted.predict(TRAIN.to_pairs()), expected, atol=0.002)


def test_all_solvers_reach_the_same_minimum():
    settings = {"factors": 3, "penalty": 0.05}
    expected = ALS(**settings, epochs=40).train(TRAIN, TrainingContext()).predict(TEST.to_pairs())
    assert rmse(expected, TEST.value) < 0.65 * TEST.std
    for model in (
        BatchMF(**settings, epochs=100),
        BatchMF(**settings, epochs=100, method="cg"),
        SVD(**settings, epochs=200),
        SVD(**settings, epochs=300, runs=4, learning_rate=0.03),
    ):
        assert (
            rmse(model.train(TRAIN, TrainingContext()).predict(TEST.to_pairs()), expected) < 0.02
        ), model


def test_each_biases_option():
    first = SVD(factors=4, biases="first").train(TRAIN, TrainingContext())
    baseline = Baseline(penalty=SVD().bias_penalty).train(TRAIN, TrainingContext())
    np.testing.assert_array_equal(first.user_bias, baseline.user_bias)
    np.testing.assert_array_equal(first.item_bias, baseline.item_bias)

    item_centered = SVD(factors=4, biases="item", bias_penalty=20).train(TRAIN, TrainingContext())
    offsets = TRAIN.value[TRAIN.item == 5] - TRAIN.mean
    expected = offsets.sum() / (len(offsets) + 20)
    assert item_centered.item_bias[5] * item_centered.std == pytest.approx(expected, abs=1e-5)
    assert not item_centered.user_bias.any()

    unbiased = SVD(factors=4, biases="none").train(TRAIN, TrainingContext())
    assert not unbiased.user_bias.any() and not unbiased.item_bias.any()
    assert np.abs(unbiased.for_users(TRAIN).user_bias).max() < 1e-6


@pytest.mark.parametrize("model", [SVD(factors=8), ALS(factors=8), Baseline()], ids=repr)
def test_searched_penalty_is_a_local_optimum_and_is_recorded(model):
    searching, run = model.replace(penalty="search"), TrainingContext(probe=TEST)
    assert searching.needs_probe and not model.needs_probe
    searched_rmse = compute_test_rmse(searching, run)
    settled = searching.replace(**run.settled)
    assert not settled.needs_probe and compute_test_rmse(settled) == searched_rmse
    assert all(
        searched_rmse < compute_test_rmse(model.replace(penalty=settled.penalty * ratio))
        for ratio in (1 / 3, 3)
    )
    assert compute_test_rmse(searching) == compute_test_rmse(
        model
    )  # No validation set: the default.


@pytest.mark.parametrize("model_type", [SVDpp, AFM, SVDe, ALS, BatchMF])
def test_a_refit_with_the_settled_epochs_is_the_best_epoch(model_type):
    model, run = (
        model_type(factors=16, epochs=150, penalty=0.01, stop=Stopping()),
        TrainingContext(probe=TEST),
    )
    stopped_rmse = compute_test_rmse(model, run)
    assert len(run.training_curve) == len(run.validation_curve) < 150
    assert stopped_rmse == min(run.validation_curve)
    assert compute_test_rmse(model.replace(**run.settled)) == pytest.approx(stopped_rmse, abs=1e-6)


@pytest.mark.parametrize(
    "model",
    [
        *(model_type(learning_rate=30) for model_type in (SVD, SVDpp, AFM, SVDe, AUF)),
        SVD(learning_rate=30, runs=2),
        SVDe(epochs=1, scale=Term(learning_rate=1, penalty=1000)),
    ],
    ids=repr,
)
def test_divergence_names_the_model(model):
    with pytest.raises(DivergedError, match=f"{type(model).__name__} diverged"):
        model.train(TRAIN, TrainingContext())


@pytest.mark.parametrize("model_type", [SVD, SVDpp, AFM, SVDe, AUF, ALS, BatchMF])
def test_model_too_large_for_memory_is_rejected_by_name(model_type, monkeypatch):
    monkeypatch.setattr("cuvee.compute.memory.get_available_memory", lambda: 1 << 20)
    with pytest.raises(CuveeError, match=rf"{model_type.__name__}\(factors=4096\) needs about"):
        model_type(factors=4096).train(make_ratings(users=3000, items=4), TrainingContext())


def test_early_stopping_keeps_the_best_epoch_by_the_given_metric():
    model = SVD(factors=8, epochs=30, stop=Stopping())
    run = TrainingContext(probe=TEST, metric=NDCG(5))
    fitted = model.train(TRAIN, run)
    assert NDCG(5).compute_loss(fitted, TRAIN, TEST) == min(run.validation_curve)
    assert run.settled["epochs"] == np.argmin(run.validation_curve) + 1


def test_penalty_search_minimizes_the_given_metric():
    class BiasNorm(RMSE):
        def compute_loss(self, fitted, training, validation):
            return float(np.linalg.norm(fitted.item_bias))

    run = TrainingContext(probe=TEST, metric=BiasNorm())
    Baseline(penalty="search").train(TRAIN, run)
    assert run.settled["penalty"] > 25  # The upper bound of the search is 30.
