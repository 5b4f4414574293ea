"""The Markov chain: each Gibbs sweep samples every parameter once, conditional on the others."""

import numpy as np

from cuvee.arrays import Doubles, Floats, Ints, Longs
from cuvee.compute.kernel import kernel
from cuvee.compute.random import create_generator, derive_seed
from cuvee.compute.simd import dot
from cuvee.compute.threads import over, split_rows_by_nnz
from cuvee.data.ratings import Ratings
from cuvee.models.bayesian.probit import CutpointSampler
from cuvee.models.bayesian.session_effects import select_session_effects
from cuvee.models.bayesian.side import MIN_TASK_ROWS, FactorSampler

_IDENTITY_ORDER = np.empty(0, np.int32)

# The strength of the prior on each noise weight, as a rating count. Probit doubles it.
_USER_PRIOR_COUNT, _ITEM_PRIOR_COUNT = 20.0, 50.0


class GibbsChain:
    """The sampler's state.

    For each rating, score = model mean + error, and target = score - session biases. The score is
    the standardised rating, or with `is_ordinal` the probit's latent variable.
    """

    def __init__(self, data: Ratings, rank: int, is_ordinal: bool, seed: int) -> None:
        self.data, self.seed = data, seed
        item_rows, self._item_order = data.rows.transpose
        known = data.known, data.known.transpose[0]
        self.users = FactorSampler(
            data.rows, known, data.user_attributes, rank, derive_seed(seed, "users")
        )
        self.items = FactorSampler(
            item_rows, known[::-1], data.item_attributes, rank, derive_seed(seed, "items")
        )
        self.cutpoints: CutpointSampler | None = None
        if is_ordinal and data.levels is not None:
            self.cutpoints = CutpointSampler(data.levels, data.value)
            self._score = self.cutpoints.compute_initial_scores()
            self._target = self._score.copy()
        else:
            self._target = (data.value - np.float32(data.mean)) / np.float32(data.std)
        self._error = np.empty(len(data), np.float32)
        self.noise_precision = 1.0 if self.cutpoints else 2.0
        selected = select_session_effects(data)
        self.session_effects = [effects for effects, _ in selected]
        self._session_indices = [session_index for _, session_index in selected]
        task_rows = max(2 * MIN_TASK_ROWS, min(1 << 20, len(data) // 8))
        self._spans = split_rows_by_nnz(data.rows.offsets, task_rows)

    def run_sweep(self, sweep: int) -> float:
        """Run sweep number `sweep`, and return the weighted root mean square of the errors.

        The users are sampled after the items, so `users.conditional_means` is conditional on the
        current `items.vectors`.
        """
        users, items, rows = self.users, self.items, self.data.rows
        items.sample_vectors(users, self._target, self._item_order, self.noise_precision, sweep)
        users.sample_vectors(items, self._target, _IDENTITY_ORDER, self.noise_precision, sweep)
        for sampler in (users, items):
            sampler.sample_prior(sweep)
        pattern, row_state = (rows.offsets, rows.indices), (self._target, self._error)
        vectors = users.vectors, items.vectors, users.rank
        over(self._spans, _compute_errors, *pattern, *vectors, *row_state)

        precisions = users.noise_weights * np.float32(self.noise_precision), items.noise_weights
        for index, session_index in enumerate(self._session_indices):
            arrays = *pattern, *precisions, *row_state, session_index
            self.session_effects[index] = self.session_effects[index].sample_biases(
                self._spans, *arrays, seed=derive_seed(self.seed, sweep, index)
            )
        if self.cutpoints:
            probit_arrays = *pattern, *precisions, self._score, *row_state
            seed = derive_seed(self.seed, sweep, "scores")
            self.cutpoints.sample_scores(self._spans, *probit_arrays, seed=seed)
        return self._sample_noise(sweep)

    def _sample_noise(self, sweep: int) -> float:
        users, items, rows = self.users, self.items, self.data.rows
        user_sums = np.empty(rows.row_count)
        arrays = rows.offsets, rows.indices, self._error, users.noise_weights, items.noise_weights
        item_sums_by_span = over(self._spans, _sum_squared_errors, *arrays, user_sums)
        # The sides alternate, so that a sweep needs only one pass over the errors.
        if sweep % 2:
            item_sums = np.sum(item_sums_by_span, axis=0, dtype=np.float64)
            sampler, squared_errors, prior_count = items, item_sums, _ITEM_PRIOR_COUNT
        else:
            sampler, squared_errors, prior_count = users, user_sums, _USER_PRIOR_COUNT
        if self.cutpoints:
            prior_count *= 2
        total = sampler.sample_noise_weights(
            squared_errors, self.noise_precision, prior_count, sweep
        )
        if not self.cutpoints:
            gamma_sample = create_generator(self.seed, sweep).gamma((1 + len(rows)) / 2)
            self.noise_precision = 2 * gamma_sample / (1 + total)
        return float(np.sqrt(total / max(len(rows), 1)))


@kernel
def _compute_errors(
    start: int,
    stop: int,
    offsets: Longs,
    item: Ints,
    user_vectors: Floats,
    item_vectors: Floats,
    rank: int,
    target: Floats,
    error: Floats,
) -> None:
    for user in range(start, stop):
        for row in range(np.uint64(offsets[user]), np.uint64(offsets[user + 1])):
            i = item[row]
            user_bias, item_bias = user_vectors[user, rank], item_vectors[i, rank]
            # The dot product of whole vectors includes the product of the biases.
            interaction = dot(user_vectors, user, item_vectors, i) - user_bias * item_bias
            error[row] = target[row] - user_bias - item_bias - interaction


@kernel
def _sum_squared_errors(
    start: int,
    stop: int,
    offsets: Longs,
    item: Ints,
    error: Floats,
    user_weight: Floats,
    item_weight: Floats,
    user_sums: Doubles,
) -> Floats:
    """Sum the squared errors, weighted by the opposite side: into `user_sums`, and by item."""
    item_sums = np.zeros(len(item_weight), np.float32)
    for user in range(start, stop):
        total = np.float32(0)
        for row in range(np.uint64(offsets[user]), np.uint64(offsets[user + 1])):
            i, squared_error = np.uint32(item[row]), error[row] * error[row]
            total += item_weight[i] * squared_error
            item_sums[i] += user_weight[user] * squared_error
        user_sums[user] = total
    return item_sums
