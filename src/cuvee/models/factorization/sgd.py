"""Stochastic gradient descent on mean + b_u + b_i + p_u . q_i, shared by SVD and its extensions."""

import math
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from cuvee.arrays import Floats, Longs
from cuvee.compute.memory import require_memory
from cuvee.compute.random import create_generator, derive_seed
from cuvee.compute.simd import allocate_padded, pad_matrix
from cuvee.compute.threads import parallel_map
from cuvee.data.csr import count_keys
from cuvee.data.ratings import Ratings
from cuvee.models.base import Search, TrainingContext
from cuvee.models.factorization.batch import Baseline
from cuvee.models.factorization.regularization import Factorization
from cuvee.models.factorization.sgd_steps import BIAS, initialize_state, train_block
from cuvee.models.factorization.tiles import Tiles
from cuvee.models.factors import Factors
from cuvee.models.least_squares import FREEZING_PENALTY

Damping = Annotated[float, Field(ge=0, le=1), Search(0, 0.5, log=False)]


class SGDFactorization(Factorization):
    """The hyperparameters of a factor model that is trained by SGD on standardized ratings."""

    learning_rate: Annotated[Annotated[float, Field(gt=0)] | None, Search(0.005, 0.15)] = None
    """The initial step size for a user or item with 100 ratings. Default: 0.22 / sqrt(epochs)."""
    decay: Annotated[float, Field(gt=0, le=1)] | None = None
    """The learning rate's multiplier per epoch. By default, the rate decays linearly to zero."""
    user_damping: Damping = 0.1
    """The learning rate of a user with n ratings is scaled by (n / 100) ** -user_damping."""
    item_damping: Damping = 0.2
    """As `user_damping`, for items."""
    biases: Literal["joint", "first", "item", "none"] = "joint"
    """Learn biases jointly with the factors or first, use shrunk item means only, or use none."""
    runs: int = Field(default=1, ge=1, le=256)
    """The number of independent SGD runs over disjoint users, averaged after each epoch.

    At 1, threads rotate over blocks that share no user and no item.
    """

    def resolve_learning_rate(self, run: TrainingContext) -> float:
        """Return the initial learning rate. With `stop`, record the schedule for the refit."""
        default = 0.04 if self.stop else 0.22 / math.sqrt(max(self.epochs, 4))
        rate = self.learning_rate or default
        if self.stop:
            run.settled.update(decay=self._resolve_decay(), learning_rate=rate)
        return rate

    def get_learning_rate_scale(self, epoch: int) -> float:
        """Return the learning rate of `epoch` as a fraction of the initial rate."""
        return decay**epoch if (decay := self._resolve_decay()) else 1 - (epoch + 0.5) / self.epochs

    def _resolve_decay(self) -> float | None:
        # Linear decay needs the epoch count, which is unknown with early stopping.
        return self.decay or (0.95 if self.stop else None)


class SGDTrainer:
    """The state of SGD training. Item rows are ordered by `tiles.item_position`.

    With `has_prior_means`, weight decay moves each user's factors towards their row of
    `prior_means` instead of zero.
    """

    def __init__(
        self,
        model: SGDFactorization,
        data: Ratings,
        run: TrainingContext,
        penalty: float,
        *,
        has_prior_means: bool = False,
        keep_order: bool = False,
    ) -> None:
        user_count, item_count = data.shape
        vector_count = (3 + has_prior_means) * user_count + (3 + model.runs) * item_count
        require_memory(8 * len(data) + 4 * vector_count * model.factors, repr(model))
        self.model, self.data, self.seed = model, data, run.seed
        self.tiles = Tiles.from_ratings(data, 4 * model.factors, run.seed, keep_order=keep_order)
        self.get_rate_scale, rate = model.get_learning_rate_scale, model.resolve_learning_rate(run)
        self.user_prior, self.item_prior = model.build_priors(data, penalty)
        counts = data.rows.counts, data.rows.column_counts
        self._item_order = np.argsort(self.tiles.item_position)
        self.user_state = initialize_state(counts[0], self.user_prior, rate, model.user_damping)
        self.item_state = initialize_state(counts[1], self.item_prior, rate, model.item_damping)
        self.item_state = self.item_state[self._item_order]
        self.p = allocate_padded(user_count, model.factors)
        self.q = model.initialize_factors(counts[1][self._item_order], run.seed)
        self.prior_means = allocate_padded(user_count, model.factors) if has_prior_means else None
        if model.biases != "joint":
            self._fix_biases()
        self._runs = self._partition_users() if model.runs > 1 else []

    def schedule_blocks(self, epoch: int) -> list[list[tuple[Longs, int]]]:
        """Return the rounds of `epoch`; see `Tiles.schedule_blocks`."""
        return list(self.tiles.schedule_blocks(derive_seed(self.seed, "epoch", epoch)))

    def train_epoch(self, epoch: int) -> float:
        """Train for one epoch, and return the RMSE of the predictions made before each update."""
        squared_error = self._average_runs(epoch) if self._runs else self._rotate_blocks(epoch)
        return self.data.std * math.sqrt(squared_error / max(len(self.data), 1))

    def get_model(self) -> Factors:
        position = self.tiles.item_position
        biases = self.user_state[:, BIAS].copy(), self.item_state[position, BIAS]
        weights = *biases, self.p, pad_matrix(self.q[position])
        return Factors(self.data.mean, self.data.std, *weights, self.user_prior, self.item_prior)

    def _train_block(
        self, chunks: Longs, band: int, epoch: int, item_state: Floats, q: Floats
    ) -> float:
        weights = self.user_state, self.p, self.prior_means, item_state, q
        learns_biases = self.model.biases == "joint"
        return train_block(
            self.tiles, chunks, band, self.get_rate_scale(epoch), learns_biases, *weights
        )

    def _rotate_blocks(self, epoch: int) -> float:
        def train_one_block(block: tuple[Longs, int]) -> float:
            return self._train_block(*block, epoch, self.item_state, self.q)

        return math.fsum(
            block_error
            for blocks in self.schedule_blocks(epoch)
            for block_error in parallel_map(train_one_block, blocks)
        )

    def _fix_biases(self) -> None:
        model, data = self.model, self.data
        if model.biases == "first":
            baseline = Baseline(penalty=model.bias_penalty).train(data, TrainingContext())
            self.user_state[:, BIAS] = baseline.user_bias
            self.item_state[:, BIAS] = baseline.item_bias[self._item_order]
            return
        self.user_prior = replace(self.user_prior, bias_penalty=FREEZING_PENALTY)
        if model.biases == "none":
            self.item_prior = replace(self.item_prior, bias_penalty=FREEZING_PENALTY)
            return
        sums = np.bincount(data.item, data.value - data.mean, len(data.items)) / data.std
        means = sums / (data.rows.column_counts + model.bias_penalty)
        self.item_state[:, BIAS] = means[self._item_order]

    def _partition_users(self) -> list[tuple[Longs, Floats]]:
        """Return each run's user chunks, and the fraction of each item's ratings that it holds."""
        rows, tile_start = self.data.rows, self.tiles.tile_start
        run_index = tile_start[:, 0] * self.model.runs // max(len(rows), 1)
        runs = []
        for run in np.unique(run_index):
            chunks = np.flatnonzero(run_index == run)
            items = rows.indices[tile_start[chunks[0], 0] : tile_start[chunks[-1], -1]]
            fraction = count_keys(items, rows.column_count) / np.maximum(rows.column_counts, 1)
            runs.append((chunks, fraction[self._item_order, None].astype(np.float32)))
        return runs

    def _average_runs(self, epoch: int) -> float:
        copies = [(self.item_state.copy(), pad_matrix(self.q)) for _ in self._runs]
        rng = create_generator(self.seed, "runs", epoch)
        orders = [rng.permutation(chunks) for chunks, _ in self._runs]
        squared_error = 0.0
        for band in rng.permutation(len(self.tiles.band_start) - 1).tolist():
            tasks = zip(orders, copies, strict=True)
            blocks = [(chunks, band, epoch, *items) for chunks, items in tasks]
            squared_error += sum(parallel_map(lambda block: self._train_block(*block), blocks))
        with np.errstate(all="ignore"):  # `run_epochs` reports divergence.
            for n, weights in enumerate((self.item_state, self.q)):
                run_results = zip(self._runs, copies, strict=True)
                weights += sum(
                    fraction * (copy[n] - weights) for (_, fraction), copy in run_results
                )
        return squared_error
