"""The memory layout of ratings for SGD: cache-sized tiles, grouped into blocks for threads.

Users are split into chunks of consecutive indices, and items into bands of equal rating count. A
tile is one chunk's ratings in one band, shuffled. A block is one band's tiles for one group of
chunks, and a round is a set of blocks that share no user and no item.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cuvee.arrays import Floats, Ints, Longs, compute_offsets
from cuvee.compute.kernel import kernel
from cuvee.compute.random import create_generator, create_random_state, derive_seed, sample_integer
from cuvee.compute.threads import over, spans, split_rows_by_nnz
from cuvee.data.csr import CSRPattern
from cuvee.data.ratings import Ratings

USER_BITS = 8
"""A rating's key has the user's index in its chunk in these low bits, and the item's above."""

_BAND_BYTES = 300_000
_CHUNK_RATINGS = 1 << 16


@dataclass(frozen=True)
class Tiles:
    """Tiled ratings, at eight bytes each. Items are renumbered so that each band is contiguous."""

    key: Ints
    target: Floats
    """The standardized ratings."""
    chunk_start: Longs
    """The first user of each chunk."""
    tile_start: Longs
    """[chunk, band]: the first rating of each tile."""
    band_start: Longs
    """The first item position of each band."""
    item_position: Ints
    """The position of each item after renumbering."""
    order: Ints | None
    """With `keep_order`, the row of each tiled rating in the source data."""

    @classmethod
    def from_ratings(
        cls, data: Ratings, row_bytes: int, seed: int, *, keep_order: bool = False
    ) -> Tiles:
        mean_and_std = data.mean, data.std
        return cls.from_pattern(
            data.rows, data.value, mean_and_std, row_bytes, seed, keep_order=keep_order
        )

    @classmethod
    def from_pattern(
        cls,
        rows: CSRPattern,
        value: Floats,
        mean_and_std: tuple[float, float],
        row_bytes: int,
        seed: int,
        *,
        keep_order: bool = False,
    ) -> Tiles:
        """Tile `rows`, standardizing `value`. `row_bytes` is the size of one item's factors."""
        band_count = _choose_band_count(rows, row_bytes)
        by_popularity = np.argsort(-rows.column_counts, kind="stable")
        index_in_band, lap_offset = np.divmod(np.argsort(by_popularity), band_count)
        band = np.where(index_in_band % 2, band_count - 1 - lap_offset, lap_offset).astype(np.int32)
        band_start = compute_offsets(np.bincount(band, minlength=band_count))
        chunk_size = max(1, min(_CHUNK_RATINGS, len(rows) // (8 * band_count)))
        boundaries = [start for start, _ in split_rows_by_nnz(rows.offsets, chunk_size)] + [
            rows.row_count
        ]
        chunk_start = np.union1d(boundaries, np.arange(0, rows.row_count, 1 << USER_BITS))
        tiles = cls(
            np.empty(len(rows), np.int32),
            np.empty(len(rows), np.float32),
            chunk_start,
            np.empty((len(chunk_start) - 1, band_count + 1), np.int64),
            band_start,
            (band_start[band] + index_in_band).astype(np.int32),
            np.empty(len(rows), np.int32) if keep_order else None,
        )
        source = rows.offsets, rows.indices, value, *mean_and_std
        layout = chunk_start, band, index_in_band.astype(np.int32), derive_seed(seed, "tiles")
        outputs = tiles.tile_start, tiles.key, tiles.target, tiles.order
        over(spans(len(chunk_start) - 1, 8), _fill_tiles, *source, *layout, *outputs)
        return tiles

    def schedule_blocks(self, seed: int) -> Iterator[list[tuple[Longs, int]]]:
        """Yield each round of an epoch: a list of (chunks, band) blocks to run in parallel."""
        rng, band_count = create_generator(seed), len(self.band_start) - 1
        chunks = rng.permutation(len(self.tile_start))
        cumulative_sizes = np.cumsum((self.tile_start[:, -1] - self.tile_start[:, 0])[chunks])
        groups = np.split(
            chunks,
            np.searchsorted(
                cumulative_sizes, np.arange(1, band_count) * cumulative_sizes[-1] / band_count
            ),
        )
        for shift in rng.permutation(band_count).tolist():
            yield [(group, (n + shift) % band_count) for n, group in enumerate(groups)]


def _choose_band_count(rows: CSRPattern, row_bytes: int) -> int:
    """Choose enough bands for each to fit the L2 cache, but few enough to keep blocks large."""
    rating_count, item_count = len(rows), rows.column_count
    cache_multiple, reuse_multiple = (
        -(-item_count * row_bytes // (8 * _BAND_BYTES)),
        rating_count // (32 * rows.row_count + 1),
    )
    preferred_count = 8 * max(min(4, cache_multiple, reuse_multiple), 1)
    band_count = 2 if rating_count < 200_000 else 4 if rating_count < 2_000_000 else preferred_count
    return max(band_count, 1 + (item_count >> (31 - USER_BITS)))


@kernel
def _fill_tiles(
    start: int,
    stop: int,
    offsets: Longs,
    item: Ints,
    value: Floats,
    mean: float,
    std: float,
    chunk_start: Longs,
    band: Ints,
    index_in_band: Ints,
    seed: int,
    tile_start: Longs,
    key: Ints,
    target: Floats,
    order: Ints | None,
) -> None:
    state = create_random_state(seed, start)
    fill_counts = np.zeros(tile_start.shape[1] - 1, np.int64)
    for chunk in range(start, stop):
        first_user, end_user = chunk_start[chunk], chunk_start[chunk + 1]
        for row in range(offsets[first_user], offsets[end_user]):
            fill_counts[np.uint32(band[np.uint32(item[row])])] += 1
        tile_start[chunk, 0] = offsets[first_user]
        for b in range(len(fill_counts)):
            tile_start[chunk, b + 1] = tile_start[chunk, b] + fill_counts[b]
            fill_counts[b] = 0
        for user in range(first_user, end_user):
            for row in range(offsets[user], offsets[user + 1]):
                # Inside-out Fisher-Yates shuffle within each tile.
                i = np.uint32(item[row])
                tile = np.uint32(band[i])
                last = np.uint64(tile_start[chunk, tile] + fill_counts[tile])
                fill_counts[tile] += 1
                swap_index = np.uint64(
                    tile_start[chunk, tile] + sample_integer(state, fill_counts[tile])
                )
                key[last], target[last] = key[swap_index], target[swap_index]
                key[swap_index] = index_in_band[i] << USER_BITS | (user - first_user)
                target[swap_index] = (value[row] - mean) / std
                if order is not None:
                    order[last] = order[swap_index]
                    order[swap_index] = row
        for b in range(len(fill_counts)):
            fill_counts[b] = 0
