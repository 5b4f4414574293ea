import numpy as np
import pytest

from cuvee.compute.inverse import invert_positive_definite
from cuvee.compute.threads import limit_threads


def invert_lower_triangle(matrix, thread_count):
    result = np.tril(matrix).astype(np.float32)
    with limit_threads(thread_count):
        invert_positive_definite(result)
    return np.tril(result)


@pytest.mark.parametrize("size", [0, 1, 7, 256, 257, 700])
def test_inverse_matches_numpy_at_any_thread_count(size):
    rows = np.random.default_rng(size).random((300, size)) < 0.1
    gram = rows.T.astype(float) @ rows + 5 * np.eye(size)
    inverse = invert_lower_triangle(gram, 1)
    np.testing.assert_allclose(inverse, np.tril(np.linalg.inv(gram)), atol=2e-6)
    np.testing.assert_array_equal(invert_lower_triangle(gram, 3), inverse)


def test_indefinite_matrix_is_rejected():
    matrix = np.eye(400)
    matrix[399, 0] = 2
    with pytest.raises(np.linalg.LinAlgError):
        invert_lower_triangle(matrix, 2)
