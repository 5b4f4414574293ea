"""The blending paper's Tables 4 to 7, its Figures 3 and 4, and its qualifying set.

Single blenders take the paper's form: they learn the rating itself, not the residual of ridge.
"""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from cuvee.blend import (
    Bagged,
    Binned,
    Blender,
    CrossValidated,
    KernelRidge,
    Neighbours,
    NeuralNet,
    Polynomial,
    Ridge,
    Trees,
    paper_ensemble,
)
from cuvee.compute.random import create_generator, derive_seed
from cuvee.experiments.result import ExperimentResult, Plot, Row
from cuvee.experiments.study import PAPER_ROW_COUNT, Study

type Splits = Literal["best", "random"]

_GAIN_NOTE = "The gain is over the linear blend on the test set, with its paired 95% interval."
_MAX_BASE_ROWS = 50_000
"""Subsets are fractions of at most this many rows, unless `paper_counts` is set."""


def compare_bins(study: Study) -> ExperimentResult:
    criteria = ["support"] if study.data.time is None else ["support", "date", "frequency"]
    rows = [
        {"by": by, "bins": count, **study.evaluate_blender(Binned(by=by, bins=count))}
        for by in criteria
        for count in (2, 5, 10, 20)
    ]
    plot = Plot("bins", "test", "by", _get_linear_baseline(study))
    return ExperimentResult("Table 4: binned linear blends", _GAIN_NOTE, rows, plot)


def compare_networks(study: Study) -> ExperimentResult:
    small_network = _build_network(study, 30)
    few_bags = _get_bag_count(study, 32)
    many_bags = _get_bag_count(study, 128)
    cases: list[tuple[str, str, Blender]] = [
        ("19-30-1", "retraining, 8 folds", CrossValidated(small_network, final="retraining")),
        ("19-30-1", "mean of 8 folds", CrossValidated(small_network)),
        ("19-30-1", f"{few_bags} bags", Bagged(small_network, bags=few_bags)),
    ]
    for hidden in (30,), (70,), (150,), (50, 30):
        shape = "-".join(map(str, (19, *hidden, 1)))
        cases.append(
            (shape, f"{many_bags} bags", Bagged(_build_network(study, *hidden), bags=many_bags))
        )
    rows = [
        {"network": shape, "kind": kind, **study.evaluate_blender(blender)}
        for shape, kind, blender in cases
    ]
    return ExperimentResult("Table 5: neural networks", _GAIN_NOTE, rows)


def compare_trees(study: Study) -> ExperimentResult:
    def evaluate_trees(varied: str, rate: float, leaves: int, subspace: int, bags: int = 32) -> Row:
        splits: Splits = "random" if varied == "splits" else "best"
        trees = _build_trees(study, rate, leaves, subspace, splits)
        bags = _get_bag_count(study, bags)
        settings = {"η": f"{rate:g}", "K": trees.leaves, "S": subspace, "bags": bags}
        metrics = study.evaluate_blender(Bagged(trees, bags=bags))
        return {"varied": varied, **settings, "splits": splits, **metrics}

    rows = [
        *(evaluate_trees("η", rate, 300, 2) for rate in (0.1, 0.05, 0.03, 0.02)),
        *(evaluate_trees("K", 0.1, leaves, 2) for leaves in (500, 300, 200, 100)),
        *(evaluate_trees("bags", 0.02, 300, 2, bags) for bags in (16, 32, 64, 128)),
        *(evaluate_trees("S", 0.1, 500, subspace) for subspace in (1, 2, 4, 8)),
        evaluate_trees("splits", 0.1, 50, 19),
    ]
    note = (
        f"η is the learning rate, K the leaves, and S the inputs offered to a split. {_GAIN_NOTE}"
    )
    return ExperimentResult("Table 6: bagged gradient-boosted trees", note, rows)


def evaluate_stack(study: Study) -> ExperimentResult:
    stack = paper_ensemble(paper_counts=study.paper_counts)
    rows = [
        {
            "blender": score.blender,
            "copies": score.validation,
            "chosen": score.chosen,
            "out of bag": score.rmse,
            "blend so far": score.stack_rmse,
            "weight": score.weight,
        }
        for score in study.train_blender(stack).fitted.scores[:-1]
    ]
    note = (
        "The ensemble's RMSE is {validation:.5f} in validation and {test:.5f} on the test: "
        "a gain of {gain:.5f} ± {±:.5f} over the linear blend. It trained in {seconds:.0f} s."
    )
    return ExperimentResult(
        "Table 7: the ensemble of blenders", note.format(**study.evaluate_blender(stack)), rows
    )


def evaluate_kernel_ridge(study: Study) -> ExperimentResult:
    return _evaluate_on_subsets(study, "Figure 3: kernel ridge regression", KernelRidge)


def evaluate_neighbours(study: Study) -> ExperimentResult:
    return _evaluate_on_subsets(study, "Figure 4: nearest neighbours", Neighbours)


def evaluate_qualifying_set(study: Study) -> ExperimentResult:
    blenders = {
        "linear": Ridge(),
        "5 bins of support": Binned(),
        "polynomial": Polynomial(from_ridge=False),
        "network 19-70-1": Bagged(_build_network(study, 70), bags=_get_bag_count(study, 128)),
        "trees": Bagged(_build_trees(study, 0.1, 50, 19, "random"), bags=_get_bag_count(study, 32)),
        "ensemble": paper_ensemble(paper_counts=study.paper_counts),
    }
    before, after = (study.compute_qualifying_inputs(refitted=flag) for flag in (False, True))
    target, linear = study.qualifying.value, study.train_blender(Ridge()).fitted.predict(after)
    rows = []
    for name, blender in blenders.items():
        result = study.train_blender(blender)
        predictions = result.fitted.predict(after)
        rows.append(
            {
                "blender": name,
                "test": study.compute_rmse(result.predictions),
                "before the refit": study.compute_rmse(result.fitted.predict(before), target),
                "after the refit": study.compute_rmse(predictions, target),
                **study.compute_gain(predictions, linear, target),
            }
        )
    note = (
        "RMSE on the test set, and on the qualifying set before and after the predictors are "
        "refitted with the held-out rows. The gain is over the linear blend, after the refit."
    )
    return ExperimentResult("The qualifying set", note, rows)


def _evaluate_on_subsets(
    study: Study, title: str, blender_class: Callable[..., Blender]
) -> ExperimentResult:
    """Score the running mean of models that are each trained and tuned on one subset."""
    validation_inputs, test_inputs = study.split_inputs()
    max_row_count, model_count = (
        (PAPER_ROW_COUNT, 128) if study.paper_counts else (_MAX_BASE_ROWS, 16)
    )
    rows: list[Row] = []
    for percent in 1, 2, 4, 6:
        size = max(8, min(len(validation_inputs), max_row_count) * percent // 100)
        blender = blender_class(subsets=1, subset_rows=size, from_ridge=False)
        prediction_sum = np.zeros(len(test_inputs), np.float32)
        for count in range(1, model_count + 1):
            seed = derive_seed(study.seed, percent, count)
            subset = create_generator(seed).choice(len(validation_inputs), size, replace=False)
            fitted = blender.train(validation_inputs.take(subset), study.blend_target[subset], seed)
            prediction_sum += fitted.predict(test_inputs.values)
            if count.bit_count() == 1:
                mean = prediction_sum / np.float32(count)
                gain = study.compute_gain(mean, study.train_blender(Ridge()).predictions)
                label = f"{percent}%: {size:,} rows"
                rows.append(
                    {"subset": label, "models": count, "test": study.compute_rmse(mean), **gain}
                )
    return ExperimentResult(
        title, _GAIN_NOTE, rows, Plot("models", "test", "subset", _get_linear_baseline(study))
    )


def _get_linear_baseline(study: Study) -> tuple[str, float]:
    return "linear blend", study.evaluate_blender(Ridge())["test"]


def _get_bag_count(study: Study, paper_count: int) -> int:
    return paper_count if study.paper_counts else paper_count // 4


def _build_network(study: Study, *hidden: int) -> NeuralNet:
    network = NeuralNet(hidden=hidden, from_ridge=False)
    return network.replace(schedule="paper") if study.paper_counts else network


def _build_trees(study: Study, rate: float, leaves: int, subspace: int, splits: Splits) -> Trees:
    """Return the paper's unregularized trees, with leaves scaled by the root of the row count."""
    leaf_scale = (
        1 if study.paper_counts else min(1, math.sqrt(len(study.blend_target) / PAPER_ROW_COUNT))
    )
    return Trees(
        learning_rate=rate,
        leaves=max(2, round(leaves * leaf_scale)),
        subspace=subspace,
        splits=splits,
        depth=None,
        leaf_rows=1,
        penalty=0.0,
        from_ridge=False,
    )
