import os
import subprocess
import sys

import pytest

from cuvee.compute.compilation import workers

# It has no main guard. The outer context stands for another thread that is compiling.
_SCRIPT = """
import os, sys
import numpy as np
from cuvee.compute.compilation import workers
from cuvee.compute.search import lower_bound
print("started")
exec(sys.argv[1])
pool = workers.get_worker_pool(os.getpid())
with pool.delegate_if_busy("", ()):
    result = lower_bound(np.arange(5.0), 0, 5, 2.5)
print(result, "loaded" if lower_bound.stats.cache_hits else "compiled")
"""


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        ("", "loaded"),
        ("sys.executable = '/missing/python'", "compiled"),
        ("os.environ['PYTHONHASHSEED'] = 'bad'", "compiled"),  # The worker exits at its start.
    ],
)
def test_busy_compiler_delegates_and_survives_a_failed_worker(tmp_path, setup, expected):
    (tmp_path / "script.py").write_text(_SCRIPT)
    output = subprocess.check_output(
        [sys.executable, tmp_path / "script.py", setup],
        env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")},
        text=True,
    )
    assert output.split() == ["started", "3", expected]


def test_worker_exits_when_its_caller_ends():
    with workers._Worker().process as process:
        process.stdin.close()
        assert process.wait(timeout=120) == 0


def test_idle_worker_is_stopped(monkeypatch):
    monkeypatch.setattr(workers, "_IDLE_TIMEOUT_SECONDS", 0)
    with workers.WorkerPool()._borrow_worker() as worker:
        pass
    worker.idle_timer.join()
    assert worker.process.returncode is not None
