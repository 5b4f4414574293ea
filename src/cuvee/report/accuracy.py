"""Statistics of the base models and the blend on the test set of a rating fit."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from cuvee.arrays import Doubles, Ints, Mask
from cuvee.blend import Inputs, Ridge
from cuvee.metrics.rating import compute_paired_gain, rmse
from cuvee.prediction.results import GLOBAL_MEAN, ModelResult, RatingEvaluation

MAX_DETAILED_MODELS = 24
"""Only this many of the best base models get a curve, an ablation and correlations."""

_MIN_ABLATION_ROWS = 100
_RATING_COUNT_BIN_COUNT = 5


@dataclass(frozen=True)
class Estimate:
    """A metric of one model, with its uncertainty."""

    result: ModelResult
    value: float
    margin: float
    """The half-width of a paired 95% confidence interval."""

    @property
    def name(self) -> str:
        return self.result.name

    @property
    def role(self) -> str:
        """The CSS class of its table row."""
        return "blend" if self.result.weight is None else "base-model"

    @property
    def lower(self) -> float:
        return self.value - self.margin

    @property
    def upper(self) -> float:
        return self.value + self.margin


def select_best_models(evaluation: RatingEvaluation) -> list[ModelResult]:
    """Return up to `MAX_DETAILED_MODELS` base models, by ascending RMSE."""
    results, targets = evaluation.base_model_results, evaluation.targets
    ranked = sorted(results, key=lambda result: rmse(result.predictions, targets))
    return ranked[:MAX_DETAILED_MODELS]


def rank_by_rmse(evaluation: RatingEvaluation) -> list[Estimate]:
    """Return each base model's and blend's RMSE, ascending.

    The margins are those of the difference from the best base model.
    """
    best_predictions, targets = select_best_models(evaluation)[0].predictions, evaluation.targets
    estimates = [
        Estimate(
            result,
            rmse(result.predictions, targets),
            compute_paired_gain(result.predictions, best_predictions, targets)[1],
        )
        for result in evaluation.results
        if result.weight is not None or result.name != GLOBAL_MEAN
    ]
    return sorted(estimates, key=lambda estimate: estimate.value)


def compute_ablations(evaluation: RatingEvaluation) -> list[Estimate]:
    """Return the increase in RMSE without each base model, descending.

    The RMSE is that of ridge blends which are cross-validated on the test set.
    """
    base_results, targets = evaluation.base_model_results, evaluation.targets
    if len(base_results) < 2 or len(targets) < _MIN_ABLATION_ROWS:
        return []

    def predict_out_of_fold(results: list[ModelResult]) -> np.ndarray:
        predictions = np.column_stack([result.predictions for result in results])
        inputs = Inputs(predictions, tuple(result.name for result in results), len(results))
        return Ridge().fit(inputs, targets, seed=0)[1]

    full_blend, estimates = predict_out_of_fold(base_results), []
    for removed in select_best_models(evaluation):
        reduced_blend = predict_out_of_fold([kept for kept in base_results if kept is not removed])
        estimates.append(
            Estimate(removed, *compute_paired_gain(full_blend, reduced_blend, targets))
        )
    return sorted(estimates, key=lambda estimate: -estimate.value)


def compute_error_correlations(evaluation: RatingEvaluation) -> Doubles:
    """Return the Pearson correlations among `select_best_models`; 0 for constant errors."""
    predictions = np.array([result.predictions for result in select_best_models(evaluation)])
    errors = (predictions - evaluation.targets).astype(np.float64)
    errors -= errors.mean(axis=1, keepdims=True)
    norms = np.linalg.norm(errors, axis=1, keepdims=True)
    errors /= np.where(norms > 0, norms, 1)
    return errors @ errors.T


def bin_rating_counts(rating_counts: Ints) -> dict[str, Mask]:
    """Return the row mask of each quantile bin of `rating_counts`, by axis label."""
    quantiles = np.arange(_RATING_COUNT_BIN_COUNT) / _RATING_COUNT_BIN_COUNT
    starts = np.unique(np.quantile(rating_counts, quantiles, method="lower")).tolist()
    masks = {}
    for start, stop in pairwise(starts):
        label = str(start) if stop == start + 1 else f"{start}–{stop - 1}"
        masks[label] = (start <= rating_counts) & (rating_counts < stop)
    return masks | {f"{starts[-1]}+": rating_counts >= starts[-1]}
