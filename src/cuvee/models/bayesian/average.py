"""The mean of the posterior samples' predictions, compressed into one low-rank factor model.

Factors can rotate between samples without changing any prediction, so they cannot be averaged over
the whole chain. The rotation is slow, though: the factors of a few consecutive sweeps are averaged
directly, and each window's mean is merged into a running total by a truncated SVD.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from cuvee.arrays import Doubles, Floats
from cuvee.compute.simd import get_padded_width, pad_matrix
from cuvee.compute.threads import over, spans
from cuvee.data.cold_start import estimate_new_id_probability
from cuvee.models.bayesian.chain import GibbsChain
from cuvee.models.bayesian.features import from_planes
from cuvee.models.bayesian.posterior import Posterior
from cuvee.models.bayesian.probit import ProbitLink
from cuvee.models.bayesian.side import FactorSampler
from cuvee.models.least_squares import Prior

_WINDOW_SWEEPS = 12
"""The number of consecutive sweeps whose factors are averaged directly."""
_CHUNK_ROWS = 8192


class _RunningMeans:
    """Running means of scalars and arrays, by key."""

    def __init__(self) -> None:
        self.count = 0
        self._sums: dict[Any, Any] = defaultdict(float)

    def add_sample(self, values: dict[Any, Any]) -> None:
        self.count += 1
        for key, value in values.items():
            self._sums[key] += value

    def __getitem__(self, key: Any) -> Any:
        return self._sums[key] / self.count


class _FactorAccumulator:
    """The user or item factors of the running total.

    Its rows are the entities, then the implicit features, the log rating count and a constant, all
    relative to a cold-start entity. The features share the entities' basis, so that a fold-in can
    compute its prior mean.
    """

    def __init__(self, sampler: FactorSampler) -> None:
        self.sampler, self.entity_count = sampler, sampler.rows.row_count
        row_count = self.entity_count + sampler.rows.column_count + 2
        self.factors = np.zeros((row_count, 0), np.float32)
        self.bias = np.zeros(row_count, np.float32)
        self.covariance, self.bias_variance = np.zeros((0, 0)), 0.0
        """Of an entity's weights around their prior mean."""
        # The truncation error should be smallest for the most frequently queried pairs.
        self._row_weights = (1.0 + sampler.rows.counts).astype(np.float32)[:, None] ** 0.4
        self._row_weights /= np.linalg.norm(self._row_weights)
        implicit = sampler.groups[2]
        counts = implicit.pattern.column_counts
        self._unrated = np.flatnonzero(counts == 0)
        # New entities that will become popular are queried more often.
        weight = np.sqrt(counts, dtype=np.float32)
        weight *= estimate_new_id_probability(counts) / max(weight.sum(), 1)
        self._cold_start_log_count = np.float32(np.log1p(counts) @ weight)
        self._mean_log_count = np.float32(np.log1p(counts).mean())
        self._cold_start_features = implicit.pattern.to_scipy() @ (implicit.weight * weight)

    def collect_sample(self, vectors: Floats) -> dict[str, np.ndarray]:
        """Return `vectors` and the sampler's current prior, as the quantities to average."""
        # The constant, the log rating count and the implicit features, which a fold-in evaluates.
        features = self.sampler.features.vectors[:, : 2 + self.sampler.rows.column_count]
        return {"vectors": vectors, "variance": 1 / self.sampler.precision, "features": features}

    def compute_cold_start_vector(self, window: _RunningMeans) -> tuple[Floats, Floats]:
        """Return a cold-start entity's vector, and the term of it that its expected history adds.

        The vector is a mixture: the entity is either rare, like those with the fewest ratings, or
        new, like an average one.
        """
        features = from_planes(window["features"])
        constant, log_count, implicit = features[0], features[1], features[2:]
        history_term = self._cold_start_log_count * log_count + self._cold_start_features @ implicit
        return constant - self._mean_log_count * log_count + history_term, history_term

    def append_window(self, window: _RunningMeans, other_cold_start: Floats, weight: float) -> None:
        """Append a window's mean factors as new columns.

        Args:
            window: The means of `collect_sample` over the window.
            other_cold_start: The opposite side's cold-start vector.
            weight: The window's fraction of all samples.
        """
        rank, variance = self.sampler.rank, window["variance"]
        cold_start, history_term = self.compute_cold_start_vector(window)
        features = from_planes(window["features"])
        rows = np.vstack([window["vectors"] - cold_start, features[2:], features[1], -history_term])
        rows[self._unrated] += history_term
        other_factors = other_cold_start[:rank]
        self.bias += weight * (rows[:, rank] + rows[:, :rank] @ other_factors)
        self.bias_variance += weight * float(variance[rank] + variance[:rank] @ other_factors**2)
        self.factors = np.hstack([self.factors, rows[:, :rank] * np.float32(np.sqrt(weight))])
        old_rank = len(self.covariance)
        self.covariance = np.pad(self.covariance, (0, rank))
        self.covariance[old_rank:, old_rank:] = np.diag(variance[:rank])

    def compute_gram_root(self) -> Doubles:
        """Return R such that R'R is the weighted Gram matrix of the entities' factors."""

        def compute_gram(start: int, stop: int) -> Doubles:
            weighted = self.factors[start:stop] * self._row_weights[start:stop]
            return (weighted.T @ weighted).astype(np.float64)

        gram = sum(over(spans(self.entity_count, _CHUNK_ROWS), compute_gram))
        eigenvalues, eigenvectors = np.linalg.eigh(gram)
        return np.sqrt(np.maximum(eigenvalues, 0))[:, None] * eigenvectors.T

    def project_factors(self, projection: Doubles) -> None:
        """Multiply the factors by `projection`, of shape (current rank, new rank)."""
        old, matrix = self.factors, projection.astype(np.float32)
        new = self.factors = np.empty((len(old), projection.shape[1]), np.float32)
        over(
            spans(len(old), _CHUNK_ROWS),
            lambda start, stop: np.matmul(old[start:stop], matrix, out=new[start:stop]),
        )
        self.covariance = projection.T @ self.covariance @ projection

    def build_prior(self, noise_variance: float) -> Prior:
        """Return the ridge penalties that are equivalent to the learned prior."""
        rank = self.factors.shape[1]
        penalty = np.ones(get_padded_width(rank), np.float32)
        penalty[:rank] = noise_variance / (np.diag(self.covariance) + 1e-9)
        return Prior(rank, penalty, noise_variance / self.bias_variance)

    def get_feature_weights(self) -> tuple[Floats, Floats]:
        """Return the factors and the biases of the feature rows."""
        start = self.entity_count
        return pad_matrix(self.factors[start:]), self.bias[start:].copy()


class PosteriorAverager:
    """Call `add_sample` after each of `sample_count` sweeps, then `build_posterior`."""

    def __init__(self, chain: GibbsChain, sample_count: int, max_rank: int) -> None:
        self._chain, self._sample_count, self._max_rank = chain, sample_count, max_rank
        self._users, self._items = _FactorAccumulator(chain.users), _FactorAccumulator(chain.items)
        self._user_window, self._item_window = _RunningMeans(), _RunningMeans()
        self._means, self._intercept = _RunningMeans(), 0.0

    def add_sample(self) -> None:
        """Add the chain's current state to the average."""
        chain = self._chain
        self._user_window.add_sample(self._users.collect_sample(chain.users.conditional_means))
        self._item_window.add_sample(self._items.collect_sample(chain.items.vectors))
        values: dict[Any, Any] = {"noise_variance": 1 / chain.noise_precision}
        for index, effects in enumerate(chain.session_effects):
            values |= {("bias", index): effects.bias, ("variance", index): effects.variance}
        if chain.cutpoints:
            values["cutpoints"] = chain.cutpoints.bounds[1:-1]
            for key, sampler in (("user_variance", chain.users), ("item_variance", chain.items)):
                values[key] = 1 / sampler.noise_weights + sampler.predictive_variance
        self._means.add_sample(values)
        if self._user_window.count == _WINDOW_SWEEPS or self._means.count == self._sample_count:
            self._merge_window()
            self._truncate_rank()

    def build_posterior(self) -> Posterior:
        """Return the fitted model."""
        chain, means, users, items = self._chain, self._means, self._users, self._items
        data, noise_variance = chain.data, means["noise_variance"]
        # Constant ratings must give constant predictions, so the sampling noise is scaled away.
        rating_std = data.std if data.scale[0] < data.scale[1] else 1e-6
        mean, std = (0.0, 1.0) if chain.cutpoints else (data.mean, rating_std)
        session_effects = tuple(
            replace(effects, bias=means["bias", index], variance=means["variance", index])
            for index, effects in enumerate(chain.session_effects)
        )
        return Posterior(
            mean + std * self._intercept,
            std,
            users.bias[: users.entity_count].copy(),
            items.bias[: items.entity_count].copy(),
            pad_matrix(users.factors[: users.entity_count]),
            pad_matrix(items.factors[: items.entity_count]),
            users.build_prior(noise_variance),
            items.build_prior(noise_variance),
            *users.get_feature_weights(),
            *items.get_feature_weights(),
            noise_variance,
            session_effects,
            self._build_link() if chain.cutpoints else None,
            chain.items.rows.counts,
        )

    def _merge_window(self) -> None:
        rank, weight = self._chain.users.rank, self._user_window.count / self._sample_count
        user, _ = self._users.compute_cold_start_vector(self._user_window)
        item, _ = self._items.compute_cold_start_vector(self._item_window)
        self._intercept += weight * float(user[rank] + item[rank] + user[:rank] @ item[:rank])
        self._users.append_window(self._user_window, item, weight)
        self._items.append_window(self._item_window, user, weight)
        self._user_window, self._item_window = _RunningMeans(), _RunningMeans()

    def _truncate_rank(self) -> None:
        user_root, item_root = self._users.compute_gram_root(), self._items.compute_gram_root()
        left, singular_values, right = np.linalg.svd(user_root @ item_root.T)
        leading = singular_values[: self._max_rank]
        scale = (leading > 1e-6 * leading[0]) / np.sqrt(leading + 1e-30)
        self._users.project_factors(item_root.T @ right[: len(leading)].T * scale)
        self._items.project_factors(user_root.T @ left[:, : len(leading)] * scale)

    def _build_link(self) -> ProbitLink:
        user_variance, item_variance = self._means["user_variance"], self._means["item_variance"]
        levels = self._chain.data.levels
        assert levels is not None
        # Both sides' variances include the noise variance, which is 1.
        mean_variance = float(user_variance.mean() + item_variance.mean() - 1)
        return ProbitLink(
            levels,
            self._means["cutpoints"],
            mean_variance,
            user_variance - user_variance.mean(),
            item_variance - item_variance.mean(),
        )
