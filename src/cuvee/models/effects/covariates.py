"""The covariates of the global effects: one number for each user or each item."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

import numpy as np

from cuvee.arrays import Doubles, Floats, Ints, Longs, compute_offsets
from cuvee.compute.kernel import kernel
from cuvee.compute.threads import over, spans
from cuvee.data.ratings import DAY, Pairs, Ratings
from cuvee.stored import Shape, Stored

type Side = Literal["user", "item", "all"]
"""What the ratings are grouped by; "all" is a single group."""

# Model files store the covariates' names.
TIME_COVARIATES = frozenset({"age", "lone_days", "days_apart"})
ATTRIBUTE_COVARIATES = frozenset({"year", "title_length", "title_digits"})
"""An item's value comes from its side features; a user's is the mean over the rated items."""

_PSEUDO_COUNT = 5
"""The weight, in ratings, of the prior of a mean or a variance."""

_NO_TIMES = np.empty(0, np.int32)


def get_group_indices(side: Side, pairs: Pairs) -> Ints:
    """Return each pair's user index, its item index, or 0 for the side "all"."""
    return np.zeros(len(pairs), np.int32) if side == "all" else getattr(pairs, side)


class Covariate(Stored, tag="covariate"):
    """One number for each user or item; NaN if it is missing."""

    value: Annotated[Floats, Shape("groups")]
    last_day: int | None = None
    """If set, `value` is a day, and the covariate is min(query day, last_day) - value."""
    square_root: bool = False

    def compute_values(self, group: Ints, time: Ints | None) -> Floats:
        """Return the covariate for each query; NaN where `group` is -1."""
        out = np.empty(len(group), np.float32)
        time = _NO_TIMES if self.last_day is None or time is None else time
        _gather_values(group, time, self.last_day or 0, self.value, self.square_root, out)
        return out


@dataclass
class DayIndex:
    """The days on which each group has ratings: group n has day[offsets[n] : offsets[n + 1]]."""

    offsets: Longs
    day: Ints
    cell: Ints
    """For each rating, the index in `day` of its (group, day) pair."""

    @classmethod
    def from_times(cls, group: Ints, group_count: int, time: Ints) -> DayIndex:
        day_offset = 1 << 15  # Every int32 time is within this many days of day 0.
        stride = 2 * day_offset
        keys = group.astype(np.int64) * stride + (time // DAY + day_offset)
        unique_keys, cell = np.unique(keys, return_inverse=True)
        offsets = np.searchsorted(unique_keys, np.arange(group_count + 1) * stride)
        day = unique_keys % stride - day_offset
        return cls(offsets, day.astype(np.int32), cell.astype(np.int32))


class GroupStatistics:
    """Statistics of `target`, which has a value for each rating, grouped by `side`."""

    def __init__(self, side: Side, data: Ratings, target: Floats) -> None:
        self.side, self.target, self._data = side, target, data
        self.group = get_group_indices(side, data.to_pairs())

    @cached_property
    def counts(self) -> Longs:
        if self.side == "all":
            return np.array([len(self.group)])
        return self._data.rows.counts if self.side == "user" else self._data.rows.column_counts

    @cached_property
    def day_index(self) -> DayIndex:
        assert self._data.time is not None
        return DayIndex.from_times(self.group, len(self.counts), self._data.time)

    @cached_property
    def means(self) -> Floats:
        """Each group's mean target, shrunk towards zero."""
        return self._compute_shrunk_means(self.target, 0)

    def compute_covariate(self, name: str, source: Floats | None) -> tuple[Covariate, Floats]:
        """Return the covariate `name`, and its value for each rating without that rating's target.

        `source` is the opposite side's `means` for "net_mean", the items' values for one of
        `ATTRIBUTE_COVARIATES`, and otherwise None.
        """
        match name:
            case "mean":
                return self._compute_leave_one_out_means(self.target, 0)
            case "net_mean":
                assert source is not None
                opposite = self._data.item if self.side == "user" else self._data.user
                return self._compute_leave_one_out_means(self.target - source[opposite], 0)
            case "spread":  # The standard deviation.
                deviations = self.target - self.means[self.group]
                squares = np.square(deviations, out=deviations)
                return self._compute_leave_one_out_means(squares, 1, square_root=True)
            case "count":
                covariate = Covariate(self.counts.astype(np.float32), square_root=True)
            case "age":
                covariate = self._compute_age()
            case "lone_days":
                covariate = self._compute_single_rating_day_fraction()
            case "days_apart":
                covariate = self._compute_mean_day_interval()
            case _:
                assert source is not None
                is_item = self.side == "item"
                covariate = Covariate(source if is_item else self._average_item_values(source))
        return covariate, covariate.compute_values(self.group, self._data.time)

    def _compute_shrunk_means(self, values: Floats, prior_mean: float) -> Floats:
        sums = _sum_by_group(self.group, values, len(self.counts)) + _PSEUDO_COUNT * prior_mean
        return (sums / (self.counts + _PSEUDO_COUNT)).astype(np.float32)

    def _compute_leave_one_out_means(
        self, values: Floats, prior_mean: float, square_root: bool = False
    ) -> tuple[Covariate, Floats]:
        # A regressor that contains its own target shows a spurious effect, most of all when sparse.
        means = self._compute_shrunk_means(values, prior_mean)
        scale = (1 / (self.counts + (_PSEUDO_COUNT - 1))).astype(np.float32)
        out = np.empty(len(values), np.float32)
        arguments = self.group, values, means, scale, square_root, out
        over(spans(len(out), 1 << 20), _remove_self_from_means, *arguments)
        return Covariate(means, square_root=square_root), out

    def _average_item_values(self, item_values: Floats) -> Floats:
        values = item_values[self._data.item]
        is_present = ~np.isnan(values)
        group, group_count = self.group[is_present], len(self.counts)
        sums = _sum_by_group(group, values[is_present], group_count)
        return _divide_or_nan(sums, np.bincount(group, minlength=group_count))

    def _compute_age(self) -> Covariate:
        assert self._data.time is not None
        first_days = _find_first_days(self.group, self._data.time, len(self.counts))
        return Covariate(first_days, last_day=self._data.now // DAY, square_root=True)

    def _compute_single_rating_day_fraction(self) -> Covariate:
        offsets = self.day_index.offsets
        cumulative_counts = compute_offsets(np.bincount(self.day_index.cell) == 1)
        return Covariate(_divide_or_nan(np.diff(cumulative_counts[offsets]), np.diff(offsets)))

    def _compute_mean_day_interval(self) -> Covariate:
        offsets, day = self.day_index.offsets, np.append(self.day_index.day, 0)
        durations = day[offsets[1:] - 1] - day[offsets[:-1]]
        return Covariate(_divide_or_nan(durations, np.diff(offsets)), square_root=True)


def extract_attribute_covariates(data: Ratings) -> dict[str, Floats]:
    """Return the items' values of those `ATTRIBUTE_COVARIATES` that the side features provide."""
    attributes, covariates = data.item_attributes, {}
    if attributes is not None and attributes.year is not None:
        covariates["year"] = attributes.year
    if attributes is not None and attributes.titles is not None:
        titles = attributes.titles.str.replace(r"\s*\(\d{4}\)\s*$", "")
        covariates["title_length"] = titles.str.len_chars().cast(float).to_numpy()
        covariates["title_digits"] = titles.str.contains(r"\d").cast(float).to_numpy()
    return {name: values.astype(np.float32) for name, values in covariates.items()}


def _divide_or_nan(sums: np.ndarray, counts: np.ndarray) -> Floats:
    return np.where(counts > 0, sums / np.maximum(counts, 1), np.nan).astype(np.float32)


@kernel
def _gather_values(
    group: Ints, time: Ints, last_day: int, value: Floats, square_root: bool, out: Floats
) -> None:
    for n in range(len(group)):
        x = value[group[n]] if group[n] >= 0 else np.float32(np.nan)
        if len(time):
            x = np.float32(min(time[n] // DAY, last_day)) - x
        if square_root:
            x = np.sqrt(np.float32(0) if x < 0 else x)
        out[n] = x


@kernel
def _remove_self_from_means(
    start: int,
    stop: int,
    group: Ints,
    values: Floats,
    means: Floats,
    scale: Floats,
    square_root: bool,
    out: Floats,
) -> None:
    for n in range(start, stop):
        x = means[group[n]] + scale[group[n]] * (means[group[n]] - values[n])
        out[n] = np.sqrt(x) if square_root else x


@kernel
def _sum_by_group(group: Ints, values: Floats, group_count: int) -> Doubles:
    sums = np.zeros(group_count)
    for n in range(len(group)):
        sums[group[n]] += values[n]
    return sums


@kernel
def _find_first_days(group: Ints, time: Ints, group_count: int) -> Floats:
    first_days = np.full(group_count, np.nan, np.float32)
    for n in range(len(group)):
        if not first_days[group[n]] <= time[n] // DAY:  # Also true for NaN.
            first_days[group[n]] = time[n] // DAY
    return first_days
