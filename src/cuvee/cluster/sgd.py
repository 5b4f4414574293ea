"""SGD on partitions, by block rotation.

Items are assigned round-robin to bands. In each round, every partition trains on one band, and the
bands then rotate. With more partitions than bands, the updates to a shared band are merged.
"""

from itertools import repeat
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from cuvee.arrays import Floats, Ints, Longs
from cuvee.cluster.partitions import Partitions
from cuvee.compute.random import create_generator, derive_seed
from cuvee.compute.simd import allocate_padded, pad_matrix
from cuvee.compute.threads import parallel_map
from cuvee.data.csr import CSRPattern
from cuvee.data.ratings import Ratings
from cuvee.errors import CuveeError
from cuvee.models.base import TrainingContext
from cuvee.models.factorization.sgd_steps import BIAS, RATE, initialize_state, train_block
from cuvee.models.factorization.svd import SVD
from cuvee.models.factorization.tiles import Tiles
from cuvee.models.factors import Factors

MAX_BAND_COUNT = 16
"""An epoch has one round per band, and each round copies the user parameters."""

type _Parameters = tuple[Floats, Floats]
"""The SGD state (see `models.factorization.sgd`) and the factors of some users or items."""


class _Block(NamedTuple):
    """One partition's ratings in one band, and the rating count of each of the band's items."""

    tiles: Tiles
    counts: Longs


def train_svd(model: SVD, data: Partitions, run: TrainingContext) -> Factors:
    """Train `model` with the local SGD kernel, in another order of updates than `model.train`."""
    if model.biases != "joint" or model.runs > 1:
        raise CuveeError(
            "SVD on partitions requires biases='joint' and runs=1; "
            f"got biases={model.biases!r}, runs={model.runs}"
        )
    placement, metadata = data.placement, data.metadata
    priors = model.build_priors(metadata, model.resolve_penalty(metadata))
    rate, counts = model.resolve_learning_rate(run), metadata.rows.column_counts
    item_state = initialize_state(counts, priors[1], rate, model.item_damping)
    q = model.initialize_factors(counts, run.seed)
    band_count = min(len(data.futures), MAX_BAND_COUNT, len(counts))
    by_popularity = np.argsort(-counts, kind="stable").astype(np.int32)
    bands = [np.sort(by_popularity[n::band_count]) for n in range(band_count)]

    seeds = [derive_seed(run.seed, "part", n) for n in range(len(data.futures))]
    block_layout = repeat((bands, (metadata.mean, metadata.std), 4 * model.factors))
    blocks = placement.map(_build_blocks, data.futures, block_layout, seeds)
    user_state = initialize_state(metadata.rows.counts, priors[0], rate, model.user_damping)
    users = placement.map(
        _initialize_users,
        (user_state[indices] for indices in data.user_indices),
        repeat(model.factors),
    )

    def train_round(epoch: int, shift: int) -> float:
        nonlocal users
        assigned_bands = [(n + shift) % band_count for n in range(len(data.futures))]
        band_parameters = [(item_state[band], q[band]) for band in bands]
        round_seeds = [derive_seed(seed, epoch, shift) for seed in seeds]
        assignments = (
            (n, band_parameters[n], model.get_learning_rate_scale(epoch)) for n in assigned_bands
        )
        results = placement.map(_train_band, blocks, users, assignments, round_seeds)
        users = placement.map(itemgetter(0), results)
        updates = data.cluster.gather(placement.map(itemgetter(1), results))
        squared_error, totals = (
            0.0,
            [np.zeros((len(band), q.shape[1] + 3), np.float32) for band in bands],
        )
        with np.errstate(all="ignore"):  # `run_epochs` reports divergence.
            for n, (block_error, update) in zip(assigned_bands, updates, strict=True):
                squared_error += block_error
                totals[n] += update
            for band, total in zip(bands, totals, strict=True):
                update = _merge_updates(total)
                item_state[band, BIAS] += update[:, 0]
                q[band] += update[:, 1:]
        return squared_error

    def train_epoch(epoch: int) -> float:
        shifts = create_generator(run.seed, "shifts", epoch).permutation(band_count).tolist()
        return data.compute_rmse(sum(train_round(epoch, shift) for shift in shifts))

    def get_model() -> Factors:
        state, p = (data.gather_user_rows(users, itemgetter(n)) for n in range(2))
        weights = state[:, BIAS].copy(), item_state[:, BIAS].copy(), p, q
        return Factors(metadata.mean, metadata.std, *weights, *priors)

    return model.run_epochs(metadata, run, train_epoch, get_model)


def _merge_updates(total: Floats) -> Floats:
    """Merge each item's updates, given the sum over partitions of `_train_band`'s matrix.

    The result approximates applying all steps sequentially: the sum of the updates for a rare item,
    and their mean for an item that converges within each partition.
    """
    step_sums, convergence, updates = total[:, :1], total[:, 1:2], total[:, 2:]
    return updates * (
        _estimate_convergence(step_sums) / np.where(convergence > 0, convergence, 1)
    ).astype(np.float32)


def _estimate_convergence(step_sums: Floats) -> Floats:
    """Return the fraction of the distance to its optimum that an item moves in `step_sums`."""
    return -np.expm1(-step_sums / 2)  # Exact for a bias, which takes half steps.


def _initialize_users(state: Floats, rank: int) -> _Parameters:
    return state, allocate_padded(len(state), rank)


def _build_blocks(
    partition: Ratings, block_layout: tuple[list[Ints], tuple[float, float], int], seed: int
) -> list[_Block | None]:
    bands, mean_and_std, row_bytes = block_layout
    blocks: list[_Block | None] = []
    for band in bands:
        band_index = np.full(len(partition.items), -1, np.int32)
        band_index[band] = np.arange(len(band))
        in_band = partition.take(band_index[partition.item] >= 0)
        rows = CSRPattern(in_band.rows.offsets, band_index[in_band.item], len(band))
        if not len(rows):
            blocks.append(None)
            continue
        tiles = Tiles.from_pattern(rows, in_band.value, mean_and_std, row_bytes, seed)
        blocks.append(_Block(tiles, rows.column_counts))
    return blocks


def _train_band(
    blocks: list[_Block | None],
    users: _Parameters,
    assignment: tuple[int, _Parameters, float],
    seed: int,
) -> tuple[_Parameters, tuple[float, Floats | float]]:
    """Train one partition on one band, without mutating the arguments: the task may be retried.

    Returns:
        The new user parameters, and a pair of the squared error and a matrix with a row per item:
        [sum of step sizes, convergence, bias update, factor updates].
    """
    band, (item_state, q), rate_scale = assignment
    if (block := blocks[band]) is None:
        return users, (0.0, 0.0)
    tiles, item_order = block.tiles, np.argsort(block.tiles.item_position)
    users, items = (
        (users[0].copy(), pad_matrix(users[1])),
        (item_state[item_order], pad_matrix(q[item_order])),
    )

    def train_tile_block(tile_block: tuple[Longs, int]) -> float:
        return train_block(tiles, *tile_block, rate_scale, True, *users, None, *items)

    squared_error = sum(
        block_error
        for tile_blocks in tiles.schedule_blocks(seed)
        for block_error in parallel_map(train_tile_block, tile_blocks)
    )
    with np.errstate(all="ignore"):
        updates = (
            items[0][tiles.item_position, BIAS] - item_state[:, BIAS],
            items[1][tiles.item_position] - q,
        )
    step_sums = (rate_scale * item_state[:, RATE] * block.counts).astype(np.float32)
    return users, (
        squared_error,
        np.column_stack([step_sums, _estimate_convergence(step_sums), *updates]),
    )
