"""The blender's inputs other than the base models' predictions.

They are computed from training rows only, which never include a held-out row.
"""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Self

import numpy as np

from cuvee.arrays import Floats, Longs, rows_of
from cuvee.data.cold_start import estimate_new_id_probability
from cuvee.data.ratings import DAY, Pairs, Ratings
from cuvee.errors import CuveeError
from cuvee.prediction.rating_statistics import (
    ITEM_FEATURE_NAMES,
    USER_FEATURE_NAMES,
    RatingStatistics,
)
from cuvee.prediction.temporal_features import TEMPORAL_FEATURE_NAMES, compute_temporal_features
from cuvee.stored import Shape, Stored

COUNT_FEATURE_NAMES = ("log_support", "log_item_support")
"""log(1 + rating count) of the user and of the item. They are always the first two columns."""
_STATIC_NAMES = (*COUNT_FEATURE_NAMES, *USER_FEATURE_NAMES, *ITEM_FEATURE_NAMES)
_ALL_NAMES = (*_STATIC_NAMES, *TEMPORAL_FEATURE_NAMES)


class MetaFeatures(Stored, tag="meta_features"):
    """Computes the columns `names` for any pairs."""

    names: tuple[str, ...]
    data: Ratings
    reference_time: int
    """The time that marks a query without a time."""
    item_rating_counts: Annotated[Longs, Shape("items")]
    statistics: RatingStatistics | None
    cold_start_probabilities: tuple[float, float]
    """The probability that a user, and that an item, without ratings is new and not just rare."""

    @classmethod
    def from_ratings(cls, data: Ratings, names: tuple[str, ...], reference_time: int) -> Self:
        statistics = None if names == COUNT_FEATURE_NAMES else RatingStatistics.from_ratings(data)
        user_counts, item_counts = data.rows.counts, data.rows.column_counts
        probabilities = (
            estimate_new_id_probability(user_counts),
            estimate_new_id_probability(item_counts),
        )
        return cls(names, data, reference_time, item_counts, statistics, probabilities)

    def check_invariants(self) -> None:
        available_names = _ALL_NAMES if self.statistics else COUNT_FEATURE_NAMES
        if unknown_names := set(self.names).difference(available_names):
            raise ValueError(f"MetaFeatures.names has unknown columns: {sorted(unknown_names)}")
        if self.data.time is None and not set(TEMPORAL_FEATURE_NAMES).isdisjoint(self.names):
            raise ValueError("MetaFeatures.names has temporal features, but the data has no times")

    def get_cold_start_probability(self, columns: Floats) -> Floats:
        """Return, for each row of `columns`, the probability that its user or item is new."""
        has_no_ratings = columns[:, : len(COUNT_FEATURE_NAMES)] == 0
        return (has_no_ratings * np.array(self.cold_start_probabilities, np.float32)).max(axis=1)

    def compute_columns(self, pairs: Pairs) -> Floats:
        """Return a matrix of shape (len(pairs), len(names))."""
        user_counts = rows_of(self.data.rows.counts, pairs.user)
        item_counts = rows_of(self.item_rating_counts, pairs.item)
        log_counts = np.log1p(np.column_stack([user_counts, item_counts]), dtype=np.float32)
        if self.statistics is None:
            return log_counts
        blocks = [
            log_counts,
            rows_of(self.statistics.user_features, pairs.user),
            rows_of(self.statistics.item_features, pairs.item),
            compute_temporal_features(self.data, self.statistics, pairs, self.reference_time),
        ]
        return np.hstack(blocks)[:, [_ALL_NAMES.index(name) for name in self.names]]

    def hide_times_unlike_latest(self, pairs: Pairs) -> Pairs:
        """Return `pairs` without the times that a "latest" validation set has no example of.

        Those are times before the user's last rating, and times after the end of the data. The
        exception is a query within a day of a history that was folded in with later times.
        """
        if pairs.time is None or self.data.time is None:
            return pairs
        if (pairs.time == self.reference_time).all():
            return pairs
        last_time = self._last_rating_times[pairs.user]
        end_time = np.maximum(last_time + DAY, self.reference_time)
        is_like_latest = (pairs.time >= last_time) & (pairs.time < end_time)
        return replace(pairs, time=np.where(is_like_latest, pairs.time, self.reference_time))

    @cached_property
    def _last_rating_times(self) -> Longs:
        """One for each user, and a last one for index -1. Without ratings, the lowest time."""
        assert self.data.time is not None
        times = np.full(len(self.data.users) + 1, np.iinfo(np.int32).min, np.int64)
        users = np.flatnonzero(self.data.rows.counts)
        times[users] = np.maximum.reduceat(self.data.time, self.data.rows.offsets[users])
        return times

    def for_users(self, data: Ratings) -> Self:
        """Return the features of the users of `data`, with the item features unchanged."""
        statistics = self.statistics.for_users(data) if self.statistics else None
        return replace(self, data=data, statistics=statistics)

    def apply_update(self, data: Ratings) -> Self:
        return self.from_ratings(data, self.names, data.now)


def select_meta_feature_names(
    data: Ratings, full: bool, required_names: tuple[str, ...]
) -> tuple[str, ...]:
    """Return the count features and `required_names`; with `full`, all that `data` supports."""
    available_names = _STATIC_NAMES if data.time is None else _ALL_NAMES
    for name in required_names:
        if name not in _ALL_NAMES:
            raise CuveeError(f"the blender requires {name!r}, which is not a meta-feature")
        if name not in available_names:
            raise CuveeError(f"the blender's input {name!r} needs times, and the data has none")
    selected_names = available_names if full else (*COUNT_FEATURE_NAMES, *required_names)
    return tuple(name for name in available_names if name in selected_names)
