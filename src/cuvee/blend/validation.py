"""The blending paper's three validation schemes, for any blender.

Each replica of the blender is an independent job, which returns its candidates. The out-of-fold
predictions of all replicas then select one candidate index, as if they had trained in lockstep.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal

import numpy as np
from pydantic import Field, InstanceOf

from cuvee.arrays import Floats, Longs
from cuvee.blend.base import (
    Blender,
    BlendScore,
    Candidate,
    FittedBlender,
    Inputs,
    LossFunction,
    SelfValidatingBlender,
    ValidationResult,
)
from cuvee.blend.mixture import BlendMixture
from cuvee.compute.jobs import run_jobs
from cuvee.compute.random import create_generator, derive_seed
from cuvee.compute.threads import limit_threads
from cuvee.errors import CuveeError
from cuvee.metrics.rating import rmse
from cuvee.progress import track_task

_MIN_RELATIVE_GAIN = 1e-5
"""The relative decrease in RMSE that counts as an improvement."""

_BATCH_ROWS = 1 << 23
"""Replicas run in batches of about this many rows, which bounds their predictions' memory."""


@dataclass(frozen=True)
class _Replica:
    """The training rows of one replica, with any repeats, and its held-out rows."""

    training_rows: Longs
    holdout_rows: Longs
    seed: int


@dataclass(frozen=True)
class _Selection:
    """The best index in the sequence of candidates."""

    candidate_index: int
    label: str
    candidates: list[Candidate]
    """Each replica's candidate at that index."""
    holdout_predictions: Floats
    rmse: float

    def to_result(
        self, blender: Blender, validation: str, components: list[FittedBlender]
    ) -> ValidationResult:
        score = BlendScore(repr(blender), validation, self.label, self.rmse)
        return ValidationResult(
            BlendMixture.from_equal_weights(components, [score]), self.holdout_predictions
        )


class MetaBlender(Blender):
    """A blender that wraps another, given as its first positional argument."""

    blender: InstanceOf[Blender] = Field(kw_only=False)
    """The blender to train replicas of."""

    def __init__(self, blender: Blender | None = None, **settings: Any) -> None:
        super().__init__(**settings, **({} if blender is None else {"blender": blender}))

    @property
    def required_meta_features(self) -> tuple[str, ...]:
        return self.blender.required_meta_features


class CrossValidated(MetaBlender, SelfValidatingBlender):
    """A blender whose hyperparameters are selected by k-fold cross-validation."""

    folds: int = Field(default=8, ge=2, le=100)
    """Replicas, each of which holds out one fold."""
    final: Literal["mean", "retraining"] = "mean"
    """Predict with the mean of the replicas, or with one more that trains on all rows."""

    def train_and_validate(
        self, inputs: Inputs, target: Floats, seed: int, loss: LossFunction | None = None
    ) -> ValidationResult:
        fold_indices = inputs.assign_folds(self.folds, seed)
        fold_count = int(fold_indices.max()) + 1
        replicas = (
            _Replica(
                np.flatnonzero(fold_indices != index),
                np.flatnonzero(fold_indices == index),
                derive_seed(seed, index),
            )
            for index in range(fold_count)
        )
        selection = _select_candidate(self.blender, inputs, target, replicas, fold_count, loss)
        if self.final == "mean":
            components = [candidate.build() for candidate in selection.candidates]
        else:
            components = [
                train_to_candidate(self.blender, inputs, target, seed, selection.candidate_index)
            ]
        return selection.to_result(self.blender, f"{fold_count} folds", components)


class Bagged(MetaBlender, SelfValidatingBlender):
    """The mean of replicas trained on bootstrap samples, tuned on the out-of-bag estimate."""

    bags: int | None = Field(default=None, ge=2, le=1024)
    """Replicas. None uses from 16 on small tables down to 4 on large ones; the paper uses 128."""

    def train_and_validate(
        self, inputs: Inputs, target: Floats, seed: int, loss: LossFunction | None = None
    ) -> ValidationResult:
        bag_count = self.bags or int(np.clip(320_000 // len(inputs), 4, 16))
        # Repeats of a row are one group, or they would leak across a replica's own folds.
        inputs = replace(inputs, groups=inputs.get_group_indices(bag_count))
        replicas = _draw_bootstrap_replicas(inputs, bag_count, seed)
        selection = _select_candidate(self.blender, inputs, target, replicas, bag_count, loss)
        components = [candidate.build() for candidate in selection.candidates]
        return selection.to_result(self.blender, f"{bag_count} bags", components)


def validate_blender(
    blender: Blender, inputs: Inputs, target: Floats, seed: int, loss: LossFunction | None = None
) -> ValidationResult:
    """Train any blender, with out-of-fold predictions by the cheapest scheme that it supports."""
    if not isinstance(blender, SelfValidatingBlender):
        blender = CrossValidated(blender, final="retraining")
    return blender.train_and_validate(inputs, target, seed, loss)


def train_to_candidate(
    blender: Blender, inputs: Inputs, target: Floats, seed: int, candidate_index: int
) -> FittedBlender:
    """Train on all rows, and build the candidate at `candidate_index`."""
    with limit_threads():
        candidates = blender.candidates(inputs, target, inputs.values[:0], seed)
        return deque(islice(candidates, candidate_index + 1), maxlen=1)[0].build()


def _draw_bootstrap_replicas(inputs: Inputs, bag_count: int, seed: int) -> Iterator[_Replica]:
    """Each bag excludes one fold, so that even few bags give every row an out-of-bag estimate."""
    groups, fold_indices = inputs.get_group_indices(bag_count), inputs.assign_folds(bag_count, seed)
    for bag in range(bag_count):
        allowed_groups = np.flatnonzero(np.bincount(groups[fold_indices != bag]))
        sampled_groups = create_generator(seed, "bag", bag).choice(
            allowed_groups, len(allowed_groups)
        )
        repeats = np.bincount(sampled_groups, minlength=groups.max() + 1)[groups]
        rows = np.repeat(np.arange(len(inputs)), repeats)
        yield _Replica(rows, np.flatnonzero(repeats == 0), derive_seed(seed, bag))


def _train_replica(
    blender: Blender, inputs: Inputs, target: Floats, replica: _Replica
) -> list[Candidate]:
    """Return one replica's candidates, with early stopping on its own held-out rows."""
    candidates: list[Candidate] = []
    best_error, stale_count = np.inf, 0
    rows, holdout_rows = replica.training_rows, replica.holdout_rows
    holdout_target = target[holdout_rows]
    with limit_threads():
        # The copies have no names here, so the blender can free them once it has transformed them.
        sequence = blender.candidates(
            inputs.take(rows), target[rows], inputs.values[holdout_rows], replica.seed
        )
        for candidate in sequence:
            candidates.append(candidate)
            if not blender.patience or not len(holdout_rows):
                continue
            error = rmse(candidate.holdout_predictions, holdout_target)
            if error < best_error * (1 - _MIN_RELATIVE_GAIN):
                best_error, stale_count = error, 0
            elif (stale_count := stale_count + 1) == blender.patience:
                break
    return candidates


def _select_candidate(
    blender: Blender,
    inputs: Inputs,
    target: Floats,
    replicas: Iterator[_Replica],
    replica_count: int,
    loss: LossFunction | None,
) -> _Selection:
    """Train the replicas, and select a candidate. One that stopped early repeats its last."""
    if len(inputs) < 2:
        raise CuveeError(f"{type(blender).__name__} needs at least 2 rows, got {len(inputs)}")
    # The sum of the replicas' predictions for each candidate index, and their count for each row.
    sums, counts = [np.zeros(len(inputs), np.float32)], np.zeros(len(inputs), np.float32)
    sequences: list[list[Candidate]] = []
    released = np.empty(0, np.float32)
    with track_task(f"Blending with {type(blender).__name__}", replica_count) as advance:
        while batch := list(islice(replicas, max(8, _BATCH_ROWS // len(inputs)))):
            jobs = [(blender, inputs, target, replica) for replica in batch]
            results = run_jobs(_train_replica, jobs, on_complete=advance)
            for replica in batch:
                rows, candidates = replica.holdout_rows, results.pop(0)
                sums += [sums[-1].copy() for _ in candidates[len(sums) :]]
                for index, total in enumerate(sums):
                    total[rows] += _get_candidate(candidates, index).holdout_predictions
                counts[rows] += 1
                sequences.append(
                    [candidate._replace(holdout_predictions=released) for candidate in candidates]
                )
    losses = [loss(total / counts) if loss else rmse(total / counts, target) for total in sums]
    best_index = int(np.argmin(losses))
    label = max(sequences, key=len)[best_index].label
    selected = [_get_candidate(candidates, best_index) for candidates in sequences]
    predictions = sums[best_index] / counts
    return _Selection(best_index, label, selected, predictions, rmse(predictions, target))


def _get_candidate(candidates: Sequence[Candidate], candidate_index: int) -> Candidate:
    return candidates[min(candidate_index, len(candidates) - 1)]
