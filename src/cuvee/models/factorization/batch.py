"""Biases and matrix factorization by full-batch optimizers: conjugate gradient and L-BFGS."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
lazy from scipy.optimize import minimize

from cuvee.arrays import Doubles, Floats
from cuvee.compute.memory import require_memory
from cuvee.compute.simd import allocate_padded, pad_matrix
from cuvee.compute.threads import limit_threads
from cuvee.data.metadata import Dataset, require_histories
from cuvee.data.ratings import Ratings
from cuvee.models.base import Search, TrainingContext
from cuvee.models.epochs import Epochs
from cuvee.models.factorization.gradient import SquaredError, Weights
from cuvee.models.factorization.regularization import (
    FACTOR_CURVATURE,
    Factorization,
    Penalty,
    RegularizedModel,
    compute_factor_penalties,
)
from cuvee.models.factors import Factors
from cuvee.models.least_squares import Prior

Method = Literal["cg", "lbfgs"]
type LossFunction = Callable[[Weights], tuple[float, Weights]]
"""Returns the unregularized loss and its gradient: a `SquaredError`, or a sum of several."""

_LBFGS_HISTORY_SIZE = 5
"""The number of correction pairs that L-BFGS stores."""


class BatchModel(RegularizedModel):
    """A model that a full-batch optimizer trains, in this process or on a cluster."""

    method: Method

    @abstractmethod
    def minimize_loss(
        self,
        data: Dataset,
        run: TrainingContext,
        penalty: float,
        loss_function: LossFunction | None = None,
    ) -> Factors:
        """Train on `loss_function`, if given; then only the metadata of `data` is read."""

    def _train_with_penalty(self, data: Ratings, run: TrainingContext, penalty: float) -> Factors:
        return self.minimize_loss(data, run, penalty)


class Baseline(BatchModel):
    """The baseline predictor mean + b_u + b_i, fitted by regularized least squares."""

    epochs: Epochs = 30
    """The maximum number of optimizer iterations."""
    penalty: Annotated[Penalty | Literal["search"] | None, Search(0.3, 50)] = 3.0
    """The L2 penalty on each bias; "search" selects it on a validation set."""
    method: Method = "cg"
    """Nonlinear conjugate gradient (Polak-Ribière) or L-BFGS."""

    def _get_default_penalty(self, data: Dataset) -> float:
        return 3.0

    def minimize_loss(
        self,
        data: Dataset,
        run: TrainingContext,
        penalty: float,
        loss_function: LossFunction | None = None,
    ) -> Factors:
        prior = Prior.from_penalties(0, 0.0, penalty + 1e-6)
        initial = (allocate_padded(size, 0) for size in data.shape)
        return _run_optimizer(self, data, run, (prior, prior), loss_function, *initial)


class BatchMF(Factorization, BatchModel):
    """Biased matrix factorization, trained by a full-batch gradient method with line search."""

    epochs: Epochs = 40
    """The maximum number of optimizer iterations."""
    method: Method = "lbfgs"
    """Nonlinear conjugate gradient (Polak-Ribière) or L-BFGS."""

    def _get_default_penalty(self, data: Dataset) -> float:
        return 1.25 * super()._get_default_penalty(data)  # A converged fit overfits more than SGD.

    def minimize_loss(
        self,
        data: Dataset,
        run: TrainingContext,
        penalty: float,
        loss_function: LossFunction | None = None,
    ) -> Factors:
        copy_count, local_row_count = (
            16 + 2 * _LBFGS_HISTORY_SIZE * (self.method == "lbfgs"),
            0 if loss_function else len(data),
        )
        require_memory(
            20 * local_row_count + 8 * copy_count * sum(data.shape) * self.factors, repr(self)
        )
        user_factors = self.initialize_factors(data.rows.counts, run.seed, "user factors")
        item_factors = self.initialize_factors(data.rows.column_counts, run.seed)
        return _run_optimizer(
            self,
            data,
            run,
            self.build_priors(data, penalty),
            loss_function,
            user_factors,
            item_factors,
        )


class Objective:
    """The regularized loss and its gradient over one flat vector, as SciPy's optimizers require.

    Each parameter is scaled by the square root of its expected curvature (diagonal
    preconditioning). Otherwise the most rated item would limit the step size of all.
    """

    def __init__(
        self, data: Dataset, priors: tuple[Prior, Prior], loss_function: LossFunction | None = None
    ) -> None:
        self._loss_function = loss_function or SquaredError(
            require_histories(data), data.mean, data.std
        )
        self._rank = rank = priors[0].rank
        counts = data.rows.counts, data.rows.column_counts
        sides = list(zip(priors, counts, strict=True))
        penalties = [np.full(len(n), prior.bias_penalty) for prior, n in sides]
        penalties += [np.repeat(compute_factor_penalties(prior, n), rank) for prior, n in sides]
        curvatures = [*counts, *(np.repeat(FACTOR_CURVATURE * n, rank) for n in counts)]
        self._split_indices = np.cumsum([len(part) for part in penalties])[:-1]
        self._penalty = np.concatenate(penalties)
        self._scale = np.sqrt(self._penalty + np.concatenate(curvatures))
        self.squared_error = math.nan
        """The sum of squared errors at the last evaluated point."""

    def __call__(self, point: Doubles) -> tuple[float, Doubles]:
        loss, gradient = self._loss_function(self.unpack_weights(point))
        self.squared_error = 2 * loss
        parameters = point / self._scale
        penalty_gradient = self._penalty * parameters
        return loss + penalty_gradient @ parameters / 2, (
            self._flatten_weights(gradient) + penalty_gradient
        ) / self._scale

    def pack_weights(self, weights: Weights) -> Doubles:
        return self._flatten_weights(weights) * self._scale

    def unpack_weights(self, point: Doubles) -> Weights:
        user_bias, item_bias, p, q = np.split(
            (point / self._scale).astype(np.float32), self._split_indices
        )
        p, q = p.reshape(len(user_bias), self._rank), q.reshape(len(item_bias), self._rank)
        return Weights(user_bias.copy(), item_bias.copy(), pad_matrix(p), pad_matrix(q))

    def _flatten_weights(self, weights: Weights) -> Floats:
        vectors = [matrix[:, : self._rank].ravel() for matrix in weights[2:]]
        return np.concatenate([*weights[:2], *vectors])


def _run_optimizer(
    model: BatchModel,
    data: Dataset,
    run: TrainingContext,
    priors: tuple[Prior, Prior],
    loss_function: LossFunction | None,
    user_factors: Floats,
    item_factors: Floats,
) -> Factors:
    objective = Objective(data, priors, loss_function)
    user_bias, item_bias = (np.zeros(size, np.float32) for size in data.shape)
    point = objective.pack_weights(Weights(user_bias, item_bias, user_factors, item_factors))
    options: dict[str, Any] = {"maxiter": model.epochs, "gtol": 1e-3}
    if model.method == "lbfgs":
        options.update(maxcor=_LBFGS_HISTORY_SIZE, maxfun=30 * model.epochs)

    def run_iterations(record_epoch: Callable[[float], bool]) -> None:
        def record_iteration(new_point: Doubles) -> None:
            point[:] = new_point
            if record_epoch(data.std * math.sqrt(objective.squared_error / max(len(data), 1))):
                raise StopIteration

        method = {"cg": "CG", "lbfgs": "L-BFGS-B"}[model.method]
        initial = point.copy()
        with limit_threads():  # Multithreaded BLAS would change the summation order.
            minimize(
                objective,
                initial,
                jac=True,
                method=method,
                callback=record_iteration,
                options=options,
            )

    def get_model() -> Factors:
        return Factors(data.mean, data.std, *objective.unpack_weights(point), *priors)

    return model.monitor_epochs(data, run, run_iterations, get_model)
