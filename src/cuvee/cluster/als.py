"""ALS on partitions. Each partition solves its users; the items' normal equations are summed."""

from dataclasses import replace
from itertools import repeat
from operator import attrgetter

import numpy as np

from cuvee.arrays import Floats
from cuvee.cluster.connection import Future
from cuvee.cluster.partitions import Partitions
from cuvee.compute.simd import allocate_padded, pad_matrix
from cuvee.compute.threads import spans
from cuvee.data.csr import CSRPattern
from cuvee.data.ratings import Ratings
from cuvee.models.base import TrainingContext
from cuvee.models.factorization.als import ALS
from cuvee.models.factors import Factors
from cuvee.models.implicit.base import transpose_weighted
from cuvee.models.least_squares import build_equations, get_equation_length, solve_equations

_BLOCK_BYTES = 1 << 24
"""Items are solved in blocks whose equations have about this size."""


def train_als(model: ALS, data: Partitions, run: TrainingContext) -> Factors:
    """Train the same model as `ALS.train`, up to rounding."""
    placement, metadata = data.placement, data.metadata
    # The client's model has the item parameters only; the users' stay on the workers.
    fitted = replace(
        model.initialize_model(metadata, run.seed, model.resolve_penalty(metadata)),
        user_bias=np.empty(0, np.float32),
        user_factors=allocate_padded(0, 0),
    )
    transposed = placement.map(_transpose_partition, data.futures)
    item_counts = metadata.rows.column_counts
    partition_models: list[Future] = []
    block_size = max(_BLOCK_BYTES // (4 * get_equation_length(model.factors)), 1)

    def submit_item_block(block: tuple[int, int]) -> Future:
        equations = placement.tree_reduce(
            placement.map(_build_item_equations, transposed, partition_models, repeat(block))
        )
        counts = item_counts[slice(*block)]
        return data.cluster.submit(solve_equations, equations, counts, fitted.item_prior)

    def train_epoch(epoch: int) -> float:
        nonlocal fitted
        partition_models[:] = placement.map(Factors.for_users, repeat(fitted), data.futures)
        solutions = data.map_item_blocks(submit_item_block, spans(len(item_counts), block_size))
        biases, factors, squared_errors = zip(*solutions, strict=True)
        item_factors = pad_matrix(np.concatenate(factors))
        fitted = replace(fitted, item_bias=np.concatenate(biases), item_factors=item_factors)
        return data.compute_rmse(sum(squared_errors))

    def get_model() -> Factors:
        bias = data.gather_user_rows(partition_models, attrgetter("user_bias"))
        factors = data.gather_user_rows(partition_models, attrgetter("user_factors"))
        return replace(fitted, user_bias=bias, user_factors=factors)

    return model.run_epochs(metadata, run, train_epoch, get_model)


def _transpose_partition(partition: Ratings) -> tuple[CSRPattern, Floats]:
    return transpose_weighted(partition.rows, partition.value)


def _build_item_equations(
    transposed: tuple[CSRPattern, Floats], fitted: Factors, block: tuple[int, int]
) -> Floats:
    """Return one partition's contribution to the equations of the items in range(*block)."""
    (by_item, value), (start, stop) = transposed, block
    offsets = by_item.offsets[start : stop + 1]
    entries = slice(offsets[0], offsets[-1])
    rows = CSRPattern(offsets - offsets[0], by_item.indices[entries], by_item.column_count)
    target = fitted.transposed().compute_user_targets(rows, value[entries])
    return build_equations(rows, target, fitted.user_factors, fitted.item_prior.rank)
