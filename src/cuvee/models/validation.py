"""The metrics by which early stopping and tuning compare models on held-out rows."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from cuvee.arrays import Floats, Ints
from cuvee.compute.random import create_generator
from cuvee.compute.selection import get_user_batch_size
from cuvee.compute.threads import over, spans
from cuvee.data.ratings import Pairs, Ratings
from cuvee.metrics.ranking import compute_ideal_dcg
from cuvee.metrics.rating import rmse
from cuvee.retrieval.filters import ItemFilter
from cuvee.retrieval.scores import Scores


class Scorer(Protocol):
    """The part of a fitted model that a metric needs."""

    def predict(self, pairs: Pairs) -> Floats: ...

    def score_query(self, users: Ints, item_count: int, time: int) -> Scores: ...


class ValidationMetric(ABC):
    @abstractmethod
    def compute_loss(self, fitted: Scorer, training: Ratings, validation: Ratings) -> float:
        """Return the loss on `validation` of a model fitted on `training`. Lower is better."""


@dataclass(frozen=True)
class RMSE(ValidationMetric):
    def compute_loss(self, fitted: Scorer, training: Ratings, validation: Ratings) -> float:
        return rmse(fitted.predict(validation.to_pairs()), validation.value)


@dataclass(frozen=True)
class NDCG(ValidationMetric):
    """One minus the mean NDCG@k among unseen items, over a fixed sample of users."""

    k: int = 10
    max_users: int = 2000

    def compute_loss(self, fitted: Scorer, training: Ratings, validation: Ratings) -> float:
        relevant, item_count = validation.rows.subtract_pattern(training.known), len(training.items)
        users = np.flatnonzero((relevant.counts > 0) & (training.rows.counts > 0)).astype(np.int32)
        users = create_generator(0, "validation users").permutation(users)[: self.max_users]

        def sum_ndcg(start: int, stop: int) -> float:
            batch = users[start:stop]
            item_filter = ItemFilter(len(batch), None, training.known.select_rows(batch)[0])
            scores = fitted.score_query(batch, item_count, training.now)
            items = scores.retrieve_candidates(self.k, item_filter).items
            is_hit = relevant.find_entries(batch.repeat(items.shape[1]), items.reshape(-1)) >= 0
            gains = is_hit.reshape(items.shape) @ (1 / np.log2(np.arange(items.shape[1]) + 2))
            return float(np.sum(gains / compute_ideal_dcg(relevant.counts[batch], self.k)))

        batches = spans(len(users), get_user_batch_size(item_count))
        return 1 - sum(over(batches, sum_ndcg)) / max(len(users), 1)
