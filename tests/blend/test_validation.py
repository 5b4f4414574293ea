"""Bagging, cross-validation, the stack and the fallback."""

from dataclasses import replace

import numpy as np
import pytest

from cuvee.blend import (
    Bagged,
    Blender,
    CrossValidated,
    FittedBlender,
    Inputs,
    Neighbours,
    NeuralNet,
    Polynomial,
    Ridge,
    Stack,
    Trees,
    paper_ensemble,
    train_with_ridge_fallback,
    validate_blender,
)
from cuvee.blend.base import make_candidate
from cuvee.blend.ridge import FittedRidge
from cuvee.metrics.rating import compute_paired_gain, rmse
from cuvee.models import SVD
from cuvee.models.base import TrainingContext
from tests.blend.tables import make_noise_table, make_switching_table

NEAREST_NEIGHBOUR = Neighbours(neighbours=1, from_ridge=False)


class FixedWeights(Blender):
    """Yields a linear blend for each tuple of weights."""

    choices: tuple[tuple[float, ...], ...]

    def candidates(self, inputs, target, holdout_values, seed):
        for coefficients in np.float32(self.choices):
            yield make_candidate(
                str(coefficients), FittedRidge(coefficients * 0, coefficients, 0.0), holdout_values
            )


class FittedMean(FittedBlender):
    mean: float

    def predict(self, values):
        return np.full(len(values), self.mean, np.float32)


class TargetMean(Blender):
    def train(self, inputs, target, seed):
        return FittedMean(float(target.mean()))


@pytest.mark.parametrize(
    "wrapped",
    [
        Bagged(NEAREST_NEIGHBOUR, bags=2),
        Bagged(NEAREST_NEIGHBOUR),
        CrossValidated(NEAREST_NEIGHBOUR),
    ],
    ids=repr,
)
def test_no_estimate_comes_from_a_replica_that_saw_the_row_or_its_group(wrapped):
    inputs, target = make_noise_table(150, 3)
    repeated_rows = np.arange(300) % 150
    inputs = replace(inputs.take(repeated_rows), groups=repeated_rows)
    target = target[repeated_rows]
    fitted, holdout_predictions = validate_blender(wrapped, inputs, target, 0)
    assert np.abs(holdout_predictions - target).min() > 1e-4
    assert fitted.scores[-1].rmse == pytest.approx(rmse(holdout_predictions, target))
    assert rmse(fitted.predict(inputs.values), target) < 0.8 * rmse(holdout_predictions, target)


def test_retraining_learns_from_every_row_and_the_mean_from_the_replicas():
    inputs, target = make_noise_table(200, 3)
    retrained = CrossValidated(NEAREST_NEIGHBOUR, folds=4, final="retraining").train(
        inputs, target, 0
    )
    np.testing.assert_allclose(retrained.predict(inputs.values), target, atol=1e-3)
    fitted, holdout_predictions = validate_blender(
        CrossValidated(NEAREST_NEIGHBOUR, folds=4), inputs, target, 0
    )
    np.testing.assert_allclose(
        fitted.predict(inputs.values), (3 * target + holdout_predictions) / 4, atol=1e-3
    )


def test_a_blender_needs_only_train():
    inputs, target = make_noise_table(8, 2)
    _, holdout_predictions = validate_blender(TargetMean(), inputs, target, 0)
    np.testing.assert_allclose(holdout_predictions, (target.sum() - target) / 7, rtol=1e-6)


@pytest.mark.parametrize("combination", ["anchored", "free"])
def test_a_stack_takes_the_candidate_that_adds_most_not_the_best_alone(combination):
    inputs, _ = make_noise_table(400, 2)
    target = inputs.values @ np.float32([0.8, 0.2])
    second = FixedWeights(choices=((1, 0), (0, 1)))
    assert validate_blender(second, inputs, target, 0).fitted.weights.tolist() == [1, 0]
    stack = Stack([FixedWeights(choices=((1, 0),)), second], combination=combination)
    fitted = stack.train(inputs, target, 0)
    np.testing.assert_allclose(fitted.predict(inputs.values), target, atol=1e-4)
    assert [score.weight for score in fitted.scores[:2]] == pytest.approx([0.8, 0.2], abs=1e-4)
    assert fitted.scores[1].stack_rmse < 1e-3 < fitted.scores[0].stack_rmse


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("blender", [Stack(), Bagged(NeuralNet(), bags=4), Trees()], ids=repr)
def test_pure_noise_falls_back_to_the_linear_blend(blender, seed):
    inputs, target = make_noise_table(600, 30, seed)
    fitted = train_with_ridge_fallback(blender, inputs, target, seed)
    linear = Ridge().train(inputs, target, seed)
    np.testing.assert_array_equal(fitted.predict(inputs.values), linear.predict(inputs.values))
    assert "the linear blend is used" in fitted.notes[0]
    assert fitted.scores[-1].blender == "Ridge()"


def test_a_real_gain_is_kept_unless_rows_are_too_few_to_show_it():
    fitted = train_with_ridge_fallback(Polynomial(), *make_switching_table(1000), 0)
    assert fitted.notes == ()
    assert [score.blender for score in fitted.scores] == ["Ridge()", "Polynomial()"]
    assert (
        "too few" in train_with_ridge_fallback(Polynomial(), *make_switching_table(5), 0).notes[0]
    )


def test_the_papers_ensemble_reports_table_7():
    *rows, stack_score = paper_ensemble().train(*make_switching_table(150), 0).scores
    kinds = [row.blender.partition("(")[0] for row in rows]
    assert kinds == ["NeuralNet", *["Trees"] * 2, *["Polynomial"] * 2, *["NeuralNet"] * 2]
    assert rows[-1].stack_rmse <= min(row.rmse for row in rows)
    assert (stack_score.blender, sum(row.weight for row in rows)) == ("Stack", pytest.approx(1))
    first = paper_ensemble(paper_counts=True).blenders[0]
    assert (first.bags, first.blender.schedule, first.blender.epochs) == (128, "paper", 870)


def test_the_default_stack_beats_ridge_on_real_predictions(movielens):
    fold_indices = np.random.default_rng(0).integers(0, 5, len(movielens))
    training, holdout_set = movielens.take(fold_indices > 1), movielens.take(fold_indices <= 1)
    columns = [SVD(factors=8).train(training, TrainingContext()).predict(holdout_set.to_pairs())]
    for side, size in (("user", len(training.users)), ("item", len(training.items))):
        training_ids = getattr(training.to_pairs(), side)
        holdout_ids = getattr(holdout_set.to_pairs(), side)
        support = np.bincount(training_ids, minlength=size)
        mean = (np.bincount(training_ids, training.value, size) + training.mean) / (support + 1)
        columns.insert(1, mean[holdout_ids])
        columns.append(np.log1p(support[holdout_ids]))
    inputs = Inputs(np.column_stack(columns).astype(np.float32), tuple("abcde"), 3)
    test = fold_indices[fold_indices <= 1] == 0
    stack, ridge = (
        train_with_ridge_fallback(blender, inputs.take(~test), holdout_set.value[~test], 0).predict(
            inputs.values[test]
        )
        for blender in (Stack(), Ridge())
    )
    gain, margin = compute_paired_gain(stack, ridge, holdout_set.value[test])
    assert gain > margin
