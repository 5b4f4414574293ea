"""SVD++ with the time and frequency terms of timeSVD++ and SBRAMF (see `time_terms`).

An epoch has three phases, each with the others' parameters fixed: SGD on the static terms, a refit
of the implicit factors, and SGD on the time terms.
"""

import math
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from cuvee.arrays import Floats, Longs
from cuvee.compute.memory import require_memory
from cuvee.compute.simd import allocate_padded, get_padded_width
from cuvee.compute.threads import parallel_map
from cuvee.config import Config
from cuvee.data.ratings import Ratings
from cuvee.models.base import Search, TrainingContext
from cuvee.models.factorization.extended import get_base_fields
from cuvee.models.factorization.implicit_factors import build_binned_pattern
from cuvee.models.factorization.svdpp import ImplicitPenalty, SVDpp, SVDppTrainer
from cuvee.models.factorization.time_terms import TERMS, USER_TERM_COUNT, apply_time_terms
from cuvee.models.factorization.timed_factors import TimedFactors
from cuvee.models.factorization.timeline import FREQUENCY_BIN_COUNT, Timeline
from cuvee.models.factors import Factors

_DIVERGENCE_THRESHOLD = 1e5
"""A standardized residual of this magnitude means that training diverged."""


class Term(Config):
    """The SGD hyperparameters of one time term of `SVDe`."""

    learning_rate: Annotated[float, Field(ge=0, le=1), Search(1e-4, 0.05)] = 0.0
    """The initial step size. Zero disables the term."""
    penalty: Annotated[float, Field(ge=0, le=1e3), Search(1e-3, 3)] = 0.05
    """The weight decay of each step."""


class SVDe(SVDpp):
    """SVD++ with terms for drift, days, periods and frequency. Without times, it is SVD++."""

    periods: Annotated[int, Field(ge=1, le=256), Search(2, 60)] = 30
    """The number of equal-length bins that the time range of the data is split into."""
    drift: Term = Term(learning_rate=0.003)
    """a_u: the drift of a user's bias over time."""
    scale: Term = Term(learning_rate=0.015)
    """c_u: a user's scale factor for item biases."""
    day_bias: Term = Term(learning_rate=0.004)
    """b_ut: a user's bias on one day."""
    day_scale: Term = Term(learning_rate=0.003)
    """c_ut: the change to c_u on one day."""
    drift_factors: Term = Term(learning_rate=0.005)
    """A_u: the drift of a user's factors over time."""
    day_factors: Term = Term()
    """p_ut: the change to a user's factors on one day."""
    period_bias: Term = Term(learning_rate=0.0005)
    """b_ip: an item's bias in one period."""
    frequency_bias: Term = Term(learning_rate=0.0002)
    """b_if: an item's bias in one frequency bin (the user's rating count that day)."""
    period_factors: Term = Term()
    """q_ip: the change to an item's factors in one period."""
    frequency_factors: Term = Term()
    """q_if: the change to an item's factors in one frequency bin."""
    period_implicit_penalty: ImplicitPenalty | None = None
    """If given, s_u also has a y for each item and period, with this penalty."""
    frequency_implicit_penalty: ImplicitPenalty | None = None
    """If given, s_u also has a y for each item and frequency bin, with this penalty."""

    def _train_with_penalty(self, data: Ratings, run: TrainingContext, penalty: float) -> Factors:
        if data.time is None:
            return super()._train_with_penalty(data, run, penalty)
        trainer = _SVDeTrainer(self, data, run, penalty)
        return self.run_epochs(data, run, trainer.train_epoch, trainer.get_model)


class _SVDeTrainer(SVDppTrainer):
    """Each epoch rewrites the static terms' targets as the ratings minus the time terms."""

    def __init__(self, model: SVDe, data: Ratings, run: TrainingContext, penalty: float) -> None:
        timeline = Timeline.from_ratings(data, model.periods)
        (user_count, item_count), day_count = data.shape, len(timeline.day_key)
        width = get_padded_width(model.factors)
        shapes = {
            "drift_factors": (user_count,),
            "day_factors": (day_count,),
            "period_factors": (item_count, model.periods),
            "frequency_factors": (item_count, FREQUENCY_BIN_COUNT),
        }
        sizes = {
            name: int(np.prod(shape))
            for name, shape in shapes.items()
            if getattr(model, name).learning_rate
        }
        byte_count = 38 * len(data) + 8 * (width * sum(sizes.values()) + item_count * model.periods)
        require_memory(byte_count, repr(model))

        self._implicit_groups = [
            (name, bin_count, group_penalty)
            for name, bin_count, group_penalty in (
                ("period", model.periods, model.period_implicit_penalty),
                ("frequency", FREQUENCY_BIN_COUNT, model.frequency_implicit_penalty),
            )
            if group_penalty is not None
        ]
        row_features = (
            timeline.compute_features(data.to_pairs(), in_training=True)
            if self._implicit_groups
            else None
        )
        feature_groups = [
            (build_binned_pattern(data.rows, getattr(row_features, name), bin_count), group_penalty)
            for name, bin_count, group_penalty in self._implicit_groups
        ]
        super().__init__(model, data, run, penalty, feature_groups, keep_order=True)

        assert self.tiles.order is not None
        tiled = data.to_pairs().take(self.tiles.order)
        tiled = replace(tiled, item=self.tiles.item_position[tiled.item])
        self._features = timeline.compute_features(tiled, in_training=True)
        self._target = self.tiles.target.copy()
        terms: list[Term] = [getattr(model, name) for name in TERMS]
        self._hyperparameters = np.array(
            [(term.learning_rate, term.penalty) for term in terms], np.float32
        )
        self._cumulative_rate_scale = 0.0
        vectors: dict[str, Any] = dict.fromkeys(shapes)
        for name, size in sizes.items():
            vectors[name] = allocate_padded(size, width).reshape(*shapes[name], width)
        self._timed = TimedFactors(
            **get_base_fields(super().get_model()),
            timeline=timeline,
            user_hyperparameters=self._hyperparameters[:USER_TERM_COUNT],
            user_terms=np.zeros((user_count, 2), np.float32),
            day_terms=np.zeros((day_count, 2), np.float32),
            item_terms=np.zeros((item_count, FREQUENCY_BIN_COUNT + model.periods), np.float32),
            **vectors,
        )

    def train_epoch(self, epoch: int) -> float:
        error = super().train_epoch(epoch)
        self._cumulative_rate_scale += self.get_rate_scale(epoch)
        hyperparameters = self._scale_hyperparameters(self.get_rate_scale(epoch))
        weights = self._timed.get_weights()._replace(
            user_bias=self.user_state, item_bias=self.item_state, p=self.p, q=self.q
        )

        def train_time_terms(block: tuple[Longs, int]) -> None:
            chunks, band = block
            row_ranges = np.ascontiguousarray(self.tiles.tile_start[chunks, band : band + 2])
            apply_time_terms(
                row_ranges,
                self._features,
                weights,
                hyperparameters,
                self._target,
                self.tiles.target,
            )

        for blocks in self.schedule_blocks(epoch):
            parallel_map(train_time_terms, blocks)
        # Otherwise, divergence of the time terms is detected an epoch late, or never.
        static_targets = self.tiles.target
        return (
            error
            if max(static_targets.max(initial=0), -static_targets.min(initial=0))
            < _DIVERGENCE_THRESHOLD
            else math.inf
        )

    def get_model(self) -> Factors:
        timed, (_, item_count) = self._timed, self.data.shape
        by_item = {}
        for name in ("item_terms", "period_factors", "frequency_factors"):
            if (table := getattr(timed, name)) is not None:
                by_item[name] = table[self.tiles.item_position]
        for group_index, (name, bin_count, _) in enumerate(self._implicit_groups, 1):
            by_item[f"{name}_implicit"] = self.implicit_trainer.get_factors(group_index).reshape(
                item_count, bin_count, -1
            )
        user_hyperparameters = self._scale_hyperparameters(self._cumulative_rate_scale)[
            :USER_TERM_COUNT
        ]
        return replace(
            timed,
            **get_base_fields(super().get_model()),
            **by_item,
            user_hyperparameters=user_hyperparameters,
        )

    def _scale_hyperparameters(self, rate_scale: float) -> Floats:
        return self._hyperparameters * np.array([rate_scale, 1], np.float32)
