"""Imports are declared in pyproject.toml, and `--help` loads no numerical library."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
LOCAL_PACKAGES = {"benchmarks", "cuvee", "tests", "tools"}


def normalize_name(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def list_requirements(excluded_extras=()):
    extras = PROJECT["optional-dependencies"]
    groups = [extras[name] for name in extras if name not in excluded_extras]
    return [requirement for group in [PROJECT["dependencies"], *groups] for requirement in group]


def iter_imported_packages(directory):
    for path in directory.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


@pytest.mark.parametrize(
    ("directory", "excluded_extras"),
    [("src", ["docs", "lint", "test"]), ("tests", ["docs", "lint"])],
)
def test_every_third_party_import_is_declared(directory, excluded_extras):
    declared = set(map(normalize_name, list_requirements(excluded_extras)))
    distributions = packages_distributions()
    imported = set(iter_imported_packages(ROOT / directory))
    assert "numpy" in imported
    undeclared = {
        package
        for package in imported - sys.stdlib_module_names - LOCAL_PACKAGES
        if declared.isdisjoint(map(normalize_name, distributions.get(package, [package])))
    }
    assert undeclared == set()


def test_every_requirement_has_a_lower_bound():
    unbounded = [requirement for requirement in list_requirements() if ">=" not in requirement]
    assert set(map(normalize_name, unbounded)) <= {"cuvee"}


def test_help_imports_no_numerical_library():
    program = "import sys, cuvee.cli; cuvee.cli.run(['--help']); print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "cuvee.cli.fit" in imported
    assert imported & {"numba", "numpy", "polars", "scipy"} == set()
