"""The blending paper's SVD for purchases: SGD with negative samples that are new in each epoch."""

from typing import Annotated

import numpy as np
from pydantic import Field

from cuvee import progress
from cuvee.arrays import Floats, Ints, Longs
from cuvee.compute.kernel import kernel
from cuvee.compute.random import (
    create_generator,
    create_random_state,
    derive_seed,
    sample_integer,
    shuffle,
)
from cuvee.compute.simd import LANES, dot, load, store
from cuvee.compute.threads import parallel_map, split_rows_by_nnz
from cuvee.data.ratings import Ratings
from cuvee.errors import DivergedError
from cuvee.models.base import Search, TrainingContext
from cuvee.models.epochs import Epochs
from cuvee.models.implicit.als import FittedImplicitMF, ImplicitFactorization
from cuvee.models.implicit.confidence import ConfidenceLoss

_BLOCK_COUNT = 4
"""Item i is in block i % 4. As many user ranges rotate over the blocks, so tasks never collide."""
_DIVERGENCE_LIMIT = 1e3


class SampledSVD(ImplicitFactorization):
    """Matrix factorization by SGD, with target 1 for interactions and 0 for negative samples."""

    factors: Annotated[int, Field(ge=1, le=4096), Search(8, 256)] = 32
    """The length of each user's and item's vector."""
    epochs: Epochs = 30
    """Passes over the users."""
    zeros: Annotated[float, Field(gt=0, le=1), Search(0.002, 0.2)] = 0.01
    """The fraction of the items that each user samples as negatives in each epoch."""
    learning_rate: Annotated[float, Field(gt=0), Search(0.005, 0.2)] = 0.1
    """The first epoch's step size. It decays linearly toward zero."""
    penalty: Annotated[float, Field(gt=0), Search(0.002, 0.2)] = 0.015
    """The L2 penalty of each step."""

    def train(self, data: Ratings, run: TrainingContext) -> FittedImplicitMF:
        user_count, item_count = data.shape
        user_factors, item_factors = self.initialize_factors(data, run, 0.1 / np.sqrt(self.factors))
        negatives_per_block = max(round(self.zeros * item_count / _BLOCK_COUNT), 1)
        negative_count = _BLOCK_COUNT * negatives_per_block
        step_offsets = data.rows.offsets + negative_count * np.arange(user_count + 1)
        range_size = int(np.clip(step_offsets[-1] // _BLOCK_COUNT + user_count, 1, 1 << 20))
        user_ranges = split_rows_by_nnz(step_offsets, range_size)
        arrays = data.rows.offsets, data.item, user_factors, item_factors
        with progress.track_task("SampledSVD", self.epochs) as advance:
            for epoch in range(self.epochs):
                learning_rate = self.learning_rate * (1 - epoch / self.epochs)
                seed = derive_seed(run.seed, "zeros", epoch)
                constants = negatives_per_block, learning_rate, self.penalty, seed
                shifts = create_generator(run.seed, "blocks", epoch).permutation(_BLOCK_COUNT)
                for first in range(0, len(user_ranges), _BLOCK_COUNT):
                    for shift in shifts.tolist():
                        tasks = [
                            (*span, (index + shift) % _BLOCK_COUNT, *arrays, *constants)
                            for index, span in enumerate(user_ranges[first : first + _BLOCK_COUNT])
                        ]
                        parallel_map(lambda task: _train_block(*task), tasks)
                if not np.abs(item_factors).max() < _DIVERGENCE_LIMIT:
                    raise DivergedError(
                        f"SampledSVD diverged in epoch {epoch + 1}; "
                        f"use a learning_rate below {self.learning_rate:g}"
                    )
                advance()
        # In expectation the steps minimize ImplicitALS's loss with these constants, which
        # therefore serve for fold-in and updates.
        fraction = min(negative_count / item_count, 1)
        step_count = len(data) / max(int(np.count_nonzero(data.rows.counts)), 1) + negative_count
        loss = ConfidenceLoss(1 / fraction - 1, self.penalty * step_count / fraction)
        return FittedImplicitMF.from_factors(user_factors, item_factors, loss)


@kernel
def _train_block(
    start: int,
    stop: int,
    block: int,
    offsets: Longs,
    indices: Ints,
    user_factors: Floats,
    item_factors: Floats,
    negative_count: int,
    learning_rate: float,
    penalty: float,
    seed: int,
) -> None:
    """Take the SGD steps of users `start` to `stop` on the items of one block."""
    block_size = (len(item_factors) - block + _BLOCK_COUNT - 1) // _BLOCK_COUNT
    state = create_random_state(seed, start * _BLOCK_COUNT + block)
    last_positive_user = np.full(block_size, -1, np.int32)
    samples = np.empty(block_size + negative_count, np.int32)
    decay = np.float32(1 - learning_rate * penalty)
    for user in range(start, stop):
        if offsets[user] == offsets[user + 1]:
            continue
        count = 0
        for entry in range(offsets[user], offsets[user + 1]):
            if indices[entry] % _BLOCK_COUNT == block and count < block_size:
                samples[count] = indices[entry] // _BLOCK_COUNT
                last_positive_user[samples[count]] = user
                count += 1
        for _ in range(negative_count if count < block_size else 0):
            samples[count] = sample_integer(state, block_size)
            while last_positive_user[samples[count]] == user:
                samples[count] = sample_integer(state, block_size)
            count += 1
        shuffle(state, samples[:count])
        for sample in samples[:count]:
            item = sample * _BLOCK_COUNT + block
            target = last_positive_user[sample] == user
            error = target - dot(user_factors, user, item_factors, item)
            step = np.float32(learning_rate * error)
            for f in range(0, user_factors.shape[1], LANES):
                p, q = load(user_factors, user, f), load(item_factors, item, f)
                store(user_factors, user, f, decay * p + step * q)
                store(item_factors, item, f, decay * q + step * p)
