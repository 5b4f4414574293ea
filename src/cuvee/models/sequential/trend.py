"""A forecast of the next period's best-sellers, from counts at several time scales."""

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field
lazy from scipy import optimize, special

from cuvee.arrays import Doubles, Floats
from cuvee.data.events import Events
from cuvee.data.ratings import DAY, Ratings
from cuvee.models.base import Search, TrainingContext
from cuvee.models.implicit.base import ImplicitModel, compute_decay_weight, get_reference_time
from cuvee.models.implicit.popularity import FittedPopularity

_HALF_LIFE_SHARES = (0.03, 0.125, 0.5, 2.0)
"""Of the horizon."""
_PRIOR_WEIGHTS = np.array([0, 0.2, 0.6, 0.2, 0, 0, 0])
_PRIOR_STRENGTH = 20.0
_CUTOFF_COUNT = 6
_MAX_TRAINING_ITEMS = 2000
_MIN_NEW_USERS = 20
_MAX_EVENTS = 3_000_000


class TrendForecast(ImplicitModel):
    """The same ranking for everyone: each item's expected users in the next `horizon` days.

    It is a multinomial regression on the logarithms of decayed counts, fitted at recent cut-off
    dates to what new users chose next.
    """

    fusion_weight: ClassVar[float] = 0.5
    horizon: Annotated[float, Field(gt=0), Search(1, 100)] = 14.0
    """The length of the forecast period, in days."""

    def train(self, data: Ratings, run: TrainingContext) -> FittedPopularity:
        if data.time is None or not len(data):
            return FittedPopularity(data.rows.column_counts.astype(np.float32))
        events, item_count, end = data.to_events(), len(data.items), get_reference_time(data)
        if len(events) > _MAX_EVENTS:  # Whole users, so that new ones can still be told.
            events = events.take(events.user % (1 + len(events) // _MAX_EVENTS) == 0)
        assert events.time is not None
        is_liked = events.value >= (data.mean if data.kind == "ratings" else 0)
        seconds = max(int(self.horizon * DAY), 1)
        windows = []
        for index in range(_CUTOFF_COUNT):
            cutoff = end - seconds - index * seconds // 2
            is_past = events.time < cutoff
            is_target = is_liked & ~is_past & (events.time <= cutoff + seconds)
            if is_past.any() and is_target.any():
                features = self._compute_features(events, is_liked, is_past, cutoff, item_count)
                items = np.argsort(-(features @ _PRIOR_WEIGHTS))[:_MAX_TRAINING_ITEMS]
                items = items[np.bincount(events.item[is_past], minlength=item_count)[items] > 0]
                targets = _count_targets(events, is_past, is_target, item_count)
                windows.append((features[items], targets[items]))
        is_past = np.ones(len(events), np.bool_)
        features = self._compute_features(events, is_liked, is_past, end, item_count)
        scores = special.softmax(features @ _fit_weights(windows))
        scores *= np.count_nonzero(events.time > end - seconds)
        return FittedPopularity(np.where(data.rows.column_counts > 0, scores, 0).astype(np.float32))

    def _compute_features(
        self, events: Events, is_liked: np.ndarray, is_past: np.ndarray, now: int, item_count: int
    ) -> Doubles:
        """Return log counts for each half-life and for all time, the log share of likes, and the
        log age of the item."""
        assert events.time is not None
        item, age = events.item[is_past], np.maximum(np.int64(now) - events.time[is_past], 0)
        columns = [
            np.bincount(item, compute_decay_weight(age, share * self.horizon), item_count) + 0.3
            for share in _HALF_LIFE_SHARES
        ]
        counts, first_age = np.bincount(item, minlength=item_count), np.zeros(item_count, np.int64)
        likes = np.bincount(item, is_liked[is_past], item_count)
        np.maximum.at(first_age, item, age)
        liked_share = (likes + 5 * is_liked.mean()) / (counts + 5) + 1e-3
        ages = first_age / (self.horizon * DAY) + 0.1
        return np.log(np.column_stack([*columns, counts + 0.3, liked_share, ages]))


def _count_targets(
    events: Events, is_past: np.ndarray, is_target: np.ndarray, item_count: int
) -> Floats:
    """Count the target events of new users, or else of all. A user counts ten events at most."""
    is_new = is_target & ~np.isin(events.user, events.user[is_past])
    is_target = is_new if len(np.unique(events.user[is_new])) >= _MIN_NEW_USERS else is_target
    user = events.user[is_target]
    weights = 1 / np.maximum(np.bincount(user)[user] / 10, 1)
    return np.bincount(events.item[is_target], weights, item_count).astype(np.float32)


def _fit_weights(windows: list[tuple[Doubles, Floats]]) -> Doubles:
    def compute_loss(weights: Doubles) -> tuple[float, Doubles]:
        gradient = _PRIOR_STRENGTH * (weights - _PRIOR_WEIGHTS)
        loss = gradient @ (weights - _PRIOR_WEIGHTS) / 2
        for features, targets in windows:
            log_shares = special.log_softmax(features @ weights)
            loss -= targets @ log_shares
            gradient += (np.exp(log_shares) * targets.sum() - targets) @ features
        return loss, gradient

    return optimize.minimize(compute_loss, _PRIOR_WEIGHTS, jac=True, method="L-BFGS-B").x
