"""Ridge regression of each item on its nearest neighbours only.

Item i with neighbours N gets the weights w = (G[N, N] + diag(penalty[N]))^-1 G[N, i], where G holds
the co-occurrence counts. The system is stored as the packed lower triangle of G over N and then i,
so that its last row is the right-hand side.
"""

from collections.abc import Sequence

import numpy as np

from cuvee.arrays import Floats, Ints, Longs
from cuvee.compute.kernel import inline, kernel
from cuvee.compute.memory import require_memory
from cuvee.compute.simd import LANES, lane_max, lane_sqrt, load, splat, store
from cuvee.compute.threads import over, spans
from cuvee.data.csr import group_by_key
from cuvee.models.implicit.cooccurrence_counts import (
    Cooccurrence,
    CooccurrenceArrays,
    count_cooccurrences,
)

_MAX_CHUNK_ENTRY_COUNT = 1 << 27
"""The systems that are held at a time. Each chunk of them takes one pass over the data."""


def solve_local_regressions(
    cooccurrence: Cooccurrence, neighbours: Ints, penalties: Sequence[Floats]
) -> list[Floats]:
    """Return the regression weights, in the shape of `neighbours`, for each of `penalties`.

    Args:
        neighbours: The regressors of each item, of shape (items, K) and padded with -1.
        penalties: Alternatives that share the work on G. Each has a positive value for each item.
    """
    item_count, width = neighbours.shape
    system_size = (width + 1) * (width + 2) // 2
    chunk_size = max(min(_MAX_CHUNK_ENTRY_COUNT // system_size, item_count), 1)
    byte_count = 4 * (chunk_size * system_size + len(penalties) * neighbours.size)
    require_memory(byte_count, f"regressions of {item_count:,} items on {width} neighbours")
    weights = [np.empty(neighbours.shape, np.float32) for _ in penalties]
    buffer = np.empty((chunk_size, system_size), np.float32)
    for start, stop in spans(item_count, chunk_size):
        chunk, systems = neighbours[start:stop], buffer[: stop - start]
        systems.fill(0)
        # Key 0 collects the padding, so item j's occurrences as a regressor are under key j + 1.
        offsets, slots = group_by_key(chunk.reshape(-1) + 1, item_count + 1)
        arguments = cooccurrence.arrays, offsets[1:], slots, chunk, start, systems
        over(cooccurrence.split_items(), _gather_systems, *arguments)
        for penalty, out in zip(penalties, weights, strict=True):
            over(spans(len(chunk), 2048), _solve_systems, systems, chunk, penalty, out[start:stop])
    return weights


@inline
def _get_row_start(row: int) -> int:
    return row * (row + 1) // 2


@kernel
def _gather_systems(
    start: int,
    stop: int,
    arrays: CooccurrenceArrays,
    slot_offsets: Longs,
    slots: Ints,
    neighbours: Ints,
    first_target: int,
    systems: Floats,
) -> None:
    """Count each item's co-occurrences once, and copy them to every system that has the item."""
    item_count, width = len(slot_offsets) - 1, neighbours.shape[1]
    # The last element of `shared` stays 0, and the padding index -1 reads it.
    shared, nonzero = np.zeros(item_count + 1, np.float32), np.empty(item_count + 1, np.int32)
    for item in range(start, stop):
        if slot_offsets[item] == slot_offsets[item + 1]:
            continue
        count = count_cooccurrences(item, arrays, shared, nonzero)
        for slot in slots[slot_offsets[item] : slot_offsets[item + 1]]:
            target, row = divmod(slot, width)
            for column in range(row + 1):
                systems[target, _get_row_start(row) + column] = shared[neighbours[target, column]]
            systems[target, _get_row_start(width) + row] = shared[first_target + target]
        for other in nonzero[:count]:
            shared[other] = 0


@kernel
def _solve_systems(
    start: int, stop: int, systems: Floats, neighbours: Ints, penalty: Floats, weights: Floats
) -> None:
    """Solve by Cholesky factorization, one system in each SIMD lane."""
    width = neighbours.shape[1]
    factor, ridge = (
        np.zeros((systems.shape[1], LANES), np.float32),
        np.ones((width, LANES), np.float32),
    )
    solution = _get_row_start(width)
    for first in range(start, stop, LANES):
        lane_count = min(LANES, stop - first)
        for lane in range(LANES):
            target = first + min(lane, lane_count - 1)
            for entry in range(systems.shape[1]):
                factor[entry, lane] = systems[target, entry]
            for row in range(width):
                ridge[row, lane] = penalty[neighbours[target, row]]

        # Column by column, because the rows' sums are then independent and pipeline well. The
        # last row becomes the result of forward substitution. Diagonals are stored inverted.
        for column in range(width):
            pivot_row = _get_row_start(column)
            for row in range(column, width + 1):
                row_start = _get_row_start(row)
                total = load(factor, row_start + column, 0)
                for k in range(column):
                    total -= load(factor, row_start + k, 0) * load(factor, pivot_row + k, 0)
                if row == column:
                    # G is positive semidefinite, so only rounding makes `total` negative.
                    total = 1 / lane_sqrt(lane_max(total, splat(0)) + load(ridge, column, 0))
                else:
                    total *= load(factor, pivot_row + column, 0)
                store(factor, row_start + column, 0, total)

        for row in range(width - 1, -1, -1):
            row_start = _get_row_start(row)
            weight = load(factor, solution + row, 0) * load(factor, row_start + row, 0)
            store(factor, solution + row, 0, weight)
            for k in range(row):
                update = weight * load(factor, row_start + k, 0)
                store(factor, solution + k, 0, load(factor, solution + k, 0) - update)
        for lane in range(lane_count):
            for row in range(width):
                weights[first + lane, row] = factor[solution + row, lane]
