"""SVD with adaptive user factors: the user's bias and factors are refitted for each query.

The refit is a weighted ridge regression on the SVD's residuals of the user's ratings. A rating's
weight grows with its similarity to the query, in item factors and in time. Only the top-weighted
ratings are used, and the dual form is solved, so the cost is linear in the number of factors.
"""

from dataclasses import replace
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from cuvee.arrays import Floats, Ints, Longs
from cuvee.compute.kernel import kernel
from cuvee.compute.simd import LANES, dot, pad_matrix
from cuvee.compute.solve import (
    allocate_system_batch,
    back_substitute,
    factorize_cholesky,
    get_system_width,
    store_system,
)
from cuvee.compute.threads import over, spans
from cuvee.compute.topk import clear_heap, push_heap
from cuvee.data.csr import CSRPattern
from cuvee.data.ratings import DAY, Pairs, Ratings
from cuvee.models.base import DatasetDelta, Fitted, Search, TrainingContext
from cuvee.models.factorization.extended import get_base_fields
from cuvee.models.factorization.sgd import SGDFactorization, SGDTrainer
from cuvee.models.factors import Factors
from cuvee.stored import Shape, Sizes

_MAX_NEIGHBOURS = 512


class AUF(SGDFactorization):
    """SVD whose user factors adapt to the item and the time of each query."""

    neighbours: Annotated[int, Field(ge=1, le=_MAX_NEIGHBOURS), Search(8, 64)] = 16
    """The number of the user's ratings that the refit uses."""
    stiffness: Annotated[float, Field(ge=1e-3, le=1e9), Search(1, 100)] = 6.0
    """The L2 penalty on the change to the user's bias and factors."""
    recency: Annotated[float, Field(ge=0, le=1), Search(0, 1, log=False)] = 0.8
    """The fraction of a rating's weight that decays with its distance in time."""

    def _train_with_penalty(self, data: Ratings, run: TrainingContext, penalty: float) -> Factors:
        trainer = SGDTrainer(self, data, run, penalty)
        base_model = self.run_epochs(data, run, trainer.train_epoch, trainer.get_model)
        hyperparameters = self.neighbours, self.stiffness, self.recency
        return AdaptiveFactors.from_factors(base_model, data, *hyperparameters)


class AdaptiveFactors(Factors, tag="adaptive_factors"):
    """A fitted SVD, with the training residuals that each query's refit uses."""

    neighbours: int
    stiffness: float
    recency: float
    rows: Annotated[CSRPattern, Sizes(rows="users", column_count="items", entries="rated")]
    residuals: Annotated[Floats, Shape("rated")]
    """The SVD's residual for each training rating."""
    time: Annotated[Ints, Shape("rated")] | None
    unit_item_factors: Annotated[Floats, Shape("items", "k")]
    """The item factors, normalized to unit length."""

    @classmethod
    def from_factors(
        cls, base_model: Factors, data: Ratings, neighbours: int, stiffness: float, recency: float
    ) -> Self:
        residuals = data.value - base_model.predict(data.to_pairs())
        norms = np.linalg.norm(base_model.item_factors, axis=1, keepdims=True)
        unit_factors = pad_matrix(base_model.item_factors / np.maximum(norms, 1e-20))
        return cls(
            **get_base_fields(base_model),
            neighbours=neighbours,
            stiffness=stiffness,
            recency=recency,
            rows=data.rows,
            residuals=residuals,
            time=data.time,
            unit_item_factors=unit_factors,
        )

    def check_invariants(self) -> None:
        super().check_invariants()
        if not 1 <= self.neighbours <= _MAX_NEIGHBOURS:
            raise ValueError(f"neighbours is {self.neighbours}, outside [1, {_MAX_NEIGHBOURS}]")

    def predict(self, pairs: Pairs) -> Floats:
        """Predict `pairs`. The queried item is never a neighbour, so training rows do not leak."""
        out, no_times = super().predict(pairs), np.empty(0, np.int32)
        times = (
            (no_times,) * 2 if self.time is None or pairs.time is None else (self.time, pairs.time)
        )
        history = self.rows.offsets, self.rows.indices, self.residuals
        hyperparameters = self.neighbours, self.stiffness, self.recency
        items = self.item_factors, self.unit_item_factors
        query = pairs.user, pairs.item
        over(
            spans(len(pairs), 1 << 10),
            _add_local_corrections,
            *query,
            *times,
            *history,
            *items,
            *hyperparameters,
            out,
        )
        return out

    def score_items(self, users: Ints, items: int, time: int) -> Floats:
        return Fitted.score_items(self, users, items, time)

    def for_users(self, data: Ratings) -> Self:
        base_model = Factors(**get_base_fields(self)).for_users(data)
        residuals = data.value - base_model.predict(data.to_pairs())
        return replace(
            self, **get_base_fields(base_model), rows=data.rows, residuals=residuals, time=data.time
        )

    def apply_update(self, data: Ratings, change: DatasetDelta) -> Self:
        base_model = Factors(**get_base_fields(self)).apply_update(data, change)
        return self.from_factors(base_model, data, self.neighbours, self.stiffness, self.recency)


@kernel
def _add_local_corrections(
    start: int,
    stop: int,
    user: Ints,
    item: Ints,
    rated_time: Ints,
    query_time: Ints,
    offsets: Longs,
    rated_item: Ints,
    residuals: Floats,
    q: Floats,
    unit_factors: Floats,
    neighbours: int,
    stiffness: float,
    recency: float,
    out: Floats,
) -> None:
    """Add the refit's correction to each prediction in `out[start:stop]`."""
    size, width = neighbours, get_system_width(neighbours)
    system, systems = np.zeros((width, width), np.float32), allocate_system_batch(size)
    duals, query_kernel = np.zeros((size, LANES), np.float32), np.zeros((size, LANES), np.float32)
    weights, neighbour_rows = np.empty(size, np.float32), np.empty(size, np.int32)
    recency_weight = np.float32(recency if len(rated_time) else 0)
    for first in range(start, stop, LANES):
        lanes = range(min(LANES, stop - first))
        for lane in lanes:
            u, i = user[first + lane], item[first + lane]
            clear_heap(weights, neighbour_rows)
            for row in range(offsets[u], offsets[u + 1] if u >= 0 and i >= 0 else 0):
                cosine = dot(unit_factors, i, unit_factors, rated_item[row])
                weight = np.float32(0.5) + np.float32(0.5) * cosine
                weight *= weight
                weight *= weight
                if recency_weight > 0:
                    days = np.float32(
                        abs(np.int64(query_time[first + lane]) - rated_time[row]) / DAY
                    )
                    weight *= (
                        np.float32(1) - recency_weight + recency_weight / (np.float32(1) + days)
                    )
                if rated_item[row] != i and weight > 1e-6:
                    push_heap(weights, neighbour_rows, float(weight), row)
            system[:] = 0
            for a in range(size):
                system[a, a] = 1  # An empty heap slot gets the solution zero.
                if neighbour_rows[a] >= 0:
                    j = rated_item[neighbour_rows[a]]
                    for b in range(a, size):
                        if neighbour_rows[b] >= 0:  # The 1 is the bias's constant feature.
                            system[a, b] = 1 + dot(q, j, q, rated_item[neighbour_rows[b]])
                    system[a, a] += stiffness / weights[a]
                    system[a, size], query_kernel[a, lane] = (
                        residuals[neighbour_rows[a]],
                        1 + dot(q, i, q, j),
                    )
            store_system(systems, lane, system, size)
        factorize_cholesky(systems, size)
        back_substitute(systems, size, duals)
        for lane in lanes:
            for a in range(size):
                out[first + lane] += duals[a, lane] * query_kernel[a, lane]
