import pickle
import sys
from typing import NamedTuple

import numba
import numpy as np
import pytest

from cuvee.compute.kernel import inline, kernel
from cuvee.compute.search import lower_bound


class Arrays(NamedTuple):
    matrix: np.ndarray
    indices: np.ndarray


@inline
def _get_row(matrix, index):
    return matrix[index]


def sum_views(arrays):
    total = 0.0
    for position, index in enumerate(arrays.indices):
        total += arrays.matrix[index][1:][position] + lower_bound(arrays.indices, 0, 2, 1)
    return total


def sum_returned_view(arrays):
    return _get_row(arrays.matrix, 1)[2]


def sum_indexed_copy(arrays):
    return arrays.matrix[1][arrays.indices][0]


def sum_temporary(arrays):
    return (arrays.matrix * 2)[1, 1]


def assign_overlapping_slice(arrays):
    row = arrays.matrix[0]
    row[1:] = row[:-1]
    return row[2]


def return_view(arrays):
    return arrays.matrix[1]


@pytest.mark.parametrize(
    "function",
    [
        sum_views,
        sum_returned_view,
        sum_indexed_copy,
        sum_temporary,
        assign_overlapping_slice,
        return_view,
    ],
)
def test_kernel_matches_python_and_balances_references(function):
    def create_arrays():
        return Arrays(np.arange(12.0).reshape(3, 4).copy(), np.array([0, 2]))

    compiled, arrays = kernel(function), create_arrays()
    compiled(create_arrays())
    reference_counts = [sys.getrefcount(each) for each in arrays]
    np.testing.assert_array_equal(compiled(arrays), function(create_arrays()))
    assert [sys.getrefcount(each) for each in arrays] == reference_counts


def test_borrowing_kernel_counts_no_references(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    arrays = Arrays(np.zeros((3, 4)), np.array([0, 2]))
    for function, is_counted in (sum_views, False), (return_view, True):
        compiled = kernel(function)
        compiled(arrays)
        assert ("NRT_decref" in compiled.inspect_llvm(compiled.signatures[0])) == is_counted


@kernel
def compute_factorial(number):
    if number < 0:
        raise ValueError("number is negative")
    return 1 if number == 0 else number * compute_factorial(number - 1)


def test_kernel_may_recurse_raise_and_be_called_by_plain_numba():
    caller = numba.njit(lambda number: compute_factorial(number) + 1)
    assert (compute_factorial(5), caller(4)) == (120, 25)
    with pytest.raises(ValueError, match="negative"):
        caller(-1)


def test_kernel_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(lower_bound)) is lower_bound
