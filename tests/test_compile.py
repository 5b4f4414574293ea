import pytest

from cuvee import cli
from cuvee.cli import warm_up
from cuvee.compute.compilation import cache
from cuvee.compute.threads import limit_threads

_ONE_KERNEL_SCRIPT = """
import numpy, cuvee.compute.search as search
search.lower_bound(numpy.zeros(1, numpy.int8), 0, 1, 0)
"""


@pytest.mark.parametrize("name", ["continuous ratings", "large catalogue", "reading"])
def test_workload_raises_no_error(name):
    with limit_threads(1):
        warm_up.list_workloads()[name]()


def test_command_fills_the_installation_with_kernels_that_this_cpu_loads(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    monkeypatch.setattr(cache, "user_cache_path", lambda _: tmp_path / "user")
    monkeypatch.setattr(cache, "INSTALLATION_DIRECTORY", tmp_path / "installation")
    monkeypatch.setattr("cuvee.cli.compile._SCRIPT", _ONE_KERNEL_SCRIPT)
    assert cli.run(["compile"]) == 0
    assert len(list((tmp_path / "installation").iterdir())) == 1
    exec(_ONE_KERNEL_SCRIPT)
    assert not (tmp_path / "user").exists()


def test_command_reports_an_unwritable_directory(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert cli.run(["compile"]) == 2
    assert "NUMBA_CACHE_DIR" in capsys.readouterr().err
