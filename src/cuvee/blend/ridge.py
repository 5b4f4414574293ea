"""Ridge regression, with its penalty selected by cross-validation."""

from typing import Annotated

import numpy as np
from pydantic import Field

from cuvee.arrays import Doubles, Floats
from cuvee.blend.base import (
    BlendScore,
    FittedBlender,
    Inputs,
    LossFunction,
    SelfValidatingBlender,
    ValidationResult,
    to_input_matrix,
)
from cuvee.blend.least_squares import (
    PENALTIES,
    compute_gram_matrix,
    compute_squared_errors,
    solve_ridge,
)
from cuvee.compute.kernel import kernel
from cuvee.stored import Shape


@kernel
def _predict_linear(
    values: Floats, input_means: Floats, coefficients: Floats, offset: float, out: Floats
) -> None:
    for row in range(len(values)):
        total = offset
        for column in range(len(coefficients)):
            total += np.float64(values[row, column] - input_means[column]) * coefficients[column]
        out[row] = total


class FittedRidge(FittedBlender, tag="fitted_ridge"):
    input_means: Annotated[Floats, Shape("inputs")]
    coefficients: Annotated[Floats, Shape("inputs")]
    offset: float
    score: BlendScore | None = None

    def predict(self, values: Floats) -> Floats:
        out = np.empty(len(values), np.float32)
        _predict_linear(
            to_input_matrix(values, len(self.coefficients)),
            self.input_means,
            self.coefficients,
            self.offset,
            out,
        )
        return out

    @property
    def weights(self) -> Floats:
        return self.coefficients

    @property
    def scores(self) -> tuple[BlendScore, ...]:
        return (self.score,) if self.score else ()

    @property
    def intercept(self) -> float:
        """The intercept for uncentered inputs."""
        return self.offset - float(self.input_means.astype(np.float64) @ self.coefficients)


class Ridge(SelfValidatingBlender):
    """A weighted sum of the inputs, plus an intercept."""

    penalty: float | None = Field(default=None, ge=0)
    """The L2 penalty, per row and on standardized inputs. None selects it by cross-validation."""
    folds: int = Field(default=8, ge=2, le=100)
    """Folds of the cross-validation."""

    def train(self, inputs: Inputs, target: Floats, seed: int) -> FittedRidge:
        return self.fit(inputs, target, seed)[0]

    def train_and_validate(
        self, inputs: Inputs, target: Floats, seed: int, loss: LossFunction | None = None
    ) -> ValidationResult:
        return ValidationResult(*self.fit(inputs, target, seed))

    def fit(self, inputs: Inputs, target: Floats, seed: int) -> tuple[FittedRidge, Floats]:
        """Return the blender and its out-of-fold predictions, from one Gram matrix per fold."""
        input_means = inputs.values.mean(axis=0, dtype=np.float64).astype(np.float32)
        target_mean = float(target.mean(dtype=np.float64))
        penalties = PENALTIES if self.penalty is None else np.array([self.penalty])
        fold_indices = inputs.assign_folds(self.folds, seed)
        fold_rows = [
            np.flatnonzero(fold_indices == index) for index in range(fold_indices.max() + 1)
        ]

        def compute_gram(rows: np.ndarray) -> Doubles:
            return compute_gram_matrix(
                lambda block: inputs.values[rows[block]] - input_means, target[rows] - target_mean
            )

        def build_blender(solution: Doubles, score: BlendScore | None = None) -> FittedRidge:
            coefficients = solution[1:].astype(np.float32)
            return FittedRidge(input_means, coefficients, target_mean + float(solution[0]), score)

        fold_grams = [compute_gram(rows) for rows in fold_rows]
        # A single row has no other fold to train on.
        training_grams = [
            sum(fold_grams[:index] + fold_grams[index + 1 :] or fold_grams)
            for index in range(len(fold_grams))
        ]
        solutions = [solve_ridge(np.asarray(gram), penalties) for gram in training_grams]
        errors = np.sum(
            list(map(compute_squared_errors, fold_grams, solutions, strict=True)), axis=0
        )
        # Below (unexplained fraction of the variance) / rows, noise alone can give collinear inputs
        # large opposite weights, which amplify any difference that the refit makes between them.
        total_gram = np.sum(fold_grams, axis=0)
        is_stable = penalties * len(inputs) * total_gram[-1, -1] >= errors.min()
        best = int(np.where(is_stable, errors, np.inf).argmin())

        holdout_predictions = np.empty(len(inputs), np.float32)
        for rows, solution in zip(fold_rows, solutions, strict=True):
            fold_blender = build_blender(solution[:, best])
            holdout_predictions[rows] = fold_blender.predict(inputs.values[rows])
        holdout_rmse = float(np.sqrt(errors[best] / len(inputs)))
        chosen = f"penalty {penalties[best]:.2g}"
        score = BlendScore(repr(self), f"{len(fold_rows)} folds", chosen, holdout_rmse)
        solution = solve_ridge(total_gram, penalties)[:, best]
        return build_blender(solution, score), holdout_predictions
