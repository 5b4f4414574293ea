from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, softmax

from cuvee.errors import CuveeError, DivergedError
from cuvee.metrics.rating import rmse
from cuvee.models import RBM, GlobalEffects, ItemKNN, Stopping
from cuvee.models.base import TrainingContext
from tests.synthetic import make_ratings, split

TRAIN, TEST = split(make_ratings())
SMALL_RBM = RBM(hidden=12, epochs=8)


def compute_rmse(fitted, rows=TEST):
    return rmse(fitted.predict(rows.to_pairs()), rows.value)


def predict_standardised_baseline(fitted, rows):
    return (fitted.baseline.predict(rows.to_pairs()) - TRAIN.mean) / TRAIN.std


def test_softmax_units_predict_the_expected_level():
    fitted = SMALL_RBM.train(replace(TRAIN, hidden=TEST.rows), TrainingContext())
    weights, hidden = fitted.weights.reshape(80, 5, -1), np.tile(fitted.hidden_bias, (300, 1))
    np.add.at(hidden, TRAIN.user, weights[TRAIN.item, TRAIN.value.astype(int) - 1])
    hidden += (TRAIN.rows.to_scipy() + TEST.rows.to_scipy()) @ fitted.implicit_weights
    logits = np.einsum("nlk,nk->nl", weights[TEST.item], expit(hidden[TEST.user]) - 0.5)
    logits += np.outer(
        fitted.residual_precision * predict_standardised_baseline(fitted, TEST), fitted.level_values
    )
    expected = softmax(logits + fitted.visible_bias[TEST.item], axis=1) @ np.arange(1, 6)
    np.testing.assert_allclose(fitted.predict(TEST.to_pairs()), expected, atol=1e-4)


def test_gaussian_units_predict_their_mean():
    fitted = SMALL_RBM.replace(visible="gaussian", conditional=False).train(
        TRAIN, TrainingContext()
    )
    states = TRAIN.rows.to_scipy(fitted.baseline.compute_standardised_residuals(TRAIN))
    hidden = expit(states @ fitted.weights + fitted.hidden_bias) - 0.5
    means = (hidden @ fitted.weights.T + fitted.visible_bias.T)[TEST.user, TEST.item]
    expected = TRAIN.mean + TRAIN.std * (predict_standardised_baseline(fitted, TEST) + means)
    np.testing.assert_allclose(fitted.predict(TEST.to_pairs()), expected, atol=1e-4)


def test_visible_unit_type_follows_the_rating_scale():
    continuous = make_ratings(stars=False)
    models = [SMALL_RBM.train(data, TrainingContext()) for data in (TRAIN, continuous)]
    assert [len(model.level_values) for model in models] == [5, 1]
    with pytest.raises(CuveeError, match="requires discrete rating levels"):
        RBM(visible="softmax").train(continuous, TrainingContext())


@pytest.mark.parametrize("options", [{}, {"steps": 3}, {"visible": "gaussian"}])
def test_hidden_units_learn_synthetic_latent_factors(options):
    baseline = GlobalEffects(effects=2).train(TRAIN, TrainingContext())
    model = RBM(learning_rate=0.6, penalty=2, level_penalty=10, **options)
    assert compute_rmse(model.train(TRAIN, TrainingContext())) < 0.9 * compute_rmse(baseline)


def test_fold_in_rounds_ratings_to_the_nearest_level():
    fitted = SMALL_RBM.train(TRAIN, TrainingContext())
    shifted = fitted.for_users(TRAIN.replace_values(TRAIN.value + np.float32(0.3)))
    np.testing.assert_array_equal(shifted.hidden_means, fitted.hidden_means)


def test_early_stopping_keeps_the_best_epoch():
    run = TrainingContext(probe=TEST)
    fitted = RBM(hidden=12, stop=Stopping(tolerance=0.01)).train(TRAIN, run)
    assert compute_rmse(fitted) == min(run.validation_curve)
    assert compute_rmse(
        RBM(hidden=12, **run.settled).train(TRAIN, TrainingContext())
    ) == compute_rmse(fitted)


def test_divergence_error_names_the_model():
    with pytest.raises(DivergedError, match="RBM"):
        SMALL_RBM.replace(visible="gaussian", learning_rate=1e4).train(TRAIN, TrainingContext())


def test_knn_on_rbm_residuals_reduces_movielens_rmse(movielens):
    train, test = split(movielens)
    rbm = RBM(hidden=32, epochs=15).train(train, TrainingContext())
    knn = ItemKNN().train(
        train.replace_values(train.value - rbm.predict_training(train)), TrainingContext()
    )
    predictions = rbm.predict(test.to_pairs()) + knn.predict(test.to_pairs())
    assert rmse(predictions, test.value) < compute_rmse(rbm, test)
    assert compute_rmse(rbm, test) < compute_rmse(
        GlobalEffects(effects=2).train(train, TrainingContext()), test
    )
