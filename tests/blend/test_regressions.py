"""Ridge regression, alone, in bins and on products."""

import numpy as np
import pytest

from cuvee.blend import Binned, FeatureWeighted, Inputs, Polynomial, Ridge, Stack, validate_blender
from cuvee.errors import CuveeError
from cuvee.metrics.rating import rmse
from tests.blend.tables import make_noise_table, make_switching_table


def test_ridge_equals_the_formula():
    inputs, target = make_switching_table(5000)
    x = inputs.values.astype(float)
    z = (x - x.mean(0)) / x.std(0)
    coefficients = np.linalg.solve(z.T @ z + 0.1 * len(z) * np.eye(3), z.T @ target) / x.std(0)
    fitted = Ridge(penalty=0.1).train(inputs, target, 0)
    np.testing.assert_allclose(fitted.weights, coefficients, atol=1e-6)
    np.testing.assert_allclose(
        fitted.predict(inputs.values), x @ coefficients + fitted.intercept, 1e-5
    )
    assert fitted.predict(inputs.values).mean() == pytest.approx(target.mean(), abs=1e-5)


def test_out_of_fold_predictions_equal_those_of_a_refit():
    inputs, target = make_switching_table(200)
    fitted, holdout_predictions = validate_blender(Ridge(penalty=0.01), inputs, target, 5)
    fold_mask = inputs.assign_folds(8, 5) == 2
    refitted = Ridge(penalty=0.01).train(inputs.take(~fold_mask), target[~fold_mask], 0)
    np.testing.assert_allclose(
        holdout_predictions[fold_mask], refitted.predict(inputs.values[fold_mask]), rtol=1e-5
    )
    assert fitted.scores[0].rmse == pytest.approx(rmse(holdout_predictions, target), rel=1e-5)


def test_ridge_shrinks_noise_away():
    inputs, target = make_noise_table(60, 30)
    assert (
        Ridge().train(inputs, target, 0).predict(make_noise_table(500, 30, 1)[0].values).std() < 0.3
    )


def test_ridge_does_not_amplify_a_small_difference_between_collinear_inputs():
    """A chain whose last stage learns only a constant learns a different one in each fold."""
    base_predictions, error = make_noise_table(20_000, 1)
    base_predictions, sign = base_predictions.values[:, 0], np.tile(np.float32([-1, 1]), 10_000)
    inputs = Inputs(
        np.column_stack([base_predictions, base_predictions + sign / 1000]), ("a", "a >> b"), 2
    )
    fitted = Ridge().train(inputs, base_predictions + error - 3 + sign / 30, 0)
    refitted = np.column_stack([base_predictions, base_predictions + 0.01])
    assert rmse(fitted.predict(refitted), base_predictions) < 0.03


@pytest.mark.parametrize("penalty", [None, 0])
def test_equal_columns_share_a_weight_and_a_constant_gets_none(penalty):
    x = make_noise_table(100, 1)[0].values[:, 0]
    values = np.column_stack([x, x, np.full_like(x, 1.7e9)])
    fitted = Ridge(penalty=penalty).train(Inputs(values, ("a", "b", "c"), 2), 2 * x + 1, 0)
    np.testing.assert_allclose(fitted.weights, [1, 1, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("blender", "formula", "fits"),
    [
        (Polynomial(), lambda a, b, c: a * b - c**2, True),
        (Polynomial(cross_terms=False), lambda a, b, c: a * b, False),
        (Polynomial(order=3, cross_terms=False), lambda a, b, c: a**3 - b, True),
        (FeatureWeighted(), lambda a, b, c: a * c + b * (1 - c), True),
        (FeatureWeighted(), lambda a, b, c: a * b, False),
        (FeatureWeighted(features=()), lambda a, b, c: a * c, False),
    ],
)
def test_products_span_their_terms_and_no_others(blender, formula, fits):
    inputs, _ = make_switching_table(500)
    target = formula(*inputs.values.T)
    fitted = blender.replace(from_ridge=False).train(inputs, target, 0)
    assert (rmse(fitted.predict(inputs.values), target) < 0.01) == fits


def test_too_many_terms_are_rejected():
    with pytest.raises(CuveeError, match="2,500 terms"):
        Polynomial(order=8).train(*make_noise_table(50, 60), 0)


def test_bins_are_equal_and_keep_ties_together():
    inputs, target = make_switching_table(1000)
    edges = Binned(bins=4).train(inputs, target, 0).edges
    assert np.bincount(np.searchsorted(edges, inputs.values[:, 2])).tolist() == [250] * 4
    inputs.values[:, 2] = np.arange(1000) >= 100
    assert Binned(bins=4).train(inputs, target, 0).edges.tolist() == [0]


def test_bins_require_their_column():
    assert Stack([Binned(by="date"), Binned(by="frequency")]).required_meta_features == (
        "date",
        "log_frequency",
    )
    with pytest.raises(CuveeError, match="no input 'date'"):
        Binned(by="date").train(*make_switching_table(50), 0)
