"""A cache-friendly parallel sort of rows by user, and then by item or by time."""

import math

import numpy as np

from cuvee.arrays import Ints, Longs, compute_offsets
from cuvee.compute.kernel import kernel
from cuvee.compute.threads import over, parallel_map, spans
from cuvee.data.csr import count_keys

_BUCKET_ROWS = 1 << 16
_CHUNK_ROWS = 1 << 21
_MAX_DIGIT_BITS = 16


def prepare_columns(columns: list[np.ndarray], overwrite: bool) -> list[Ints]:
    """Return `columns` as arrays for `sort_by_user`, which are copies unless `overwrite`."""
    if overwrite:
        return [np.require(column, np.int32, ["C", "W"]) for column in columns]
    return [np.array(column, np.int32) for column in columns]


def sort_by_user(
    user: Ints, columns: list[Ints], user_count: int, key_count: int = 1
) -> tuple[Longs, list[Ints]]:
    """Sort `columns` stably by `user` and then by the first `key_count` of them.

    A random memory access for each row is what makes sorting slow. So rows are first partitioned
    into buckets of adjacent users, and each bucket is then sorted within the cache. The
    `columns` are overwritten, and `user` is only read.

    Returns:
        The users' offsets, and the sorted columns.
    """
    user = np.require(user, np.int32, ["C", "W"])  # Kernels are compiled for one type of array.
    chunks = spans(len(user), _CHUNK_ROWS)
    if key_count == 1 and all(over(chunks, _is_sorted, user, columns[0])):
        return np.searchsorted(user, np.arange(user_count + 1, dtype=np.int32)), columns

    users_per_bucket = user_count * _BUCKET_ROWS // len(user)
    shift = min(users_per_bucket, user_count).bit_length()
    counts = np.array(over(chunks, _count_buckets, user, shift, (user_count >> shift) + 1))
    edges = compute_offsets(counts.sum(axis=0))
    if not all(over(chunks, _is_sorted, user, user)):
        cursors = dict(zip(chunks, edges[:-1] + np.cumsum(counts, axis=0) - counts, strict=True))
        *columns, user = _partition_columns(user, columns, shift, cursors)
    offsets = np.zeros(user_count + 1, np.int64)

    def sort_bucket(bucket: int) -> None:
        rows, first_user = slice(edges[bucket], edges[bucket + 1]), bucket << shift
        totals = offsets[first_user + 1 : first_user + 1 + (1 << shift)]
        bucket_user = user[rows] - np.int32(first_user)
        totals[:] = count_keys(bucket_user, len(totals))
        order = np.arange(len(bucket_user), dtype=np.int32)
        keys = [key[rows] for key in columns[:key_count]]
        if key_count != 1 or not _is_sorted(0, len(order), keys[0], keys[0]):  # A log usually is.
            for key in reversed(keys):
                order = _sort_by_key(order, key)
        order = _sort_by_digit(order, bucket_user, 0, 0, shift)
        for column in columns:
            _permute_column(column[rows], order, bucket_user)

    parallel_map(sort_bucket, np.flatnonzero(np.diff(edges)).tolist())
    return np.cumsum(offsets), columns


def _partition_columns(
    user: Ints, columns: list[Ints], shift: int, cursors: dict[tuple[int, int], Longs]
) -> list[Ints]:
    """Return `columns` and `user` by bucket. `cursors` has each chunk's start in each bucket."""

    def partition_chunk(start: int, stop: int, source: Ints, target: Ints) -> None:
        _scatter_to_buckets(start, stop, user, shift, cursors[start, stop].copy(), source, target)

    # Each column is written into the memory that the previous one has just vacated.
    targets = [np.empty_like(user), *columns]
    for source, target in zip([*columns, user], targets, strict=True):
        over(cursors, partition_chunk, source, target)
    return targets


def _sort_by_key(order: Ints, key: Ints) -> Ints:
    """Reorder the row indices `order` stably by `key`, with a radix sort."""
    low = int(key.min())
    bit_count = (int(key.max()) - low).bit_length()
    pass_count = math.ceil(bit_count / min(_MAX_DIGIT_BITS, len(key).bit_length()))
    for index in range(pass_count):
        digit_bits = math.ceil(bit_count / pass_count)
        order = _sort_by_digit(order, key, low, index * digit_bits, digit_bits)
    return order


@kernel
def _is_sorted(start: int, stop: int, user: Ints, key: Ints) -> bool:
    for row in range(max(start, 1), stop):
        if user[row] < user[row - 1] or (user[row] == user[row - 1] and key[row] < key[row - 1]):
            return False
    return True


@kernel
def _count_buckets(start: int, stop: int, user: Ints, shift: int, bucket_count: int) -> Longs:
    counts = np.zeros(bucket_count, np.int64)
    for row in range(start, stop):
        counts[user[row] >> shift] += 1
    return counts


@kernel
def _scatter_to_buckets(
    start: int, stop: int, user: Ints, shift: int, cursors: Longs, source: Ints, target: Ints
) -> None:
    for row in range(start, stop):
        bucket = user[row] >> shift
        target[cursors[bucket]] = source[row]
        cursors[bucket] += 1


@kernel
def _sort_by_digit(order: Ints, key: Ints, low: int, shift: int, bit_count: int) -> Ints:
    """Run a stable counting sort by `bit_count` bits of `key - low`, from bit `shift` on."""
    mask = (1 << bit_count) - 1
    cursors = np.zeros(mask + 2, np.int32)
    for row in range(len(key)):
        cursors[(((key[row] - low) >> shift) & mask) + 1] += 1
    for digit in range(mask):
        cursors[digit + 1] += cursors[digit]
    sorted_order = np.empty(len(order), np.int32)
    for row in order:
        digit = ((key[row] - low) >> shift) & mask
        sorted_order[cursors[digit]] = row
        cursors[digit] += 1
    return sorted_order


@kernel
def _permute_column(column: Ints, order: Ints, scratch: Ints) -> None:
    for row in range(len(order)):
        scratch[row] = column[row]
    for row in range(len(order)):
        column[row] = scratch[order[row]]
