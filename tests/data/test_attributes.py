"""The attribute table that `SideFeatures` keeps by column name."""

import numpy as np
import polars as pl
import pytest

import cuvee
from cuvee.models import Popularity

EVENTS = pl.DataFrame({"user": [1, 1, 2, 2], "item": [1, 2, 2, 3]})
ITEMS = {
    "item": [1, 2, 3],
    "title": ["Mug, blue", "Mug, red", "300"],
    "tags": ["Tea | Gift", "Tea", None],
    "price": ["2.50", "n/a", "10"],
    "in_stock": [True, False, None],
    "category_id": [2**60 + 1, 2**60 + 2, 5],
    "vector": [[1.0, 0.0], None, [0.5, 0.5]],
}
EXPECTED = {
    "title": ITEMS["title"],
    "tags": [["Tea", "Gift"], ["Tea"], None],
    "price": [2.5, None, 10.0],
    "in_stock": [1.0, 0.0, None],
    "category_id": [str(value) for value in ITEMS["category_id"]],
    "vector": ITEMS["vector"],
}


def read_attributes(columns):
    return cuvee.read(EVENTS, items=pl.DataFrame(columns)).item_attributes


def get_columns(attributes):
    return attributes.to_frame().to_dict(as_series=False)


def test_columns_keep_names_and_values_through_a_model_file(tmp_path):
    Popularity().fit(cuvee.read(EVENTS, items=pl.DataFrame(ITEMS))).save(tmp_path / "model.cuvee")
    assert get_columns(cuvee.load(tmp_path / "model.cuvee").ratings.item_attributes) == EXPECTED


def test_mostly_numeric_text_loses_no_value():
    sizes = [*map(str, range(30, 39)), "XL"]
    assert get_columns(read_attributes({"item": range(1, 11), "size": sizes})) == {"size": sizes}


def test_select_rows_gives_missing_values_for_unknown_indices():
    selected = read_attributes(ITEMS).select_rows(np.array([-1, 0], np.int32))
    assert get_columns(selected) == {name: [None, column[0]] for name, column in EXPECTED.items()}


def test_merge_overrides_only_the_given_values():
    changes = {"item": [3], "tags": ["Coffee"], "price": [9], "category_id": [6], "brand": ["Acme"]}
    assert get_columns(read_attributes(ITEMS).merge_columns(read_attributes(changes))) == {
        **EXPECTED,
        "tags": [["Tea", "Gift"], ["Tea"], ["Coffee"]],
        "price": [2.5, None, 9.0],
        "category_id": [*EXPECTED["category_id"][:2], "6"],
        "brand": [None, None, "Acme"],
    }


def test_merge_rejects_an_embedding_of_another_dimension():
    with pytest.raises(cuvee.CuveeError, match="attribute 'vector' has type"):
        read_attributes(ITEMS).merge_columns(read_attributes({"item": [1], "vector": [[1.0] * 3]}))
