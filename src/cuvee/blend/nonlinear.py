"""The base of nonlinear blenders: residual learning on ridge regression, and self-validation."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated, ClassVar, Literal

import numpy as np

from cuvee.arrays import Floats
from cuvee.blend.base import (
    Candidate,
    FittedBlender,
    Inputs,
    LossFunction,
    SelfValidatingBlender,
    ValidationResult,
)
from cuvee.blend.ridge import FittedRidge, Ridge
from cuvee.blend.validation import CrossValidated, train_to_candidate
from cuvee.stored import Sizes

_TWO_FOLD_MIN_ROWS = 2_000_000
"""From this many rows on, two folds are about as accurate as four, at a third of the cost."""


class CorrectedRidge(FittedBlender, tag="corrected_ridge"):
    """Ridge regression plus a second blender that was trained on its residuals."""

    linear: Annotated[FittedRidge, Sizes(inputs="inputs")]
    base_model_count: int
    correction: FittedBlender

    def check_invariants(self) -> None:
        if not 0 <= self.base_model_count <= len(self.linear.coefficients):
            raise ValueError("CorrectedRidge.base_model_count exceeds the number of inputs")

    def predict(self, values: Floats) -> Floats:
        ridge_predictions = self.linear.predict(values)
        centered = _center_on_ridge(ridge_predictions, values, self.base_model_count)
        return ridge_predictions + self.correction.predict(centered)

    @property
    def weights(self) -> Floats:
        return self.linear.weights


def _center_on_ridge(ridge_predictions: Floats, values: Floats, base_model_count: int) -> Floats:
    """Return the columns [ridge prediction, base predictions − that, meta-features].

    Base predictions are nearly equal, so trees and distances can use only their differences.
    """
    table = np.empty((len(values), values.shape[1] + 1), np.float32)
    table[:, 0], table[:, 1:] = ridge_predictions, values
    table[:, 1 : base_model_count + 1] -= ridge_predictions[:, None]
    return table


def _build_corrected_ridge(
    linear: FittedRidge, base_model_count: int, build: Callable[[], FittedBlender]
) -> CorrectedRidge:
    return CorrectedRidge(linear, base_model_count, build())


class NonlinearBlender(SelfValidatingBlender):
    """Unless it is wrapped, cross-validation selects the hyperparameters that are left unset."""

    final: ClassVar[Literal["mean", "retraining"]] = "mean"

    from_ridge: bool = True
    """Train on the residuals of ridge regression, from each base model's difference to it."""

    @property
    def has_fixed_hyperparameters(self) -> bool:
        """Whether there is a single candidate."""
        raise NotImplementedError

    def generate_candidates(
        self, inputs: Inputs, target: Floats, holdout_values: Floats, seed: int
    ) -> Iterator[Candidate]:
        """Like `candidates`, on the inputs and target that `from_ridge` has transformed."""
        raise NotImplementedError

    def candidates(
        self, inputs: Inputs, target: Floats, holdout_values: Floats, seed: int
    ) -> Iterator[Candidate]:
        if not self.from_ridge:
            yield from self.generate_candidates(inputs, target, holdout_values, seed)
            return
        linear, base_model_count = Ridge(folds=4).train(inputs, target, seed), inputs.members
        ridge_predictions = linear.predict(inputs.values)
        holdout_baseline = linear.predict(holdout_values)
        inputs = replace(
            inputs,
            values=_center_on_ridge(ridge_predictions, inputs.values, base_model_count),
            names=("ridge blend", *inputs.names),
            members=base_model_count + 1,
        )
        holdout_values = _center_on_ridge(holdout_baseline, holdout_values, base_model_count)
        residuals = target - ridge_predictions
        for candidate in self.generate_candidates(inputs, residuals, holdout_values, seed):
            build = partial(_build_corrected_ridge, linear, base_model_count, candidate.build)
            predictions = holdout_baseline + candidate.holdout_predictions
            yield Candidate(candidate.label, predictions, build)

    def train_and_validate(
        self, inputs: Inputs, target: Floats, seed: int, loss: LossFunction | None = None
    ) -> ValidationResult:
        fold_count = 2 if len(inputs) >= _TWO_FOLD_MIN_ROWS else 4
        cross_validated = CrossValidated(self, folds=fold_count, final=self.final)
        return cross_validated.train_and_validate(inputs, target, seed, loss)

    def train(self, inputs: Inputs, target: Floats, seed: int) -> FittedBlender:
        if self.has_fixed_hyperparameters:
            return train_to_candidate(self, inputs, target, seed, 0)
        return super().train(inputs, target, seed)
