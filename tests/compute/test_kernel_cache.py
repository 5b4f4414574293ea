import os
import subprocess
import sys

import pytest

from cuvee.compute.compilation import cache as kernel_cache
from cuvee.compute.kernel import kernel

_COUNTING_MODULE = """
from cuvee.compute.kernel import kernel
@kernel
def a():
    return 1
@kernel
def b():
    return 1
def get_result():
    return a() + b(), len(a.stats.cache_hits) + len(b.stats.cache_hits)
"""


def _run_kernel_in_subprocess(directory, cache, **variables):
    environment = {
        **os.environ,
        "NUMBA_CACHE_DIR": str(cache),
        "PYTHONDONTWRITEBYTECODE": "1",
        **variables,
    }
    command = [sys.executable, "-c", "import caller; print(caller.get_result())"]
    return subprocess.check_output(command, cwd=directory, env=environment, text=True).strip()


def test_kernel_cache_is_invalidated_by_a_helper_and_may_be_unwritable(tmp_path):
    header = "from cuvee.compute.kernel import inline, kernel\n"
    caller = "from helper import get_number\n@kernel\ndef get_result():\n    return get_number()\n"
    (tmp_path / "caller.py").write_text(header + caller)
    for value, cache in zip("1234", ["cache"] * 2 + ["caller.py/unwritable"] * 2, strict=True):
        helper = f"@inline\ndef get_number():\n    return {value}\n"
        (tmp_path / "helper.py").write_text(header + helper)
        assert _run_kernel_in_subprocess(tmp_path, tmp_path / cache) == value


def test_kernel_cache_is_invalidated_by_an_imported_constant(tmp_path):
    caller = "from cuvee.compute.kernel import kernel\nfrom helper import NUMBER\n"
    (tmp_path / "caller.py").write_text(caller + "@kernel\ndef get_result():\n    return NUMBER\n")
    for value in "12":
        (tmp_path / "helper.py").write_text(f"NUMBER = {value}\n")
        assert _run_kernel_in_subprocess(tmp_path, tmp_path / "cache") == value


def test_truncated_cache_files_are_recompiled_and_rewritten(tmp_path):
    (tmp_path / "caller.py").write_text(_COUNTING_MODULE)
    cache = tmp_path / "cache"
    assert _run_kernel_in_subprocess(tmp_path, cache) == "(2, 0)"
    for name, size in ("a", 0), ("b", 500):
        (path,) = cache.glob(f"caller.{name}-*")
        os.truncate(path, size)
    assert _run_kernel_in_subprocess(tmp_path, cache) == "(2, 0)"
    assert _run_kernel_in_subprocess(tmp_path, cache) == "(2, 2)"


def test_portable_code_serves_another_cpu_and_installation_path(tmp_path):
    for name in "build", "runtime":
        (tmp_path / name).mkdir()
        (tmp_path / name / "caller.py").write_text(_COUNTING_MODULE)
    portable = {"NUMBA_CPU_NAME": kernel_cache.get_portable_cpu_name(), "NUMBA_CPU_FEATURES": ""}
    assert _run_kernel_in_subprocess(tmp_path / "build", tmp_path / "cache", **portable) == "(2, 0)"
    assert _run_kernel_in_subprocess(tmp_path / "runtime", tmp_path / "cache") == "(2, 2)"


@pytest.fixture
def user_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    monkeypatch.setattr(kernel_cache, "user_cache_path", lambda _: tmp_path / "user")
    monkeypatch.setattr(kernel_cache, "INSTALLATION_DIRECTORY", tmp_path / "installation")
    return tmp_path / "user"


def _create_adder(addend):
    return kernel(lambda value: value + addend)


def test_installation_directory_is_read_and_never_written(user_directory):
    assert _create_adder(1)(1) == 2
    user_directory.rename(kernel_cache.INSTALLATION_DIRECTORY)
    adder = _create_adder(1)
    assert (adder(1), adder(0.5)) == (2, 1.5)
    assert (len(adder.stats.cache_hits), len(adder.stats.cache_misses)) == (1, 1)
    for directory in user_directory, kernel_cache.INSTALLATION_DIRECTORY:
        assert len(list(directory.iterdir())) == 1


def test_closures_over_different_values_do_not_share_code(user_directory):
    assert [_create_adder(addend)(1) for addend in (1, 2, 1)] == [2, 3, 2]
    assert len(list(user_directory.iterdir())) == 2
