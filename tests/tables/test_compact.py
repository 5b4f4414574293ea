"""The compact ratings file."""

import sys
import zipfile
from dataclasses import fields

import numpy as np
import polars as pl
import pytest

from cuvee.errors import CuveeError
from cuvee.stored import Stored
from cuvee.tables import read, save_compact


def convert_to_plain(value):
    """Return all stored fields as dicts, lists and arrays, which NumPy can compare."""
    if isinstance(value, Stored):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, dict):
        return {key: convert_to_plain(entry) for key, entry in value.items()}
    if isinstance(value, np.ndarray | pl.Series):
        return str(value.dtype), value.to_list() if isinstance(value, pl.Series) else value
    return value


@pytest.mark.parametrize("value_column", ["rating", "count"])
@pytest.mark.parametrize("level_count", [5, 1000])
def test_round_trip_keeps_every_field(tmp_path, value_column, level_count):
    rng = np.random.default_rng(0)
    table = {
        "user": [f"0{n}" if n else None for n in rng.integers(0, 30, 900)],
        "item": rng.integers(-30, 30, 900),
        value_column: rng.integers(1, level_count + 1, 900) / 4,
        "time": rng.integers(10**9, 2 * 10**9, 900),
        "position": rng.integers(0, 9, 900),
        "order_id": rng.integers(0, 99, 900),
        "event": rng.choice(["view", "buy"], 900),
    }
    items = {
        "item": [0, 1, 999],
        "title": ["A (1999)", "B", None],
        "tags": ["x|y", "y", "x"],
        "price": [1.5, None, 3.0],
        "embedding": [[0.5, 1.0], [1.0, 0.25], [0.0, 2.0]],
    }
    saved = read(table, items=items, hidden=[("01", 999)], not_rated=99)
    assert saved.guests and saved.events and saved.item_attributes.numeric_columns
    save_compact(saved, tmp_path / "all.ratings")
    np.testing.assert_equal(
        convert_to_plain(read(tmp_path / "all.ratings")), convert_to_plain(saved)
    )


@pytest.fixture
def compact_path(tmp_path):
    save_compact(read({"user": [1, 1], "item": [1, 2], "position": [1, 2]}), tmp_path / "a.ratings")
    return tmp_path / "a.ratings"


@pytest.mark.parametrize(
    ("member", "content", "message"),
    [
        ("rows.gaps/0", b"\0\x09", "damaged"),
        ("rows.counts/0", b"\x09", "damaged"),
        ("steps/0", b"\0\x09", "damaged"),
        ("steps/0", b"\0", "damaged"),
        ("events.item/0", b"\0\x09", "damaged"),
        ("tree", b"7", "damaged"),
        ("cuvee-ratings.json", b'{"format": 99}', "newer version"),
    ],
)
def test_inconsistent_members_are_rejected(compact_path, tmp_path, member, content, message):
    with zipfile.ZipFile(compact_path) as original, zipfile.ZipFile(tmp_path / "b", "w") as altered:
        assert member in original.namelist()
        for name in original.namelist():
            altered.writestr(name, content if name == member else original.read(name))
    with pytest.raises(CuveeError, match=message):
        read(tmp_path / "b")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX file modes")
def test_only_the_owner_can_read_it(compact_path):
    assert compact_path.stat().st_mode & 0o777 == 0o600


def test_options_that_cannot_apply_are_rejected(compact_path):
    with pytest.raises(CuveeError, match="--event-weights does not apply"):
        read(compact_path, event_weights="view=1")
