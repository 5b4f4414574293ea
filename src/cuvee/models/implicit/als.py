"""Implicit-feedback matrix factorization (Hu, Koren and Volinsky). `confidence` has the loss."""

import math
from functools import cached_property
from typing import Annotated, Protocol, Self

import numpy as np
from pydantic import Field

from cuvee import progress
from cuvee.arrays import Doubles, Floats, Ints, rows_of
from cuvee.compute.gram import compute_gram, transform_factors
from cuvee.compute.memory import require_memory
from cuvee.compute.random import create_generator
from cuvee.compute.simd import LANES, allocate_padded, pad_matrix
from cuvee.compute.threads import over, spans
from cuvee.data.metadata import Dataset
from cuvee.data.ratings import Pairs, Ratings
from cuvee.models.base import DatasetDelta, Fitted, Search, TrainingContext
from cuvee.models.epochs import Epochs
from cuvee.models.implicit.base import (
    ImplicitModel,
    replace_users,
    take_weights,
    transpose_weighted,
)
from cuvee.models.implicit.confidence import (
    ConfidenceLoss,
    CountTransform,
    WhitenedFactors,
    compute_balancing_transforms,
)
from cuvee.retrieval.factor_scores import FactorScores, ItemFactorIndex
from cuvee.retrieval.ivf import IVFPartition, train_partition, update_partition
from cuvee.stored import Precision, Shape, Sizes

_FOLD_IN_STEP_COUNT = 10
_UPDATE_STEP_COUNT = 5
_CHUNK_PAIR_COUNT = 4096


class ImplicitFactorization(ImplicitModel):
    """A model whose result is a `FittedImplicitMF`."""

    factors: Annotated[int, Field(ge=1, le=4096), Search(8, 256)] = 64
    """The length of each user's and item's vector."""

    def update(
        self, fitted: Fitted, data: Ratings, change: DatasetDelta, run: TrainingContext
    ) -> Fitted:
        assert isinstance(fitted, FittedImplicitMF)
        return fitted.apply_update(data, change)

    def initialize_factors(
        self, data: Dataset, run: TrainingContext, std: float
    ) -> tuple[Floats, Floats]:
        """Return zero user factors, and normal factors for the items that have interactions."""
        user_count, item_count = data.shape
        require_memory(12 * (user_count + item_count) * self.factors, f"{self!r} on this data")
        generator = create_generator(run.seed, "factors")
        samples = generator.standard_normal((item_count, self.factors), np.float32)
        samples[data.rows.column_counts == 0] = 0
        return allocate_padded(user_count, self.factors), pad_matrix(samples * std)


class AlternatingSolver(Protocol):
    """Holds the interactions and the user factors P, in this process or on a cluster's workers."""

    def solve_users(self, item_factors: Floats, step_count: int) -> None:
        """Take `step_count` CG steps for each row of P."""

    def solve_items(self, item_factors: Floats, step_count: int) -> None:
        """Take `step_count` CG steps for each row of `item_factors`, in place."""

    def compute_user_gram(self) -> Doubles:
        """Return P'P."""

    def transform_users(self, transform: Floats) -> None:
        """Replace P with P @ `transform`."""

    def get_user_factors(self) -> Floats:
        """Return P."""


class ImplicitALS(ImplicitFactorization):
    """Matrix factorization of all cells, with higher confidence in those with an interaction."""

    epochs: Epochs = 10
    """Rounds of solving for the users and then the items."""
    alpha: Annotated[float, Field(ge=0, le=1e6), Search(0.5, 50)] = 4.0
    """The extra confidence in an interaction of strength 1."""
    penalty: Annotated[Annotated[float, Field(gt=0, le=1e9)] | None, Search(1, 300)] = None
    """The ridge penalty. By default it grows with alpha and with the length of histories."""
    counts: CountTransform = "log"
    """How the strength of a pair's events grows with their count. A rating has strength 1."""
    steps: int = Field(default=1, ge=1, le=100)
    """Steps of conjugate gradient for each vector in each epoch."""

    def build_loss(self, data: Dataset, counts: Floats) -> ConfidenceLoss:
        """Return the loss for the shape of `data`. The median of `counts` gets strength 1."""
        base_penalty = 5 + 6 * self.alpha + 0.2 * len(data) / max(len(data.users), 1)
        penalty = self.penalty or base_penalty * min(1, math.sqrt(len(data) + 1) / 300)
        has_counts = data.kind == "events" and len(counts) > 0
        reference_count = max(float(np.median(counts)), 1e-9) if has_counts else 1.0
        return ConfidenceLoss(self.alpha, penalty, self.counts, reference_count)

    def train(self, data: Ratings, run: TrainingContext) -> FittedImplicitMF:
        loss = self.build_loss(data, data.value)
        user_factors, item_factors = self.initialize_factors(data, run, 0.1)
        return self.run_solver(_LocalSolver(data, loss, user_factors), item_factors, loss)

    def run_solver(
        self, solver: AlternatingSolver, item_factors: Floats, loss: ConfidenceLoss
    ) -> FittedImplicitMF:
        """Run all epochs from the initial `item_factors`, which are overwritten."""
        with progress.track_task("ImplicitALS", self.epochs) as advance:
            for _ in range(self.epochs):
                solver.solve_users(item_factors, self.steps)
                solver.solve_items(item_factors, self.steps)
                user_transform, item_transform = compute_balancing_transforms(
                    solver.compute_user_gram(), compute_gram(item_factors)
                )
                solver.transform_users(user_transform.astype(np.float32))
                transform_factors(item_factors, item_transform.astype(np.float32), item_factors)
                advance()
        # Users are solved last, so that their factors match a fold-in of the same history.
        solver.solve_users(item_factors, self.steps + 2)
        return FittedImplicitMF.from_factors(solver.get_user_factors(), item_factors, loss)


class _LocalSolver:
    """The `AlternatingSolver` for data in this process."""

    def __init__(self, data: Ratings, loss: ConfidenceLoss, user_factors: Floats) -> None:
        self._loss, self._user_factors = loss, user_factors
        self._by_user = data.rows, loss.compute_strengths(data)
        self._by_item = transpose_weighted(*self._by_user)

    def solve_users(self, item_factors: Floats, step_count: int) -> None:
        fixed = WhitenedFactors.from_factors(item_factors, self._loss)
        fixed.solve(*self._by_user, self._user_factors, step_count)

    def solve_items(self, item_factors: Floats, step_count: int) -> None:
        fixed = WhitenedFactors.from_factors(self._user_factors, self._loss)
        fixed.solve(*self._by_item, item_factors, step_count)

    def compute_user_gram(self) -> Doubles:
        return compute_gram(self._user_factors)

    def transform_users(self, transform: Floats) -> None:
        transform_factors(self._user_factors, transform, self._user_factors)

    def get_user_factors(self) -> Floats:
        return self._user_factors


class FittedImplicitMF(Fitted, tag="fitted_implicit_mf"):
    """Scores p_u . q_i, on padded matrices. An unknown user or item scores 0."""

    user_factors: Annotated[Floats, Shape("users", "k"), Precision(7)]
    item_factors: Annotated[Floats, Shape("items", "k"), Precision(7)]
    loss: ConfidenceLoss
    partition: Annotated[IVFPartition, Sizes(k="k")] | None = None
    """The approximate index, where it is faster than an exact scan."""

    @classmethod
    def from_factors(cls, user_factors: Floats, item_factors: Floats, loss: ConfidenceLoss) -> Self:
        return cls(user_factors, item_factors, loss, train_partition(item_factors, user_factors))

    def check_invariants(self) -> None:
        if (width := self.user_factors.shape[1]) % LANES:
            raise ValueError(f"user_factors has {width} columns; expected a multiple of {LANES}")
        if not self.loss.penalty > 0:
            raise ValueError(f"loss.penalty must be positive; got {self.loss.penalty}")

    def predict(self, pairs: Pairs) -> Floats:
        scores = np.empty(len(pairs), np.float32)

        def score_chunk(start: int, stop: int) -> None:
            user_factors = rows_of(self.user_factors, pairs.user[start:stop])
            item_factors = rows_of(self.item_factors, pairs.item[start:stop])
            scores[start:stop] = np.einsum("nk,nk->n", user_factors, item_factors)

        over(spans(len(pairs), _CHUNK_PAIR_COUNT), score_chunk)
        return scores

    def score_items(self, users: Ints, items: int, time: int) -> Floats:
        return self.score_query(users, items, time).to_dense()

    def score_query(self, users: Ints, item_count: int, time: int) -> FactorScores:
        return FactorScores(rows_of(self.user_factors, users), self._item_index)

    def for_users(self, data: Ratings) -> FittedImplicitMF:
        user_factors = allocate_padded(len(data.users), self.item_factors.shape[1])
        strengths = self.loss.compute_strengths(data)
        self._whitened.solve(data.rows, strengths, user_factors, _FOLD_IN_STEP_COUNT)
        return replace_users(self, "_item_index", user_factors=user_factors)

    def apply_update(self, data: Ratings, change: DatasetDelta) -> FittedImplicitMF:
        """Return the factors for `data`. Only users and items whose rows changed are solved."""
        user_factors = rows_of(self.user_factors, change.old_user)
        item_factors = rows_of(self.item_factors, change.old_item)
        by_user = data.rows, self.loss.compute_strengths(data)
        # Users come first and last, because a new item's factors follow from those of its users.
        for (rows, strengths), changed, factors, fixed in (
            (by_user, change.changed_users, user_factors, item_factors),
            (transpose_weighted(*by_user), change.changed_items, item_factors, user_factors),
            (by_user, change.changed_users, user_factors, item_factors),
        ):
            (changed_rows, entries), solved = rows.select_rows(changed), factors[changed]
            WhitenedFactors.from_factors(fixed, self.loss).solve(
                changed_rows, take_weights(strengths, entries), solved, _UPDATE_STEP_COUNT
            )
            factors[changed] = solved
        partition = update_partition(
            self.partition, item_factors, user_factors, change.old_item, change.changed_items
        )
        return FittedImplicitMF(user_factors, item_factors, self.loss, partition)

    @cached_property
    def _item_index(self) -> ItemFactorIndex:
        return ItemFactorIndex(self.item_factors, self.partition)

    @cached_property
    def _whitened(self) -> WhitenedFactors:
        return WhitenedFactors.from_factors(self.item_factors, self.loss)
