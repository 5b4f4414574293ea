"""A neural network that learns to restore the masked ratings of a user from the others.

Unlike that of a factor model, its prediction is nonlinear in the ratings: what a rating implies
depends on the user's other ratings, and on how the user uses the scale.
"""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from cuvee import progress
from cuvee.arrays import Floats, Mask, rows_of
from cuvee.compute.memory import require_memory
from cuvee.compute.random import create_generator, derive_seed
from cuvee.compute.simd import LANES, allocate_padded, pad_matrix
from cuvee.compute.threads import over, raise_if_cancelled, spans
from cuvee.data.ratings import Pairs, Ratings
from cuvee.errors import DivergedError
from cuvee.models.base import DatasetDelta, Fitted, Model, Search, TrainingContext
from cuvee.models.denoising.kernels import (
    OUTPUT_ROW,
    ROWS_PER_ITEM,
    SUMMARY_COUNT,
    Histories,
    encode_users,
    run_step,
)
from cuvee.models.epochs import Epochs
from cuvee.stored import Precision, Shape

_INITIAL_STD = 0.045
_BATCH_SIZE_RANGE = 16, 256
_MIN_STEPS_PER_EPOCH = 40
_WARMUP_STEPS = 30
_UPDATE_EPOCH_DIVISOR = 4
_ITEM_PSEUDOCOUNT = 10
_FOLD_COUNT = 5
"""A training rating is predicted with its fold masked."""
_CHUNK_PAIR_COUNT = 4096


class DenoisingAutoencoder(Model):
    """Two hidden layers over a user's ratings. It suits data with many ratings for each item."""

    hidden: Annotated[int, Field(ge=LANES, le=1024, multiple_of=LANES)] = 128
    """The width of each hidden layer."""
    epochs: Epochs = 60
    """Passes over the users."""
    learning_rate: Annotated[float, Field(gt=0, le=0.1), Search(0.001, 0.01)] = 0.003
    """Adam's first step size. It decays linearly toward zero."""
    penalty: Annotated[Annotated[float, Field(ge=0, le=10)] | None, Search(0.02, 3)] = None
    """The decoupled weight decay. By default, it falls with the mean rating count of an item."""

    def estimate_seconds(self, data: Ratings) -> float:
        return 1e-9 * self.epochs * self.hidden * (len(data) + 20 * len(data.users))

    def train(self, data: Ratings, run: TrainingContext) -> FittedDenoisingAutoencoder:
        item_row_count = ROWS_PER_ITEM * len(data.items)
        shape = item_row_count + SUMMARY_COUNT + self.hidden, self.hidden
        require_memory(20 * shape[0] * shape[1] + 8 * len(data), repr(self))
        weights = pad_matrix(create_generator(run.seed, "weights").normal(0, _INITIAL_STD, shape))
        weights[OUTPUT_ROW:item_row_count:ROWS_PER_ITEM] = 0
        item_bias = _compute_item_bias(data, data.mean, data.std)
        fitted = FittedDenoisingAutoencoder(data.mean, data.std, item_bias, weights, data)
        self._run_epochs(fitted, self.epochs, run.seed)
        return fitted

    def update(
        self, fitted: Fitted, data: Ratings, change: DatasetDelta, run: TrainingContext
    ) -> FittedDenoisingAutoencoder:
        """Keep the network, and continue its training only if new items have ratings."""
        assert isinstance(fitted, FittedDenoisingAutoencoder)
        item_weights, other_weights = np.split(fitted.weights, [-SUMMARY_COUNT - self.hidden])
        by_item = item_weights.reshape(-1, ROWS_PER_ITEM, self.hidden)
        item_weights = rows_of(by_item, change.old_item).reshape(-1, self.hidden)
        updated = replace(
            fitted,
            item_bias=_compute_item_bias(data, fitted.mean, fitted.std),
            weights=np.vstack([item_weights, other_weights]),
            data=data,
        )
        if data.rows.column_counts[change.old_item < 0].any():
            self._run_epochs(updated, 1 + self.epochs // _UPDATE_EPOCH_DIVISOR, run.seed)
        return updated

    def _run_epochs(self, fitted: FittedDenoisingAutoencoder, epoch_count: int, seed: int) -> None:
        """Train `fitted.weights` in place."""
        data, weights, generator = fitted.data, fitted.weights, create_generator(seed, "order")
        users = np.flatnonzero(data.rows.counts).astype(np.int32)
        batch_size = int(np.clip(len(users) // _MIN_STEPS_PER_EPOCH, *_BATCH_SIZE_RANGE))
        batches = spans(len(users), batch_size)
        moments = np.zeros((2, *weights.shape), np.float32)
        state = np.zeros(len(data), np.bool_), weights, allocate_padded(*weights.shape), moments
        penalty = self.penalty
        if penalty is None:
            penalty = min(3.0, 10 * (len(data) / len(data.items)) ** -0.5)
        seed, step_count = derive_seed(seed, "masks"), epoch_count * len(batches)
        with progress.track_task("DenoisingAutoencoder", epoch_count) as advance:
            for epoch in range(epoch_count):
                generator.shuffle(users)
                for step, (start, stop) in enumerate(batches, epoch * len(batches) + 1):
                    raise_if_cancelled()
                    rate = self.learning_rate * min(step / _WARMUP_STEPS, 1 - step / step_count)
                    run_step(users[start:stop], fitted.histories, seed, step, rate, penalty, *state)
                advance()
        if not np.isfinite(weights).all():
            raise DivergedError(f"{self!r} diverged; try a smaller learning_rate")


class FittedDenoisingAutoencoder(Fitted, tag="fitted_denoising_autoencoder"):
    """mean + std * (item bias + the user's mean residual + their spread * the network's output)"""

    mean: float
    std: float
    item_bias: Annotated[Floats, Shape("items")]
    weights: Annotated[Floats, Shape("sources", "units"), Precision(8)]
    """In the layout that `kernels` describes."""
    data: Ratings

    def check_invariants(self) -> None:
        row_count, width = self.weights.shape
        expected_row_count = ROWS_PER_ITEM * len(self.item_bias) + SUMMARY_COUNT + width
        if not width or width % LANES or row_count != expected_row_count:
            raise ValueError(
                f"FittedDenoisingAutoencoder.weights has the invalid shape {row_count, width}"
            )

    def predict(self, pairs: Pairs) -> Floats:
        return self._predict_without(pairs, self._empty_mask)

    def predict_training(self, data: Ratings) -> Floats:
        predictions, folds = np.empty(len(data), np.float32), np.arange(len(data)) % _FOLD_COUNT
        for masked in (folds == fold for fold in range(_FOLD_COUNT)):
            predictions[masked] = self._predict_without(data.to_pairs().take(masked), masked)
        return predictions

    def for_users(self, data: Ratings) -> Self:
        return replace(self, data=data)

    @cached_property
    def histories(self) -> Histories:
        data = self.data
        residual = (data.value - self.mean) / self.std - self.item_bias[data.item]
        return Histories(data.rows.offsets, data.item, residual)

    @cached_property
    def _empty_mask(self) -> Mask:
        return np.zeros(len(self.data), np.bool_)

    def _predict_without(self, pairs: Pairs, masked: Mask) -> Floats:
        """Return the predictions from the ratings of `data` that are not `masked`."""
        scores, histories = rows_of(self.item_bias, pairs.item), self.histories
        order = np.flatnonzero(rows_of(self.data.rows.counts, pairs.user))
        order = order[np.argsort(pairs.user[order], kind="stable")]
        output_weights = self.weights[OUTPUT_ROW::ROWS_PER_ITEM]

        def add_chunk(start: int, stop: int) -> None:
            chunk = order[start:stop]
            users, row = np.unique(pairs.user[chunk], return_inverse=True)
            state = encode_users(users, histories, masked, self.weights)
            item_weights = rows_of(output_weights, pairs.item[chunk])
            outputs = np.einsum("nh,nh->n", state.second[row], item_weights)
            scores[chunk] += state.scales[row, 0] + state.scales[row, 1] * outputs

        over(spans(len(order), _CHUNK_PAIR_COUNT), add_chunk)
        return self.mean + self.std * scores


def _compute_item_bias(data: Ratings, mean: float, std: float) -> Floats:
    sums = np.bincount(data.item, (data.value - mean) / std, len(data.items))
    return (sums / (data.rows.column_counts + _ITEM_PSEUDOCOUNT)).astype(np.float32)
