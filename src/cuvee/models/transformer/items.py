"""What the Transformer knows of an item besides its trained embedding: content and neighbours."""

import numpy as np
from scipy.sparse import csr_array

from cuvee.arrays import Floats, Mask
from cuvee.compute.random import create_generator
from cuvee.data.ratings import Ratings
from cuvee.models.content.imputation import impute_item_parameters
from cuvee.models.content.user_graph import sample_interactions
from cuvee.models.content.vectors import build_item_vectors
from cuvee.models.sequential.base import get_event_log

_SUBSPACE_ITERATIONS = 3
_MIN_EIGENVALUE_RATIO = 1e-5
_NEIGHBOUR_DISTANCES = -2, -1, 1, 2
_PRIOR_NEIGHBOUR_COUNT = 4
"""The estimate from a new item's content weighs as much as so many neighbouring events."""


def compute_content_features(data: Ratings, count: int, seed: int) -> Floats:
    """Return up to `count` principal components of the items' content, as rows of length 1."""
    if data.item_attributes is None or not count:
        return np.empty((len(data.items), 0), np.float32)
    vectors = build_item_vectors(data.item_attributes, sample_interactions(data.rows, seed))
    shape = len(data.items), min(count, len(data.items))
    features = create_generator(seed, "content").standard_normal(shape, np.float32)
    for _ in range(_SUBSPACE_ITERATIONS):
        features -= features.mean(axis=0)
        product = vectors.tokens @ (vectors.tokens.T @ features)
        product += vectors.embeddings @ (vectors.embeddings.T @ features)
        product -= product.mean(axis=0)
        eigenvalues, eigenvectors = np.linalg.eigh((product.T @ product).astype(np.float64))
        is_kept = eigenvalues > _MIN_EIGENVALUE_RATIO * eigenvalues.max(initial=0)
        eigenvalues = eigenvalues[is_kept]
        features = product @ (eigenvectors[:, is_kept] / np.sqrt(eigenvalues)).astype(np.float32)
    # The eigenvalues are singular values to the fourth power, so this whitens half-way.
    features *= (eigenvalues**0.125).astype(np.float32)
    features /= np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-6)
    return features


def estimate_new_embeddings(
    data: Ratings, embeddings: Floats, trained_mask: Mask, uses_content: bool
) -> Floats:
    """Return `embeddings` with estimates in the rows outside `trained_mask`.

    An estimate is the mean embedding of the trained items that users chose just before or after
    the item, shrunk toward that of items with similar content, or toward 0.
    """
    log, new_items = get_event_log(data), np.flatnonzero(~trained_mask).astype(np.int32)
    result = embeddings * trained_mask[:, None]
    events = np.flatnonzero(~trained_mask[log.item])
    sources = np.repeat(events, len(_NEIGHBOUR_DISTANCES))
    neighbours = np.add.outer(events, _NEIGHBOUR_DISTANCES).reshape(-1)
    users = log.user[sources]
    is_usable = (neighbours >= log.offsets[users]) & (neighbours < log.offsets[users + 1])
    is_usable[is_usable] = trained_mask[log.item[neighbours[is_usable]]]
    pairs = log.item[sources[is_usable]], log.item[neighbours[is_usable]]
    counts = csr_array((np.ones(len(pairs[0]), np.float32), pairs), (len(result),) * 2)[new_items]
    totals = counts @ result
    if uses_content and data.item_attributes is not None:
        totals += _PRIOR_NEIGHBOUR_COUNT * impute_item_parameters(data, new_items, result)
    result[new_items] = totals / (counts.sum(axis=1)[:, None] + _PRIOR_NEIGHBOUR_COUNT)
    return result
