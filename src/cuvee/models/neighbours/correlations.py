"""Each item's most correlated items, computed row by row without an item × item matrix.

The names are those of item KNN. User KNN passes the transposed ratings.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from cuvee import progress
from cuvee.arrays import Floats, Ints, Longs, Mask, compute_offsets
from cuvee.compute.kernel import inline, kernel
from cuvee.compute.memory import require_memory
from cuvee.compute.simd import LANES, allocate_padded, load, splat, store
from cuvee.compute.threads import over, parallel_map, split_rows_by_nnz
from cuvee.data.csr import CSRPattern
from cuvee.models.implicit.head import restrict_to_head, select_head_items
from cuvee.stored import Precision, Shape, Stored

Correlation = Literal["pearson", "spearman", "set", "mse"]
_SET, _MSE = (get_args(Correlation).index(name) for name in ("set", "mse"))

type QuantisedCorrelations = NDArray[np.uint16]
CORRELATION_SCALE = 65_535
"""A correlation c in [0, 1] is stored as int(c * CORRELATION_SCALE)."""

WINDOW_RADIUS = 1024
"""A rating is paired with this many of its user's ratings on either side, so that the cost is
linear in the rating count, and not quadratic in the longest history."""

_MIN_COMMON_RATERS = 3
"""The correlation of two points is always 1 or -1."""
_MAX_TOTAL_NEIGHBOURS = 1 << 25
"""The limit on the sum of all lists' lengths. A large catalogue gets shorter lists."""

# The SIMD lanes that hold the sums over common raters, who gave a to one item and b to the other.
_N, _A, _AA, _B, _AB, _BB = range(6)


class NeighbourLists(Stored, tag="neighbour_lists"):
    """Item n's neighbours are indices[offsets[n] : offsets[n + 1]], by descending correlation."""

    offsets: Annotated[Longs, Shape("rows+1", splits="entries")]
    indices: Annotated[Ints, Shape("entries", below="column_count")]
    correlation: Annotated[QuantisedCorrelations, Shape("entries"), Precision(7)]
    column_count: int

    def select_rows(self, items: Ints) -> NeighbourLists:
        """Return the lists of `items`; an empty list for -1."""
        pattern = CSRPattern(self.offsets, self.indices, self.column_count)
        rows, positions = pattern.select_rows(items)
        correlation = self.correlation[positions]
        return NeighbourLists(rows.offsets, rows.indices, correlation, self.column_count)

    def reindex(self, old_item: Ints) -> NeighbourLists:
        """Renumber the neighbours: `old_item[n]` becomes n, and those not in it are removed."""
        new_index = np.full(self.column_count + 1, -1, np.int32)  # The last absorbs the -1s.
        new_index[old_item] = np.arange(len(old_item))
        indices = new_index[self.indices]
        is_kept = indices >= 0
        rows = CSRPattern(self.offsets, indices, len(old_item)).take(is_kept)
        return NeighbourLists(rows.offsets, rows.indices, self.correlation[is_kept], len(old_item))

    def concatenate(self, other: NeighbourLists) -> NeighbourLists:
        """Return these lists followed by those of `other`."""
        return NeighbourLists(
            np.concatenate([self.offsets, other.offsets[1:] + self.offsets[-1]]),
            np.concatenate([self.indices, other.indices]),
            np.concatenate([self.correlation, other.correlation]),
            self.column_count,
        )


class _Pool(NamedTuple):
    """The items that can be neighbours, and their ratings."""

    items: Ints
    item_index: Ints
    """Each item's index in `items`, or -1."""
    rows: CSRPattern
    """Users × `items`."""
    value: Floats
    window_radius: int = 1 << 32
    """By default, the window holds a user's whole row."""


@dataclass(frozen=True)
class NeighbourSearch:
    """Finds neighbours among the items of a users × items matrix of standardised values."""

    rows: CSRPattern
    value: Floats
    correlation: Correlation
    shrinkage: float
    candidates: int
    """The maximum length of a list."""
    max_pairs_per_rating: float | None = None
    """If set, this bounds the cost in place of `WINDOW_RADIUS`: only the most rated items can be
    neighbours, as many as keep a rating paired with so many others on average."""

    def find_neighbours(
        self, items: Ints | None = None, user_mask: Mask | None = None
    ) -> NeighbourLists:
        """Return the neighbours of `items`, from the users in `user_mask`. None selects all."""
        raters, position = self.rows.transpose
        if user_mask is not None:
            entry_mask = user_mask[raters.indices]
            raters, position = raters.take(entry_mask), position[entry_mask]
        if items is None:
            items = np.arange(raters.row_count, dtype=np.int32)
        else:
            raters, entries = raters.select_rows(items)
            position = position[entries]
        return self._search_rows(
            raters, self._transformed_value[position], position, self._pool.item_index[items]
        )

    def find_neighbours_of_new_items(self, raters: CSRPattern, value: Floats) -> NeighbourLists:
        """Return the neighbours of items outside the matrix, given as new items × users."""
        position = (self.rows.offsets[raters.indices + 1] - WINDOW_RADIUS).astype(np.int32)
        value = _rank_within_rows(raters, value) if self.correlation == "spearman" else value
        return self._search_rows(raters, value, position, np.full(raters.row_count, -1, np.int32))

    @cached_property
    def _transformed_value(self) -> Floats:
        """The values that are correlated: for Spearman's correlation, the ranks within items."""
        if self.correlation != "spearman":
            return self.value
        raters, position = self.rows.transpose
        ranks = np.empty_like(self.value)
        ranks[position] = _rank_within_rows(raters, self.value[position])
        return ranks

    @cached_property
    def _pool(self) -> _Pool:
        rows, value = self.rows, self._transformed_value
        items = np.arange(rows.column_count, dtype=np.int32)
        if self.max_pairs_per_rating is None:
            return _Pool(items, items, rows, value, WINDOW_RADIUS)
        raters, order = rows.transpose[0], np.argsort(-rows.column_counts, kind="stable")
        pair_counts = _count_pairs(raters.offsets, raters.indices, rows.offsets, rows.column_count)
        is_affordable = np.cumsum(pair_counts[order]) <= self.max_pairs_per_rating * len(rows)
        if is_affordable.all():
            return _Pool(items, items, rows, value)
        items, index = select_head_items(rows, int(is_affordable.sum()))
        return _Pool(items, index, *restrict_to_head(rows, index, len(items), value))

    def _search_rows(
        self, raters: CSRPattern, value: Floats, position: Ints, self_index: Ints
    ) -> NeighbourLists:
        """Return a list for each row of `raters`, which is query items × users.

        `position` is the centre in `self.rows` of each entry's window, and `self_index` is the
        index in the pool of the item to exclude from each list.
        """
        pool, item_count = self._pool, self.rows.column_count
        rows, pool_size, radius = pool.rows, len(pool.items), pool.window_radius
        length_limit = _MAX_TOTAL_NEIGHBOURS // max(item_count, 1)
        max_length = max(1, min(self.candidates, pool_size, length_limit))
        pair_counts = _count_pairs(raters.offsets, raters.indices, rows.offsets, 2 * radius + 1)
        if self.correlation in ("pearson", "spearman"):
            pair_counts[raters.counts < _MIN_COMMON_RATERS] = 0
        capacities = np.minimum(pair_counts, max_length)
        require_memory(12 * capacities.sum(), "Storing the nearest neighbours")
        costs = compute_offsets(pair_counts + 8 * capacities)
        item_spans = split_rows_by_nnz(costs, max(1 << 23, 64 * pool_size)) or [(0, 0)]
        queries = raters.offsets, raters.indices, value, position, self_index, pair_counts
        matrix = rows.offsets, rows.indices, pool.value, rows.column_counts, radius
        measure = get_args(Correlation).index(self.correlation)
        arguments = queries, matrix, measure, np.float32(self.shrinkage), max_length

        def search_span(span: tuple[int, int]) -> tuple[Longs, Ints, QuantisedCorrelations]:
            capacity = int(capacities[slice(*span)].sum())
            sums = allocate_padded(pool_size, LANES)
            lengths = np.zeros(span[1] - span[0], np.int64)
            indices, scores = np.empty(capacity, np.int32), np.empty(capacity, np.uint16)
            size = _search_items(span[0], span[1], *arguments, sums, lengths, indices, scores)
            advance()
            return lengths, pool.items[indices[:size]], scores[:size].copy()

        with progress.track_task("Correlations", len(item_spans)) as advance:
            results = parallel_map(search_span, item_spans)
        lengths, indices, scores = map(np.concatenate, zip(*results, strict=True))
        return NeighbourLists(compute_offsets(lengths), indices, scores, item_count)


def _rank_within_rows(rows: CSRPattern, value: Floats) -> Floats:
    """Return each value's rank within its row, scaled to [-1/2, 1/2], with ties averaged."""
    ranks = np.empty_like(value)

    def rank_span(start: int, stop: int) -> None:
        entries = slice(rows.offsets[start], rows.offsets[stop])
        row = rows.row_index[entries]
        keys = row + 1j * value[entries].astype(np.float64)  # These sort lexicographically.
        _, key_index, tie_counts = np.unique(keys, return_inverse=True, return_counts=True)
        mid_ranks = (np.cumsum(tie_counts) - tie_counts / 2)[key_index] + entries.start
        ranks[entries] = (mid_ranks - rows.offsets[row]) / rows.counts[row] - 0.5

    over(split_rows_by_nnz(rows.offsets), rank_span)
    return ranks


@kernel
def _count_pairs(offsets: Longs, rater: Ints, user_offsets: Longs, window_size: int) -> Longs:
    """Return for each item an upper bound on the number of rating pairs that it is part of."""
    counts = np.zeros(len(offsets) - 1, np.int64)
    for item in range(len(counts)):
        for user in rater[offsets[item] : offsets[item + 1]]:
            counts[item] += min(user_offsets[user + 1] - user_offsets[user], window_size)
    return counts


@inline
def _compute_correlation(sums: Floats, j: int, measure: int, min_count: int) -> np.float32:
    """Return the correlation with item `j` before shrinkage; 0 where it is undefined.

    `min_count` is the smaller of the two items' rating counts.
    """
    n, a, b = sums[j, _N], sums[j, _A], sums[j, _B]
    aa, ab, bb = sums[j, _AA], sums[j, _AB], sums[j, _BB]
    if measure == _SET:
        return n / np.float32(min_count)
    if measure == _MSE:
        return n / (n + max(aa - ab - ab + bb, np.float32(0)))
    variance_a, variance_b = n * aa - a * a, n * bb - b * b  # Both times n^2.
    is_defined = (variance_a > np.float32(1e-3) * n * aa) & (variance_b > np.float32(1e-3) * n * bb)
    is_defined &= n >= _MIN_COMMON_RATERS
    return (n * ab - a * b) / math.sqrt(variance_a * variance_b) if is_defined else np.float32(0)


@kernel
def _search_items(
    start: int,
    stop: int,
    queries: tuple[Longs, Ints, Floats, Ints, Ints, Longs],
    matrix: tuple[Longs, Ints, Floats, Longs, int],
    measure: int,
    shrinkage: np.float32,
    max_length: int,
    sums: Floats,
    lengths: Longs,
    indices: Ints,
    scores: QuantisedCorrelations,
) -> int:
    """Write consecutive lists to `lengths`, `indices` and `scores`; return their total length.

    `sums` is a zeroed buffer of shape (the columns of `matrix`, LANES).
    """
    offsets, rater, rating, position, self_index, pair_counts = queries
    user_offsets, item, value, rating_counts, radius = matrix
    coefficients = np.zeros((3, LANES), np.float32)  # Of 1, b and b^2 in each sum.
    coefficients[0, _N] = coefficients[1, _B] = coefficients[2, _BB] = 1
    candidates, size = np.empty(len(sums) + 1, np.int32), 0
    keys, buffer = np.empty(len(sums), np.int64), np.empty(len(sums), np.int64)
    bucket_offsets = np.empty(256, np.int64)
    for i in range(start, stop):
        if not pair_counts[i]:
            continue
        pair_count = candidate_count = 0
        for entry in range(offsets[i], offsets[i + 1]):
            user, a = rater[entry], rating[entry]
            coefficients[0, _A], coefficients[0, _AA], coefficients[1, _AB] = a, a * a, a
            constant, linear = load(coefficients, 0, 0), load(coefficients, 1, 0)
            quadratic = load(coefficients, 2, 0)
            first = max(user_offsets[user], position[entry] - radius)
            last = min(user_offsets[user + 1], position[entry] + radius + 1)
            pair_count += last - first
            if pair_count < len(sums):  # Recording the candidates is cheaper than a full scan.
                for j in item[first:last]:
                    candidates[candidate_count] = j
                    candidate_count += sums[j, _N] == 0
            for other in range(np.uint64(first), np.uint64(last)):
                j, b = item[other], value[other]
                store(sums, j, 0, load(sums, j, 0) + constant + b * (linear + b * quadratic))
        if pair_count >= len(sums):
            candidate_count = 0
            for j in range(len(sums)):
                candidates[candidate_count] = j
                candidate_count += sums[j, _N] > 0

        key_count = 0
        for j in candidates[:candidate_count]:
            n, min_count = sums[j, _N], min(offsets[i + 1] - offsets[i], rating_counts[j])
            shrunk = _compute_correlation(sums, j, measure, min_count) * n / (n + shrinkage)
            store(sums, j, 0, splat(0))
            quantised = int(min(shrunk, 1) * CORRELATION_SCALE)
            keys[key_count] = quantised << 32 | j
            key_count += (quantised > 0) & (j != self_index[i])
        _sort_by_byte(keys[:key_count], 32, buffer, bucket_offsets)
        _sort_by_byte(buffer[:key_count], 40, keys, bucket_offsets)
        lengths[i - start] = min(key_count, max_length)
        for key in keys[: min(key_count, max_length)]:
            indices[size], scores[size] = key & 0xFFFFFFFF, key >> 32
            size += 1
    return size


@inline
def _sort_by_byte(keys: Longs, shift: int, out: Longs, bucket_offsets: Longs) -> None:
    """One pass of a descending radix sort, which is faster than a heap for hundreds of results."""
    bucket_offsets[:] = 0
    for key in keys:
        bucket_offsets[key >> shift & 255] += 1
    total = 0
    for byte in range(255, -1, -1):
        total, bucket_offsets[byte] = total + bucket_offsets[byte], total
    for key in keys:
        out[bucket_offsets[key >> shift & 255]] = key
        bucket_offsets[key >> shift & 255] += 1
