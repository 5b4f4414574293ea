"""The RMSE of a model on held-out ratings, alone or in a linear blend."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from cuvee.arrays import Floats, Mask
from cuvee.blend import Inputs, Ridge
from cuvee.compute.jobs import estimate_job_bytes, run_jobs
from cuvee.data.fold import Fold
from cuvee.data.ratings import Ratings
from cuvee.ensemble.fold_training import (
    StageCache,
    compute_residuals,
    derive_depth_seed,
    train_folds,
)
from cuvee.ensemble.folds import get_default_fold_count, get_default_holdout, make_folds
from cuvee.ensemble.graph import ModelGraph
from cuvee.ensemble.recipe import Recipe
from cuvee.errors import CuveeError, DivergedError
from cuvee.metrics.rating import compute_paired_gain, rmse
from cuvee.models.base import Model, TrainingContext
from cuvee.tuning.objective import Comparison, EpochCallback, Objective, TrialResult


class _ResidualFold(NamedTuple):
    """One fold, with the residuals of a chain's earlier stages as its targets."""

    training_set: Ratings
    holdout_set: Ratings
    test_mask: Mask

    def create_context(self, seed: int, depth: int) -> TrainingContext:
        validation_set = self.holdout_set.take(~self.test_mask)
        return TrainingContext(derive_depth_seed(depth, seed), validation_set)


@dataclass(frozen=True)
class RatingObjective(Objective):
    """Uses the folds of `fit`, whose test rows therefore stay unseen."""

    folds: list[_ResidualFold]
    depth: int
    """The position of the tuned stage in its chain, from 1."""
    target: Floats
    test_mask: Mask
    other_predictions: Floats | None
    """The predictions of the blend's other base models."""
    scale: tuple[float, float]
    seed: int

    @classmethod
    def from_ratings(
        cls, data: Ratings, earlier_stages: Sequence[Model], others: Recipe, seed: int
    ) -> Self:
        """Train, once, the stages before the tuned one and the base models of `others`."""
        holdout = others.holdout or get_default_holdout(data)
        folds = make_folds(data, holdout, others.folds or get_default_fold_count(data), seed)
        if not folds:
            raise CuveeError(f"{len(data):,} ratings are too few to hold some out for tuning")
        other_predictions = None
        if others.members:
            graph = ModelGraph.from_members(others.members)
            fold_results = train_folds(graph, folds, seed, StageCache())
            columns = [
                np.concatenate([stages[stage].predictions[0] for stages in fold_results])
                for stage in graph.outputs.values()
            ]
            other_predictions = np.column_stack(columns)
        residual_folds = run_jobs(
            _subtract_stages,
            [(earlier_stages, fold, seed) for fold in folds],
            job_bytes=estimate_job_bytes(len(data)),
        )
        target = np.concatenate([data.value[fold.holdout_mask] for fold in folds])
        test_mask = np.concatenate([fold.test_mask for fold in residual_folds])
        depth = len(earlier_stages) + 1
        return cls(residual_folds, depth, target, test_mask, other_predictions, data.scale, seed)

    @property
    def row_count(self) -> int:
        return len(self.folds[0].training_set)

    def evaluate_model(self, model: Model, epoch_callback: EpochCallback) -> tuple[float, Floats]:
        contexts = [fold.create_context(self.seed, self.depth) for fold in self.folds]
        if self.other_predictions is None:  # A model that is poor alone may still suit a blend.
            contexts[0].epoch_callback = epoch_callback
        predictions = self._predict_holdout_sets(model, contexts)
        if self.other_predictions is not None:
            predictions = self._blend_columns(
                np.column_stack([self.other_predictions, predictions])
            )
        predictions = np.clip(predictions, *self.scale)
        loss = rmse(predictions[~self.test_mask], self.target[~self.test_mask])
        return loss, predictions[self.test_mask]

    def compare_trials(self, initial: TrialResult, best: TrialResult) -> Comparison:
        target = self.target[self.test_mask]
        margin = compute_paired_gain(best.test_values, initial.test_values, target)[1]
        return Comparison(rmse(initial.test_values, target), rmse(best.test_values, target), margin)

    def _predict_holdout_sets(self, model: Model, contexts: list[TrainingContext]) -> Floats:
        """Return the whole chain's predictions."""
        errors = []
        for fold, context in zip(self.folds, contexts, strict=True):
            fitted = model.train(fold.training_set, context)
            errors.append(fitted.predict(fold.holdout_set.to_pairs()) - fold.holdout_set.value)
            # As in `fit`, the first fold selects the hyperparameters that were left open.
            model = model.replace(**contexts[0].settled)
        predictions = self.target + np.concatenate(errors)
        if not np.isfinite(predictions).all():
            raise DivergedError(f"{model!r} predicts values that are not finite")
        return predictions

    def _blend_columns(self, columns: Floats) -> Floats:
        names = tuple(map(str, range(columns.shape[1])))
        inputs = Inputs(columns[~self.test_mask], names, len(names))
        return Ridge().train(inputs, self.target[~self.test_mask], self.seed).predict(columns)


def _subtract_stages(stages: Sequence[Model], fold: Fold, seed: int) -> _ResidualFold:
    assert fold.holdout_set is not None and fold.test_mask is not None
    result = _ResidualFold(fold.get_training_set(), fold.holdout_set, fold.test_mask)
    for depth, model in enumerate(stages, 1):
        training_set, holdout_set, test_mask = result
        fitted = model.train(training_set, result.create_context(seed, depth))
        residuals = holdout_set.value - fitted.predict(holdout_set.to_pairs())
        result = _ResidualFold(
            compute_residuals(fitted, training_set),
            holdout_set.replace_values(residuals),
            test_mask,
        )
    return result
