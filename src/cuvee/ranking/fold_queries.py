"""What one fold of ranking gives: a training set, queries, and rows that select hyperparameters."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from cuvee.data.fold import Fold
from cuvee.data.ratings import Ratings
from cuvee.ranking import splits
from cuvee.ranking.config import Lists
from cuvee.ranking.queries import (
    TUNING_GROUP,
    Queries,
    assign_user_groups,
    make_mid_period_queries,
    make_next_step_queries,
    make_queries,
    select_relevant_rows,
)

_MIN_QUERIES, _MIN_REPEATS = 20, 50
_TEST_QUERY_RANGE, _TEST_SCORE_COUNT = (1000, 4000), 100_000_000
"""A test query ranks all items by each base model, so a large catalogue gets fewer of them."""


@dataclass(frozen=True)
class FoldQueries:
    name: str
    """Identifies the rows, for the stage cache."""
    training_set: Ratings
    validation_set: Ratings
    """The relevant held-out rows of the users outside the test groups."""
    cuts: list[Queries]
    repeat_modes: list[bool]
    """For which of rankings without and with repeats there are enough queries."""

    @classmethod
    def from_fold(cls, fold: Fold, lists: Lists, strategy: str, liked: float, seed: int) -> Self:
        assert fold.holdout_set is not None
        training_set, holdout_set = fold.get_training_set(), fold.holdout_set
        is_next = strategy == splits.NEXT_EVENTS
        query_count = len(holdout_set) if is_next else np.count_nonzero(holdout_set.rows.counts)
        test_count = np.clip(_TEST_SCORE_COUNT / len(training_set.items), *_TEST_QUERY_RANGE)
        test_share = min(0.5, test_count / lists.folds / max(min(lists.sample, query_count), 1))
        groups = assign_user_groups(len(training_set.users), test_share, seed)
        if is_next:
            cuts = list(make_next_step_queries(fold, liked, groups))
        else:
            cuts = make_queries(fold, training_set, liked, groups, lists.sample, seed)
        repeat_modes = _select_repeat_modes(cuts)
        if strategy == splits.LATEST_PERIOD and fold.masks_events:
            # A linear reranker cannot tell the two kinds of query apart, so it gets few of these.
            is_linear = not (lists.hidden_units or lists.trees)
            count = len(cuts[0].users) // 8 if is_linear else lists.sample // 2
            cuts.append(make_mid_period_queries(fold, liked, groups, count, seed))
        relevant = select_relevant_rows(holdout_set, liked)
        validation_set = relevant.take(groups[relevant.user] == TUNING_GROUP)
        return cls(f"{fold.name} {test_share}", training_set, validation_set, cuts, repeat_modes)


def _select_repeat_modes(cuts: list[Queries]) -> list[bool]:
    repeat_count = sum(len(cut.relevant) - len(cut.unseen_relevant) for cut in cuts)
    return [
        repeats
        for repeats in (False, True)
        if sum(np.count_nonzero(cut.get_relevant(repeats).counts) for cut in cuts) >= _MIN_QUERIES
        and (repeat_count >= _MIN_REPEATS or not repeats)
    ]
