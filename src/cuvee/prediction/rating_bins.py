"""A partition of the rating scale, and histograms of users' and items' ratings over it."""

from typing import Annotated, Self

import numpy as np

from cuvee.arrays import Doubles, Floats, Ints, Longs, Mask, compute_offsets, rows_of
from cuvee.compute.random import create_generator
from cuvee.data.ratings import Ratings
from cuvee.stored import Shape, Stored

_QUANTILE_BIN_COUNT, _UNIFORM_BIN_COUNT = 20, 8
_POINT_WIDTH = 1e-6
"""The half-width of the bins at the ends of a continuous scale, as a fraction of its range."""
_MAX_USER_ROWS = 256
_MAX_ITEM_SAMPLE_ROWS = 2_000_000
"""Histograms are taken from samples, so their cost is bounded on any amount of data."""


class RatingBins(Stored, tag="rating_bins"):
    """One bin for each level of a discrete scale, or about 30 ranges of a continuous one."""

    edges: Annotated[Doubles, Shape("bins+1")]
    centers: Annotated[Doubles, Shape("bins")]
    """On a discrete scale, the levels."""
    probabilities: Annotated[Doubles, Shape("bins")]
    """The marginal distribution of the ratings, with none equal to 0."""
    is_discrete: bool

    @classmethod
    def from_ratings(cls, data: Ratings, sample: Floats) -> Self:
        """Partition the scale of `data`, which has at least two distinct values, by `sample`."""
        if data.levels is not None:
            centers = data.levels.astype(np.float64)
            padded = np.pad(centers, 1, "reflect", reflect_type="odd")
            edges = (padded[:-1] + padded[1:]) / 2
        else:
            (low, high), tolerance = data.scale, _POINT_WIDTH * np.ptp(data.scale)
            quantiles = np.quantile(sample, np.linspace(0, 1, _QUANTILE_BIN_COUNT + 1))
            inner = np.append(quantiles, np.linspace(low, high, _UNIFORM_BIN_COUNT + 1))
            # Ratings often pile up at the ends of a scale, so each end has a bin of its own.
            inner = np.clip(inner, low + tolerance, high - tolerance)
            edges = np.unique([low - tolerance, *inner, high + tolerance])
            centers = (edges[:-1] + edges[1:]) / 2
        counts = np.histogram(sample, edges)[0] + 0.5
        return cls(edges, centers, counts / counts.sum(), data.levels is not None)

    def __len__(self) -> int:
        return len(self.centers)

    def check_invariants(self) -> None:
        if len(self) < 2 or (np.diff(self.edges) <= 0).any() or (self.probabilities <= 0).any():
            raise ValueError("RatingBins needs increasing edges and positive probabilities")

    def find_indices(self, values: Floats | Doubles) -> Longs:
        """Return the bin of each value. Values beyond the scale get the bin at that end."""
        return np.searchsorted(self.edges[1:-1], values, side="right")

    def count_user_ratings(
        self, data: Ratings, users: Ints, excluded_mask: Mask | None = None
    ) -> Floats:
        """Return a histogram for each of `users` (-1 has no ratings), of shape (users, bins)."""
        unique_users, inverse = np.unique(users, return_inverse=True)
        counts = rows_of(data.rows.counts, unique_users)
        sample_counts = np.minimum(counts, _MAX_USER_ROWS)
        owners = np.repeat(np.arange(len(unique_users)), sample_counts)
        positions = np.arange(len(owners)) - compute_offsets(sample_counts)[owners]
        starts = data.rows.offsets[unique_users]
        rows = starts[owners] + positions * counts[owners] // sample_counts[owners]
        return self._count_rows(data, rows, owners, len(unique_users), excluded_mask)[inverse]

    def count_item_ratings(
        self, data: Ratings, items: Ints, excluded_mask: Mask | None = None
    ) -> Floats:
        """Return a histogram for each of the distinct `items`, of shape (items, bins)."""
        rows = np.arange(min(len(data), _MAX_ITEM_SAMPLE_ROWS))
        if len(rows) < len(data):
            rows = np.sort(create_generator(0, "item histograms").integers(0, len(data), len(rows)))
        positions = np.full(len(data.items) + 1, -1, np.int64)
        positions[items] = np.arange(len(items))
        owners = positions[data.item[rows]]
        rows, owners = rows[owners >= 0], owners[owners >= 0]
        return self._count_rows(data, rows, owners, len(items), excluded_mask)

    def _count_rows(
        self,
        data: Ratings,
        rows: Longs,
        owners: Longs,
        owner_count: int,
        excluded_mask: Mask | None,
    ) -> Floats:
        cells = owners * len(self) + self.find_indices(data.value[rows])
        if excluded_mask is not None:
            cells = cells[~excluded_mask[rows]]
        counts = np.bincount(cells, minlength=owner_count * len(self))
        return counts.reshape(owner_count, len(self)).astype(np.float32)
