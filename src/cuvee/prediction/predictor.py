"""The fitted rating ensemble: base models, meta-features, and the blenders over both."""

from dataclasses import replace
from typing import Annotated, Self

import numpy as np

from cuvee.arrays import Floats, Ints
from cuvee.blend.base import FittedBlender
from cuvee.compute.threads import over, spans
from cuvee.data.ratings import Pairs, Ratings
from cuvee.ensemble.fitted_graph import FittedModelGraph
from cuvee.models.base import DatasetDelta, Fitted
from cuvee.prediction.distribution import RatingDistribution
from cuvee.prediction.domain import BlenderDomain
from cuvee.prediction.meta_features import MetaFeatures
from cuvee.prediction.shrinkage import BlendShrinkage
from cuvee.stored import Sizes

TIMED, UNTIMED = 0, -1
"""Indices into `RatingEnsemble.blenders`. For data without times, both are its only blender."""


class RatingEnsemble(Fitted, tag="rating_ensemble"):
    """Predicts ratings. Without blenders, as for a single model, it averages the base models."""

    base_models: FittedModelGraph
    meta_features: MetaFeatures | None = None
    blenders: Annotated[tuple[FittedBlender, ...], Sizes(inputs="inputs")] = ()
    """The first was trained with the validation set's times, and the last without them."""
    inputs: int = 0
    """The number of input columns of each blender."""
    shrinkage: BlendShrinkage | None = None
    domains: Annotated[tuple[BlenderDomain, ...], Sizes(inputs="inputs")] = ()
    """One for each blender. Model files of format 1 have none."""
    is_validated_on_latest: bool = False
    """Whether the timed blender saw only queries that follow their user's history."""
    distribution: RatingDistribution | None = None
    """For intervals and probabilities. It needs a test set, so single models have none."""

    def check_invariants(self) -> None:
        names = self.meta_features.names if self.meta_features else ()
        column_count = len(self.base_models.graph.outputs) + len(names)
        if self.blenders and self.inputs != column_count:
            raise ValueError(
                f"the blenders take {self.inputs} inputs, but the ensemble computes {column_count}"
            )
        if len(self.domains) not in (0, len(self.blenders)):
            raise ValueError(f"{len(self.blenders)} blenders have {len(self.domains)} domains")

    def predict(self, pairs: Pairs) -> Floats:
        """Return unclipped ratings. The time `Ratings.now` marks a query without a time."""
        # Sorted by user, each history is visited once instead of once for every chunk.
        order, predictions = np.argsort(pairs.user), np.empty(len(pairs), np.float32)

        def fill_chunk(start: int, stop: int) -> None:
            predictions[order[start:stop]] = self._predict_chunk(pairs.take(order[start:stop]))

        over(spans(len(pairs)), fill_chunk)
        return predictions

    def score_items(self, users: Ints, items: int, time: int) -> Floats:
        if self.blenders:
            return super().score_items(users, items, time)
        return self._average_ratings(self.base_models.score_items(users, items, time))

    def for_users(self, data: Ratings) -> Self:
        return replace(
            self,
            base_models=self.base_models.for_users(data),
            meta_features=self.meta_features.for_users(data) if self.meta_features else None,
        )

    def apply_update(self, data: Ratings, delta: DatasetDelta, seed: int) -> Self:
        """Return the ensemble with its base models updated to `data`, and the same blenders."""
        return replace(
            self,
            base_models=self.base_models.apply_update(data, delta, seed),
            meta_features=self.meta_features.apply_update(data) if self.meta_features else None,
        )

    def apply_blender(
        self, blender_index: int, values: Floats, component: FittedBlender | None = None
    ) -> Floats:
        """Return a blender's predictions for rows of base predictions and meta-features.

        They are shrunk toward the base models' mean where the blender had little evidence. That
        includes new users and items, since validation rows without training ratings are all of
        rare ones. `component`, one of a stack's blenders, is applied instead of the whole stack.
        """
        assert self.meta_features is not None and self.shrinkage is not None
        predictions = (component or self.blenders[blender_index]).predict(values)
        features = values[:, len(self.base_models.graph.outputs) :]
        mean_weight = np.maximum(
            self.shrinkage.compute_shrinkage_weight(features[:, 0]),
            self.meta_features.get_cold_start_probability(features),
        )
        if self.domains:
            domain_weight = self.domains[blender_index].compute_shrinkage_weight(values)
            mean_weight = np.maximum(mean_weight, domain_weight)
        return predictions + mean_weight * (self._average_ratings(list(values.T)) - predictions)

    def _predict_chunk(self, pairs: Pairs) -> Floats:
        base_predictions = self.base_models.predict(pairs)
        if (features := self.meta_features) is None or not self.blenders:
            return self._average_ratings(base_predictions)
        if self.is_validated_on_latest:
            # The base models above had the true times. Only the blender goes without them.
            pairs = features.hide_times_unlike_latest(pairs)
        values = np.column_stack([*base_predictions, features.compute_columns(pairs)])
        if pairs.time is None or (untimed_mask := pairs.time == features.reference_time).all():
            return self.apply_blender(UNTIMED, values)
        predictions = self.apply_blender(TIMED, values)
        if untimed_mask.any():
            predictions[untimed_mask] = self.apply_blender(UNTIMED, values[untimed_mask])
        return predictions

    def _average_ratings(self, outputs: list[Floats]) -> Floats:
        """Average the leading `outputs`, which are those of the models that predict ratings."""
        count = self.base_models.graph.rating_model_count
        return outputs[0] if count <= 1 else np.mean(outputs[:count], axis=0)
