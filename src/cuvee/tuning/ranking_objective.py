"""The NDCG of a model on held-out interactions."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from cuvee.arrays import Floats
from cuvee.compute.random import create_generator
from cuvee.data.guests import append_guests
from cuvee.data.ratings import Ratings
from cuvee.ensemble.fold_training import derive_depth_seed
from cuvee.ensemble.graph import ModelGraph
from cuvee.ensemble.recipe import Holdout
from cuvee.errors import CuveeError
from cuvee.metrics.confidence import estimate_mean
from cuvee.models.base import Model, TrainingContext
from cuvee.models.validation import NDCG
from cuvee.ranking.config import Lists
from cuvee.ranking.feedback import get_dislike_threshold, get_relevance_threshold
from cuvee.ranking.queries import select_relevant_rows
from cuvee.ranking.splits import make_ranking_folds
from cuvee.tuning.objective import Comparison, EpochCallback, Objective, TrialResult

_MAX_USERS = 4000
_TEST_GROUP_COUNT = 10
"""The metric gives only a mean, so its standard error comes from equal groups of test users."""


@dataclass(frozen=True)
class RankingObjective(Objective):
    """Half of the held-out users guide the search, and the other half are the test set."""

    training_set: Ratings
    validation_set: Ratings
    test_sets: list[Ratings]
    metric: NDCG
    seed: int

    @classmethod
    def from_ratings(
        cls, data: Ratings, model: Model, lists: Lists | None, holdout: Holdout, k: int, seed: int
    ) -> Self:
        """Split `data` as `fit` does for ranking, for trials of models like `model`."""
        data = append_guests(data)
        fold = next(make_ranking_folds(data, holdout, 1, seed, _MAX_USERS))
        assert fold.holdout_set is not None
        threshold = get_relevance_threshold(data, lists)
        graph = ModelGraph.from_members({"": model}, get_dislike_threshold(data, threshold))
        (training_set,) = graph.select_root_data(fold.get_training_set()).values()
        relevant = select_relevant_rows(fold.holdout_set, threshold)

        unseen_counts = relevant.rows.subtract_pattern(training_set.known).counts
        users = np.flatnonzero((unseen_counts > 0) & (training_set.rows.counts > 0))
        users = create_generator(seed, "tuning users").permutation(users)[:_MAX_USERS]
        if not (group_size := len(users) // (2 * _TEST_GROUP_COUNT)):
            raise CuveeError(
                f"{len(users)} users with a held-out unseen item are too few for tuning, "
                f"which needs {2 * _TEST_GROUP_COUNT}"
            )
        *test_sets, validation_set = (
            relevant.take(np.isin(relevant.user, group))
            for group in np.split(users, group_size * np.arange(1, _TEST_GROUP_COUNT + 1))
        )
        return cls(training_set, validation_set, test_sets, NDCG(k, _MAX_USERS), seed)

    @property
    def row_count(self) -> int:
        return len(self.training_set)

    def evaluate_model(self, model: Model, epoch_callback: EpochCallback) -> tuple[float, Floats]:
        """No trial is pruned: implicit-feedback models report no loss for each epoch."""
        context = TrainingContext(derive_depth_seed(1, self.seed))
        if not model.predicts_ratings:
            context.probe, context.metric = self.validation_set, self.metric
        fitted = model.train(self.training_set, context)
        loss, *test_losses = (
            self.metric.compute_loss(fitted, self.training_set, rows)
            for rows in (self.validation_set, *self.test_sets)
        )
        return loss, 1 - np.array(test_losses, np.float32)

    def compare_trials(self, initial: TrialResult, best: TrialResult) -> Comparison:
        gains = best.test_values - initial.test_values
        margin = estimate_mean(gains, np.arange(len(gains)))[1]
        assert margin is not None
        before, after = float(initial.test_values.mean()), float(best.test_values.mean())
        return Comparison(before, after, margin)
