"""Scoring the base models and the blend on the test set, before the refit."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cuvee.blend import Inputs, Ridge
from cuvee.data.fold import Fold
from cuvee.ensemble.fold_training import StageResult
from cuvee.ensemble.graph import ModelGraph
from cuvee.ensemble.recipe import Holdout
from cuvee.metrics.rating import compute_paired_gain
from cuvee.prediction.holdout_table import HoldoutTable
from cuvee.prediction.predictor import TIMED, UNTIMED, RatingEnsemble
from cuvee.prediction.results import BLEND, GLOBAL_MEAN, LINEAR_BLEND, ModelResult, RatingEvaluation


def evaluate_ensemble(
    ensemble: RatingEnsemble,
    table: HoldoutTable,
    fold: Fold,
    holdout: Holdout,
    fold_results: list[list[StageResult]],
    blending_seconds: float,
) -> RatingEvaluation:
    """Return each model's predictions for the test rows of `table`, which belong to `fold`."""
    assert fold.holdout_set is not None and fold.test_mask is not None
    data, test_set = fold.data, fold.holdout_set.take(fold.test_mask)
    training_sum = data.mean * len(data) - test_set.value.sum(dtype=np.float64)
    global_mean = np.full(len(test_set), training_sum / (len(data) - len(test_set)), np.float32)
    results = tuple(
        replace(result, predictions=np.clip(result.predictions, *data.scale))
        for result in (
            ModelResult(GLOBAL_MEAN, global_mean),
            *_evaluate_base_models(ensemble.base_models.graph, table, fold_results),
            *_evaluate_blenders(ensemble, table, blending_seconds),
        )
    )
    # The targets' gain over the blend is the blend's RMSE, whose margin is half the paired one.
    margin = compute_paired_gain(test_set.value, results[-1].predictions, test_set.value)[1] / 2
    description = "random ratings" if holdout == "random" else "of users' latest ratings"
    note = (
        f"Measured before the refit, on {len(test_set):,} {description} that no base model or "
        f"blender saw. Sampling error moves all RMSEs by up to ±{margin:.2g}."
    )
    user_counts = data.rows.counts - fold.holdout_set.rows.counts
    item_counts = data.rows.column_counts - fold.holdout_set.rows.column_counts
    return RatingEvaluation(
        test_set.value,
        user_counts[test_set.user].astype(np.int32),
        item_counts[test_set.item].astype(np.int32),
        results,
        (note, *ensemble.blenders[TIMED].notes),
    )


def _evaluate_base_models(
    graph: ModelGraph, table: HoldoutTable, fold_results: list[list[StageResult]]
) -> Iterator[ModelResult]:
    inputs, count = table.inputs[TIMED], graph.rating_model_count
    test_values = inputs.values[table.test_mask, :count]
    # Meta-features would take over part of the base models' weights, and make those misleading.
    base_inputs = Inputs(inputs.values[~table.test_mask, :count], inputs.names[:count], count)
    linear = Ridge().train(base_inputs, table.target[~table.test_mask], seed=0)
    for column, (name, stage) in enumerate(list(graph.outputs.items())[:count]):
        yield ModelResult(
            name,
            test_values[:, column],
            sum(stages[stage].seconds for stages in fold_results),
            float(linear.weights[column]),
            fold_results[0][stage].training_curve,
            fold_results[0][stage].validation_curve,
        )
    if count > 1 and len(inputs.names) > count + 2:
        yield ModelResult(LINEAR_BLEND, linear.predict(test_values))


def _evaluate_blenders(
    ensemble: RatingEnsemble, table: HoldoutTable, seconds: float
) -> Iterator[ModelResult]:
    blenders, test_values = ensemble.blenders, table.inputs[TIMED].values[table.test_mask]
    for name, component in blenders[TIMED].stacked_blenders.items():
        predictions = ensemble.apply_blender(TIMED, test_values, component)
        yield ModelResult(f"{BLEND} by {name.removesuffix('()')}", predictions)
    if len(blenders) > 1:
        predictions = ensemble.apply_blender(UNTIMED, table.inputs[UNTIMED].values[table.test_mask])
        yield ModelResult(f"{BLEND}, times not given", predictions)
    yield ModelResult(BLEND, ensemble.apply_blender(TIMED, test_values), seconds)
