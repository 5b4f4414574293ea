"""Ranking for users without a history, by what users with the same attributes choose."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from cuvee.arrays import Floats, Ints, Longs, rows_of
from cuvee.data.attributes import SideFeatures
from cuvee.data.metadata import Dataset
from cuvee.data.ratings import Ratings
from cuvee.ranking.candidates import ScoredCandidates
from cuvee.ranking.ranker import PopularityRanker, RankingOptions
from cuvee.retrieval.scores import DenseScores

_MAX_FEATURE_COUNT, _MAX_ITEM_COUNT = 1024, 4096
_PENALTY = 50
"""The ridge penalty, in users."""
_MIN_LIFT = 0.01


class _Regression(NamedTuple):
    features: Longs
    items: Longs
    feature_means: Floats
    weights: Floats
    """Shape (features, items), relative to each item's share of all users."""


@dataclass(frozen=True)
class SegmentLift:
    """A ridge regression from user features to items, which is trained on first use."""

    training: Ratings

    def scale_scores(self, vector: Floats, attributes: SideFeatures, users: Ints) -> Floats:
        """Return `vector` for each of `users`, times the lift of each item in their segment."""
        features, items, feature_means, weights = self._regression
        pattern, entries = attributes.features.select_rows(users)
        design = pattern.to_scipy(attributes.weight[entries])[:, features].toarray()
        lift = 1 + (design - feature_means) @ weights * design.any(axis=1, keepdims=True)
        scores = np.tile(vector, (len(users), 1))
        scores[:, items] *= np.maximum(lift, _MIN_LIFT)
        return scores

    @cached_property
    def _regression(self) -> _Regression:
        data, attributes = self.training, self.training.user_attributes
        assert attributes is not None
        users = np.flatnonzero((data.rows.counts > 0) & (attributes.features.counts > 0))
        is_positive = data.value >= data.mean if data.kind == "ratings" else data.value > 0
        targets = data.rows.to_scipy(is_positive.astype(np.float32))[users]
        design: csr_array = attributes.features.to_scipy(attributes.weight)[users]
        features = _select_largest(design.sum(axis=0), _MAX_FEATURE_COUNT)
        design, user_count = design[:, features], max(len(users), 1)
        sizes, item_counts, products = design.sum(axis=0), targets.sum(axis=0), design.T @ targets
        # An item that is rare overall may be the best-seller of one segment.
        best_rates = np.zeros(len(data.items))
        rates = (products * (1 / (sizes + _PENALTY))[:, None]).tocoo()
        np.maximum.at(best_rates, rates.coords[1], rates.data)
        items, means = _select_largest(best_rates, _MAX_ITEM_COUNT), sizes / user_count
        gram = (design.T @ design).toarray() - np.outer(sizes, means)
        covariance = products[:, items].toarray() - np.outer(means, item_counts[items])
        weights = np.linalg.solve(gram + _PENALTY * np.eye(len(features)), covariance)
        weights *= user_count / item_counts[items]
        return _Regression(features, items, means.astype(np.float32), weights.astype(np.float32))


@dataclass(frozen=True)
class SegmentRanker(PopularityRanker):
    """Scales popularity by `lift` for the users of `data` who have attributes."""

    lift: SegmentLift

    def rank_candidates(self, users: Ints, options: RankingOptions) -> ScoredCandidates:
        attributes = self.data.user_attributes if isinstance(self.data, Ratings) else None
        if attributes is None or not rows_of(attributes.features.counts, users).any():
            return super().rank_candidates(users, options)
        scores = DenseScores(self.lift.scale_scores(self.vector, attributes, users))
        return ScoredCandidates(len(self.vector), options.build_filter(self.data, users), scores)


def build_cold_user_ranker(popularity: Floats, data: Dataset) -> PopularityRanker:
    """Return the ranker for users without a history, which uses their attributes if any."""
    if isinstance(data, Ratings) and data.user_attributes is not None:
        return SegmentRanker(popularity, data, SegmentLift(data))
    return PopularityRanker(popularity, data)


def _select_largest(values: np.ndarray, count: int) -> Longs:
    """Return the indices of up to `count` of the largest positive values."""
    return np.argsort(-values, kind="stable")[: min(count, np.count_nonzero(values > 0))]
