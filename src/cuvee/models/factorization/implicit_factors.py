"""The implicit factors y of SVD++ and AFM: s_u = sum(y_j) / sqrt(|N(u)|) over a user's features j.

A feature is a known item, or an (item, bin) pair, such as an item and its rating. SGD uses s_u as
the prior mean of the user's factors. After each epoch, one sweep of coordinate descent refits y to
those factors. The sweep needs no learning rate, is linear in the number of entries, and treats
each factor independently, so threads split the factors and do not affect the result.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cuvee.arrays import Floats, Ints, Longs
from cuvee.compute.kernel import kernel
from cuvee.compute.memory import require_memory
from cuvee.compute.simd import (
    LANES,
    allocate_padded,
    get_padded_width,
    load,
    pad_matrix,
    splat,
    store,
)
from cuvee.compute.threads import over, parallel_map, split_rows_by_nnz
from cuvee.data.csr import CSRPattern
from cuvee.data.ratings import Ratings
from cuvee.errors import CuveeError


def build_binned_pattern(rows: CSRPattern, bins: np.ndarray, bin_count: int) -> CSRPattern:
    """Return the users × (item, bin) pattern, given the bin of each entry of `rows`."""
    if rows.column_count * bin_count > np.iinfo(np.int32).max:
        raise CuveeError(
            f"{rows.column_count:,} items in {bin_count} bins exceed the int32 index range"
        )
    return CSRPattern(
        rows.offsets, rows.indices * np.int32(bin_count) + bins, rows.column_count * bin_count
    )


def sum_binned_factors(data: Ratings, bins: np.ndarray, factors: Floats) -> Floats:
    """Return the contribution of `factors[item, bin]` to each s_u, given each row's bin."""
    item_count, bin_count, width = factors.shape
    sums = build_binned_pattern(data.rows, bins, bin_count).to_scipy() @ factors.reshape(
        item_count * bin_count, width
    )
    return sums / compute_sqrt_counts(data)[:, None]


def compute_sqrt_counts(data: Ratings) -> Floats:
    """Return sqrt(|N(u)|) for each user, or 1 for a user without known items."""
    return np.sqrt(np.maximum(data.known.counts, 1), dtype=np.float32)


@dataclass
class _FeatureGroup:
    """One group of features. `strips` holds y in blocks of `LANES` factors, one per task."""

    users_by_feature: CSRPattern
    ranges: list[tuple[int, int]]
    penalty: float
    strips: list[Floats]
    curvature: Floats


class ImplicitFactorTrainer:
    """Trains y. Each of `feature_groups` is a users × features pattern and its L2 penalty."""

    def __init__(
        self, data: Ratings, feature_groups: Sequence[tuple[CSRPattern, float]], rank: int
    ) -> None:
        byte_count = sum(
            16 * len(pattern) + 12 * pattern.column_count * rank for pattern, _ in feature_groups
        )
        require_memory(byte_count, "Implicit feedback")
        self._sqrt_counts = compute_sqrt_counts(data)
        self._strip_count = get_padded_width(rank) // LANES
        self._groups = []
        for pattern, penalty in feature_groups:
            users_by_feature = pattern.transpose[0]
            strips = [
                allocate_padded(pattern.column_count, LANES) for _ in range(self._strip_count)
            ]
            ranges = split_rows_by_nnz(users_by_feature.offsets, 1 << 20)
            curvature = np.zeros(pattern.column_count, np.float32)
            self._groups.append(_FeatureGroup(users_by_feature, ranges, penalty, strips, curvature))

    def set_user_weights(self, weight: np.ndarray) -> None:
        """Set each user's weight in the loss sum(weight * |factors - s_u|^2)."""
        self._residual_scale = (weight / self._sqrt_counts).astype(np.float32)
        self._feature_weight = self._residual_scale / self._sqrt_counts
        for group in self._groups:
            csr = group.users_by_feature.offsets, group.users_by_feature.indices
            over(group.ranges, _sum_curvatures, *csr, self._feature_weight, group.curvature)

    def refit(
        self, factors: Floats, prior_means: Floats, tracking: Floats, reset_fraction: float
    ) -> None:
        """Fit y to the user `factors`, and update `prior_means`, which holds s_u, in place.

        Each user's factors then move by the fraction `tracking[user]` of the change in s_u, and by
        `reset_fraction` of their remaining distance to s_u.
        """

        def refit_strip(strip: int) -> None:
            residuals, first = allocate_padded(len(factors), LANES), strip * LANES
            _gather_residuals(factors, prior_means, first, self._residual_scale, residuals)
            for group in self._groups:
                csr = group.users_by_feature.offsets, group.users_by_feature.indices
                problem = (
                    group.curvature,
                    group.penalty,
                    self._feature_weight,
                    residuals,
                    group.strips[strip],
                )
                over(group.ranges, _sweep_features, *csr, *problem)
            _update_prior_means(
                factors,
                prior_means,
                first,
                self._residual_scale,
                residuals,
                tracking,
                reset_fraction,
            )

        parallel_map(refit_strip, range(self._strip_count))

    def get_factors(self, group_index: int) -> Floats:
        """Return a padded copy of one group's y, with a row per feature."""
        return pad_matrix(np.hstack(self._groups[group_index].strips))


@kernel
def _sum_curvatures(
    start: int, stop: int, offsets: Longs, user: Ints, feature_weight: Floats, curvature: Floats
) -> None:
    for feature in range(start, stop):
        total = 0.0
        for n in range(offsets[feature], offsets[feature + 1]):
            total += feature_weight[np.uint32(user[np.uint64(n)])]
        curvature[feature] = total


@kernel
def _gather_residuals(
    factors: Floats, prior_means: Floats, first: int, residual_scale: Floats, residuals: Floats
) -> None:
    for u in range(len(residuals)):
        store(
            residuals,
            u,
            0,
            residual_scale[u] * (load(factors, u, first) - load(prior_means, u, first)),
        )


@kernel
def _sweep_features(
    start: int,
    stop: int,
    offsets: Longs,
    user: Ints,
    curvature: Floats,
    penalty: float,
    feature_weight: Floats,
    residuals: Floats,
    y: Floats,
) -> None:
    """Minimize the loss over each y in turn, keeping `residuals` up to date."""
    for feature in range(start, stop):
        first, last = offsets[feature], offsets[feature + 1]
        even, odd = splat(0), splat(0)  # Two accumulators hide the latency of addition.
        for n in range(first, last - 1, 2):
            even += load(residuals, user[np.uint64(n)], 0)
            odd += load(residuals, user[np.uint64(n + 1)], 0)
        if (last - first) % 2:
            even += load(residuals, user[last - 1], 0)
        delta = (even + odd - penalty * load(y, feature, 0)) / (curvature[feature] + penalty)
        store(y, feature, 0, load(y, feature, 0) + delta)
        for n in range(first, last):
            u = np.uint32(user[np.uint64(n)])
            store(residuals, u, 0, load(residuals, u, 0) - feature_weight[u] * delta)


@kernel
def _update_prior_means(
    factors: Floats,
    prior_means: Floats,
    first: int,
    residual_scale: Floats,
    residuals: Floats,
    tracking: Floats,
    reset_fraction: float,
) -> None:
    for u in range(len(residuals)):
        vector = load(factors, u, first)
        new_mean = vector - load(residuals, u, 0) / residual_scale[u]
        vector += tracking[u] * (new_mean - load(prior_means, u, first))
        store(prior_means, u, first, new_mean)
        store(factors, u, first, vector + reset_fraction * (new_mean - vector))
