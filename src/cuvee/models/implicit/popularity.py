"""Counting models: the popularity of items, and each user's repeat interactions."""

from functools import cached_property
from typing import Annotated, ClassVar

import numpy as np

from cuvee.arrays import Floats, Ints, rows_of
from cuvee.data.csr import CSRPattern
from cuvee.data.ratings import Pairs, Ratings
from cuvee.models.base import Fitted, TrainingContext
from cuvee.models.implicit.base import (
    Days,
    ImplicitModel,
    compute_decay_weight,
    compute_decayed_counts,
    get_last_event_times,
)
from cuvee.retrieval.scores import ConstantScores
from cuvee.retrieval.sparse_scores import SparseScores
from cuvee.stored import Shape, Sizes


class Popularity(ImplicitModel):
    """Scores an item by its user count, the same for everyone."""

    fusion_weight: ClassVar[float] = 0.25
    half_life: Days = None
    """An interaction counts half when it is this many days old."""

    def train(self, data: Ratings, run: TrainingContext) -> FittedPopularity:
        return FittedPopularity(compute_decayed_counts(data, self.half_life))


class FittedPopularity(Fitted, tag="fitted_popularity"):
    score: Annotated[Floats, Shape("items")]

    def predict(self, pairs: Pairs) -> Floats:
        return rows_of(self.score, pairs.item)

    def score_items(self, users: Ints, items: int, time: int) -> Floats:
        return np.tile(self.score, (len(users), 1))

    def score_query(self, users: Ints, item_count: int, time: int) -> ConstantScores:
        return self._scores

    def for_users(self, data: Ratings) -> FittedPopularity:
        return self

    @cached_property
    def _scores(self) -> ConstantScores:
        return ConstantScores(self.score)


class Repeats(ImplicitModel):
    """Scores a user's own items by their event counts, for recommendations that allow repeats."""

    half_life: Days = None
    """An event counts half when it came this many days before the user's last one."""

    def train(self, data: Ratings, run: TrainingContext) -> FittedRepeats:
        return FittedRepeats.from_ratings(data, self.half_life)


class FittedRepeats(Fitted, tag="fitted_repeats"):
    history: Annotated[CSRPattern, Sizes(rows="users", column_count="items", entries="entries")]
    count: Annotated[Floats, Shape("entries")]
    half_life: float | None

    @classmethod
    def from_ratings(cls, data: Ratings, half_life: float | None) -> FittedRepeats:
        if data.time is None:
            totals = data.value if data.kind == "events" else np.ones_like(data.value)
            return cls(data.rows, totals, half_life)
        events = data.to_events() if data.has_repeats else data.to_pairs()
        assert events.time is not None
        weights = np.ones(len(events), np.float32)
        if half_life is not None:
            age = get_last_event_times(data)[events.user] - events.time
            weights = compute_decay_weight(age, half_life)
        if data.has_repeats:
            weights = np.bincount(data.event_pair_index, weights, len(data)).astype(np.float32)
        return cls(data.rows, weights, half_life)

    def predict(self, pairs: Pairs) -> Floats:
        return rows_of(self.count, self.history.find_entries(pairs.user, pairs.item))

    def score_items(self, users: Ints, items: int, time: int) -> Floats:
        return self.score_query(users, items, time).to_dense()

    def score_query(self, users: Ints, item_count: int, time: int) -> SparseScores:
        rows, entries = self.history.select_rows(users)
        return SparseScores(rows.offsets, rows.indices, self.count[entries], item_count)

    def for_users(self, data: Ratings) -> FittedRepeats:
        return self.from_ratings(data, self.half_life)
