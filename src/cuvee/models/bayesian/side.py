"""The Gibbs sampler's state for one side of the rating matrix: the users or the items."""

import math

import numpy as np

from cuvee.arrays import Doubles, Floats, Ints, Longs
from cuvee.compute.kernel import inline, kernel
from cuvee.compute.random import create_generator, create_random_state, derive_seed, sample_normal
from cuvee.compute.simd import LANES, allocate_padded, load, pad_matrix, store
from cuvee.compute.solve import (
    ROW_BATCH_SIZE,
    add_outer_products,
    allocate_system_batch,
    back_substitute,
    factorize_cholesky,
    get_entry_index,
    store_system,
)
from cuvee.compute.threads import over, spans, split_rows_by_nnz
from cuvee.data.attributes import SideFeatures
from cuvee.data.csr import CSRPattern
from cuvee.models.bayesian.features import (
    OVERRELAXATION,
    build_feature_groups,
    build_feature_table,
    sample_planes,
)
from cuvee.models.bayesian.gamma import sample_gamma

_INITIAL_STD, _INITIAL_PRECISION, _INITIAL_BIAS_PRECISION = 0.1, 3, 5
_SWEEPS_BEFORE_OVERRELAXATION = 3

MIN_TASK_ROWS = 1 << 15
"""A shorter task gains less from another thread than handing over the GIL costs."""


class FactorSampler:
    """Samples one side's vectors. An entity's vector holds its factors, its bias, then zeros.

    Args:
        rows: The rated pairs, with a row for each entity of this side.
        known: The pairs of implicit feedback, by this side and by the opposite side.
        attributes: This side's side features.
        rank: The number of factors.
        seed: The seed of all of this side's random numbers.
    """

    def __init__(
        self,
        rows: CSRPattern,
        known: tuple[CSRPattern, CSRPattern],
        attributes: SideFeatures | None,
        rank: int,
        seed: int,
    ) -> None:
        self.rows, self.rank, self.seed = rows, rank, seed
        entity_count = rows.row_count
        self.vectors = allocate_padded(entity_count, rank + 2)
        width = self.vectors.shape[1]
        self.vectors[:, :rank] = create_generator(seed).normal(
            0, _INITIAL_STD, (entity_count, rank)
        )
        self.conditional_means = pad_matrix(self.vectors)
        """The means of the last samples. Averaging them reduces variance (Rao-Blackwellisation)."""
        self.prior_means = allocate_padded(entity_count, width)
        # Variances mix slowly, so the initial variance of p . q is the same at any rank.
        self.precision = np.full(width, _INITIAL_PRECISION * rank**0.5, np.float32)
        self.precision[rank] = _INITIAL_BIAS_PRECISION
        self.noise_weights = np.ones(entity_count, np.float32)
        """Each entity's multiplier of the noise precision of its ratings."""
        self.predictive_variance = np.zeros(entity_count, np.float32)
        """The variance that the uncertainty of each entity's vector adds to a prediction."""
        self.groups = build_feature_groups(*known, attributes)
        self.features = build_feature_table(self.groups, width)
        self._design = allocate_padded(rows.column_count, width)
        task_rows = max(MIN_TASK_ROWS, min(1 << 16, len(rows) // 16))
        self._spans = split_rows_by_nnz(rows.offsets, task_rows)
        self._plane_spans = spans(width // LANES, 1 + 4 * MIN_TASK_ROWS // max(len(rows), 1))

    @property
    def bias(self) -> Floats:
        return self.vectors[:, self.rank]

    def sample_vectors(
        self, other: FactorSampler, target: Floats, order: Ints, noise_precision: float, sweep: int
    ) -> None:
        """Sample each entity's vector as one block, conditional on the vectors of `other`.

        The target of entry n of `rows` is `target[order[n]]`, or `target[n]` if `order` is empty.
        """
        design = self._design
        mean_squares = _fill_design(
            other.vectors, other.noise_weights, other.rows.offsets, self.rank, design
        )
        over(
            self._spans,
            _sample_vectors,
            *(self.rows.offsets, self.rows.indices, order, target, design, self.rank),
            *(self.prior_means, self.precision, self.noise_weights, noise_precision),
            mean_squares,
            derive_seed(self.seed, sweep),
            OVERRELAXATION if sweep >= _SWEEPS_BEFORE_OVERRELAXATION else 0.0,
            *(self.vectors, self.conditional_means, self.predictive_variance),
        )

    def sample_prior(self, sweep: int) -> None:
        """Sample the feature vectors and all precisions."""
        seed, precision = derive_seed(self.seed, sweep, "prior"), self.precision.reshape(-1, LANES)
        arguments = self.features, self.vectors, seed, self.prior_means, precision
        over(self._plane_spans, sample_planes, *arguments)

    def sample_noise_weights(
        self, squared_errors: Doubles, noise_precision: float, prior_count: float, sweep: int
    ) -> float:
        """Sample `noise_weights` from their gamma posterior; return the weighted sum of errors.

        `squared_errors` is each entity's sum, weighted by the opposite side. The prior has a mean
        of 1, and the strength of `prior_count` ratings.
        """
        seed = derive_seed(self.seed, sweep, "noise")
        arguments = self.rows.offsets, squared_errors, noise_precision, prior_count, seed
        return _sample_noise_weights(*arguments, self.noise_weights)


@kernel
def _sample_noise_weights(
    offsets: Longs,
    squared_errors: Doubles,
    noise_precision: float,
    prior_count: float,
    seed: int,
    out: Floats,
) -> float:
    state, total = create_random_state(seed, 0), 0.0
    for entity in range(len(out)):
        shape = (prior_count + offsets[entity + 1] - offsets[entity]) / 2
        rate = (prior_count + noise_precision * squared_errors[entity]) / 2
        out[entity] = sample_gamma(state, shape) / rate
        total += out[entity] * squared_errors[entity]
    return total


@kernel
def _fill_design(
    vectors: Floats, noise_weights: Floats, offsets: Longs, rank: int, design: Floats
) -> Floats:
    """Fill each row with [factors, 1, -bias], times the square root of its noise weight.

    Returns the mean over all ratings of the squares of [factors, 1].
    """
    mean_squares = np.zeros((1, design.shape[1]), np.float32)
    for entity in range(len(design)):
        scale = np.sqrt(noise_weights[entity])
        fraction = np.float32((offsets[entity + 1] - offsets[entity]) / max(offsets[-1], 1))
        for f in range(0, design.shape[1], LANES):
            values = load(vectors, entity, f)
            store(mean_squares, 0, f, load(mean_squares, 0, f) + fraction * values * values)
            store(design, entity, f, scale * values)
        design[entity, rank], design[entity, rank + 1] = scale, -scale * vectors[entity, rank]
    mean_squares[0, rank] = 1
    return mean_squares[0]


@inline
def _build_system(
    system: Floats,
    batch: Floats,
    entries: tuple[int, int],
    indices: Ints,
    order: Ints,
    target: Floats,
    design: Floats,
    rank: int,
) -> None:
    """Accumulate one entity's normal equations, from the `design` of `_fill_design`."""
    intercept_column, target_column = np.uint64(rank), np.uint64(rank + 1)
    system[:] = 0
    for batch_start in range(entries[0], entries[1], ROW_BATCH_SIZE):
        count = min(ROW_BATCH_SIZE, entries[1] - batch_start)
        for n in range(count):
            entry = np.uint64(batch_start + n)
            other = np.uint64(indices[entry])
            for f in range(0, design.shape[1], LANES):
                store(batch, n, f, load(design, other, f))
            value = target[np.uint64(order[entry]) if len(order) else entry]
            batch[n, target_column] = (
                design[other, target_column] + value * design[other, intercept_column]
            )
        add_outer_products(system, batch, count)


@kernel
def _sample_vectors(
    start: int,
    stop: int,
    offsets: Longs,
    indices: Ints,
    order: Ints,
    target: Floats,
    design: Floats,
    rank: int,
    prior_means: Floats,
    prior_precision: Floats,
    noise_weights: Floats,
    noise_precision: float,
    design_mean_squares: Floats,
    seed: int,
    overrelaxation: float,
    vectors: Floats,
    conditional_means: Floats,
    predictive_variance: Floats,
) -> None:
    state, size, width = create_random_state(seed, start), rank + 1, design.shape[1]
    system = np.zeros((width, width), np.float32)
    batch = np.zeros((ROW_BATCH_SIZE, width), np.float32)
    systems = allocate_system_batch(size)
    means, samples = np.zeros((size, LANES), np.float32), np.zeros((size, LANES), np.float32)
    for first in range(start, stop, LANES):
        lanes = range(min(LANES, stop - first))
        for lane in lanes:
            entity = first + lane
            entries = offsets[entity], offsets[entity + 1]
            _build_system(system, batch, entries, indices, order, target, design, rank)
            # Dividing the prior by the noise precision avoids scaling the whole system by it.
            noise_variance = np.float32(1 / (noise_precision * noise_weights[entity]))
            for f in range(size):
                system[f, f] += prior_precision[f] * noise_variance
                system[f, size] += prior_precision[f] * noise_variance * prior_means[entity, f]
            store_system(systems, lane, system, size)
        factorize_cholesky(systems, size)
        back_substitute(systems, size, means)
        for lane in lanes:
            precision = noise_precision * noise_weights[first + lane]
            std = math.sqrt((1 - overrelaxation**2) / precision)
            variance = 0.0
            for f in range(size):
                systems[get_entry_index(size, f, size), lane] += std * sample_normal(state)
                variance += design_mean_squares[f] * systems[get_entry_index(size, f, f), lane] ** 2
            predictive_variance[first + lane] = variance / precision
        back_substitute(systems, size, samples)
        for lane in lanes:
            entity = first + lane
            for f in range(size):
                conditional_means[entity, f] = means[f, lane]
                reflection = means[f, lane] - vectors[entity, f]
                vectors[entity, f] = samples[f, lane] + overrelaxation * reflection
