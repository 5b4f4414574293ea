"""Ridge regression from a Gram matrix, for many penalties at once and in bounded memory."""

from collections.abc import Callable

import numpy as np

from cuvee.arrays import Doubles, Floats
from cuvee.compute.threads import limit_threads, parallel_map, spans

PENALTIES = np.logspace(3, -8, 23)
"""The penalties to try, per row and on standardized columns. Ties go to the first."""

_TASK_COUNT = 8
_BLOCK_ROWS = 2048


def compute_gram_matrix(get_block: Callable[[slice], np.ndarray], target: np.ndarray) -> Doubles:
    """Return Z'Z for Z = [1, X, target], where `get_block(rows)` returns those rows of X.

    Center X and `target` roughly beforehand, to avoid cancellation in their variances.
    """

    def multiply_block(start: int, stop: int) -> Doubles:
        x = get_block(slice(start, stop))
        z = np.empty_like(x, np.float64, shape=(len(x), x.shape[1] + 2))
        z[:, 0], z[:, 1:-1], z[:, -1] = 1, x, target[start:stop]
        return z.T @ z

    def sum_blocks(task_index: int) -> Doubles:
        total = multiply_block(*blocks[task_index])
        for block in blocks[task_index + _TASK_COUNT :: _TASK_COUNT]:
            total += multiply_block(*block)
        return total

    blocks = spans(len(target), _BLOCK_ROWS)
    with limit_threads():
        return np.sum(parallel_map(sum_blocks, range(min(_TASK_COUNT, len(blocks)))), axis=0)


def solve_ridge(gram: Doubles, penalties: Doubles | Floats) -> Doubles:
    """Return a column [intercept, coefficients] for each penalty on standardized coefficients.

    A constant column gets weight 0, and equal columns share their weight.
    """
    mean = gram[0, 1:] / gram[0, 0]
    second_moments = gram[1:, 1:] / gram[0, 0]
    covariance = second_moments - np.outer(mean, mean)
    variance = covariance.diagonal()[:-1]
    is_varying = variance > 1e-10 * second_moments.diagonal()[:-1] + 1e-60
    scale = np.where(is_varying, variance, np.inf) ** -0.5
    with limit_threads():
        eigenvalues, eigenvectors = np.linalg.eigh(covariance[:-1, :-1] * np.outer(scale, scale))
        projections = np.where(
            eigenvalues > 1e-10, eigenvectors.T @ (covariance[:-1, -1] * scale), 0
        )
        coefficients = eigenvectors @ (
            projections[:, None] / (np.maximum(eigenvalues, 1e-10)[:, None] + penalties)
        )
        coefficients *= scale[:, None]
        return np.vstack([mean[-1] - mean[:-1] @ coefficients, coefficients])


def compute_squared_errors(gram: Doubles, solutions: Doubles) -> Doubles:
    """Return each solution's sum of squared errors on the rows of `gram`."""
    augmented = np.vstack([solutions, np.full(solutions.shape[1], -1.0)])
    return np.maximum(np.einsum("ip,ij,jp->p", augmented, gram, augmented), 0)
