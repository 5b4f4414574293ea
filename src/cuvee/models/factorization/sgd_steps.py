"""The SGD update of biases and factors, over one block of `tiles`."""

from typing import Any

import numpy as np

from cuvee.arrays import Floats, Ints, Longs
from cuvee.compute.kernel import inline, kernel
from cuvee.compute.simd import LANES, dot, load, prefetch, store
from cuvee.models.factorization.regularization import REFERENCE_RATING_COUNT
from cuvee.models.factorization.tiles import USER_BITS, Tiles
from cuvee.models.least_squares import Prior

# Columns of the state matrix, which has a row for each user or item.
BIAS, RATE, WEIGHT_DECAY, BIAS_DECAY = range(4)

_USER_MASK = (1 << USER_BITS) - 1
_PREFETCH_DISTANCE = 12
"""Parameters are prefetched this many ratings ahead, to hide cache misses."""

_MIN_UNROLLED_RATINGS, _MAX_UNROLLED_WIDTH = 4_000_000, 256
"""A kernel for one width saves a third of the time, which repays compiling it on large data."""


def initialize_state(counts: Longs, prior: Prior, learning_rate: float, damping: float) -> Floats:
    """Return the state matrix of users or items with the rating `counts`."""
    rating_counts = np.maximum(counts, 1)
    rate = learning_rate * (rating_counts / REFERENCE_RATING_COUNT) ** -damping
    weight_decay = np.minimum(
        rate * (prior.penalty_per_rating + prior.penalty[0] / rating_counts), 1
    )
    bias_decay = np.minimum(
        prior.bias_penalty / rating_counts, 2 / rate
    )  # Decay cannot flip the sign.
    return np.stack([np.zeros(len(counts)), rate, weight_decay, bias_decay], 1, dtype=np.float32)


def train_block(
    tiles: Tiles, chunks: Longs, band: int, rate_scale: float, learns_biases: bool, *weights: Any
) -> float:
    """Train on one block. `weights` are the last five arguments of `_run_sgd_steps`."""
    width = weights[-1].shape[1]
    is_unrolled = len(tiles.key) >= _MIN_UNROLLED_RATINGS and width <= _MAX_UNROLLED_WIDTH
    vectors = (0,) * (width // LANES) if is_unrolled else ()
    layout = tiles.key, tiles.target, tiles.chunk_start, tiles.tile_start, tiles.band_start
    return _run_sgd_steps(vectors, chunks, band, *layout, rate_scale, 0.5 * learns_biases, *weights)


@inline
def _unpack_key(key: Ints, row: int, first_user: int) -> tuple[Any, Any]:
    """Return a rating's user, and its item's index in the band.

    Unsigned indices avoid Numba's wraparound check.
    """
    packed = key[np.uint64(row)]
    return np.uint64(first_user + (packed & _USER_MASK)), np.uint64(packed >> USER_BITS)


@inline
def _prefetch_parameters(state: Floats, factors: Floats, row: int) -> None:
    prefetch(state, row, 0)
    for f in range(0, factors.shape[1], 2 * LANES):
        prefetch(factors, row, f)


@kernel
def _run_sgd_steps(
    vectors: tuple[int, ...],
    chunks: Longs,
    band: int,
    key: Ints,
    target: Floats,
    chunk_start: Longs,
    tile_start: Longs,
    band_start: Longs,
    rate_scale: float,
    bias_rate_scale: float,
    user_state: Floats,
    p: Floats,
    prior_means: Floats | None,
    item_state: Floats,
    q: Floats,
) -> float:
    """Take one SGD step for each rating of a block, and return the sum of the squared errors.

    Args:
        vectors: An element for each SIMD vector of a row of factors, or empty for any width. A
            tuple's length is part of its type, so the compiler can then unroll the loops.
    """
    width = LANES * len(vectors) if len(vectors) else p.shape[1]
    item_state, q = item_state[band_start[band] :], q[band_start[band] :]
    # Past this test, the compiler knows the stride of each matrix.
    if (p.shape[1], q.shape[1], user_state.shape[1], item_state.shape[1]) != (width, width, 4, 4):
        raise ValueError("the factor matrices or the state matrices have the wrong width")
    scale, one, bias_scale = np.float32(rate_scale), np.float32(1), np.float32(bias_rate_scale)
    squared_error = 0.0
    for chunk in chunks:
        first_user = chunk_start[chunk]
        first, last = tile_start[chunk, band], tile_start[chunk, band + 1] - 1
        if first > last:
            continue
        next_user, next_item = _unpack_key(key, first, first_user)
        product, tile_error = dot(p, next_user, q, next_item), np.float32(0)
        for row in range(first, last + 1):
            u, i = _unpack_key(key, min(row + _PREFETCH_DISTANCE, last), first_user)
            _prefetch_parameters(user_state, p, u)
            _prefetch_parameters(item_state, q, i)
            u, i = next_user, next_item
            user_bias, item_bias = user_state[u, BIAS], item_state[i, BIAS]
            error = target[np.uint64(row)] - user_bias - item_bias - product
            # The next rating's product overlaps with this update, which rarely invalidates it.
            next_user, next_item = _unpack_key(key, min(row + 1, last), first_user)
            product = dot(p, next_user, q, next_item)
            tile_error += error * error
            user_rate, item_rate = scale * user_state[u, RATE], scale * item_state[i, RATE]
            user_retention = one - scale * user_state[u, WEIGHT_DECAY]
            item_retention = one - scale * item_state[i, WEIGHT_DECAY]
            user_error = error - user_state[u, BIAS_DECAY] * user_bias
            item_error = error - item_state[i, BIAS_DECAY] * item_bias
            user_state[u, BIAS] = user_bias + bias_scale * user_rate * user_error
            item_state[i, BIAS] = item_bias + bias_scale * item_rate * item_error
            user_step, item_step = user_rate * error, item_rate * error
            for f in range(0, width, LANES):
                old_p, old_q = load(p, u, f), load(q, i, f)
                new_p = user_retention * old_p + user_step * old_q
                if prior_means is not None:  # Resolved at compile time.
                    new_p += (one - user_retention) * load(prior_means, u, f)
                store(p, u, f, new_p)
                store(q, i, f, item_retention * old_q + item_step * old_p)
            if (next_user == u) | (next_item == i):
                product = dot(p, next_user, q, next_item)
        squared_error += float(tile_error)
    return squared_error
