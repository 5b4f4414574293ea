"""User KNN whose user × user weights are learned as the product of two low-rank matrices."""

from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import Field

from cuvee.arrays import Floats, Ints, Longs, rows_of
from cuvee.compute.kernel import kernel
from cuvee.compute.memory import require_memory
from cuvee.compute.random import create_generator
from cuvee.compute.simd import LANES, add_scaled, allocate_padded, dot, get_padded_width, pad_matrix
from cuvee.compute.threads import over, spans, split_rows_by_nnz
from cuvee.data.csr import CSRPattern
from cuvee.data.ratings import Pairs, Ratings
from cuvee.models.base import DatasetDelta, Fitted, Search, TrainingContext
from cuvee.models.effects.model import FittedGlobalEffects, GlobalEffects
from cuvee.models.epochs import Epochs, Iterative
from cuvee.models.least_squares import FREEZING_PENALTY, Prior, solve_rows
from cuvee.stored import Precision, Shape, Sizes

_INITIAL_WEIGHT_STD = 0.02


class FactoredUserKNN(Iterative):
    """Neighbour v has the weight a_u . b_v for user u, so no user × user matrix is formed."""

    factors: Annotated[int, Field(ge=1, le=1024), Search(4, 128)] = 24
    """The length of the query factors a_u and of the neighbour factors b_v."""
    epochs: Epochs = 40
    """The number of full-batch Adam steps; with `stop`, the maximum."""
    learning_rate: Annotated[float, Field(gt=0), Search(0.005, 0.1)] = 0.05
    """The initial step size, which decays linearly to zero."""
    penalty: Annotated[float, Field(gt=0), Search(2, 200)] = 16
    """The weight of |a_u|^2 + |b_u|^2, relative to the sum of squared standardised errors."""
    verdict_penalty: Annotated[float, Field(ge=0), Search(0.003, 0.3)] = 0.015
    """The weight per rating of |s_i|^2, where the item aggregate s_i sums b_v over i's raters."""

    def train(self, data: Ratings, run: TrainingContext) -> FittedFactoredUserKNN:
        user_count, item_count = data.shape
        factor_bytes = get_padded_width(self.factors) * (64 * user_count + 12 * item_count)
        require_memory(factor_bytes + 32 * len(data), "FactoredUserKNN")
        baseline = GlobalEffects(effects=2).train(data, run)
        objective = NeighbourObjective(data, baseline)
        rng = create_generator(run.seed, "weights")
        noise = rng.standard_normal((2 * user_count, self.factors), np.float32)
        has_ratings = np.tile(data.rows.counts > 0, 2)[:, None]
        weights = pad_matrix(_INITIAL_WEIGHT_STD * noise * has_ratings)
        query_factors, neighbour_factors = weights[:user_count], weights[user_count:]
        first_moment, second_moment = np.zeros_like(weights), np.zeros_like(weights)
        prior = Prior.from_penalties(self.factors, self.penalty, FREEZING_PENALTY)

        def train_epoch(epoch: int) -> float:
            squared_error, direction = objective.compute_negative_gradient(
                query_factors, neighbour_factors, self.verdict_penalty
            )
            direction -= self.penalty * weights
            # Adam, with beta1 = 0.7 and beta2 = 0.95.
            first_moment[:] += 0.3 * (direction - first_moment)
            second_moment[:] += 0.05 * (direction**2 - second_moment)
            rate = self.learning_rate * (1 - epoch / self.epochs)
            rate *= (1 - 0.95 ** (epoch + 1)) ** 0.5 / (1 - 0.7 ** (epoch + 1))
            weights[:] += rate * first_moment / (np.sqrt(second_moment) + 1e-2 * self.penalty)
            return data.std * np.sqrt(squared_error / max(len(data), 1))

        def build_model() -> FittedFactoredUserKNN:
            aggregates = objective.compute_item_aggregates(neighbour_factors)
            return FittedFactoredUserKNN(
                baseline, query_factors, neighbour_factors, aggregates, prior
            )

        return self.run_epochs(data, run, train_epoch, build_model)

    def update(
        self, fitted: Fitted, data: Ratings, change: DatasetDelta, run: TrainingContext
    ) -> FittedFactoredUserKNN:
        """Fold in the new users' query factors. Their neighbour factors stay zero until a fit."""
        assert isinstance(fitted, FittedFactoredUserKNN)
        baseline = GlobalEffects(effects=2).train(data, run)
        query_factors = pad_matrix(rows_of(fitted.query_factors, change.old_user))
        neighbour_factors = pad_matrix(rows_of(fitted.neighbour_factors, change.old_user))
        objective = NeighbourObjective(data, baseline)
        aggregates = objective.compute_item_aggregates(neighbour_factors)
        new_users = np.flatnonzero(change.old_user < 0).astype(np.int32)
        rows, positions = data.rows.select_rows(new_users)
        target = objective.residual[positions]
        _, query_factors[new_users] = solve_rows(rows, target, aggregates, fitted.prior)
        return FittedFactoredUserKNN(
            baseline, query_factors, neighbour_factors, aggregates, fitted.prior
        )


class NeighbourObjective:
    """The squared error of predicting the baseline's standardised residuals."""

    def __init__(self, data: Ratings, baseline: FittedGlobalEffects) -> None:
        self.rows, self.residual = data.rows, baseline.compute_standardised_residuals(data)
        sqrt_counts = np.sqrt(data.rows.column_counts).astype(np.float32)
        self.scaled_residual: Floats = self.residual / sqrt_counts[data.item]
        """Each residual divided by the square root of its item's rating count."""

    def compute_item_aggregates(self, neighbour_factors: Floats) -> Floats:
        """Return s_i for each item: the sum over its raters v of scaled_residual * b_v."""
        raters, order = self.rows.transpose
        return _multiply_sparse_dense(raters, self.scaled_residual[order], neighbour_factors)

    def compute_negative_gradient(
        self, query_factors: Floats, neighbour_factors: Floats, aggregate_penalty: float
    ) -> tuple[float, Floats]:
        """Return the sum of squared errors, and -1/2 times the gradient of the penalised sum.

        The gradient has the rows of `query_factors` followed by those of `neighbour_factors`.
        """
        rows, (raters, order) = self.rows, self.rows.transpose
        aggregates = self.compute_item_aggregates(neighbour_factors)
        # A rating is excluded from the aggregate that predicts it.
        error = self.residual + self.compute_self_contribution(query_factors, neighbour_factors)
        pairs = rows.row_index, rows.indices
        over(spans(len(rows)), _add_dot_products, *pairs, query_factors, aggregates, -1.0, error)
        self_sums = np.bincount(rows.row_index, error * self.scaled_residual, rows.row_count)
        self_term = self_sums.astype(np.float32)[:, None]
        query_step = _multiply_sparse_dense(rows, error, aggregates) - self_term * neighbour_factors
        item_step = _multiply_sparse_dense(raters, error[order], query_factors)
        item_step -= (aggregate_penalty * raters.counts).astype(np.float32)[:, None] * aggregates
        neighbour_step = _multiply_sparse_dense(rows, self.scaled_residual, item_step)
        neighbour_step -= self_term * query_factors
        squared_error = float(np.square(error).sum(dtype=np.float64))
        return squared_error, np.concatenate([query_step, neighbour_step])

    def compute_self_contribution(self, query_factors: Floats, neighbour_factors: Floats) -> Floats:
        """Return the term that each rating adds to its own prediction."""
        self_weights = (query_factors * neighbour_factors).sum(axis=1)
        return np.repeat(self_weights, self.rows.counts) * self.scaled_residual


class FittedFactoredUserKNN(Fitted, tag="fitted_factored_user_knn"):
    """baseline + std * query_factors[user] . item_aggregates[item]"""

    baseline: FittedGlobalEffects
    query_factors: Annotated[Floats, Shape("users", "k"), Precision(8)]
    neighbour_factors: Annotated[Floats, Shape("users", "k"), Precision(8)]
    item_aggregates: Annotated[Floats, Shape("items", "k"), Precision(8)]
    prior: Annotated[Prior, Sizes(k="k", others="items")]

    def check_invariants(self) -> None:
        if (width := self.query_factors.shape[1]) % LANES:
            raise ValueError(f"query_factors has {width} columns, expected a multiple of {LANES}")

    def predict(self, pairs: Pairs) -> Floats:
        out = self.baseline.predict(pairs)
        weights = self.query_factors, self.item_aggregates, self.baseline.std
        over(spans(len(pairs)), _add_dot_products, pairs.user, pairs.item, *weights, out)
        return out

    def predict_training(self, data: Ratings) -> Floats:
        objective = NeighbourObjective(data, self.baseline)
        self_term = objective.compute_self_contribution(self.query_factors, self.neighbour_factors)
        return self.predict(data.to_pairs()) - self.baseline.std * self_term

    def for_users(self, data: Ratings) -> FittedFactoredUserKNN:
        baseline = self.baseline.for_users(data)
        target = baseline.compute_standardised_residuals(data)
        _, factors = solve_rows(data.rows, target, self.item_aggregates, self.prior)
        return replace(
            self, baseline=baseline, query_factors=factors, neighbour_factors=np.zeros_like(factors)
        )


def _multiply_sparse_dense(rows: CSRPattern, values: Floats, matrix: Floats) -> Floats:
    """Return `rows.to_scipy(values) @ matrix`, computed on all threads."""
    out = allocate_padded(rows.row_count, matrix.shape[1])
    arguments = rows.offsets, rows.indices, values, matrix, out
    over(split_rows_by_nnz(rows.offsets), _accumulate_rows, *arguments)
    return out


@kernel
def _accumulate_rows(
    start: int,
    stop: int,
    offsets: Longs,
    indices: Ints,
    values: Floats,
    matrix: Floats,
    out: Floats,
) -> None:
    for row in range(start, stop):
        for n in range(offsets[row], offsets[row + 1]):
            add_scaled(out, row, values[n], matrix, indices[n])


@kernel
def _add_dot_products(
    start: int,
    stop: int,
    user: Ints,
    item: Ints,
    query_factors: Floats,
    item_aggregates: Floats,
    scale: float,
    out: Floats,
) -> None:
    for n in range(start, stop):
        if user[n] >= 0 and item[n] >= 0:
            out[n] += scale * dot(query_factors, user[n], item_aggregates, item[n])
