"""Random numbers. Each task has its own stream, so results do not depend on the thread count."""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

from cuvee.arrays import Doubles
from cuvee.compute.kernel import inline

RandomState = NDArray[np.uint64]

_SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_TAIL_START = 3.6541528853610088
"""The right edge of the ziggurat's base layer."""


def derive_seed(seed: int, *purpose: object) -> int:
    """Hash `seed` and `purpose` into an independent seed, as in `derive_seed(seed, "epoch", 3)`."""
    digest = hashlib.blake2b("/".join(map(str, (seed, *purpose))).encode(), digest_size=8)
    return int.from_bytes(digest.digest()) >> 1


def create_generator(seed: int, *purpose: object) -> np.random.Generator:
    """Return a NumPy generator seeded by `derive_seed`, for use outside kernels."""
    return np.random.default_rng(derive_seed(seed, *purpose))


@inline
def _mix_bits(word: np.uint64) -> np.uint64:
    """Apply SplitMix64's output function."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@inline
def create_random_state(seed: int, task_index: int) -> RandomState:
    """Return the SplitMix64 state of the stream for `seed` and `task_index`."""
    state = np.empty(1, np.uint64)
    state[0] = _mix_bits(np.uint64(seed) + _SPLITMIX_INCREMENT * np.uint64(task_index))
    return state


@inline
def sample_bits(state: RandomState) -> np.uint64:
    """Return 64 random bits, and advance `state`."""
    state[0] += _SPLITMIX_INCREMENT
    return _mix_bits(state[0])


@inline
def sample_uniform(state: RandomState) -> float:
    """Sample uniformly from the open interval (0, 1)."""
    return (float(np.int64(sample_bits(state) >> np.uint64(12))) + 0.5) * 2.0**-52


@inline
def sample_integer(state: RandomState, limit: int) -> int:
    """Sample an integer from [0, limit), where `limit` is at most 2**32."""
    return int(
        np.int64(((sample_bits(state) >> np.uint64(32)) * np.uint64(limit)) >> np.uint64(32))
    )


def _build_ziggurat() -> tuple[Doubles, Doubles]:
    """Return the right edges and heights of 256 equal-area layers over the normal density."""
    area = 0.00492867323399
    edges = [area * math.exp(_TAIL_START**2 / 2), _TAIL_START]
    while len(edges) < 256:
        edges.append(math.sqrt(-2 * math.log(area / edges[-1] + math.exp(-(edges[-1] ** 2) / 2))))
    return np.array([*edges, 0]), np.exp(-np.square([*edges, 0]) / 2)


_EDGES, _HEIGHTS = _build_ziggurat()


@inline
def sample_normal(state: RandomState) -> float:
    """Sample from the standard normal distribution with Marsaglia and Tsang's ziggurat method."""
    while True:
        word = np.int64(sample_bits(state))
        layer = word & 255
        x = (word >> 11) * 2.0**-52 * _EDGES[layer]
        if abs(x) < _EDGES[layer + 1]:
            return x
        if layer == 0:
            while True:
                tail_offset = -math.log(sample_uniform(state)) / _TAIL_START
                if tail_offset * tail_offset < -2 * math.log(sample_uniform(state)):
                    return math.copysign(_TAIL_START + tail_offset, x)
        low, high = _HEIGHTS[layer], _HEIGHTS[layer + 1]
        if low + sample_uniform(state) * (high - low) < math.exp(-x * x / 2):
            return x


@inline
def shuffle(state: RandomState, values: NDArray) -> None:
    """Shuffle the one-dimensional array `values` in place (Fisher-Yates)."""
    for last in range(len(values) - 1, 0, -1):
        other = sample_integer(state, last + 1)
        values[last], values[other] = values[other], values[last]
