"""Conjugate gradient and L-BFGS on partitions. The client optimizes the summed gradient."""

import math
from itertools import repeat
from operator import itemgetter

from cuvee.cluster.partitions import Partitions
from cuvee.models.base import TrainingContext
from cuvee.models.factorization.batch import Baseline, BatchMF
from cuvee.models.factorization.gradient import SquaredError, Weights
from cuvee.models.factors import Factors


def train_by_gradient(model: Baseline | BatchMF, data: Partitions, run: TrainingContext) -> Factors:
    """Train the same model as `model.train`, up to rounding."""
    placement, metadata = data.placement, data.metadata
    loss_functions = placement.map(
        SquaredError, data.futures, repeat(metadata.mean), repeat(metadata.std)
    )

    def compute_total_loss(weights: Weights) -> tuple[float, Weights]:
        user_bias, item_bias, p, q = weights
        partition_weights = (
            Weights(user_bias[indices], item_bias, p[indices], q) for indices in data.user_indices
        )
        results = placement.map(_evaluate_partition, loss_functions, partition_weights)
        item_gradients = [
            placement.tree_reduce(placement.map(itemgetter(n), results)) for n in (3, 4)
        ]
        user_results = data.cluster.gather(placement.map(itemgetter(0, 1, 2), results))
        losses, biases, factors = zip(*user_results, strict=True)
        item_bias, q = data.cluster.gather(item_gradients)
        user_bias, p = data.merge_user_rows(biases), data.merge_user_rows(factors)
        return math.fsum(losses), Weights(user_bias, item_bias, p, q)

    return model.minimize_loss(metadata, run, model.resolve_penalty(metadata), compute_total_loss)


def _evaluate_partition(loss_function: SquaredError, weights: Weights) -> tuple:
    loss, gradient = loss_function(weights)
    return (
        loss,
        gradient.user_bias,
        gradient.user_factors,
        gradient.item_bias,
        gradient.item_factors,
    )
