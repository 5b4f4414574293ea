"""The example notebook runs, and pandas results need no optional dependency."""

import json
import tomllib
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]


def test_notebook_runs_and_shows_what_its_text_says():
    cells = json.loads((ROOT / "examples" / "quickstart.ipynb").read_text("utf-8"))["cells"]
    namespace = {}
    for cell in cells:
        if cell["cell_type"] == "code":
            exec(compile("".join(cell["source"]), cell["id"], "exec"), namespace)
    assert namespace["coverage"] == pytest.approx(0.8, abs=0.025)
    assert namespace["comparison"]["gain_lower"][1] > 0
    assert isinstance(namespace["embeddings"], pd.DataFrame)


def test_pyarrow_is_a_base_dependency_because_to_pandas_imports_it():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert any(requirement.startswith("pyarrow") for requirement in project["dependencies"])
