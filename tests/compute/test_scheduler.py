import random
import threading
import time

import pytest

from cuvee.compute.jobs import run_side_by_side, use_dispatcher
from cuvee.compute.threads import limit_threads, parallel_map

TIMEOUT = 30


class ConcurrencyMeter:
    def __init__(self):
        self.lock, self.count, self.peak = threading.Lock(), 0, 0

    def run_task(self, _=None):
        with self.lock:
            self.count += 1
            self.peak = max(self.peak, self.count)
        time.sleep(0.001)
        with self.lock:
            self.count -= 1


@pytest.mark.parametrize("thread_count", [1, 2, 3, 8])
def test_nested_maps_keep_their_order_and_the_thread_limit(thread_count):
    meter = ConcurrencyMeter()

    def expand_tree(path, apply):
        meter.run_task()
        child_count = random.Random(path).randrange(5) if path else 5
        children = [f"{path}{index}" for index in range(child_count * (len(path) < 4))]
        subtrees = list(apply(lambda child: expand_tree(child, apply), children))
        meter.run_task()
        return path, subtrees

    expected = expand_tree("", map)
    with limit_threads(thread_count):
        assert expand_tree("", parallel_map) == expected
    assert meter.peak <= thread_count


@pytest.mark.parametrize("long_task", [0, 1])
def test_idle_threads_join_the_subtasks_of_the_last_task(long_task):
    barrier = threading.Barrier(4, timeout=TIMEOUT)

    def run_task(task):
        return sorted(parallel_map(lambda _: barrier.wait(), range(4 * (task == long_task))))

    with limit_threads(4):
        assert parallel_map(run_task, range(2))[long_task] == [0, 1, 2, 3]


def test_tasks_beyond_the_memory_budget_run_one_at_a_time_on_all_threads():
    meter, barrier = ConcurrencyMeter(), threading.Barrier(3, timeout=TIMEOUT)

    def run_task(_):
        meter.run_task()
        return sorted(parallel_map(lambda _: barrier.wait(), range(3)))

    with limit_threads(3):
        assert parallel_map(run_task, range(10), task_bytes=2**31) == [[0, 1, 2]] * 10
    assert meter.peak == 1


def test_memory_budget_counts_all_running_tasks_but_one(monkeypatch):
    monkeypatch.setattr("cuvee.compute.scheduler.get_available_memory", lambda: 400)
    meter, barrier = ConcurrencyMeter(), threading.Barrier(3, timeout=TIMEOUT)
    with limit_threads(8):
        parallel_map(lambda _: (barrier.wait(), meter.run_task()), range(30), task_bytes=100)
    assert meter.peak <= 3


def test_error_that_a_task_catches_cancels_no_other_task():
    def run_task(task):
        try:
            return sum(parallel_map(lambda value: 6 // value, range(task, 4)))
        except ZeroDivisionError:
            return None

    with limit_threads(3):
        assert parallel_map(run_task, [0, 1, 0, 2] * 20) == [None, 11, None, 5] * 20


def test_functions_run_side_by_side_except_on_a_cluster():
    barrier = threading.Barrier(2, timeout=TIMEOUT)
    with limit_threads(2):
        assert sorted(run_side_by_side(barrier.wait, barrier.wait, 1)) == [0, 1]
        with use_dispatcher(lambda *_: []):
            thread_ids = run_side_by_side(threading.get_ident, threading.get_ident, 1)
    assert thread_ids == (threading.get_ident(),) * 2
