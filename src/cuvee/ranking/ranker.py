"""The fitted ranking strategies. They take and return internal indices."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated

import numpy as np

from cuvee.arrays import Floats, Ints, Longs, Mask
from cuvee.compute.selection import TopK
from cuvee.data.csr import CSRPattern
from cuvee.data.guests import append_guests
from cuvee.data.metadata import Dataset, require_histories
from cuvee.data.ratings import Pairs, Ratings
from cuvee.models.base import DatasetDelta
from cuvee.models.factors import Factors
from cuvee.prediction.predictor import RatingEnsemble
from cuvee.ranking.candidates import ScoredCandidates
from cuvee.ranking.reranker import Reranker
from cuvee.ranking.scorer import CandidateScorer
from cuvee.ranking.summary import BLEND, WEIGHTED_SUM
from cuvee.retrieval.filters import ItemFilter
from cuvee.retrieval.fusion import fuse_all_items
from cuvee.retrieval.scores import ConstantScores, DenseScores
from cuvee.stored import Shape, Stored

_RATING_CANDIDATE_COUNT = 320


@dataclass(frozen=True)
class RankingOptions:
    """How many items, and which, an array of users may get."""

    k: int = 10
    repeats: bool = False
    excluded_mask: Mask | None = None
    """True for the items that are excluded for all users."""
    excluded_items: CSRPattern | None = None
    """A row for each element of the array of users."""
    allowed_items: CSRPattern | None = None
    """Likewise. An empty row allows nothing."""

    def select_rows(self, rows: Ints | Longs) -> RankingOptions:
        """Return the options for `users[rows]`."""
        excluded, allowed = (
            None if pattern is None else pattern.select_rows(rows)[0]  # type: ignore[arg-type]
            for pattern in (self.excluded_items, self.allowed_items)
        )
        return replace(self, excluded_items=excluded, allowed_items=allowed)

    def build_filter(self, data: Dataset, users: Ints) -> ItemFilter:
        """Return the filter for `users`, whose histories are in `data`."""
        excluded = self.excluded_items
        if not self.repeats:
            seen = require_histories(data).known.select_rows(users)[0]
            excluded = seen if excluded is None else seen.unite_pattern(excluded)
        return ItemFilter(len(users), self.excluded_mask, excluded, self.allowed_items)


class Ranker(Stored, tag="ranker"):
    """Retrieves candidates by a weighted sum of base models, and reranks them."""

    scorer: CandidateScorer
    shortlist: int
    unseen_reranker: Reranker | int | None
    """The reranker for unseen items; or the index of the base model that ranks them alone; or
    None, if the weighted sum does."""
    repeat_reranker: Reranker | int | None
    """The same for rankings that allow repeats."""
    fusion_weights: Annotated[Floats, Shape(2, "scores")] | None = None
    """Without repeats and with them. By default, the models' own weights."""
    exact_scan: bool = True
    has_repeat_features: bool = False

    def check_invariants(self) -> None:
        for repeats in (False, True):
            reranker = self.get_reranker(repeats)
            feature_count = self.scorer.count_features(repeats and self.has_repeat_features)
            if isinstance(reranker, Reranker) and len(reranker.weights) != feature_count:
                raise ValueError(f"Reranker.weights has not {feature_count} elements")
            if isinstance(reranker, int) and not 0 <= reranker < len(self.scorer.names):
                raise ValueError(f"Ranker has no base model with index {reranker}")
        if len(self.get_fusion_weights(False)) != len(self.scorer.default_fusion_weights):
            raise ValueError("Ranker.fusion_weights does not match the base models")

    def get_reranker(self, repeats: bool) -> Reranker | int | None:
        return self.repeat_reranker if repeats else self.unseen_reranker

    def get_fusion_weights(self, repeats: bool) -> Floats:
        weights = self.fusion_weights
        return self.scorer.default_fusion_weights if weights is None else weights[int(repeats)]

    def get_strategy_name(self, repeats: bool = False) -> str:
        """Return the name, in the fit's summary, of what ranks the items."""
        reranker = self.get_reranker(repeats)
        if isinstance(reranker, int):
            return self.scorer.names[reranker]
        return WEIGHTED_SUM if reranker is None else BLEND

    @property
    def usable_history_mask(self) -> Mask:
        return self.scorer.usable_history_mask

    def rank_candidates(self, users: Ints, options: RankingOptions) -> ScoredCandidates:
        scorer, reranker = self.scorer, self.get_reranker(options.repeats)
        item_count, item_filter = scorer.item_count, options.build_filter(scorer.data, users)
        if isinstance(reranker, int):
            scores = scorer.score_model(reranker, users)
            if self.exact_scan and (dislikes := scorer.score_dislikes(users)):
                rms = np.broadcast_to(scores.compute_rms(), len(users))
                weights = np.divide(1, rms, out=np.ones(len(users), np.float32), where=rms > 0)
                scores = fuse_all_items([(scores, weights), dislikes], len(users), item_count)
            return ScoredCandidates(item_count, item_filter, scores)
        model_scores = scorer.score_all_models(users)
        retrieval_count = None if self.exact_scan else self.shortlist
        weights = self.get_fusion_weights(options.repeats)
        fused = scorer.fuse_scores(model_scores, weights, item_filter, retrieval_count)
        if reranker is None:
            return ScoredCandidates(item_count, item_filter, fused)
        candidates = fused.retrieve_candidates(self.shortlist, item_filter).items
        features = scorer.compute_features(
            model_scores.score_candidates(candidates),
            model_scores.levels,
            users,
            candidates,
            options.repeats and self.has_repeat_features,
        )
        final_scores = reranker.score(features) + model_scores.compute_dislike_penalty(candidates)
        return ScoredCandidates(item_count, item_filter, fused, TopK(candidates, final_scores))

    def for_users(self, data: Ratings) -> Ranker:
        return replace(self, scorer=self.scorer.for_users(data))

    def apply_update(self, data: Ratings, change: DatasetDelta, seed: int) -> Ranker:
        """Return the base models brought up to `data`, under the same rerankers."""
        combined, scorer = append_guests(data), self.scorer
        guests = np.arange(len(data.users), len(combined.users), dtype=np.int32)
        change = replace(
            change,
            old_user=np.append(change.old_user, np.full_like(guests, -1)),
            changed_users=np.append(change.changed_users, guests),
        )
        members = scorer.members.apply_update(combined, change, seed)
        scorer = scorer.from_members(members, combined, scorer.liked, scorer.feature_event_types)
        return replace(self, scorer=scorer if combined is data else scorer.for_users(data))


@dataclass(frozen=True)
class RatingRanker:
    """Ranks by the unclipped predicted rating."""

    predictor: RatingEnsemble
    data: Dataset
    now: int

    @property
    def usable_history_mask(self) -> Mask:
        return self.data.rows.counts > 0

    def rank_candidates(self, users: Ints, options: RankingOptions) -> ScoredCandidates:
        item_count, item_filter = len(self.data.items), options.build_filter(self.data, users)
        first_model = self.predictor.base_models.stages[0]
        if not (self.predictor.blenders and isinstance(first_model, Factors)):
            scores = self.predictor.score_query(users, item_count, self.now)
            return ScoredCandidates(item_count, item_filter, scores)
        # A whole blend is too slow for every item, so its first factor model retrieves.
        scores = DenseScores(first_model.score_items(users, item_count, self.now))
        candidates = scores.retrieve_candidates(_RATING_CANDIDATE_COUNT, item_filter).items
        time = None if self.data.time is None else np.full(candidates.size, self.now, np.int32)
        pairs = Pairs(users.repeat(candidates.shape[1]), candidates.reshape(-1), time)
        ratings = self.predictor.predict(pairs).reshape(candidates.shape)
        return ScoredCandidates(item_count, item_filter, scores, TopK(candidates, ratings))


@dataclass(frozen=True)
class PopularityRanker:
    """The same order for every user. `data` says what each has seen."""

    vector: Floats
    data: Dataset

    @cached_property
    def scores(self) -> ConstantScores:
        return ConstantScores(self.vector)

    @property
    def usable_history_mask(self) -> Mask:
        return np.ones(len(self.data.users), np.bool_)

    def for_users(self, data: Dataset) -> PopularityRanker:
        """Return this ranker for other users, without sorting the items again."""
        ranker = replace(self, data=data)
        vars(ranker)["scores"] = self.scores
        return ranker

    def rank_candidates(self, users: Ints, options: RankingOptions) -> ScoredCandidates:
        item_filter = options.build_filter(self.data, users)
        return ScoredCandidates(len(self.vector), item_filter, self.scores)


type RankingStrategy = Ranker | RatingRanker | PopularityRanker
