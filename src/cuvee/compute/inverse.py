"""The inverse of a large positive definite matrix, on all threads."""

import numpy as np

from cuvee.arrays import Floats
from cuvee.compute.threads import over, spans

_BLOCK_SIZE = 256


def invert_positive_definite(matrix: Floats) -> None:
    """Replace the lower triangle of a symmetric `matrix` with that of its inverse.

    This is block Gauss-Jordan elimination (the sweep operator). It takes as many operations as
    LAPACK's `potrf` and `potri`, whose SciPy wrappers hold the GIL, but nearly all are in matrix
    products. The upper triangle is ignored, and is undefined afterwards.

    Raises:
        numpy.linalg.LinAlgError: `matrix` is not positive definite.
    """
    blocks = spans(len(matrix), _BLOCK_SIZE)[::-1]  # The longest rows first.
    panel = np.empty((len(matrix), min(len(matrix), _BLOCK_SIZE)), matrix.dtype)
    for pivot in (slice(*block) for block in blocks[::-1]):
        # With the pivot block L L' and its columns C, the sweep subtracts (C L'^-1) (C L'^-1)'.
        factor = np.linalg.cholesky(matrix[pivot, pivot].astype(np.float64))
        inverse_factor = np.linalg.inv(factor).astype(matrix.dtype)
        columns = panel[:, : len(factor)]
        over(blocks, _whiten_columns, matrix, pivot, inverse_factor, columns)
        over(blocks, _sweep_rows, matrix, pivot, inverse_factor, columns)
    over(blocks, lambda start, stop: np.negative(rows := matrix[start:stop, :stop], out=rows))


def _whiten_columns(
    start: int, stop: int, matrix: Floats, pivot: slice, inverse_factor: Floats, out: Floats
) -> None:
    if start == pivot.start:
        out[start:stop] = 0
    else:
        out[start:stop] = _get_block(matrix, slice(start, stop), pivot) @ inverse_factor.T


def _sweep_rows(
    start: int, stop: int, matrix: Floats, pivot: slice, inverse_factor: Floats, columns: Floats
) -> None:
    if start == pivot.start:
        matrix[pivot, :start] = inverse_factor.T @ columns[:start].T
        matrix[pivot, pivot] = -inverse_factor.T @ inverse_factor
        return
    matrix[start:stop, :stop] -= columns[start:stop] @ columns[:stop].T
    if start > pivot.start:
        matrix[start:stop, pivot] = columns[start:stop] @ inverse_factor


def _get_block(lower: Floats, rows: slice, columns: slice) -> Floats:
    return lower[rows, columns] if rows.start > columns.start else lower[columns, rows].T
