"""Plug-in models, registered by entry point, in recipe files and model files."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from types import ModuleType

import numpy as np
import pytest

import cuvee
from cuvee import CuveeError, Recipe, store
from cuvee.blend import Ridge, Stack
from cuvee.models import SVD, ImplicitALS, Model
from cuvee.recipes.toml import from_toml
from cuvee.recommender.fit import resolve_recipe
from cuvee.retrieval.scores import DenseScores
from cuvee.stored import Stored
from tests import shop
from tests.synthetic import make_ratings
from tools.manual import ROOT, extract_code_blocks

SEQUENCE_EXAMPLE, _, RATING_EXAMPLE, _ = extract_code_blocks(ROOT / "docs/extending.md", "python")


def test_documented_example_works_as_a_plugin(tmp_path):
    example = RATING_EXAMPLE
    dist_info = tmp_path / "site" / "mine-1.dist-info"
    dist_info.mkdir(parents=True)
    (dist_info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    entry_points = "[cuvee.models]\nAbsent = absent:Absent\nUserMean = mine:UserMean\n"
    (dist_info / "entry_points.txt").write_text(entry_points)
    (dist_info.parent / "mine.py").write_text(example)
    (tmp_path / "r.csv").write_text("user,item,rating\na,x,5\na,y,5\nb,x,1\nb,y,1\n")
    recipe = (
        "lists = {type = 'Lists', by = 'rating'}\n[members.m]\ntype = 'UserMean'\nshrinkage = 2"
    )
    (tmp_path / "r.toml").write_text(recipe)

    def run_cli(line, site_directory):
        command = [sys.executable, "-m", "cuvee", *line.split()]
        python_path = os.pathsep.join([site_directory, os.environ.get("PYTHONPATH", "")])
        environment = {**os.environ, "PYTHONPATH": python_path}
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    assert run_cli("fit r.csv --recipe r.toml --out m", "site").returncode == 0
    assert run_cli("predict m r.csv", "site").stdout.splitlines()[1::2] == [
        "a,x,5,4.0",
        "b,x,1,2.0",
    ]
    assert re.fullmatch(".*'UserMean'.* plug-in defines\n", run_cli("predict m r.csv", "").stderr)
    (dist_info.parent / "mine.py").write_text(example + "\nimport absent\n")
    broken = run_cli("predict m r.csv", "site")
    assert broken.returncode == 2
    assert re.fullmatch(".*mine:UserMean cannot be imported.*'absent'\n", broken.stderr)


@pytest.fixture
def markov(monkeypatch):
    """The manual's sequence model, as a module."""
    monkeypatch.setitem(sys.modules, "markov", module := ModuleType("markov"))
    exec(SEQUENCE_EXAMPLE, vars(module))
    return module


def make_cycles():
    """Each user walks five steps along a cycle of 12 items."""
    rows = [(user, (user + step) % 12, step) for user in range(60) for step in range(5)]
    return dict(zip(("user", "item", "position"), zip(*rows, strict=True), strict=True))


def test_documented_sequence_model_predicts_the_next_item(markov, tmp_path):
    table = cuvee.cross_validate(make_cycles(), ["Popularity", "MarkovSVD"], k=1)
    assert table["ndcg"].to_list() == pytest.approx([5 / 12, 1])  # Ties go to the lowest item.
    markov.MarkovSVD().fit(make_cycles()).save(tmp_path / "m.cuvee")
    model = cuvee.load(tmp_path / "m.cuvee")
    assert model.recommend(history=[8, 3], k=1)["item"].item() == 4
    updated = model.update({"user": [99], "item": [6]})
    assert updated.recommend(99, k=1)["item"].item() == 7


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda matrix: matrix, "returned ndarray"),
        (lambda matrix: DenseScores(matrix.T), r"shape \(12, 2\)"),
        (lambda matrix: DenseScores(matrix * np.nan), "not finite"),
    ],
)
def test_invalid_scores_of_a_plugin_are_rejected(markov, monkeypatch, corrupt, message):
    monkeypatch.setattr(markov, "DenseScores", corrupt)
    with pytest.raises(CuveeError, match=message):
        markov.MarkovSVD().fit(make_cycles())


def test_a_plugin_that_could_not_be_loaded_is_not_saved(markov, tmp_path):
    class Float64SVD(markov.MarkovSVD):
        def train(self, data, run):
            fitted = super().train(data, run)
            return replace(fitted, source_factors=fitted.source_factors.astype(np.float64))

    model = Float64SVD().fit(make_cycles())
    with pytest.raises(CuveeError, match=r"cannot write .*source_factors .* of float64"):
        model.save(tmp_path / "m.cuvee")
    assert not any(tmp_path.iterdir())


def test_plugin_cannot_reuse_the_name_of_a_builtin_model():
    with pytest.raises(CuveeError, match="named SVD"):
        type("SVD", (Model,), {"__module__": __name__})
    assert Model.from_dict({"type": "SVD"}) == SVD()


def test_plugin_stored_class_may_reuse_a_builtin_class_name(tmp_path):
    class Factors(Stored):
        rank: int

    store.save(Factors(3), tmp_path / "plugin")
    SVD(epochs=1).fit(make_ratings()).save(tmp_path / "builtin")
    assert store.load(tmp_path / "plugin", Factors).rank == 3
    assert len(cuvee.load(tmp_path / "builtin").recommend([0])) == 10


def test_recipe_extends_a_preset():
    data, extra_model = make_ratings(), SVD(factors=3)
    preset = resolve_recipe("default", data)
    expected = preset.replace(members=preset.members | {"SVD 2": extra_model})
    toml_recipe = from_toml("extends = 'default'\n[members.SVD]\ntype = 'SVD'\nfactors = 3")
    for recipe in (Recipe([extra_model], extends="default"), toml_recipe):
        assert resolve_recipe(recipe, data) == expected
    assert expected.blend == Stack()
    assert resolve_recipe(Recipe(extends="default", blend=Ridge()), data).blend == Ridge()
    with pytest.raises(CuveeError, match="did you mean 'default'"):
        cuvee.fit(data, Recipe([extra_model], extends="defualt"))


def test_implicit_model_extends_a_preset_for_events():
    events = cuvee.read(shop.make_purchases(), kind="events")
    extended = cuvee.fit(events, Recipe({"extra": ImplicitALS(factors=4)}, extends="fast")).recipe
    preset = cuvee.fit(events, "fast").recipe
    assert list(extended.members) == [*preset.members, "extra"]
    assert (extended.lists, extended.extends) == (preset.lists, None)
