"""The ALS half-step: ridge regression for the parameters of one side, with the other fixed."""

from dataclasses import replace
from typing import Annotated

import numpy as np

from cuvee.arrays import Floats, Ints, Longs, compute_offsets, rows_of
from cuvee.compute.kernel import inline, kernel
from cuvee.compute.simd import LANES, allocate_padded, get_padded_width, load, pad_matrix, store
from cuvee.compute.solve import (
    ROW_BATCH_SIZE,
    add_outer_products,
    allocate_system_batch,
    back_substitute,
    factorize_cholesky,
    get_system_width,
    store_system,
)
from cuvee.compute.threads import over, spans, split_rows_by_nnz
from cuvee.data.csr import CSRPattern
from cuvee.stored import Precision, Shape, Stored

FREEZING_PENALTY = 1e9
"""A penalty so large that the parameter stays at its prior mean."""

_ENTRIES_PER_TASK = 1 << 14

type _Observations = tuple[Ints, Floats, Floats]
"""The column index and the target of each entry, and the factors of each column."""


class Prior(Stored, tag="prior"):
    """The Gaussian prior on the bias and factors of a user (or item), in standardized units.

    With n ratings, the factors p have the penalty (penalty + n * penalty_per_rating) * |p - m|^2,
    and the bias likewise. The mean m is zero, or sum(implicit_factors[j]) / sqrt(n) over the rated
    items j.
    """

    rank: int
    """The number of factors, excluding padding columns."""
    penalty: Annotated[Floats, Shape("k")]
    bias_penalty: float
    penalty_per_rating: float = 0.0
    bias_penalty_per_rating: float = 0.0
    implicit_factors: Annotated[Floats, Shape("others", "k"), Precision(8)] | None = None

    @classmethod
    def from_penalties(
        cls, rank: int, penalty: float, bias_penalty: float, per_rating: float = 0.0
    ) -> Prior:
        """Return a zero-mean prior with the same `penalty` for every factor."""
        return cls(
            rank, np.full(get_padded_width(rank), penalty, np.float32), bias_penalty, per_rating
        )

    def check_invariants(self) -> None:
        if not 0 <= self.rank <= len(self.penalty):
            raise ValueError(f"Prior.rank is {self.rank}, outside [0, {len(self.penalty)}]")

    def reindex(self, old_indices: Ints) -> Prior:
        """Reorder `implicit_factors`, given each new row's old index, or -1 for zeros."""
        if self.implicit_factors is None:
            return self
        return replace(self, implicit_factors=rows_of(self.implicit_factors, old_indices))

    def compute_means(self, rows: CSRPattern) -> Floats:
        """Return the prior mean of the factors of each row in `rows`."""
        if self.implicit_factors is None:
            return allocate_padded(rows.row_count, len(self.penalty))
        norms = np.sqrt(np.maximum(rows.counts, 1), dtype=np.float32)
        return pad_matrix(rows.to_scipy() @ self.implicit_factors / norms[:, None])


def solve_rows(
    rows: CSRPattern,
    target: Floats,
    other_factors: Floats,
    prior: Prior,
    known: CSRPattern | None = None,
) -> tuple[Floats, Floats]:
    """Return the MAP bias b and factors p of each row, for target = b + p . other_factors[column].

    Args:
        rows: The pattern of the observations: users × items to solve for users.
        target: The standardized target of each entry of `rows`.
        other_factors: Padded matrix with a row for each column of `rows`.
        prior: The penalties and the prior mean.
        known: The pattern that the prior mean sums over, if it has more entries than `rows`.

    Returns:
        A bias vector and a padded factor matrix. An empty row keeps its prior mean.
    """
    bias = np.zeros(rows.row_count, np.float32)
    factors = prior.compute_means(rows if known is None else known)
    source = rows.offsets, (rows.indices, target, other_factors), None
    ranges = split_rows_by_nnz(rows.offsets, _ENTRIES_PER_TASK)
    over(ranges, _solve_systems, *source, *_get_penalty_vectors(prior), bias, factors)
    return bias, factors


def get_equation_length(rank: int) -> int:
    """Return the length of a row of `build_equations`."""
    return (rank + 2) * (rank + 3) // 2


def build_equations(rows: CSRPattern, target: Floats, other_factors: Floats, rank: int) -> Floats:
    """Return the unregularized normal equations that `solve_rows` would solve.

    Each row is the packed upper triangle of sum(x x') for x = [other_factors[column], 1, target],
    so the results for disjoint sets of columns can be added.
    """
    equations = np.zeros((rows.row_count, get_equation_length(rank)), np.float32)
    observations = rows.indices, target, other_factors
    ranges = split_rows_by_nnz(rows.offsets, _ENTRIES_PER_TASK)
    over(ranges, _pack_systems, rows.offsets, observations, rank, equations)
    return equations


def solve_equations(equations: Floats, counts: Longs, prior: Prior) -> tuple[Floats, Floats, float]:
    """Solve a sum of `build_equations` results under a `prior` with mean zero.

    Args:
        counts: The number of observations in each row's equations.

    Returns:
        The bias and factors of `solve_rows`, and the sum of the squared residuals.
    """
    rank, penalty_vectors = prior.rank, _get_penalty_vectors(prior)
    bias, factors = np.zeros(len(counts), np.float32), allocate_padded(len(counts), rank)
    source = compute_offsets(counts), None, equations
    over(spans(len(counts), 1024), _solve_systems, *source, *penalty_vectors, bias, factors)
    # Where (A + diag(penalties)) w = b, the squared residuals sum to t't - w'(b + penalties w).
    weights = np.column_stack([factors[:, :rank], bias]).astype(np.float64)
    target_column = equations[:, np.triu_indices(rank + 2)[1] == rank + 1].astype(np.float64)
    penalties = penalty_vectors[0] + np.outer(counts, penalty_vectors[1])
    explained = weights * (target_column[:, :-1] + penalties * weights)
    return bias, factors, float(target_column[:, -1].sum() - explained.sum())


def _get_penalty_vectors(prior: Prior) -> tuple[Floats, Floats]:
    """Return the constant and the per-rating penalty of each unknown in [factors, bias]."""
    constant = np.append(prior.penalty[: prior.rank], prior.bias_penalty).astype(np.float32)
    per_rating = np.full(prior.rank + 1, prior.penalty_per_rating, np.float32)
    per_rating[-1] = prior.bias_penalty_per_rating
    return constant, per_rating


@inline
def _build_system(
    system: Floats, batch: Floats, observations: _Observations, start: int, stop: int, rank: int
) -> None:
    """Fill `system` (see `compute.solve`) from entries [start, stop). `batch` is scratch space."""
    indices, target, other_factors = observations
    system[:] = 0
    copied_width = min(other_factors.shape[1], batch.shape[1])
    for first in range(start, stop, ROW_BATCH_SIZE):
        count = min(ROW_BATCH_SIZE, stop - first)
        for n in range(count):
            entry = np.uint64(first + n)
            for f in range(0, copied_width, LANES):
                store(batch, n, f, load(other_factors, indices[entry], f))
            batch[n, rank] = 1
            batch[n, rank + 1] = target[entry]
        add_outer_products(system, batch, count)


@kernel
def _pack_systems(
    start: int, stop: int, offsets: Longs, observations: _Observations, rank: int, equations: Floats
) -> None:
    width = get_system_width(rank + 1)
    system = np.zeros((width, width), np.float32)
    batch = np.zeros((ROW_BATCH_SIZE, width), np.float32)
    for row in range(start, stop):
        if offsets[row] == offsets[row + 1]:
            continue
        _build_system(system, batch, observations, offsets[row], offsets[row + 1], rank)
        position = 0
        for i in range(rank + 2):
            for j in range(i, rank + 2):
                equations[row, position] = system[i, j]
                position += 1


@inline
def _unpack_system(system: Floats, packed: Floats, rank: int) -> None:
    position = 0
    for i in range(rank + 2):
        for j in range(i, rank + 2):
            system[i, j] = packed[position]
            position += 1


@kernel
def _solve_systems(
    start: int,
    stop: int,
    offsets: Longs,
    observations: _Observations | None,
    equations: Floats | None,
    constant_penalty: Floats,
    per_rating_penalty: Floats,
    bias: Floats,
    factors: Floats,
) -> None:
    """Solve rows [start, stop) from either `observations` or packed `equations`.

    On entry, `factors` holds the prior means. Numba removes the branch whose argument is None.
    """
    size = len(constant_penalty)
    rank, width = size - 1, get_system_width(size)
    system = np.zeros((width, width), np.float32)
    batch = np.zeros((ROW_BATCH_SIZE, width), np.float32)
    systems, solutions = allocate_system_batch(size), np.zeros((size, LANES), np.float32)
    for first in range(start, stop, LANES):
        rows = range(first, min(first + LANES, stop))
        for row in rows:
            if observations is not None:
                _build_system(system, batch, observations, offsets[row], offsets[row + 1], rank)
            if equations is not None:
                _unpack_system(system, equations[row], rank)
            rating_count = offsets[row + 1] - offsets[row]
            for f in range(size):
                penalty = constant_penalty[f] + per_rating_penalty[f] * rating_count
                system[f, f] += penalty
                if f < rank:
                    system[f, size] += penalty * factors[row, f]
            store_system(systems, row - first, system, size)
        factorize_cholesky(systems, size)
        back_substitute(systems, size, solutions)
        for row in rows:
            if offsets[row] < offsets[row + 1]:
                for f in range(rank):
                    factors[row, f] = solutions[f, row - first]
                bias[row] = solutions[rank, row - first]
