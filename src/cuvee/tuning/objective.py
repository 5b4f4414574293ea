"""What a search minimizes. Each trial is an independent job, which a cluster can run."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Literal, NamedTuple

import numpy as np

from cuvee.arrays import Floats
from cuvee.errors import CuveeError
from cuvee.models.base import Model

type Curve = tuple[float, ...]
"""A validation loss for each epoch."""

type EpochCallback = Callable[[int, float], None]

_MIN_CURVE_COUNT = 4
"""No trial is pruned until this many are complete."""


class TrialResult(NamedTuple):
    model: Model
    state: Literal["complete", "pruned", "failed"]
    curve: Curve
    loss: float = math.inf
    """On the validation set, which guides the search."""
    test_values: Floats = np.empty(0, np.float32)
    """What `Objective.compare_trials` needs of the test set, which does not."""


class Comparison(NamedTuple):
    """A metric on the test set, and the half-width of the 95% interval of its change."""

    before: float
    after: float
    margin: float


class _TrialPruned(Exception):
    pass


class Objective(ABC):
    """The data that all trials share, and how a model is scored on it."""

    @property
    @abstractmethod
    def row_count(self) -> int:
        """The rows that a trial trains on."""

    @abstractmethod
    def evaluate_model(self, model: Model, epoch_callback: EpochCallback) -> tuple[float, Floats]:
        """Train `model`, and return the `loss` and `test_values` of a `TrialResult`."""

    @abstractmethod
    def compare_trials(self, initial: TrialResult, best: TrialResult) -> Comparison:
        """Return the test metric of two complete trials."""

    def run_trial(self, model: Model, thresholds: Curve | None) -> TrialResult:
        """Evaluate `model`, but prune it once its best loss exceeds the threshold of an epoch.

        The initial hyperparameters come with no `thresholds`, and their failure is an error.
        """
        curve: list[float] = []

        def check_epoch(epoch: int, loss: float) -> None:
            curve.append(loss)
            if thresholds and epoch < len(thresholds) and min(curve) > thresholds[epoch]:
                raise _TrialPruned

        try:
            loss, test_values = self.evaluate_model(model, check_epoch)
        except _TrialPruned:
            return TrialResult(model, "pruned", tuple(curve))
        except CuveeError:
            if thresholds is None:
                raise
            return TrialResult(model, "failed", ())
        return TrialResult(model, "complete", tuple(curve), loss, test_values)


def compute_pruning_thresholds(curves: Sequence[Curve]) -> Curve:
    """Return the loss that a trial must reach by each epoch: the median of `curves`.

    This is the rule of Optuna's `MedianPruner`. As plain numbers it can be sent to a worker, and
    concurrent trials cannot affect each other.
    """
    if len(curves) < _MIN_CURVE_COUNT:
        return ()
    medians = np.array([np.nanmedian(losses) for losses in zip_longest(*curves, fillvalue=np.nan)])
    medians[: len(medians) // 3] = np.inf  # High learning rates start badly and often end best.
    return tuple(medians.tolist())
