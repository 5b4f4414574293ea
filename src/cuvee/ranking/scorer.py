"""The base models together: their scores, the fusion of those, and the reranker's features."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated

import numpy as np

from cuvee.arrays import Floats, Ints, Mask, rows_of
from cuvee.data.csr import compute_kept_offsets
from cuvee.data.metadata import Dataset, DatasetMetadata, require_histories
from cuvee.data.ratings import Ratings
from cuvee.ensemble.fitted_graph import FittedModelGraph
from cuvee.models.base import Fitted
from cuvee.models.implicit.base import get_reference_time
from cuvee.ranking.history_features import compute_history_features, count_history_features
from cuvee.ranking.static_features import (
    ITEM_FEATURE_COUNT,
    USER_FEATURE_COUNT,
    compute_item_features,
    compute_user_features,
)
from cuvee.retrieval.filters import ItemFilter
from cuvee.retrieval.fusion import fuse_all_items, fuse_retrieved_items
from cuvee.retrieval.scores import Scores
from cuvee.stored import Shape, Stored

_LIKE_SLOPE = 2.0
"""The slope, for each standard deviation of the ratings, of the logistic probability of liking."""
_MIN_RMS = np.float32(1e-15)
_DISLIKE_WEIGHT, _DISLIKE_FADE_COUNT, _MIN_DISLIKE_STRENGTH = 3.0, 10, 1e-3


@dataclass(frozen=True)
class ModelScores:
    """The scores of a batch of users: of rating models, of the other models, and of their views."""

    users: Ints
    scores: list[Scores]
    levels: Floats
    """Shape (scores, users): a rating model's mean score, or another's root mean square."""
    dislikes: tuple[Scores, Floats] | None
    """The similarity to disliked items, with a negative weight for each user."""

    def score_candidates(self, candidates: Ints) -> Floats:
        """Return an array of shape (scores, users, candidates)."""
        return np.stack([scores.score_candidates(candidates) for scores in self.scores])

    def compute_dislike_penalty(self, candidates: Ints) -> Floats | float:
        """Return what to add to the reranker's scores, which are on a logarithmic scale."""
        if self.dislikes is None:
            return 0.0
        similarity, weights = self.dislikes
        penalty = np.arcsinh(similarity.score_candidates(candidates) * weights[:, None])
        penalty *= _DISLIKE_WEIGHT
        return penalty


class CandidateScorer(Stored, tag="candidate_scorer"):
    """Trained base models, and the features that the reranker sees beside their scores."""

    members: FittedModelGraph
    data: Dataset
    """The histories of the users that the base models are bound to."""
    item_features: Annotated[Floats, Shape("items", ITEM_FEATURE_COUNT)]
    now: int
    reference_time: int
    """The time from which ages are counted."""
    liked: float
    std: float
    feature_event_types: tuple[str, ...] | None = None
    """The event types with features of their own. With None, there are no history features."""

    @classmethod
    def from_members(
        cls,
        members: FittedModelGraph,
        data: Ratings,
        liked: float,
        feature_event_types: tuple[str, ...] | None = None,
    ) -> CandidateScorer:
        std = data.std if members.graph.rating_model_count else 1.0
        times = data.now, get_reference_time(data)
        item_features = compute_item_features(data)
        return cls(members, data, item_features, *times, liked, std, feature_event_types)

    @property
    def item_count(self) -> int:
        return len(self.item_features)

    @cached_property
    def rating_model_count(self) -> int:
        """How many base models, from the first on, predict ratings."""
        return self.members.graph.rating_model_count

    @property
    def names(self) -> list[str]:
        """The names of the base models."""
        return list(self.members.graph.outputs)

    @cached_property
    def output_stages(self) -> list[int]:
        return list(self.members.graph.outputs.values())

    @cached_property
    def default_fusion_weights(self) -> Floats:
        """A weight for each implicit-feedback model, and then for each of their views."""
        models, stages = self.members.graph.models, self.output_stages[self.rating_model_count :]
        view_weights = [
            models[stage].fusion_weight / 2
            for stage in stages
            for _ in self.members.stages[stage].view_names
        ]
        return np.array([*(models[stage].fusion_weight for stage in stages), *view_weights], "f4")

    @cached_property
    def usable_history_mask(self) -> Mask:
        """True for the users who have a history that the base models can score from."""
        data, threshold = self.data, self.members.graph.dislike_threshold
        if isinstance(data, DatasetMetadata):
            return data.rows.counts > 0
        is_usable = np.ones(len(data), np.bool_)
        if self._ignores_items_without_events:
            is_usable = self.item_features[data.item, 0] > 0
        if threshold is not None and len(self.names) == 1:
            is_usable &= data.value > threshold
        return np.diff(compute_kept_offsets(data.rows.offsets, is_usable)) > 0

    def count_features(self, repeats: bool) -> int:
        score_count = self.rating_model_count + len(self.default_fusion_weights)
        count = 2 * score_count + ITEM_FEATURE_COUNT + USER_FEATURE_COUNT
        if self.feature_event_types is not None:
            count += len(self.default_fusion_weights)
            count += count_history_features(len(self.feature_event_types), repeats)
        return count

    def for_users(self, data: Ratings) -> CandidateScorer:
        scorer = replace(self, members=self.members.for_users(data), data=data)
        vars(scorer)["_ignores_items_without_events"] = self._ignores_items_without_events
        return scorer

    def score_model(self, index: int, users: Ints) -> Scores:
        """Return the scores of the base model `names[index]`."""
        return self.members.score_query(self.output_stages[index], users, self.item_count, self.now)

    def score_views(self, users: Ints) -> list[Scores]:
        """Return the further scores of all implicit-feedback models."""
        return [
            scores
            for stage in self.output_stages[self.rating_model_count :]
            for scores in self.members.stages[stage].score_views(users, self.item_count, self.now)
        ]

    def score_all_models(self, users: Ints) -> ModelScores:
        scores = [self.score_model(index, users) for index in range(len(self.output_stages))]
        scores += self.score_views(users)
        count, levels = self.rating_model_count, np.empty((len(scores), len(users)), np.float32)
        for index, each in enumerate(scores):
            levels[index] = each.to_dense().mean(axis=1) if index < count else each.compute_rms()
        np.maximum(levels[count:], _MIN_RMS, out=levels[count:])
        return ModelScores(users, scores, levels, self.score_dislikes(users))

    def score_dislikes(self, users: Ints) -> tuple[Scores, Floats] | None:
        """Return the first implicit model's scores from the disliked items, and their weights.

        The weights are fixed, not learned: validation sets show that users go on to watch what
        resembles their dislikes, but a user who states a dislike expects less of the kind.
        """
        if self._dislike_model is None:
            return None
        fitted, strengths = self._dislike_model
        if not strengths[users].any():
            return None
        scores = fitted.score_query(users, self.item_count, self.now)
        rms = np.maximum(scores.compute_rms(), _MIN_RMS)
        return scores, (-strengths[users] / rms).astype(np.float32)

    def fuse_scores(
        self,
        model_scores: ModelScores,
        weights: Floats,
        item_filter: ItemFilter,
        retrieval_count: int | None,
    ) -> Scores:
        """Return the weighted sum of the implicit models' scores, each scaled to unit RMS.

        With a `retrieval_count`, only the union of so many items from each model is scored.
        """
        first = self.rating_model_count
        scaled_weights = weights[:, None] / model_scores.levels[first:]
        terms = [
            (model_scores.scores[first + index], scaled_weights[index])
            for index in np.flatnonzero(weights)
        ]
        if model_scores.dislikes is not None:
            similarity, dislike_weights = model_scores.dislikes
            terms.append((similarity, dislike_weights * weights.sum()))
        if retrieval_count is None:
            return fuse_all_items(terms, item_filter.row_count, self.item_count)
        return fuse_retrieved_items(terms, retrieval_count, item_filter, self.item_count)

    def compute_features(
        self, scores: Floats, levels: Floats, users: Ints, candidates: Ints, repeats: bool
    ) -> Floats:
        """Return an array of shape (users, candidates, `count_features`).

        `scores` and `levels` are as in `ModelScores`. No feature depends on the other candidates.
        """
        first, score_count = self.rating_model_count, len(scores)
        columns = np.empty((self.count_features(repeats), *candidates.shape), np.float32)
        # On a logarithmic scale, a linear reranker multiplies: P(interaction) × P(liking).
        margins = (scores[:first] - self.liked) * (_LIKE_SLOPE / self.std)
        columns[0 : 2 * first : 2] = -np.logaddexp(0, -margins)
        columns[1 : 2 * first : 2] = (scores[:first] - levels[:first, :, None]) / self.std
        relative = scores[first:] / levels[first:, :, None]
        np.arcsinh(relative, out=columns[2 * first : 2 * score_count : 2])
        np.arcsinh(relative / 8, out=columns[2 * first + 1 : 2 * score_count : 2])
        blocks = [self.item_features[candidates], rows_of(self._user_features, users)[:, None]]
        if (event_types := self.feature_event_types) is not None:
            event_log = require_histories(self.data).event_log
            assert event_log is not None
            context = event_types, repeats, self.reference_time, self.item_count
            blocks.append(np.log(np.maximum(levels[first:], 1e-5)).T[:, None])
            blocks.append(compute_history_features(event_log, users, candidates, *context))
        features, start = np.ascontiguousarray(columns.transpose(1, 2, 0)), 2 * score_count
        for block in blocks:
            features[..., start : start + block.shape[-1]] = block
            start += block.shape[-1]
        return features

    @cached_property
    def _ignores_items_without_events(self) -> bool:
        has_counts = self.item_features[:, 0].any()  # Not if it was fitted on partitions.
        return bool(has_counts) and not self.members.graph.uses_content

    @cached_property
    def _dislike_model(self) -> tuple[Fitted, Floats] | None:
        """The first implicit model, bound to the disliked rows, and each user's weight of those."""
        threshold = self.members.graph.dislike_threshold
        if threshold is None or len(self.names) == 1:
            return None
        data = require_histories(self.data)
        threshold += (self.liked - threshold) / 3  # Mild dislikes train, but are penalized too.
        if not (is_disliked := data.value <= threshold).any():
            return None
        disliked = data.take(is_disliked)
        disliked = disliked.replace_values(np.ones(len(disliked), np.float32))
        fitted = self.members.stages[self.output_stages[self.rating_model_count]]
        shares = disliked.rows.counts / np.maximum(data.rows.counts, 1)
        # With many likes, the base models already know what the user wants instead.
        like_counts = data.rows.counts - disliked.rows.counts
        strengths = shares**2 / (1 + (like_counts / _DISLIKE_FADE_COUNT) ** 2)
        return fitted.for_users(disliked), np.where(
            strengths < _MIN_DISLIKE_STRENGTH, 0, strengths
        ).astype(np.float32)

    @cached_property
    def _user_features(self) -> Floats:
        return compute_user_features(require_histories(self.data), self.reference_time)
