"""A neural network with one or two hidden layers and a scaled tanh output."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from cuvee.arrays import Floats, Longs
from cuvee.blend.backpropagation import TILE_COLUMNS, compute_outputs, run_gradient_steps
from cuvee.blend.base import Candidate, FittedBlender, Inputs, list_checkpoints, make_candidate
from cuvee.blend.nonlinear import NonlinearBlender
from cuvee.blend.standardization import Standardizer
from cuvee.compute.random import create_generator
from cuvee.compute.simd import get_padded_width
from cuvee.compute.threads import over, raise_if_cancelled, spans
from cuvee.errors import DivergedError
from cuvee.stored import Shape, Sizes

_TASK_COST = 1 << 26
"""Rows times weights in one kernel call."""

_MIN_SAMPLE_COUNT = 1 << 13
"""Training samples before the first candidate, however small the table."""


class FittedNetwork(FittedBlender, tag="fitted_network"):
    standardizer: Annotated[Standardizer, Sizes(inputs="inputs")]
    weight_matrix: Annotated[Floats, Shape("sources", "units")]
    """Every weight, in the layout that `backpropagation` describes."""
    gain: float
    scale: float
    offset: float

    def check_invariants(self) -> None:
        row_count, width = self.weight_matrix.shape
        second_layer_rows = row_count - 1 - get_padded_width(len(self.standardizer) + 1)
        if not width or width % TILE_COLUMNS or second_layer_rows not in (0, width):
            raise ValueError(
                f"FittedNetwork.weight_matrix has the invalid shape {row_count, width}"
            )

    def transform_inputs(self, values: Floats) -> Floats:
        """Return `values` standardized, and padded with at least one column of ones."""
        return self.standardizer.transform(values, get_padded_width(len(self.standardizer) + 1))

    def predict(self, values: Floats) -> Floats:
        out = np.empty(len(values), np.float32)

        def fill_chunk(start: int, stop: int) -> None:
            inputs = self.transform_inputs(values[start:stop])
            compute_outputs(0, len(inputs), inputs, self.weight_matrix, self.gain, out[start:stop])

        over(spans(len(values), 1 + _TASK_COST // self.weight_matrix.size), fill_chunk)
        return out * np.float32(self.scale) + np.float32(self.offset)


class NeuralNet(NonlinearBlender):
    """Hidden tanh units, and an output of scale × tanh(sum) + the middle of the target's range."""

    hidden: tuple[Annotated[int, Field(ge=1, le=1024)], ...] = Field(
        default=(30,), min_length=1, max_length=2
    )
    """Units in each hidden layer."""
    swing: float = Field(default=1.8, ge=1, le=100)
    """The output's scale, in halves of the target's range: 1.8 is the paper's 3.6 on five stars."""
    epochs: int | None = Field(default=None, ge=1, le=100_000)
    """Passes over the rows. None stops early, when the validation loss no longer improves."""
    schedule: Literal["adam", "paper"] = "adam"
    """Mini-batch Adam with weight averaging, or per-row SGD with a linearly decaying rate."""
    learning_rate: float | None = Field(default=None, gt=0, le=1)
    """None is 0.0015 for Adam, and 0.0005 at the start of the paper's schedule."""
    horizon: int = Field(default=1000, ge=1, le=100_000)
    """The epoch at which the paper's rate reaches zero, and at which any search ends."""
    penalty: float | None = Field(default=None, ge=0, le=1)
    """Adam's weight decay. None is 3,000 / rows, and at most 0.15."""

    @property
    def patience(self) -> int | None:
        # With a decaying learning rate, the last epochs improve most.
        return 3 if self.schedule == "adam" else None

    @property
    def has_fixed_hyperparameters(self) -> bool:
        return self.epochs is not None

    def generate_candidates(
        self, inputs: Inputs, target: Floats, holdout_values: Floats, seed: int
    ) -> Iterator[Candidate]:
        row_count = len(inputs)
        is_adam = self.schedule == "adam"
        rng = create_generator(seed, "network")
        target_std = float(target.std(dtype=np.float64)) or 1.0
        network = self._initialize_network(inputs.values, target, target_std, rng)
        input_matrix, weights = network.transform_inputs(inputs.values), network.weight_matrix
        scaled_target = ((target - network.offset) / target_std).astype(np.float32)
        output_scale = network.scale / target_std

        batch_size = int(np.clip(row_count // 1024 * 4, 32, 256)) if is_adam else 1
        weight_decay = min(0.15, 3000 / row_count) if self.penalty is None else self.penalty
        moments = np.zeros((2 * is_adam, *weights.shape), np.float32)
        rows_per_call = min(_MIN_SAMPLE_COUNT // 4, 1 + _TASK_COST // weights.size)
        row_chunks = _iter_shuffled_rows(
            row_count, max(1, rows_per_call // batch_size) * batch_size, rng
        )
        sample_count = step_count = 0
        for checkpoint in self._list_sample_checkpoints(row_count):
            # Averaging Adam's weights since the last checkpoint replaces a learning-rate decay.
            weight_sum = np.zeros_like(weights if is_adam else weights[:0])
            previous_step_count = step_count
            while sample_count < checkpoint or step_count == previous_step_count:
                order = next(row_chunks)
                learning_rate = self._get_learning_rate(sample_count // row_count)
                step_count = run_gradient_steps(
                    input_matrix,
                    scaled_target,
                    order,
                    batch_size,
                    weights,
                    network.gain,
                    output_scale,
                    learning_rate,
                    weight_decay,
                    moments,
                    step_count,
                    weight_sum,
                )
                sample_count += len(order)
                raise_if_cancelled()
            matrix = (
                weight_sum / np.float32(step_count - previous_step_count)
                if is_adam
                else weights.copy()
            )
            if not np.isfinite(matrix).all():
                raise DivergedError(f"{self!r} diverged; try a smaller learning_rate")
            if self.epochs is None or sample_count >= self.epochs * row_count:
                yield make_candidate(
                    f"{round(sample_count / row_count, 1):g} epochs",
                    replace(network, weight_matrix=matrix),
                    holdout_values,
                )

    def _list_sample_checkpoints(self, row_count: int) -> list[int]:
        """Return the sample counts at which to evaluate the weights."""
        if self.epochs:
            return [self.epochs * row_count * 2 // 3, self.epochs * row_count]
        if self.schedule == "paper":
            epochs = np.unique(np.ceil(np.linspace(0, self.horizon, 21)[1:]))
            return [int(epoch) * row_count for epoch in epochs]
        return list_checkpoints(max(_MIN_SAMPLE_COUNT, row_count // 2), self.horizon * row_count)

    def _get_learning_rate(self, epoch: int) -> float:
        if self.schedule == "adam":
            return self.learning_rate or 0.0015
        return (self.learning_rate or 0.0005) * max(0.0, 1 - epoch / self.horizon)

    def _initialize_network(
        self, values: Floats, target: Floats, target_std: float, rng: np.random.Generator
    ) -> FittedNetwork:
        """Return a network with small random weights, whose output is near the target's mean."""
        width = -(-(max(self.hidden) + 1) // TILE_COLUMNS) * TILE_COLUMNS
        layers, fan_in, input_width = [], values.shape[1], get_padded_width(values.shape[1] + 1)
        for unit_count in self.hidden:
            layers.append(np.zeros((input_width, width), np.float32))
            layers[-1][:fan_in, :unit_count] = rng.normal(
                0, 0.6 / np.sqrt(fan_in), (fan_in, unit_count)
            )
            # Large biases start the units in tanh's nonlinear range. In its linear range, they
            # would only reproduce the linear blend, and training would stall.
            layers[-1][-1, :unit_count] = rng.normal(0, 1.5, unit_count)
            fan_in, input_width = unit_count, width

        low, high = float(target.min()), float(target.max())
        offset, scale = (low + high) / 2, self.swing * (high - low) / 2
        # Outliers enlarge `scale`, and must not enlarge the gradients with it. The paper's output
        # has a slope of at most 3.6, on ratings with a standard deviation of about 1.
        max_slope = target_std * (1.0 if self.schedule == "adam" else 3.6)
        gain = max_slope / max(scale, max_slope)
        output = np.zeros((1, width), np.float32)
        output[0, :fan_in] = rng.normal(0, 0.4 / np.sqrt(fan_in), fan_in)
        initial_output = (target.mean(dtype=np.float64) - offset) / (scale or 1.0)
        output[0, -1] = np.arctanh(np.clip(initial_output, -0.99, 0.99)) / gain
        return FittedNetwork(
            Standardizer.from_values(values), np.vstack([*layers, output]), gain, scale, offset
        )


def _iter_shuffled_rows(
    row_count: int, chunk_size: int, rng: np.random.Generator
) -> Iterator[Longs]:
    """Yield the row indices of successive shuffled epochs, at most `chunk_size` at a time."""
    while True:
        order = rng.permutation(row_count)
        for start, stop in spans(row_count, chunk_size):
            yield order[start:stop]
