"""Small least-squares systems inside kernels, on padded float32 matrices.

A system of `size` unknowns is one augmented matrix: the symmetric matrix A in its upper triangle,
and the right-hand side b in column `size`. Accumulating the outer products of rows [x, target]
builds A = sum(x x') and b = sum(target x) in one pass, and the Cholesky factorization of the
augmented matrix includes the forward substitution.

The steps of one factorization depend on each other, so systems are solved in batches of `LANES`,
one per SIMD lane. The solution in an unused lane is undefined.
"""

import numpy as np

from cuvee.arrays import Floats
from cuvee.compute.kernel import inline, kernel
from cuvee.compute.simd import LANES, lane_max, lane_sqrt, load, splat, store

ROW_BATCH_SIZE = 64
"""Rows per call of `add_outer_products`, few enough to stay in the L1 cache."""
_EXTRA_COLUMNS = 4
"""Columns after A in a batch: one for b, and three for the overrun of an unrolled loop."""


@kernel
def add_outer_products(system: Floats, rows: Floats, row_count: int) -> None:
    """Add x x' to the upper triangle of `system` for each x in `rows[:row_count]`."""
    width = system.shape[1]
    for tile_row in range(0, width, LANES):
        for f in range(tile_row, width, LANES):
            # An 8 × 8 tile stays in registers for the whole loop over the rows.
            s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = splat(0)
            tile_offset = np.uint64(tile_row)
            for n in range(row_count):
                x = load(rows, n, f)
                s0 += rows[n, tile_offset] * x
                s1 += rows[n, tile_offset + np.uint64(1)] * x
                s2 += rows[n, tile_offset + np.uint64(2)] * x
                s3 += rows[n, tile_offset + np.uint64(3)] * x
                s4 += rows[n, tile_offset + np.uint64(4)] * x
                s5 += rows[n, tile_offset + np.uint64(5)] * x
                s6 += rows[n, tile_offset + np.uint64(6)] * x
                s7 += rows[n, tile_offset + np.uint64(7)] * x
            store(system, tile_row, f, load(system, tile_row, f) + s0)
            store(system, tile_row + 1, f, load(system, tile_row + 1, f) + s1)
            store(system, tile_row + 2, f, load(system, tile_row + 2, f) + s2)
            store(system, tile_row + 3, f, load(system, tile_row + 3, f) + s3)
            store(system, tile_row + 4, f, load(system, tile_row + 4, f) + s4)
            store(system, tile_row + 5, f, load(system, tile_row + 5, f) + s5)
            store(system, tile_row + 6, f, load(system, tile_row + 6, f) + s6)
            store(system, tile_row + 7, f, load(system, tile_row + 7, f) + s7)


@inline
def get_system_width(size: int) -> int:
    """Return the padded row and column count of a system of `size` unknowns."""
    return (size + LANES) // LANES * LANES


@inline
def get_entry_index(size: int, row: int, column: int) -> np.uint64:
    """Return the row of a batch that stores entry [row, column] of each system."""
    return np.uint64(row * (size + _EXTRA_COLUMNS) + column)


@inline
def allocate_system_batch(size: int) -> Floats:
    """Return a zeroed batch of `LANES` systems of `size` unknowns."""
    return np.zeros((size * (size + _EXTRA_COLUMNS), LANES), np.float32)


@kernel
def store_system(systems: Floats, lane: int, system: Floats, size: int) -> None:
    """Copy `system` into one lane of the batch `systems`."""
    for row in range(size):
        for column in range(row, size + 1):
            systems[get_entry_index(size, row, column), np.uint64(lane)] = system[
                row, np.uint64(column)
            ]


@kernel
def factorize_cholesky(systems: Floats, size: int) -> None:
    """Factorize a batch in place: A becomes U with U'U = A, and b becomes z with U'z = b.

    The diagonal stores the reciprocals of U's diagonal. Adding standard normal noise to z turns the
    solution into a sample from N(A^-1 b, A^-1).
    """
    width = size + _EXTRA_COLUMNS
    for row in range(size):
        diagonal = row * width + row
        original_pivot = load(systems, diagonal, 0)
        # Four independent accumulators hide the latency of the additions.
        for first_column in range(row, size + 1, 4):
            entry = row * width + first_column
            s0, s1 = load(systems, entry, 0), load(systems, entry + 1, 0)
            s2, s3 = load(systems, entry + 2, 0), load(systems, entry + 3, 0)
            for previous_row in range(0, row * width, width):
                coefficient = load(systems, previous_row + row, 0)
                s0 -= coefficient * load(systems, previous_row + first_column, 0)
                s1 -= coefficient * load(systems, previous_row + first_column + 1, 0)
                s2 -= coefficient * load(systems, previous_row + first_column + 2, 0)
                s3 -= coefficient * load(systems, previous_row + first_column + 3, 0)
            store(systems, entry, 0, s0)
            store(systems, entry + 1, 0, s1)
            store(systems, entry + 2, 0, s2)
            store(systems, entry + 3, 0, s3)
        # Cancellation can make the pivot of a nearly singular system zero or negative.
        scale = 1 / lane_sqrt(lane_max(load(systems, diagonal, 0), 1e-6 * original_pivot + 1e-30))
        for entry in range(diagonal + 1, row * width + size + 1):
            store(systems, entry, 0, scale * load(systems, entry, 0))
        store(systems, diagonal, 0, scale)


@kernel
def back_substitute(systems: Floats, size: int, solutions: Floats) -> None:
    """After `factorize_cholesky`, write each lane's solution to its column of `solutions`."""
    for row in range(size - 1, -1, -1):
        residual = load(systems, get_entry_index(size, row, size), 0)
        for column in range(size - 1, row, -1):
            residual -= load(systems, get_entry_index(size, row, column), 0) * load(
                solutions, column, 0
            )
        store(solutions, row, 0, residual * load(systems, get_entry_index(size, row, row), 0))
