"""The confidence-weighted loss over all cells, and its conjugate-gradient (CG) solver.

The loss is sum c (x - p.q)^2 + penalty (|P|^2 + |Q|^2). For an interaction, x is 1 and c is
1 + alpha * strength; in every other cell, x is 0 and c is 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from cuvee.arrays import Doubles, Floats, Ints, Longs
from cuvee.compute.gram import compute_gram, transform_factors
from cuvee.compute.kernel import inline, kernel
from cuvee.compute.simd import (
    LANES,
    add_scaled,
    allocate_padded,
    dot,
    lane_sum,
    load,
    prefetch,
    splat,
    store,
)
from cuvee.compute.threads import over, spans, split_rows_by_nnz
from cuvee.data.csr import CSRPattern
from cuvee.data.ratings import Ratings
from cuvee.models.implicit.base import NO_WEIGHTS, get_weight
from cuvee.stored import Stored

CountTransform = Literal["log", "linear", "ignore"]

_PREFETCH_DISTANCE = 8
_CONVERGED_SQUARED_NORM = 1e-12
_SOLUTION, _RESIDUAL, _DIRECTION, _PRODUCT = range(4)
"""The rows of one vector's CG state."""


class ConfidenceLoss(Stored, tag="confidence_loss"):
    """The constants of the loss."""

    alpha: float
    penalty: float
    counts: CountTransform = "ignore"
    reference_count: float = 1.0
    """The count whose strength is 1."""

    def compute_strengths(self, data: Ratings) -> Floats:
        """Return the strength of each row of `data`, or `NO_WEIGHTS` if all are 1."""
        if self.counts == "ignore" or data.kind == "ratings":
            return NO_WEIGHTS
        relative = np.divide(np.maximum(data.value, 0), self.reference_count, dtype=np.float32)
        return np.log2(1 + relative) if self.counts == "log" else relative


@dataclass(frozen=True)
class WhitenedFactors:
    """The fixed side's factors Q, in the basis where Q'Q + penalty I is the identity.

    There a vector's system A v = b has A = I + sum(alpha s q q') over its own interactions. That
    saves a k × k product in each CG step, and preconditions it, so one step does the work of many.
    """

    factors: Floats
    into_basis: Floats
    out_of_basis: Floats
    alpha: float

    @classmethod
    def from_factors(
        cls, factors: Floats, loss: ConfidenceLoss, gram: Doubles | None = None
    ) -> WhitenedFactors:
        """Whiten `factors`. A caller that holds only some rows of Q passes Q'Q as `gram`."""
        roots = _compute_roots(compute_gram(factors) if gram is None else gram, loss.penalty)
        into_basis, out_of_basis = (root.astype(np.float32) for root in roots)
        whitened = allocate_padded(*factors.shape)
        transform_factors(factors, out_of_basis, whitened)
        return cls(whitened, into_basis, out_of_basis, loss.alpha)

    def solve(self, rows: CSRPattern, strengths: Floats, factors: Floats, step_count: int) -> None:
        """Take `step_count` CG steps for each row of `factors`, in place.

        Args:
            rows: For each row of `factors`, the rows of Q that it interacted with.
            strengths: One for each entry of `rows`, or `NO_WEIGHTS`.
        """
        system = rows.offsets, rows.indices, strengths, np.float32(self.alpha), self.factors

        def solve_chunk(start: int, stop: int) -> None:
            vectors = factors[start:stop] @ self.into_basis
            _solve_rows(start, stop, *system, step_count, vectors)
            np.matmul(vectors, self.out_of_basis, out=factors[start:stop])

        over(split_rows_by_nnz(rows.offsets), solve_chunk)

    def solve_summed(
        self, sum_products: Callable[[Floats, float], Floats], factors: Floats, step_count: int
    ) -> None:
        """Do what `solve` does, where the rows of Q are split over partitions.

        `sum_products(vectors, target)` returns the sum of their `compute_partial_products`.
        """
        states = np.zeros((len(factors), 4, factors.shape[1]), np.float32)
        states[:, _SOLUTION] = states[:, _DIRECTION] = factors @ self.into_basis
        for step in range(step_count + 1):
            directions = states[:, _DIRECTION].copy()
            states[:, _PRODUCT] = directions + sum_products(directions, float(step == 0))
            over(spans(len(states)), _step_states, states, step == 0)
        np.matmul(states[:, _SOLUTION], self.out_of_basis, out=factors)

    def compute_partial_products(
        self, rows: CSRPattern, strengths: Floats, vectors: Floats, target: float
    ) -> Floats:
        """Return (A - I) v - target b for each whitened vector v. It adds up over parts of Q."""
        system = rows.offsets, rows.indices, strengths, np.float32(self.alpha), self.factors
        products = np.array(vectors, np.float32)
        over(split_rows_by_nnz(rows.offsets), _multiply_rows, *system, np.float32(target), products)
        return products


def compute_balancing_transforms(user_gram: Doubles, item_gram: Doubles) -> tuple[Doubles, Doubles]:
    """Return T and its inverse, such that P T and Q T^-1 have equal Gram matrices.

    That changes no score and minimizes the penalty, to which alternating steps converge slowly.
    """
    # The ridge leaves unchanged the directions in which both sides are near zero.
    ridge = 1e-6 * (np.trace(user_gram) + np.trace(item_gram)) / len(user_gram) + 1e-30
    root, inverse_root = _compute_roots(user_gram, ridge)
    product = root @ (item_gram + ridge * np.eye(len(root))) @ root
    product_root = _compute_roots(product, 1e-6 * ridge**2)[0]
    return _compute_roots(inverse_root @ product_root @ inverse_root, 1e-12)


def _compute_roots(gram: Doubles, ridge: float) -> tuple[Doubles, Doubles]:
    """Return (gram + ridge I)^0.5 and its inverse. Symmetric roots keep padding columns at zero."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    roots = np.sqrt(np.maximum(eigenvalues, 0) + ridge)
    return (eigenvectors * roots) @ eigenvectors.T, (eigenvectors / roots) @ eigenvectors.T


@inline
def _compute_coefficient(
    strengths: Floats, entry: int, alpha: np.float32, score: np.float32, target: np.float32
) -> Any:
    """Return the multiple of q that one interaction adds to A v - target b, where score is v.q."""
    extra_confidence = alpha * get_weight(strengths, entry)
    return np.float32(extra_confidence * score - target * (np.float32(1) + extra_confidence))


@kernel
def _multiply_direction(
    first: int,
    last: int,
    indices: Ints,
    strengths: Floats,
    alpha: np.float32,
    fixed: Floats,
    state: Floats,
    target: np.float32,
) -> None:
    """Set product = A direction - target b. Four interactions at a time share loads and stores."""
    width = fixed.shape[1]
    for f in range(0, width, LANES):
        store(state, _PRODUCT, f, load(state, _DIRECTION, f))
    for n in range(first, last - 3, 4):
        for ahead in range(n + _PREFETCH_DISTANCE, min(n + _PREFETCH_DISTANCE + 4, last)):
            for f in range(0, width, 2 * LANES):
                prefetch(fixed, indices[np.uint64(ahead)], f)
        j0, j1 = indices[np.uint64(n)], indices[np.uint64(n + 1)]
        j2, j3 = indices[np.uint64(n + 2)], indices[np.uint64(n + 3)]
        s0 = s1 = s2 = s3 = splat(0)
        for f in range(0, width, LANES):
            direction = load(state, _DIRECTION, f)
            s0 += direction * load(fixed, j0, f)
            s1 += direction * load(fixed, j1, f)
            s2 += direction * load(fixed, j2, f)
            s3 += direction * load(fixed, j3, f)
        w0 = _compute_coefficient(strengths, n, alpha, lane_sum(s0), target)
        w1 = _compute_coefficient(strengths, n + 1, alpha, lane_sum(s1), target)
        w2 = _compute_coefficient(strengths, n + 2, alpha, lane_sum(s2), target)
        w3 = _compute_coefficient(strengths, n + 3, alpha, lane_sum(s3), target)
        for f in range(0, width, LANES):
            total = load(state, _PRODUCT, f) + w0 * load(fixed, j0, f) + w1 * load(fixed, j1, f)
            store(state, _PRODUCT, f, total + w2 * load(fixed, j2, f) + w3 * load(fixed, j3, f))
    for n in range(last - (last - first) % 4, last):
        score = dot(state, _DIRECTION, fixed, indices[n])
        coefficient = _compute_coefficient(strengths, n, alpha, score, target)
        add_scaled(state, _PRODUCT, coefficient, fixed, indices[n])


@kernel
def _multiply_rows(
    start: int,
    stop: int,
    offsets: Longs,
    indices: Ints,
    strengths: Floats,
    alpha: np.float32,
    fixed: Floats,
    target: np.float32,
    vectors: Floats,
) -> None:
    state = np.zeros((4, fixed.shape[1]), np.float32)
    for row in range(start, stop):
        for f in range(fixed.shape[1]):
            state[_DIRECTION, f] = vectors[row, f]
        first, last = offsets[row], offsets[row + 1]
        _multiply_direction(first, last, indices, strengths, alpha, fixed, state, target)
        for f in range(fixed.shape[1]):
            vectors[row, f] = state[_PRODUCT, f] - state[_DIRECTION, f]


@inline
def _start_cg(state: Floats) -> None:
    """Initialize the residual and the direction, given product = A solution - b."""
    for f in range(state.shape[1]):
        state[_RESIDUAL, f] = state[_DIRECTION, f] = -state[_PRODUCT, f]


@inline
def _has_converged(state: Floats) -> Any:
    return dot(state, _RESIDUAL, state, _RESIDUAL) < _CONVERGED_SQUARED_NORM


@inline
def _advance_cg(state: Floats) -> None:
    """Take one step, given product = A direction."""
    old_squared_norm = dot(state, _RESIDUAL, state, _RESIDUAL)
    step_size: Any = old_squared_norm / dot(state, _DIRECTION, state, _PRODUCT)
    add_scaled(state, _SOLUTION, step_size, state, _DIRECTION)
    add_scaled(state, _RESIDUAL, -step_size, state, _PRODUCT)
    squared_norm = dot(state, _RESIDUAL, state, _RESIDUAL)
    for f in range(state.shape[1]):
        momentum = squared_norm / old_squared_norm * state[_DIRECTION, f]
        state[_DIRECTION, f] = state[_RESIDUAL, f] + momentum


@kernel
def _step_states(start: int, stop: int, states: Floats, is_first_step: bool) -> None:
    for row in range(start, stop):
        if is_first_step:
            _start_cg(states[row])
        elif not _has_converged(states[row]):
            _advance_cg(states[row])


@kernel
def _solve_rows(
    start: int,
    stop: int,
    offsets: Longs,
    indices: Ints,
    strengths: Floats,
    alpha: np.float32,
    fixed: Floats,
    step_count: int,
    vectors: Floats,
) -> None:
    width = fixed.shape[1]
    state = np.zeros((4, width), np.float32)
    for row in range(start, stop):
        first, last = offsets[row], offsets[row + 1]
        for f in range(width):
            initial = vectors[row - start, f] if last > first else np.float32(0)
            state[_SOLUTION, f] = state[_DIRECTION, f] = initial
        _multiply_direction(first, last, indices, strengths, alpha, fixed, state, np.float32(1))
        _start_cg(state)
        for _ in range(step_count):
            if _has_converged(state):
                break
            _multiply_direction(first, last, indices, strengths, alpha, fixed, state, np.float32(0))
            _advance_cg(state)
        for f in range(width):
            vectors[row - start, f] = state[_SOLUTION, f]
