"""The regression behind every global effect: one ridge-regularised slope for each group.

Over a group's ratings, slope = sum(x z) / (sum(x^2) + penalty), where z is the residual and x the
regressor minus its group mean. A missing (NaN) regressor is imputed with that mean, and `x=None`
stands for the constant 1. `xx` and `xz` name the two sums.
"""

import math
from dataclasses import replace
from typing import Annotated

import numpy as np

from cuvee.arrays import Doubles, Floats, Ints, Longs
from cuvee.compute.kernel import inline, kernel
from cuvee.compute.search import lower_bound
from cuvee.compute.threads import over, spans, split_rows_by_nnz
from cuvee.data.ratings import DAY
from cuvee.models.effects.covariates import GroupStatistics
from cuvee.stored import Shape, Stored

_SHRINKAGE_GRID = 0.25 * 2.0 ** np.arange(16)
"""The candidate penalties, in units of ratings."""
_BANDWIDTH_GRID_DAYS = (1.0, 8.0, 64.0, 512.0)
_MIN_DEVIANCE_REDUCTION = 4.0
"""An effect is dropped unless it raises twice the log likelihood by this much."""
_MAX_SAMPLE_SIZE = 1 << 17
"""The approximate upper limit on the groups or ratings on which a penalty is selected."""


class StaticSlopes(Stored, tag="static_slopes"):
    """Slopes that do not depend on time."""

    regressor_mean: Annotated[Floats, Shape("groups")]
    slope: Annotated[Floats, Shape("groups")]
    penalty: float

    @classmethod
    def fit(
        cls, groups: GroupStatistics, x: Floats | None, residual: Floats, shrinkage: float | None
    ) -> StaticSlopes | None:
        """Fit the slopes and subtract their effect from `residual`; None if it is not significant.

        If `shrinkage` is None, the penalty maximises the marginal likelihood under a normal prior.
        """
        mean, xx, xz = _compute_centred_sums(groups, x, residual)
        if not (mean_square := xx.sum() / max(len(residual), 1)):
            return None
        if shrinkage is None:
            stride, penalties = 1 + len(xx) // _MAX_SAMPLE_SIZE, mean_square * _SHRINKAGE_GRID
            precisions = xx[::stride] + penalties[:, None]
            explained = (xz[::stride] ** 2 / precisions).sum(axis=1) / _estimate_variance(residual)
            deviance_reduction = explained - np.log(precisions / penalties[:, None]).sum(axis=1)
            if deviance_reduction.max() < _MIN_DEVIANCE_REDUCTION:
                return None
            shrinkage = _SHRINKAGE_GRID[deviance_reduction.argmax()]
        penalty = float(mean_square * shrinkage)
        slopes = cls(mean, (xz / (xx + penalty)).astype(np.float32), penalty)
        slopes.subtract_effect(groups.group, x, None, residual)
        return slopes

    def refit(self, groups: GroupStatistics, x: Floats | None, residual: Floats) -> StaticSlopes:
        """Like `fit` for other groups, with this penalty."""
        mean, xx, xz = _compute_centred_sums(groups, x, residual)
        slopes = StaticSlopes(mean, (xz / (xx + self.penalty)).astype(np.float32), self.penalty)
        slopes.subtract_effect(groups.group, x, None, residual)
        return slopes

    def subtract_effect(
        self, group: Ints, x: Floats | None, time: Ints | None, out: Floats
    ) -> None:
        """Subtract each query's effect from `out`. The effect is zero where `group` is -1."""
        _subtract_static_effect(group, _to_kernel_array(x), self.regressor_mean, self.slope, out)


class TimeVaryingSlopes(Stored, tag="time_varying_slopes"):
    """Slopes in which a rating has the weight exp(-|days from the query| / bandwidth_days).

    Both sums are stored for each cell: a day on which a group has ratings. Between two such days, a
    sum is one rising plus one falling exponential, so its values on those days determine it.
    """

    regressor_mean: Annotated[Floats, Shape("groups")]
    offsets: Annotated[Longs, Shape("groups+1", splits="cells")]
    day: Annotated[Ints, Shape("cells")]
    xx: Annotated[Floats, Shape("cells")]
    xz: Annotated[Floats, Shape("cells")]
    bandwidth_days: float
    penalty: float

    @classmethod
    def fit(
        cls, groups: GroupStatistics, x: Floats | None, residual: Floats, shrinkage: float | None
    ) -> TimeVaryingSlopes | None:
        """Like `StaticSlopes.fit`; bandwidth and penalty minimise the leave-one-out error."""
        mean, x, daily_sums = _compute_daily_sums(groups, x, residual)
        if not (mean_square := daily_sums[0].sum() / max(len(residual), 1)):
            return None
        penalties = mean_square * (_SHRINKAGE_GRID if shrinkage is None else np.array([shrinkage]))
        cell, stride = groups.day_index.cell, 1 + len(residual) // _MAX_SAMPLE_SIZE
        sample = cell[::stride].copy(), x[::stride].copy(), residual[::stride].copy()
        best, best_gain = None, -np.inf
        if shrinkage is None:
            best_gain = _MIN_DEVIANCE_REDUCTION * _estimate_variance(residual)
        for bandwidth_days in _BANDWIDTH_GRID_DAYS:
            slopes = cls._from_daily_sums(groups, mean, daily_sums, bandwidth_days, 0.0)
            gains = _compute_gains(*sample, slopes.xx, slopes.xz, penalties)
            if gains.max() > best_gain:
                best = replace(slopes, penalty=float(penalties[gains.argmax()]))
                best_gain = gains.max()
        if best:
            _subtract_leave_one_out_effect(cell, x, best.xx, best.xz, best.penalty, residual)
        return best

    def refit(
        self, groups: GroupStatistics, x: Floats | None, residual: Floats
    ) -> TimeVaryingSlopes:
        """Like `fit` for other groups, with this bandwidth and penalty."""
        mean, x, daily_sums = _compute_daily_sums(groups, x, residual)
        slopes = self._from_daily_sums(groups, mean, daily_sums, self.bandwidth_days, self.penalty)
        cell = groups.day_index.cell
        _subtract_leave_one_out_effect(cell, x, slopes.xx, slopes.xz, self.penalty, residual)
        return slopes

    def subtract_effect(
        self, group: Ints, x: Floats | None, time: Ints | None, out: Floats
    ) -> None:
        """Subtract each query's effect from `out`. The effect is zero where `group` is -1."""
        assert time is not None
        tables = self.regressor_mean, self.offsets, self.day, self.xx, self.xz
        _subtract_time_varying_effect(
            group, _to_kernel_array(x), time, *tables, self.bandwidth_days, self.penalty, out
        )

    @classmethod
    def _from_daily_sums(
        cls,
        groups: GroupStatistics,
        regressor_mean: Floats,
        daily_sums: Doubles,
        bandwidth_days: float,
        penalty: float,
    ) -> TimeVaryingSlopes:
        offsets, day = groups.day_index.offsets, groups.day_index.day
        xx, xz = np.empty(len(day), np.float32), np.empty(len(day), np.float32)
        group_spans = split_rows_by_nnz(offsets, 1 << 17)
        over(group_spans, _smooth_sums, offsets, day, daily_sums, bandwidth_days, xx, xz)
        return cls(regressor_mean, offsets, day, xx, xz, bandwidth_days, penalty)


def _to_kernel_array(x: Floats | None) -> Floats:
    """Kernels take an empty regressor for the constant 1."""
    return np.empty(0, np.float32) if x is None else x


def _estimate_variance(residual: Floats) -> float:
    sample = residual[:: 1 + len(residual) // _MAX_SAMPLE_SIZE]
    return float(np.square(sample, dtype=np.float64).mean()) + 1e-12


def _compute_centred_sums(
    groups: GroupStatistics, x: Floats | None, z: Floats
) -> tuple[Floats, Doubles, Doubles]:
    """Return for each group the mean of x, and sum(x^2) and sum(x z) with x centred on it."""
    group_count = len(groups.counts)
    row_spans = spans(len(z), max(1 << 18, 32 * group_count, len(z) // 16)) or [(0, 0)]
    partial_sums = over(row_spans, _sum_moments, groups.group, group_count, _to_kernel_array(x), z)
    count, x_sum, z_sum, xx, xz = sum(partial_sums[1:], partial_sums[0]).T
    if x is None:
        return np.zeros(group_count, np.float32), xx, xz
    mean = x_sum / np.maximum(count, 1)
    centred_xx, centred_xz = xx - mean * x_sum, xz - mean * z_sum
    has_variance = centred_xx > 1e-10 * xx  # Anything smaller is rounding error.
    return mean.astype(np.float32), has_variance * centred_xx, has_variance * centred_xz


def _compute_daily_sums(
    groups: GroupStatistics, x: Floats | None, z: Floats
) -> tuple[Floats, Floats, Doubles]:
    """Return the group means of x, the centred x, and `xx` and `xz` of shape (2, cells)."""
    mean = _compute_centred_sums(groups, x, z)[0]
    x = np.ones_like(z) if x is None else np.nan_to_num(x - mean[groups.group], copy=False)
    cell = groups.day_index.cell
    return mean, x, np.stack([np.bincount(cell, x * x), np.bincount(cell, x * z)])


@inline
def _get_centred_regressor(x: Floats, n: int, mean: float) -> np.float32:
    if len(x) == 0:
        return np.float32(1)
    return np.float32(0) if np.isnan(x[n]) else x[n] - mean


@kernel
def _sum_moments(
    start: int, stop: int, group: Ints, group_count: int, x: Floats, z: Floats
) -> Doubles:
    """Return each group's sums of 1, x, z, x^2 and x z."""
    sums = np.zeros((group_count, 5))
    for n in range(start, stop):
        g, value = np.uint64(group[n]), np.float64(x[n]) if len(x) else 1.0
        if not np.isnan(value):
            sums[g, 0] += 1
            sums[g, 1] += value
            sums[g, 2] += z[n]
            sums[g, 3] += value * value
            sums[g, 4] += value * z[n]
    return sums


@kernel
def _subtract_static_effect(
    group: Ints, x: Floats, mean: Floats, slope: Floats, out: Floats
) -> None:
    for n in range(len(group)):
        if group[n] >= 0:
            out[n] -= slope[group[n]] * _get_centred_regressor(x, n, mean[group[n]])


@kernel
def _smooth_sums(
    start: int,
    stop: int,
    offsets: Longs,
    day: Ints,
    daily_sums: Doubles,
    bandwidth_days: float,
    xx: Floats,
    xz: Floats,
) -> None:
    """Apply a two-sided exponential filter, as a forward and a backward pass."""
    for group in range(start, stop):
        first, last = offsets[group], offsets[group + 1]
        running_xx = running_xz = 0.0
        for cell in range(first, last):
            decay = math.exp((day[max(cell - 1, first)] - day[cell]) / bandwidth_days)
            running_xx = running_xx * decay + daily_sums[0, cell]
            running_xz = running_xz * decay + daily_sums[1, cell]
            xx[cell], xz[cell] = running_xx, running_xz
        running_xx = running_xz = 0.0
        for cell in range(last - 1, first, -1):
            decay = math.exp((day[cell - 1] - day[cell]) / bandwidth_days)
            running_xx = (running_xx + daily_sums[0, cell]) * decay
            running_xz = (running_xz + daily_sums[1, cell]) * decay
            xx[cell - 1] += running_xx
            xz[cell - 1] += running_xz


@inline
def _predict_leave_one_out(x: float, z: float, xx: float, xz: float, penalty: float) -> float:
    """Return the effect on the rating (x, z), after removing it from `xx` and `xz`."""
    return x * (xz - x * z) / (max(xx - x * x, 0) + penalty)


@kernel
def _compute_gains(
    cell: Ints, x: Floats, z: Floats, xx: Floats, xz: Floats, penalties: Doubles
) -> Doubles:
    """Return for each penalty the reduction in the sum of squared leave-one-out errors."""
    gains = np.zeros(len(penalties))
    for n in range(len(cell)):
        regressor, residual, cell_xx, cell_xz = x[n], z[n], xx[cell[n]], xz[cell[n]]
        for index in range(len(penalties)):
            effect = _predict_leave_one_out(regressor, residual, cell_xx, cell_xz, penalties[index])
            gains[index] += effect * (2 * residual - effect)
    return gains


@kernel
def _subtract_leave_one_out_effect(
    cell: Ints, x: Floats, xx: Floats, xz: Floats, penalty: float, z: Floats
) -> None:
    for n in range(len(cell)):
        z[n] -= _predict_leave_one_out(x[n], z[n], xx[cell[n]], xz[cell[n]], penalty)


@kernel
def _subtract_time_varying_effect(
    group: Ints,
    x: Floats,
    time: Ints,
    mean: Floats,
    offsets: Longs,
    day: Ints,
    xx: Floats,
    xz: Floats,
    bandwidth_days: float,
    penalty: float,
    out: Floats,
) -> None:
    for n in range(len(group)):
        g, query_day = group[n], time[n] // DAY
        if g < 0 or offsets[g] == offsets[g + 1]:
            continue
        first, last = offsets[g], offsets[g + 1] - 1
        right = lower_bound(day, min(first + 1, last), last, query_day + 1)
        left = max(right - 1, first)
        left_weight = math.exp(-abs(query_day - day[left]) / bandwidth_days)
        right_weight = math.exp(-abs(query_day - day[right]) / bandwidth_days)
        if query_day <= day[left]:
            right_weight = 0.0
        elif query_day >= day[right]:
            left_weight = 0.0
        else:
            determinant = 1 - (left_weight * right_weight) ** 2
            left_weight, right_weight = (
                left_weight * (1 - right_weight**2) / determinant,
                right_weight * (1 - left_weight**2) / determinant,
            )
        query_xx = left_weight * xx[left] + right_weight * xx[right]
        slope = (left_weight * xz[left] + right_weight * xz[right]) / (query_xx + penalty)
        out[n] -= slope * _get_centred_regressor(x, n, mean[g])
