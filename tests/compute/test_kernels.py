from itertools import combinations_with_replacement

import numpy as np
import pytest
from scipy import stats

from cuvee.compute.kernel import kernel
from cuvee.compute.random import (
    create_random_state,
    sample_integer,
    sample_normal,
    sample_uniform,
    shuffle,
)
from cuvee.compute.search import lower_bound
from cuvee.compute.simd import LANES, add_scaled, allocate_padded, dot, pad_matrix
from cuvee.compute.solve import (
    add_outer_products,
    allocate_system_batch,
    back_substitute,
    factorize_cholesky,
    get_system_width,
    store_system,
)
from cuvee.compute.topk import clear_heap, push_heap, sort_heap

rng = np.random.default_rng(0)


@pytest.mark.parametrize("width", [1, 8, 20, 50])
def test_vector_arithmetic_equals_numpy(width):
    left, right = rng.normal(size=(2, 3, width))
    a, b = pad_matrix(left), pad_matrix(right)
    assert a.ctypes.data % 64 == 0
    assert dot(a, 1, b, 2) == pytest.approx(left[1] @ right[2], abs=1e-5)
    add_scaled(a, 0, 0.5, b, 1)
    np.testing.assert_allclose(a[0, :width], left[0] + 0.5 * right[1], atol=1e-6)


@pytest.mark.parametrize("size", [1, 7, 8, 15, 33])
def test_batched_cholesky_matches_numpy(size):
    problems = rng.normal(size=(LANES - 1, 60, size + 1))  # One lane stays empty.
    systems, solutions = allocate_system_batch(size), allocate_padded(size, LANES)
    for lane, rows in enumerate(problems):
        system = allocate_padded(get_system_width(size), size + 1)
        add_outer_products(system, pad_matrix(rows), len(rows))
        store_system(systems, lane, system, size)
    factorize_cholesky(systems, size)
    back_substitute(systems, size, solutions)
    expected = [np.linalg.lstsq(rows[:, :size], rows[:, size])[0] for rows in problems]
    np.testing.assert_allclose(solutions.T[:-1], expected, atol=1e-4)


@kernel
def _sample_distributions(task_index, count):
    state, out = create_random_state(7, task_index), np.empty((3, count))
    for n in range(count):
        out[0, n], out[1, n], out[2, n] = (
            sample_uniform(state),
            sample_normal(state),
            sample_integer(state, 6),
        )
    return out


def test_samples_match_their_distributions_and_streams_are_uncorrelated():
    uniform_samples, normal_samples, integer_samples = _sample_distributions(0, 50_000)
    assert stats.kstest(uniform_samples, "uniform").pvalue > 0.001
    assert stats.kstest(normal_samples, "norm").pvalue > 0.001
    assert stats.chisquare(np.bincount(integer_samples.astype(int))).pvalue > 0.001
    assert abs(np.corrcoef(uniform_samples, _sample_distributions(1, 50_000)[0])[0, 1]) < 0.02


def test_normal_samples_have_correct_tails():
    normal_samples, edges = (
        _sample_distributions(2, 2_000_000)[1],
        np.r_[-np.inf, np.linspace(-4.2, 4.2, 85), np.inf],
    )
    expected = len(normal_samples) * np.diff(stats.norm.cdf(edges))
    assert stats.chisquare(np.histogram(normal_samples, edges)[0], expected).pvalue > 0.001


def test_lower_bound_matches_searchsorted():
    sorted_values = np.sort(rng.integers(0, 12, 20))
    for low, high in combinations_with_replacement(range(21), 2):
        actual = [lower_bound(sorted_values, low, high, value) for value in range(-1, 14)]
        assert actual == (low + np.searchsorted(sorted_values[low:high], range(-1, 14))).tolist()


def test_shuffle_is_a_permutation():
    values = np.arange(50)
    shuffle(create_random_state(1, 0), values)
    assert sorted(values) == list(range(50)) != list(values)


@pytest.mark.parametrize("k", [1, 5, 40])
def test_heap_selects_top_k_and_breaks_ties_by_index(k):
    values = rng.integers(0, 6, 30).astype(np.float32)
    values[3], values[4] = -np.inf, np.nan
    scores, indices = np.empty(k, np.float32), np.empty(k, np.int32)
    clear_heap(scores, indices)
    for index in rng.permutation(30):
        push_heap(scores, indices, values[index], index)
    sort_heap(scores, indices)
    expected = [n for n in np.argsort(-values, kind="stable") if np.isfinite(values[n])]
    assert indices.tolist() == (expected + [-1] * k)[:k]
