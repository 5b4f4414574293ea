"""Saving and loading, and the rejection of damaged files."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cuvee
from cuvee import CuveeError, store
from cuvee.store import file as store_file
from cuvee.store.codec import encode_document
from cuvee.stored import Stored
from tests.synthetic import make_ratings

PAIRS = [(1, 2), (3, 4), (5, "new")]


@pytest.fixture(scope="module")
def model():
    return cuvee.fit(make_ratings(users=60, items=30), "fast")


@pytest.fixture(scope="module")
def model_path(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "model.cuvee"
    model.save(path)
    return path


def write_edited_copy(model, target, edit):
    """Write `model` with `edit(document)` applied, and a matching checksum."""
    edit(document := encode_document(model))
    store_file.write_document(document, target)
    return target


def test_new_process_gives_identical_predictions(model, model_path):
    program = f"import cuvee; print(cuvee.load({str(model_path)!r}).predict({PAIRS}).tolist())"
    output = subprocess.check_output([sys.executable, "-c", program])
    assert json.loads(output) == model.predict(PAIRS).tolist()


def test_load_and_save_round_trip_is_byte_identical(model_path, tmp_path):
    cuvee.load(model_path).save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == model_path.read_bytes()


def test_shared_arrays_are_written_once_and_strided_arrays_round_trip(tmp_path):
    data = make_ratings()
    assert len(encode_document(data)[1]) == len(encode_document(replace(data, hidden=data.rows))[1])
    store.save(data.replace_values(data.value[::-1]), tmp_path / "data")
    np.testing.assert_array_equal(store.load(tmp_path / "data", Stored).value, data.value[::-1])


@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_damaged_file_is_rejected_with_its_name(model_path, relative_position, truncate):
    content = bytearray(model_path.read_bytes())
    position = int(relative_position * len(content))
    content[position] ^= 1
    damaged = model_path.with_name("damaged.cuvee")
    damaged.write_bytes(content[:position] if truncate else content)
    try:
        loaded = store.load(damaged, Stored)
    except CuveeError as error:
        assert "damaged.cuvee" in str(error)
    else:  # A change in a number's seventeenth digit can parse to the same float.
        assert not truncate
        assert store.file.compute_fingerprint(loaded) == store.file.compute_fingerprint(
            store.load(model_path, Stored)
        )


def test_equal_large_arrays_are_written_once():
    data = make_ratings(users=1500)
    copy = replace(data.rows, indices=data.rows.indices.copy())
    changed = replace(data.rows, indices=data.rows.indices.copy())
    changed.indices[1] += 1
    array_counts = [len(encode_document(replace(data, hidden=rows))[1]) for rows in (copy, changed)]
    assert array_counts[0] + 1 == array_counts[1]


def test_newer_format_is_rejected(model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(store_file, "FORMAT", 99)
        model.save(tmp_path / "newer")
    with pytest.raises(CuveeError, match=r"format 99.*upgrade"):
        cuvee.load(tmp_path / "newer")


def test_unknown_tag_is_rejected(model, tmp_path):
    def replace_tag(document):
        document.objects[0]["class"] = "os.system"

    with pytest.raises(CuveeError, match="no installed package defines"):
        cuvee.load(write_edited_copy(model, tmp_path / "unknown", replace_tag))


@pytest.mark.parametrize("damage", ["shorten", "retype", "exceed range"])
def test_invalid_array_is_rejected_despite_a_valid_checksum(damage, model, tmp_path):
    pattern = next(entry for entry in encode_document(model)[0] if entry["class"] == "csr_pattern")
    for field in ("offsets", "indices"):

        def damage_array(document, name=pattern["fields"][field]["array"]):
            old = document.arrays[name]
            damaged = {"shorten": old[:-1], "retype": old.astype("f4")}.get(damage, old + 1000)
            document.arrays[name] = damaged

        with pytest.raises(CuveeError, match=r"CSRPattern|Ratings"):
            cuvee.load(write_edited_copy(model, tmp_path / "wrong", damage_array))
