"""A missing OpenMP library is reported before any training."""

import sys

import pytest

from cuvee import CuveeError
from cuvee.blend import Bagged, Ridge, Stack, Trees
from cuvee.blend.openmp import require_openmp

MESSAGE = r"libgomp\.so\.1: cannot open.*OpenMP.*apt-get install libgomp1"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="expects the message for Linux")


@pytest.fixture(autouse=True)
def missing_openmp(tmp_path, monkeypatch):
    """Make `import lightgbm` fail as it does without OpenMP."""
    source = "raise OSError('libgomp.so.1: cannot open shared object file')"
    (tmp_path / "lightgbm.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "lightgbm", raising=False)


@pytest.mark.parametrize(
    ("blender", "reranker_tree_count"),
    [(Trees(), 0), (Stack(), 0), (Stack([Ridge(), Bagged(Trees())]), 0), (Ridge(), 60)],
)
def test_trees_require_openmp(blender, reranker_tree_count):
    with pytest.raises(CuveeError, match=MESSAGE):
        require_openmp(blender, reranker_tree_count)


def test_other_blenders_do_not_import_lightgbm():
    require_openmp(Stack([Ridge(), Bagged(Ridge())]))
    assert "lightgbm" not in sys.modules
