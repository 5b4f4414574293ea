"""The greedy ensemble of blenders."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
from pydantic import Field, InstanceOf

from cuvee.arrays import Doubles, Floats
from cuvee.blend.base import (
    Blender,
    BlendScore,
    Inputs,
    LossFunction,
    SelfValidatingBlender,
    ValidationResult,
)
from cuvee.blend.least_squares import compute_gram_matrix, compute_squared_errors, solve_ridge
from cuvee.blend.mixture import BlendMixture
from cuvee.blend.network import NeuralNet
from cuvee.blend.products import FeatureWeighted, Polynomial
from cuvee.blend.ridge import Ridge
from cuvee.blend.trees import Trees
from cuvee.blend.validation import Bagged, validate_blender
from cuvee.compute.random import derive_seed
from cuvee.metrics.rating import rmse

_FOLD_COUNT = 8


class Stack(SelfValidatingBlender):
    """Blenders trained in sequence, and combined by regression on their out-of-fold predictions.

    Each is stopped early where its linear combination with the preceding ones is best.
    """

    blenders: tuple[InstanceOf[Blender], ...] = Field(
        default_factory=lambda: (Ridge(), FeatureWeighted(), NeuralNet(), Trees()), min_length=1
    )
    """In training order. Wrap one in `Bagged` or `CrossValidated` to set its validation."""
    combination: Literal["anchored", "free"] = "anchored"
    """"anchored": weights that sum to 1, non-negative except the first. "free": unconstrained.

    Free weights, with an intercept as in the paper, can invert a blender's overfitting with a
    negative weight, which then looks like a gain.
    """

    def __init__(self, blenders: Sequence[Blender] | None = None, **settings: Any) -> None:
        super().__init__(**settings, **({} if blenders is None else {"blenders": blenders}))

    @property
    def required_meta_features(self) -> tuple[str, ...]:
        names = (name for blender in self.blenders for name in blender.required_meta_features)
        return tuple(dict.fromkeys(names))

    def train_and_validate(
        self, inputs: Inputs, target: Floats, seed: int, loss: LossFunction | None = None
    ) -> ValidationResult:
        components, scores = [], []
        estimates: list[Floats] = []
        for blender_index, blender in enumerate(self.blenders):
            combined_loss = partial(self._compute_combined_rmse, tuple(estimates), target)
            blender_seed = derive_seed(seed, blender_index) if blender_index else seed
            component, estimate = validate_blender(
                blender, inputs, target, blender_seed, combined_loss
            )
            components.append(component)
            estimates.append(estimate)
            scores.append(replace(component.scores[-1], stack_rmse=combined_loss(estimate)))

        # The combination is fitted too, so the stack's own estimate cross-validates it.
        table, fold_indices = np.column_stack(estimates), inputs.assign_folds(_FOLD_COUNT, seed)
        gram = _compute_difference_gram(table, target)
        fold_count, predictions = fold_indices.max() + 1, np.empty(len(inputs), np.float32)
        for fold_mask in (fold_indices == index for index in range(fold_count)):
            fold_gram = _compute_difference_gram(table[fold_mask], target[fold_mask])
            offset, weights = self._compute_weights(gram - fold_gram)
            predictions[fold_mask] = offset + np.einsum("rb,b->r", table[fold_mask], weights)

        offset, weights = self._compute_weights(gram)
        scores = [
            replace(score, weight=float(weight))
            for score, weight in zip(scores, weights, strict=True)
        ]
        used_indices = np.flatnonzero(weights) if weights.any() else np.arange(1)
        chosen = f"{len(used_indices)} of {len(components)} blenders"
        scores.append(BlendScore("Stack", f"{fold_count} folds", chosen, rmse(predictions, target)))
        mixture = BlendMixture(
            tuple(components[index] for index in used_indices),
            weights[used_indices].astype(np.float32),
            offset,
            tuple(scores),
        )
        return ValidationResult(mixture, predictions)

    def _compute_combined_rmse(
        self, earlier: Sequence[Floats], target: Floats, estimate: Floats
    ) -> float:
        """Return the RMSE of the best combination of `earlier` and `estimate`."""
        gram = _compute_difference_gram(np.column_stack([*earlier, estimate]), target)
        error = compute_squared_errors(gram, self._solve_regression(gram)[:, None])[0]
        return float(np.sqrt(error / len(target)))

    def _solve_regression(self, gram: Doubles) -> Doubles:
        """Return [intercept, coefficients] for the columns of `_compute_difference_gram`."""
        if self.combination == "free":
            return solve_ridge(gram, np.zeros(1))[:, 0]
        solution, active = np.zeros(len(gram) - 1), list(range(2, len(gram) - 1))
        while active:
            weights = np.linalg.lstsq(gram[np.ix_(active, active)], gram[active, -1], 1e-10)[0]
            if weights.min() >= 0:
                solution[active] = weights
                break
            del active[weights.argmin()]
        return solution

    def _compute_weights(self, gram: Doubles) -> tuple[float, Doubles]:
        """Return the intercept, and the weight of each estimate."""
        offset, first, *later = self._solve_regression(gram)
        return float(offset), np.array([1 + first - sum(later), *later])


def _compute_difference_gram(estimates: Floats, target: Floats) -> Doubles:
    """Return the Gram matrix of the first estimate, the others' differences, and its residual."""
    columns = estimates - estimates[:, :1]
    columns[:, 0] = estimates[:, 0]
    return compute_gram_matrix(columns.__getitem__, target - estimates[:, 0])


def paper_ensemble(*, paper_counts: bool = False) -> Stack:
    """Return the stack of the blending paper's Table 7, with validated bag, epoch and tree counts.

    With `paper_counts`, it trains as in the paper: 128 bags, plain SGD, the paper's epochs and
    penalties, free weights, and no residual learning on ridge regression.
    """

    def build_bagged(blender: Blender, **paper_settings: Any) -> Bagged:
        if paper_counts:
            return Bagged(blender.replace(from_ridge=False, **paper_settings), bags=128)
        return Bagged(blender)

    unregularized = {"depth": None, "leaf_rows": 1, "penalty": 0.0}
    random_trees = Trees(leaves=50, subspace=20, learning_rate=0.1, splits="random", depth=8)
    narrow_trees = Trees(leaves=300, subspace=2, learning_rate=0.02, splits="best", depth=10)
    return Stack(
        [
            build_bagged(NeuralNet(hidden=(100,)), schedule="paper", epochs=870),
            build_bagged(random_trees, trees=226, **unregularized),
            build_bagged(narrow_trees, trees=267, **unregularized),
            build_bagged(Polynomial(order=2), penalty=2.4e-6),
            build_bagged(Polynomial(order=3, cross_terms=False), penalty=0.054),
            build_bagged(NeuralNet(hidden=(100,), swing=1), schedule="paper", epochs=998),
            build_bagged(NeuralNet(hidden=(50, 30), swing=1), schedule="paper", epochs=952),
        ],
        combination="free" if paper_counts else "anchored",
    )
