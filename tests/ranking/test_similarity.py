import numpy as np
import pytest

from cuvee.ranking.similarity import compute_factor_similarity


def test_similarity_follows_its_formula():
    factors = np.random.default_rng(0).normal(size=(30, 8)).astype(np.float32)
    norms = np.linalg.norm(factors, axis=1)
    distance = ((factors - factors[4]) ** 2).sum(1) / (norms * norms[4])
    np.testing.assert_allclose(compute_factor_similarity(factors, 4), 1 / (1 + distance), rtol=1e-5)


def test_a_zero_vector_has_similarity_zero():
    factors = np.array([[2, 0], [1, 0], [0, 0], [-1, 0]], np.float32)
    assert compute_factor_similarity(factors, 1) == pytest.approx([2 / 3, 1, 0, 1 / 5])
    assert not compute_factor_similarity(factors, 2).any()
