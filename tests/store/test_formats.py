"""Files of every released format load, and give the results that they gave.

The files in `format_1` were written from synthetic data by commit 295f683. Never write them again.
"""

import json
from pathlib import Path

import pytest
from safetensors import safe_open

from cuvee import Recommender, store
from cuvee.ensemble.fold_training import StageResult
from cuvee.store.migrations.format_1_names import CLASSES
from cuvee.table_blend import TableBlend
from tests.store.fixture_queries import QUERIES

FORMAT_1 = Path(__file__).parent / "format_1"
EXPECTED_RESULTS = json.loads((FORMAT_1 / "results.json").read_text())
ROOT_CLASSES = {".cuvee": Recommender, ".blend": TableBlend, ".stage": StageResult}
MODEL_FILES = sorted(path for path in FORMAT_1.iterdir() if path.suffix in ROOT_CLASSES)


def read_header(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["cuvee"])


@pytest.mark.parametrize("name", EXPECTED_RESULTS)
def test_released_file_gives_released_results(name):
    results = QUERIES[Path(name).suffix](FORMAT_1 / name)
    assert results.keys() == EXPECTED_RESULTS[name].keys()
    for key, expected in EXPECTED_RESULTS[name].items():
        assert results[key] == pytest.approx(expected, abs=1e-4), key


def test_released_files_cover_every_class_of_format_1():
    headers = [read_header(path) for path in MODEL_FILES]
    assert {header["format"] for header in headers} == {1}
    assert {entry["class"] for header in headers for entry in header["objects"]} == CLASSES.keys()


@pytest.mark.parametrize("path", MODEL_FILES, ids=lambda path: path.name)
def test_released_file_is_unchanged_by_saving_in_the_current_format(path, tmp_path):
    root_class, new_path = ROOT_CLASSES[path.suffix], tmp_path / path.name
    original = store.load(path, root_class)
    store.save(original, new_path)
    assert read_header(new_path)["format"] == store.FORMAT
    reloaded = store.load(new_path, root_class)
    assert store.file.compute_fingerprint(reloaded) == store.file.compute_fingerprint(original)
    if query := QUERIES.get(path.suffix):
        assert query(new_path) == query(path)
