"""The squared error of a factor model on some ratings, and its gradient."""

from typing import Any, NamedTuple

import numpy as np

from cuvee.arrays import Floats, Ints, Longs
from cuvee.compute.kernel import kernel
from cuvee.compute.simd import add_scaled, allocate_padded, dot
from cuvee.compute.threads import over, split_rows_by_nnz
from cuvee.data.csr import CSRPattern
from cuvee.data.ratings import Ratings


class Weights(NamedTuple):
    """The parameters of a factor model, or their gradients: standardized, with padded factors."""

    user_bias: Floats
    item_bias: Floats
    user_factors: Floats
    item_factors: Floats


class SquaredError:
    """Half the sum of the squared errors, without regularization.

    One task computes each parameter's gradient, so the thread count does not affect it. Losses and
    item gradients of disjoint sets of users can be added, given the same `mean` and `std`.
    """

    def __init__(self, data: Ratings, mean: float, std: float) -> None:
        target = (data.value - np.float32(mean)) / np.float32(std)
        by_item, order = data.rows.transpose
        self._by_user, self._by_item = (data.rows, target), (by_item, target[order])

    def __call__(self, weights: Weights) -> tuple[float, Weights]:
        users = weights.user_bias, weights.user_factors
        items = weights.item_bias, weights.item_factors
        loss, user_bias, user_factors = _compute_side_gradient(*self._by_user, users, items)
        _, item_bias, item_factors = _compute_side_gradient(*self._by_item, items, users)
        return loss, Weights(user_bias, item_bias, user_factors, item_factors)


def _compute_side_gradient(
    rows: CSRPattern,
    target: Floats,
    row_parameters: tuple[Floats, Floats],
    other: tuple[Floats, Floats],
) -> tuple[float, Floats, Floats]:
    gradients = np.zeros(rows.row_count, np.float32), allocate_padded(*row_parameters[1].shape)
    arguments = rows.offsets, rows.indices, target, *row_parameters, *other, *gradients
    return sum(
        over(split_rows_by_nnz(rows.offsets), _accumulate_gradient, *arguments)
    ) / 2, *gradients


@kernel
def _accumulate_gradient(
    start: int,
    stop: int,
    offsets: Longs,
    indices: Ints,
    target: Floats,
    bias: Floats,
    factors: Floats,
    other_bias: Floats,
    other_factors: Floats,
    bias_gradient: Floats,
    factor_gradient: Floats,
) -> float:
    squared_error = 0.0
    for row in range(start, stop):
        total = 0.0
        for entry in range(offsets[row], offsets[row + 1]):
            other: Any = np.uint32(indices[np.uint64(entry)])  # Unsigned: no wraparound check.
            error = bias[row] + other_bias[other] - target[np.uint64(entry)]
            error += dot(factors, row, other_factors, other)
            squared_error += np.float64(error) * error
            total += error
            add_scaled(factor_gradient, row, error, other_factors, other)
        bias_gradient[row] = total
    return squared_error
