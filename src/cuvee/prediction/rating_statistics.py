"""Rating statistics of each user and item, in standard deviations of the ratings."""

from dataclasses import replace
from typing import Annotated, Self

import numpy as np

from cuvee.arrays import Doubles, Floats, Ints, Longs
from cuvee.compute.kernel import kernel
from cuvee.compute.threads import over, split_rows_by_nnz
from cuvee.data.ratings import Ratings
from cuvee.stored import Shape, Stored

# Model files store these names.
USER_FEATURE_NAMES = (
    "user_bias",
    "user_spread",  # The standard deviation, minus 1.
    "user_top",  # The fraction of ratings in the top tenth of the scale.
    "user_bottom",  # The same for the bottom tenth.
    "user_mainstream",  # The mean log rating count of the user's items.
    "user_taste",  # The mean bias of the user's items.
)
ITEM_FEATURE_NAMES = ("item_bias", "item_spread")

_USER_PSEUDOCOUNT, _ITEM_PSEUDOCOUNT = 3, 10
"""The weight of the prior, in ratings."""


class RatingStatistics(Stored, tag="rating_statistics"):
    """User and item features. A row of zeros is the prior."""

    mean: float
    std: float
    low_threshold: float
    high_threshold: float
    user_features: Annotated[Floats, Shape("users", len(USER_FEATURE_NAMES))]
    item_features: Annotated[Floats, Shape("items", len(ITEM_FEATURE_NAMES))]
    popularity: Annotated[Floats, Shape("items")]
    first_rating_time: Annotated[Ints, Shape("items")]

    @classmethod
    def from_ratings(cls, data: Ratings) -> Self:
        item_counts, (low, high) = data.rows.column_counts, data.scale
        time = np.empty(0, np.int32) if data.time is None else data.time
        first_time = np.full(len(item_counts), data.now, np.int32)
        sums = _sum_item_moments(data.item, data.value, time, data.mean, data.std, first_time)
        bias, mean_square = np.add(sums, (0, _ITEM_PSEUDOCOUNT)).T / (
            item_counts + _ITEM_PSEUDOCOUNT
        )
        popularity = np.log1p(item_counts)
        popularity -= popularity @ item_counts / max(len(data), 1)
        return cls(
            mean=data.mean,
            std=data.std,
            low_threshold=low + 0.1 * (high - low),
            high_threshold=high - 0.1 * (high - low),
            user_features=np.empty((0, len(USER_FEATURE_NAMES)), np.float32),
            item_features=np.stack([bias, np.sqrt(mean_square - bias**2) - 1], 1, dtype=np.float32),
            popularity=popularity.astype(np.float32),
            first_rating_time=first_time,
        ).for_users(data)

    def for_users(self, data: Ratings) -> Self:
        """Return the statistics of the users of `data`, with the item features unchanged."""
        user_features = np.zeros((len(data.users), len(USER_FEATURE_NAMES)), np.float32)
        over(
            split_rows_by_nnz(data.rows.offsets, 1 << 18),
            _fill_user_features,
            *(data.rows.offsets, data.item, data.value),
            *(self.mean, self.std, self.low_threshold, self.high_threshold),
            *(self.item_features, self.popularity, user_features),
        )
        return replace(self, user_features=user_features)


@kernel
def _sum_item_moments(
    item: Ints, value: Floats, time: Ints, mean: float, std: float, first_time: Ints
) -> Doubles:
    """Return each item's sum and sum of squares, and lower `first_time` in place."""
    sums = np.zeros((len(first_time), 2))
    for row in range(len(item)):
        rating = (value[row] - mean) / std
        sums[item[row], 0] += rating
        sums[item[row], 1] += rating * rating
    for row in range(len(time)):
        first_time[item[row]] = min(first_time[item[row]], time[row])
    return sums


@kernel
def _fill_user_features(
    start: int,
    stop: int,
    offsets: Longs,
    item: Ints,
    value: Floats,
    mean: float,
    std: float,
    low_threshold: float,
    high_threshold: float,
    item_features: Floats,
    popularity: Floats,
    out: Floats,
) -> None:
    for user in range(start, stop):
        residual_sum = square_sum = high_count = low_count = popularity_sum = item_bias_sum = 0.0
        for row in range(offsets[user], offsets[user + 1]):
            residual = (value[row] - mean) / std - item_features[item[row], 0]
            residual_sum += residual
            square_sum += residual * residual
            high_count += value[row] >= high_threshold
            low_count += value[row] <= low_threshold
            popularity_sum += popularity[item[row]]
            item_bias_sum += item_features[item[row], 0]
        weight = 1 / (offsets[user + 1] - offsets[user] + _USER_PSEUDOCOUNT)
        user_std = np.sqrt((square_sum + _USER_PSEUDOCOUNT) * weight - (residual_sum * weight) ** 2)
        out[user, 0], out[user, 1] = residual_sum * weight, user_std - 1
        out[user, 2], out[user, 3] = high_count * weight, low_count * weight
        out[user, 4], out[user, 5] = popularity_sum * weight, item_bias_sum * weight
