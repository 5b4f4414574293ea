"""Array type aliases, and helpers for allocating and indexing arrays."""

import math

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Floats = NDArray[np.float32]
"""Ratings, weights and predictions."""

Doubles = NDArray[np.float64]
"""Accumulators and small linear systems."""

Ints = NDArray[np.int32]
"""Indices of users and items (-1 is unknown), row indices and times."""

Longs = NDArray[np.int64]
"""Offsets and counts."""

Mask = NDArray[np.bool_]
Bytes = NDArray[np.uint8]

_CACHE_LINE_BYTES = 64


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray:
    """Return an array of zeros that starts at a cache line, so that SIMD loads straddle none."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + _CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return buffer[start : start + byte_count].view(dtype).reshape(shape)


def rows_of(table: NDArray, indices: Ints) -> NDArray:
    """Return `table[indices]`, with a row of zeros for the unknown index -1."""
    rows = np.zeros((len(indices), *table.shape[1:]), table.dtype)
    rows[indices >= 0] = table[indices[indices >= 0]]
    return rows


def compute_offsets(counts: ArrayLike) -> Longs:
    """Return the `len(counts) + 1` CSR offsets of rows with the lengths `counts`."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])
