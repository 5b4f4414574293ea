import multiprocessing
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

from cuvee import CuveeError
from cuvee.compute.memory import require_memory
from cuvee.compute.threads import get_thread_count, limit_threads, parallel_map, split_rows_by_nnz


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_thread_limit_is_shared_and_blas_limit_is_restored():
    def describe_thread(_):
        time.sleep(0.002)
        return threading.get_ident(), get_thread_count()

    with threadpool_limits(3, "blas"):
        with limit_threads(2):
            assert get_blas_thread_counts() == {1}
            thread_ids, nested_limits = zip(*parallel_map(describe_thread, range(20)), strict=True)
        assert get_blas_thread_counts() == {3}
    assert len(set(thread_ids)) == 2
    assert set(nested_limits) == {2}


@pytest.mark.parametrize("error_type", [KeyError, KeyboardInterrupt])
def test_exception_cancels_sibling_and_nested_tasks(error_type):
    started = []

    def run_task(task):
        if task == 1:
            raise error_type
        parallel_map(lambda inner: (started.append(inner), time.sleep(0.005)), range(400))

    with limit_threads(2), pytest.raises(error_type):
        parallel_map(run_task, range(4))
    assert len(started) < 400


def _compute_squares(count):
    with limit_threads(2):
        return parallel_map(lambda n: n * n, range(count))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_work_in_a_forked_child():
    assert _compute_squares(3) == [0, 1, 4]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(_compute_squares, [3]).get(30) == [0, 1, 4]


@given(st.lists(st.integers(0, 50)), st.integers(1, 100))
def test_split_rows_by_nnz_covers_every_row_once(counts, size):
    ranges = split_rows_by_nnz(np.cumsum([0, *counts]), size)
    assert [row for start, stop in ranges for row in range(start, stop)] == list(range(len(counts)))


def test_invalid_thread_and_memory_requests_report_their_values():
    with pytest.raises(CuveeError, match="not 0"), limit_threads(0):
        pass
    with pytest.raises(CuveeError, match=r"The model needs about 1,048,576\.0 GiB"):
        require_memory(2**50, "The model")
