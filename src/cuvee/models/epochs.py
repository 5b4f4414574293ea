"""The shared epoch loop: progress, divergence checks, early stopping and learning curves."""

import math
from collections.abc import Callable
from copy import deepcopy
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from cuvee import progress
from cuvee.config import Config
from cuvee.data.metadata import Dataset, require_histories
from cuvee.data.ratings import Ratings
from cuvee.errors import DivergedError
from cuvee.models.base import Fitted, Model, TrainingContext
from cuvee.models.validation import RMSE

MAX_EPOCHS = 100_000
Epochs = Annotated[int, Field(ge=1, le=MAX_EPOCHS)]

_DIVERGENCE_FACTOR = 100
"""A training RMSE of this many times the magnitude of the targets counts as divergence."""


class Stopping(Config):
    """Early stopping: ends training before `epochs` have run."""

    by: Literal["validation", "training"] = "validation"
    """Monitor the validation loss and keep the best epoch, or monitor the training RMSE."""
    tolerance: float = Field(default=1e-4, ge=0)
    """The minimum improvement of the loss; for RMSE, in standard deviations of the targets."""
    patience: int = Field(default=3, ge=1)
    """The number of epochs without such an improvement before stopping."""
    min_epochs: int = Field(default=5, ge=1)
    """The minimum number of epochs."""
    smoothing: int = Field(default=2, ge=1)
    """The monitored loss is a moving average over this many epochs."""

    def should_stop(self, curve: list[float], loss_scale: float) -> bool:
        """Return whether the loss `curve` has stopped improving by `tolerance * loss_scale`."""
        if len(curve) < max(self.min_epochs, self.smoothing + self.patience):
            return False
        smoothed = np.convolve(curve, np.full(self.smoothing, 1 / self.smoothing), "valid")
        improvement = smoothed[: -self.patience].min() - smoothed[-self.patience :].min()
        return bool(improvement < self.tolerance * loss_scale)


class Iterative(Model):
    """Base class of models that train by epochs. `train` calls `run_epochs`."""

    epochs: Epochs = 20
    """Passes over the data; with `stop`, the maximum."""
    stop: Stopping | None = None
    """The early-stopping rule, if any."""

    @property
    def needs_probe(self) -> bool:
        return self.stop is not None and self.stop.by == "validation"

    def estimate_seconds(self, data: Ratings) -> float:
        return 4e-8 * len(data) * min(self.epochs, 40 if self.stop else MAX_EPOCHS)

    def run_epochs[Result: Fitted](
        self,
        data: Dataset,
        run: TrainingContext,
        train_epoch: Callable[[int], float],
        get_model: Callable[[], Result],
    ) -> Result:
        """Run the epochs, and record the learning curves and the chosen epoch count in `run`.

        Args:
            data: The training set.
            run: Supplies the validation set and its metric.
            train_epoch: Trains the given epoch, counted from 0, and returns the training RMSE in
                the units of the targets.
            get_model: Returns the current model, which may share arrays with the trainer.

        Returns:
            The model of the last epoch or, when stopping by validation, of the best epoch.

        Raises:
            DivergedError: The training RMSE is NaN or far beyond the scale of the targets.
        """

        def run_loop(record_epoch: Callable[[float], bool]) -> None:
            for epoch in range(self.epochs):
                if record_epoch(float(train_epoch(epoch))):
                    break

        return self.monitor_epochs(data, run, run_loop, get_model)

    def monitor_epochs[Result: Fitted](
        self,
        data: Dataset,
        run: TrainingContext,
        run_loop: Callable[[Callable[[float], bool]], None],
        get_model: Callable[[], Result],
    ) -> Result:
        """Do what `run_epochs` does, for an optimizer that has its own loop.

        `run_loop(record_epoch)` calls `record_epoch` with each epoch's training RMSE, and returns
        when the result is true.
        """
        name = type(self).__name__
        validates = self.stop is not None and self.stop.by == "validation"
        computes_loss = bool(run.probe and (validates or run.epoch_callback))
        # An RMSE is in the units of the targets; a ranking metric has no unit.
        loss_scale = 1.0 if validates and not isinstance(run.metric, RMSE) else data.std
        best_model: Result | None = None
        run.training_curve, run.validation_curve = [], []

        def record_epoch(training_rmse: float) -> bool:
            nonlocal best_model
            epoch = len(run.training_curve)
            if not training_rmse < _DIVERGENCE_FACTOR * (1 + math.hypot(data.mean, data.std)):
                raise DivergedError(
                    f"{name} diverged in epoch {epoch + 1}: training RMSE is {training_rmse:.3g}. "
                    "Lower learning_rate or raise penalty."
                )
            run.training_curve.append(training_rmse)
            if computes_loss:
                current = get_model()
                loss = run.compute_validation_loss(current, require_histories(data))
                run.validation_curve.append(loss)
                if validates and run.validation_curve[-1] <= min(run.validation_curve):
                    best_model = None  # Freed before the copy: it can take gigabytes.
                    best_model = deepcopy(current)
                if run.epoch_callback:
                    run.epoch_callback(epoch, run.validation_curve[-1])
            advance()
            monitored_curve = run.validation_curve if validates else run.training_curve
            return self.stop is not None and self.stop.should_stop(monitored_curve, loss_scale)

        with progress.track_task(name, self.epochs) as advance:
            run_loop(record_epoch)
        if self.stop:
            epoch_count = (
                len(run.training_curve)
                if best_model is None
                else int(np.argmin(run.validation_curve)) + 1
            )
            run.settled.update(epochs=max(epoch_count, 1), stop=None)
        return get_model() if best_model is None else best_model
