"""The positive events that related items are computed from."""

from dataclasses import dataclass

import numpy as np

from cuvee.arrays import Floats, Ints, Mask
from cuvee.compute.random import create_generator
from cuvee.data.guests import append_guests
from cuvee.data.ratings import DAY, Ratings

MAX_EVENT_COUNT = 20_000_000
_HOLDOUT_FRACTION = 0.1


@dataclass(frozen=True)
class Interactions:
    """Parallel arrays with one entry for each positive event, guests' included."""

    item_count: int
    user: Ints
    item: Ints
    basket: Ints | None
    """None if the data has no sessions, baskets or times."""
    age: Floats
    """The time before the latest event, in periods; zeros without times. One period holds the
    latest tenth of the events, so that decay adapts to the pace of the data."""

    @classmethod
    def from_ratings(cls, data: Ratings, relevance_threshold: float) -> Interactions:
        """Select the ratings from `relevance_threshold` up, or the events that are no dislikes."""
        data = append_guests(data)
        is_positive = (
            data.value >= relevance_threshold if data.kind == "ratings" else data.value > 0
        )
        if np.count_nonzero(is_positive) > MAX_EVENT_COUNT:
            data = data.take(_limit_rows(data, is_positive))
        elif not is_positive.all():
            data = data.take(is_positive)
        item_count, log = len(data.items), data.event_log
        if log is None:
            return cls(item_count, data.user, data.item, None, np.zeros(len(data), np.float32))
        age = np.zeros(len(log), np.float32)
        if log.time is not None and len(log):
            seconds = np.float64(log.time.max()) - log.time
            age[:] = seconds / max(np.quantile(seconds, _HOLDOUT_FRACTION), DAY)
        return cls(item_count, log.user, log.item, log.session_index, age)

    @property
    def group(self) -> Ints:
        """The basket of each event or, without baskets, its user."""
        return self.user if self.basket is None else self.basket

    def split_holdout(self) -> tuple[Interactions, Interactions]:
        """Return a training set and a validation set: the latest period, or else random groups."""
        is_held_out = self.age < 1
        if is_dated := not is_held_out.all():
            is_held_out = np.bincount(self.group, is_held_out)[self.group] > 0
        else:
            draws = create_generator(0, "related items").random(self.group.max(initial=0) + 1)
            is_held_out = draws[self.group] < _HOLDOUT_FRACTION
        return self._select_events(~is_held_out, int(is_dated)), self._select_events(is_held_out, 0)

    def _select_events(self, keep: Mask, age_offset: int) -> Interactions:
        basket = None if self.basket is None else self.basket[keep]
        age = self.age[keep] - np.float32(age_offset)
        return Interactions(self.item_count, self.user[keep], self.item[keep], basket, age)


def _limit_rows(data: Ratings, keep: Mask) -> Mask:
    """Reduce `keep` to about `MAX_EVENT_COUNT` rows: the latest, or those of random users."""
    fraction = MAX_EVENT_COUNT / np.count_nonzero(keep)
    if data.time is not None:
        return keep & (data.time >= np.quantile(data.time[keep], 1 - fraction))
    draws = create_generator(0, "related items").random(len(data.users))
    return keep & (draws < fraction).repeat(data.rows.counts)
