"""The check that LightGBM can load the system's OpenMP library, which pip does not install."""

import sys
from importlib import import_module

from cuvee.blend.base import Blender
from cuvee.blend.trees import Trees
from cuvee.errors import CuveeError

_INSTALL_COMMANDS = {
    "darwin": "`brew install libomp`",
    "win32": "the Microsoft Visual C++ Redistributable",
}
_LINUX_INSTALL_COMMAND = "`apt-get install libgomp1` or `dnf install libgomp`"


def require_openmp(blender: Blender | None = None, reranker_tree_count: int = 0) -> None:
    """Import LightGBM if the fit will train trees, which it does only after all base models.

    Args:
        blender: The blender that will be trained, if any.
        reranker_tree_count: The number of trees in the reranker that will be trained.

    Raises:
        CuveeError: LightGBM is required, and a shared library of it cannot be loaded.
    """
    if not reranker_tree_count and not _contains_trees(blender):
        return
    try:
        import_module("lightgbm")
    except OSError as error:
        command = _INSTALL_COMMANDS.get(sys.platform, _LINUX_INSTALL_COMMAND)
        raise CuveeError(
            f"this fit trains boosted trees, and LightGBM cannot be loaded ({error}). "
            f"It requires the OpenMP library; install that with {command}"
        ) from None


def _contains_trees(value: object) -> bool:
    if isinstance(value, Blender):
        return isinstance(value, Trees) or _contains_trees(tuple(dict(value).values()))
    return isinstance(value, tuple) and any(map(_contains_trees, value))
