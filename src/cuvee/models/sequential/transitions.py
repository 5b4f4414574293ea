"""Normalized counts of which items follow, and precede, which."""

from abc import abstractmethod
from typing import Annotated

import numpy as np
from pydantic import Field

from cuvee.arrays import Floats
from cuvee.compute.threads import over, spans
from cuvee.data.events import EventLog
from cuvee.data.ratings import DAY, Ratings
from cuvee.models.base import Search, TrainingContext
from cuvee.models.implicit.base import (
    Days,
    ImplicitModel,
    compute_decay_weight,
    get_reference_time,
)
from cuvee.models.sequential.base import Decay, get_event_log
from cuvee.models.sequential.counting import (
    TransitionCounter,
    TransitionCounts,
    concatenate_rows,
    prune_rows,
)
from cuvee.models.sequential.item_matrix import FittedSequenceMatrix
from cuvee.retrieval.sparse_scores import CSRArrays, sum_item_rows

_MIN_STEP_WEIGHT = 0.03
_MIN_EVENT_WEIGHT = 0.05
_SHRINKAGE = 5
_SOURCE_DAMPING = 0.5
_FIRST_HOP_NEIGHBOURS = 40


class TransitionModel(ImplicitModel):
    """A sparse item × item matrix from the transitions in users' histories."""

    decay: Decay = 0.7
    """The weight of an item falls by this factor with each step of distance."""
    forward: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The weight of a transition in the order of the history."""
    backward: Annotated[float, Field(ge=0, le=1), Search(0, 1, log=False)] = 0.4
    """The weight of a transition in reverse. Items of one basket count as the mean of both."""
    neighbours: Annotated[int, Field(ge=1, le=2000), Search(30, 500)] = 200
    """How many links each item keeps."""
    half_life: Days = None
    """A transition counts about half when it is this many days old."""
    gap_days: Days = None
    """A transition counts half when its two events are this many days apart."""
    views: tuple[Annotated[float, Field(ge=0, le=1)], ...] = ()
    """Further decays at which the blend reads a history. 0 is the last item or basket alone."""
    event_types: tuple[str, ...] = ()
    """The blend also reads a history's events of each of these types alone."""

    def train(self, data: Ratings, run: TrainingContext) -> FittedSequenceMatrix:
        weights = self.weight_events(data, get_reference_time(data))
        counter = self.build_counter(data, weights, float(weights.mean()) if len(weights) else 1.0)
        return self.build_fitted(counter.log, self.compute_matrix(counter))

    @abstractmethod
    def compute_matrix(self, counts: TransitionCounts) -> CSRArrays:
        """Return the item × item matrix, with a row for each item of a history."""

    def weight_events(self, data: Ratings, reference_time: int) -> Floats:
        """Return the decay of each event of the log by its age at `reference_time`."""
        log = get_event_log(data)
        if self.half_life is None or log.time is None:
            return np.ones(len(log), np.float32)
        age = np.maximum(np.int64(reference_time) - log.time, 0)
        return compute_decay_weight(age, self.half_life) + np.float32(_MIN_EVENT_WEIGHT)

    def build_counter(self, data: Ratings, weights: Floats, mean: float) -> TransitionCounter:
        """Return the counter of `data`, whose event `weights` are divided by `mean`."""
        weights, gap_seconds = weights / np.float32(mean), self.gap_days and self.gap_days * DAY
        return TransitionCounter(get_event_log(data), len(data.items), weights, gap_seconds)

    def compute_step_weights(self) -> tuple[Floats, Floats]:
        """Return the weights of later and of earlier items, by their distance in steps from 0."""
        window = min(int(np.log(_MIN_STEP_WEIGHT) / np.log(min(self.decay, 0.99))) + 1, 40)
        weights = self.decay ** np.arange(window)
        same_basket = (self.forward + self.backward) / 2
        after, before = (
            np.append(same_basket, factor * weights).astype(np.float32)
            for factor in (self.forward, self.backward)
        )
        return after, before

    def build_fitted(self, log: EventLog, matrix: CSRArrays) -> FittedSequenceMatrix:
        return FittedSequenceMatrix(log, *matrix, self.decay, self.views, self.event_types)


class Transitions(TransitionModel):
    """Sums t[j, i] / ((n_j + 5)^0.5 (n_i + 5)^damping) over the history's items j.

    t counts the transitions from j to i, and n an item's events.
    """

    damping: Annotated[float, Field(ge=0, le=1), Search(0, 0.7, log=False)] = 0.3
    """How far an item's popularity counts against it."""
    hops: Annotated[int, Field(ge=1, le=2)] = 1
    """With 2, the matrix is squared, which links rare items through common neighbours."""

    def compute_matrix(self, counts: TransitionCounts) -> CSRArrays:
        target_scale = (counts.item_counts + np.float32(_SHRINKAGE)).astype("f4") ** -self.damping
        offsets, targets, weights = counts.count_transitions(
            *self.compute_step_weights(), target_scale, self.neighbours
        )
        source_scale = (counts.item_totals + _SHRINKAGE) ** -_SOURCE_DAMPING
        weights *= target_scale[targets] * source_scale.repeat(np.diff(offsets))
        matrix = offsets, targets, weights
        return self._square_matrix(matrix) if self.hops == 2 else matrix

    def _square_matrix(self, matrix: CSRArrays) -> CSRArrays:
        item_count = len(matrix[0]) - 1

        def square_rows(start: int, stop: int) -> CSRArrays:
            size = stop - start
            identity = np.arange(size + 1), np.arange(start, stop, dtype="i4"), np.ones(size, "f4")
            first = prune_rows(sum_item_rows(identity, matrix, item_count), _FIRST_HOP_NEIGHBOURS)
            return prune_rows(sum_item_rows(first, matrix, item_count), self.neighbours)

        return concatenate_rows(over(spans(item_count, 1024), square_rows))
