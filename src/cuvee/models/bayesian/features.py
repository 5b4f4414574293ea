"""The features that determine the prior mean of an entity's (a user's or an item's) vector.

They are its implicit feedback, its rating count and its side features. Each feature has a latent
vector, and an entity's prior mean is the weighted sum of its features' vectors.
"""

from typing import NamedTuple

import numpy as np

from cuvee.arrays import Floats, Ints, Longs, compute_offsets
from cuvee.compute.kernel import kernel
from cuvee.compute.random import RandomState, create_random_state, sample_normal
from cuvee.compute.simd import LANES, lane_sqrt, load, splat, store
from cuvee.data.attributes import SideFeatures
from cuvee.data.csr import CSRPattern
from cuvee.models.bayesian.gamma import sample_gamma

OVERRELAXATION = 0.75
"""Adler's overrelaxation: new = mean + OVERRELAXATION * (mean - old) + NOISE_SCALE * noise. The
stationary distribution is unchanged, and the chain mixes about twice as fast."""
NOISE_SCALE = (1 - OVERRELAXATION**2) ** 0.5


class FeatureGroup(NamedTuple):
    """Features that share a prior."""

    pattern: CSRPattern
    """Features × entities."""
    weight: np.ndarray
    """For each entity, the value of each of its features in this group."""
    initial_precision: float


class FeatureTable(NamedTuple):
    """All groups' features and their state. Vectors are stored in planes of `LANES` dimensions."""

    group_offsets: Longs
    """The first feature of each group."""
    offsets: Longs
    entities: Ints
    """With `offsets`, the entities of each feature."""
    weights: Floats
    """Shape (groups, entities)."""
    squared_weight_sums: Floats
    """For each feature, the sum of its entities' squared weights."""
    vectors: Floats
    """Shape (planes, features, LANES)."""
    precisions: Floats
    """The prior precision of each dimension; shape (planes, groups, LANES)."""


def build_feature_table(groups: list[FeatureGroup], width: int) -> FeatureTable:
    """Return the table of `groups`, with zero vectors of `width` dimensions."""
    patterns = [group.pattern for group in groups]
    weights = np.array([group.weight for group in groups], np.float32)
    group_offsets = compute_offsets([pattern.row_count for pattern in patterns])
    precisions = np.empty((width // LANES, len(groups), LANES), np.float32)
    precisions[:] = [[group.initial_precision] for group in groups]
    return FeatureTable(
        group_offsets,
        compute_offsets(np.concatenate([pattern.counts for pattern in patterns])),
        np.concatenate([pattern.indices for pattern in patterns]),
        weights,
        np.concatenate([each.to_scipy() @ weights[n] ** 2 for n, each in enumerate(patterns)]),
        np.zeros((width // LANES, group_offsets[-1], LANES), np.float32),
        precisions,
    )


def build_feature_groups(
    known: CSRPattern, known_transposed: CSRPattern, attributes: SideFeatures | None
) -> list[FeatureGroup]:
    """Return the groups: constant, log rating count, implicit feedback, each attribute column."""
    entity_count = known.row_count
    all_entities = CSRPattern(
        np.array([0, entity_count]), np.arange(entity_count, dtype=np.int32), entity_count
    )
    log_counts = np.log1p(known.counts)
    groups = [
        FeatureGroup(all_entities, np.ones(entity_count), 1),
        FeatureGroup(all_entities, log_counts - log_counts.mean(), 10),
        FeatureGroup(known_transposed, compute_implicit_weights(known), 40),
    ]
    if attributes is not None:
        features = attributes.features
        for source in np.unique(attributes.source):
            feature_indices = np.flatnonzero(attributes.source == source).astype(np.int32)
            pattern, _ = features.transpose[0].select_rows(feature_indices)
            entry_mask = attributes.source[features.indices] == source
            weight = np.zeros(entity_count)
            weight[features.row_index[entry_mask]] = attributes.weight[entry_mask]
            groups.append(FeatureGroup(pattern, weight, 100))
    return groups


def compute_implicit_weights(known: CSRPattern) -> Floats:
    """Return 1 / sqrt(entry count) for each row, the normalisation of SVD++."""
    return (np.maximum(known.counts, 1) ** -0.5).astype(np.float32)


def from_planes(planes: Floats) -> Floats:
    """Convert shape (planes, rows, LANES) to (rows, planes * LANES)."""
    return np.ascontiguousarray(planes.swapaxes(0, 1)).reshape(planes.shape[1], -1)


@kernel
def sample_planes(
    start: int,
    stop: int,
    table: FeatureTable,
    vectors: Floats,
    seed: int,
    prior_means: Floats,
    entity_precision: Floats,
) -> None:
    """Sample the feature vectors and all precisions of some planes, given the entities' `vectors`.

    `table`, the entities' `prior_means`, and `entity_precision`, of shape (planes, LANES), are
    updated in place. Planes are conditionally independent.
    """
    residual = np.empty((len(vectors), LANES), np.float32)
    for plane in range(start, stop):
        state, column = create_random_state(seed, plane), plane * LANES
        for entity in range(len(vectors)):
            difference = load(vectors, entity, column) - load(prior_means, entity, column)
            store(residual, entity, 0, difference)
        for group in range(len(table.weights)):
            sample_group(table, plane, group, entity_precision, state, residual)
            first, end = table.group_offsets[group], table.group_offsets[group + 1]
            if end - first > 1:
                precision = table.precisions[plane, group]
                _sample_precision(table.vectors[plane, first:end], state, precision)
        _sample_precision(residual, state, entity_precision[plane])
        for entity in range(len(vectors)):
            mean = load(vectors, entity, column) - load(residual, entity, 0)
            store(prior_means, entity, column, mean)


@kernel
def _sample_precision(values: Floats, state: RandomState, out: Floats) -> None:
    """Sample each column's precision from its gamma posterior, for zero-mean normal `values`."""
    squared_sums = np.zeros(LANES)
    for row in range(len(values)):
        for lane in range(LANES):
            squared_sums[lane] += values[row, lane] * values[row, lane]
    for lane in range(LANES):
        out[lane] = sample_gamma(state, 0.5 + len(values) / 2) / (0.3 + squared_sums[lane] / 2)


@kernel
def sample_group(
    table: FeatureTable,
    plane: int,
    group: int,
    entity_precision: Floats,
    state: RandomState,
    residual: Floats,
) -> None:
    """Sample one group's vectors in `plane`, and update `residual`: vectors minus prior means."""
    offsets, weight, vectors = table.offsets, table.weights[group], table.vectors[plane]
    likelihood, prior = load(entity_precision, plane, 0), load(table.precisions[plane], group, 0)
    noise = np.zeros((1, LANES), np.float32)
    for feature in range(table.group_offsets[group], table.group_offsets[group + 1]):
        entities = table.entities[offsets[feature] : offsets[feature + 1]]
        for lane in range(LANES):
            noise[0, lane] = sample_normal(state)
        even_sum, odd_sum = splat(0), splat(0)  # Two accumulators hide the addition's latency.
        for pair in range(len(entities) // 2):
            even, odd = np.uint32(entities[2 * pair]), np.uint32(entities[2 * pair + 1])
            even_sum += weight[even] * load(residual, even, 0)
            odd_sum += weight[odd] * load(residual, odd, 0)
        if len(entities) % 2:
            even_sum += weight[entities[-1]] * load(residual, entities[-1], 0)
        residual_sum, squared_weight = even_sum + odd_sum, table.squared_weight_sums[feature]
        old, precision = load(vectors, feature, 0), prior + squared_weight * likelihood
        mean = likelihood * (residual_sum + squared_weight * old) / precision
        relaxed = mean + OVERRELAXATION * (mean - old)
        new = relaxed + NOISE_SCALE * load(noise, 0, 0) / lane_sqrt(precision)
        store(vectors, feature, 0, new)
        for entry in range(len(entities)):
            entity = np.uint32(entities[entry])
            store(residual, entity, 0, load(residual, entity, 0) - weight[entity] * (new - old))
