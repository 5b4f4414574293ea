"""Similarity of users, or of items, in a model's latent space."""

from collections.abc import Iterable

import numpy as np

from cuvee.arrays import Floats
from cuvee.data.metadata import Dataset, require_histories
from cuvee.ensemble.fitted_graph import FittedModelGraph
from cuvee.models.base import Fitted
from cuvee.models.factors import Factors
from cuvee.models.implicit.als import FittedImplicitMF
from cuvee.models.unbound import UnboundModel


def compute_model_similarity(
    base_models: FittedModelGraph, data: Dataset, index: int, *, of_users: bool
) -> Floats:
    """Return `compute_similarity`, preferring implicit-feedback factors to rating factors."""
    models = base_models.graph.models
    # The interaction pattern says more about a rare item than its few ratings do.
    order = sorted(range(len(models)), key=lambda stage: models[stage].predicts_ratings)
    stages = (base_models.stages[stage] for stage in order)
    return compute_similarity(stages, data, index, of_users=of_users)


def compute_similarity(
    stages: Iterable[Fitted], data: Dataset, index: int, *, of_users: bool
) -> Floats:
    """Return the similarity, from 0 to 1, of the item or user `index` to every other.

    It uses the first factor model in `stages`, or else the cosine of the binary interactions.
    """
    for stage in stages:
        if isinstance(stage, FittedImplicitMF | Factors) and stage.item_factors.any():
            factors = stage.user_factors if of_users else stage.item_factors
            return compute_factor_similarity(factors, index)
        if isinstance(stage, UnboundModel) and not of_users:
            return stage.compute_item_similarity(data, index)
    rows = require_histories(data).rows
    matrix = rows.to_scipy() if of_users else rows.to_scipy().T
    counts = data.rows.counts if of_users else data.rows.column_counts
    one_hot = np.zeros(len(counts), np.float32)
    one_hot[index] = 1
    overlaps = matrix @ (one_hot @ matrix)
    return (overlaps / np.sqrt(np.maximum(counts * counts[index], 1))).astype(np.float32)


def compute_factor_similarity(factors: Floats, index: int) -> Floats:
    """Return 1 / (1 + d) between row `index` and every row, where d = |a - b|^2 / (|a| |b|).

    Equal vectors score 1. A zero vector, which was never trained, scores 0.
    """
    norms = np.sqrt(np.einsum("nk,nk->n", factors, factors))
    norm_products = norms * norms[index]
    dot_products = factors @ factors[index]
    squared_distances = np.maximum(norms**2 + norms[index] ** 2 - 2 * dot_products, 0)
    scores = np.zeros(len(factors), np.float32)
    denominators = norm_products + squared_distances
    return np.divide(norm_products, denominators, out=scores, where=norm_products > 0)
