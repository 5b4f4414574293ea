"""ImplicitALS on partitions.

Each partition solves its own users. For the items, the client takes the conjugate-gradient steps
and the partitions sum each step's matrix-vector product, so no item's k × k matrix is transferred.
"""

from itertools import repeat

import numpy as np

from cuvee.arrays import Doubles, Floats
from cuvee.cluster.connection import Future
from cuvee.cluster.partitions import Partitions
from cuvee.compute.simd import allocate_padded
from cuvee.data.csr import CSRPattern
from cuvee.data.ratings import Ratings
from cuvee.models.base import TrainingContext
from cuvee.models.implicit.als import FittedImplicitMF, ImplicitALS
from cuvee.models.implicit.base import transpose_weighted
from cuvee.models.implicit.confidence import ConfidenceLoss, WhitenedFactors, compute_gram

type _WeightedPattern = tuple[CSRPattern, Floats]


def train_implicit(model: ImplicitALS, data: Partitions, run: TrainingContext) -> FittedImplicitMF:
    """Train the same model as `ImplicitALS.train`, up to rounding."""
    loss = model.build_loss(data.metadata, data.sample_column("value"))
    _, item_factors = model.initialize_factors(data.metadata, run, 0.1)
    return model.run_solver(_PartitionedSolver(data, loss), item_factors, loss)


class _PartitionedSolver:
    """The `AlternatingSolver` whose interactions and user factors stay on the workers."""

    def __init__(self, data: Partitions, loss: ConfidenceLoss) -> None:
        self._data, self._loss, self._map = data, loss, data.placement.map
        self._by_item = self._map(_transpose_partition, data.futures, repeat(loss))
        self._user_factors: list[Future] = [None] * len(data.futures)
        self._user_gram: Doubles | None = None

    def solve_users(self, item_factors: Floats, step_count: int) -> None:
        items = WhitenedFactors.from_factors(item_factors, self._loss)
        shared = repeat(items), repeat(self._loss), repeat(step_count)
        futures = self._map(_solve_users, self._data.futures, self._user_factors, *shared)
        self._user_factors, self._user_gram = futures, None

    def solve_items(self, item_factors: Floats, step_count: int) -> None:
        loss, gram = self._loss, self.compute_user_gram()
        whiten = WhitenedFactors.from_factors
        users = self._map(whiten, self._user_factors, repeat(loss), repeat(gram))

        def sum_products(vectors: Floats, target: float) -> Floats:
            shared = repeat(vectors), repeat(target)
            return self._data.sum_results(
                self._map(_compute_products, users, self._by_item, *shared)
            )

        # The client needs only the basis, so it whitens an empty matrix.
        whiten(item_factors[:0], loss, gram).solve_summed(sum_products, item_factors, step_count)

    def compute_user_gram(self) -> Doubles:
        if self._user_gram is None:
            self._user_gram = self._data.sum_results(self._map(compute_gram, self._user_factors))
        return self._user_gram

    def transform_users(self, transform: Floats) -> None:
        futures = self._map(np.matmul, self._user_factors, repeat(transform))
        self._user_factors, self._user_gram = futures, None

    def get_user_factors(self) -> Floats:
        return self._data.merge_user_rows(self._data.cluster.gather(self._user_factors))


def _transpose_partition(partition: Ratings, loss: ConfidenceLoss) -> _WeightedPattern:
    return transpose_weighted(partition.rows, loss.compute_strengths(partition))


def _solve_users(
    partition: Ratings,
    previous_factors: Floats | None,
    items: WhitenedFactors,
    loss: ConfidenceLoss,
    step_count: int,
) -> Floats:
    factors = allocate_padded(len(partition.users), items.factors.shape[1])
    if previous_factors is not None:
        factors[:] = previous_factors  # A copy, because the task may be retried.
    items.solve(partition.rows, loss.compute_strengths(partition), factors, step_count)
    return factors


def _compute_products(
    users: WhitenedFactors, by_item: _WeightedPattern, vectors: Floats, target: float
) -> Floats:
    return users.compute_partial_products(*by_item, vectors, target)
