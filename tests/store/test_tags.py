"""Tags and field keys, which make model files independent of Python names."""

from collections import Counter
from dataclasses import replace
from importlib import import_module
from pkgutil import walk_packages
from typing import Annotated

import numpy as np
import pytest

import cuvee
from cuvee import CuveeError, store
from cuvee.arrays import Floats
from cuvee.data.attributes import SideFeatures
from cuvee.stored import STORED_CLASSES, Shape, Stored, StoredAs, get_field_types


def iter_subclasses(base):
    for subclass in base.__subclasses__():
        yield subclass
        yield from iter_subclasses(subclass)


@pytest.fixture(scope="module")
def builtin_classes():
    """Every subclass of `Stored` in Cuvee."""
    for module in walk_packages(cuvee.__path__, "cuvee."):
        if module.name != "cuvee.__main__":
            import_module(module.name)
    return {value for value in iter_subclasses(Stored) if value.__module__.startswith("cuvee.")}


def test_every_concrete_class_has_a_unique_tag(builtin_classes):
    leaves = {
        value for value in builtin_classes if builtin_classes.isdisjoint(value.__subclasses__())
    }
    assert cuvee.Recommender in leaves
    assert [value for value in leaves if value.stored_tag is None] == []
    tag_counts = Counter(value.stored_tag for value in builtin_classes if value.stored_tag)
    assert [tag for tag, count in tag_counts.items() if count > 1] == []


def test_every_stored_array_declares_its_shape(builtin_classes):
    undeclared = [
        f"{stored_class.__name__}.{field}"
        for stored_class in builtin_classes
        for field, hint in get_field_types(stored_class).items()
        if "ndarray" in repr(hint).lower() and Shape.__name__ not in repr(hint)
    ]
    # A size variable cannot express a different width for each column.
    assert undeclared == ["SideFeatures.embedding_columns"]


@pytest.mark.parametrize("shape", [(2, 4), (3,)])
def test_embedding_column_is_verified_without_a_declared_shape(shape, tmp_path):
    embedding_columns = {"image": np.zeros(shape, np.float32)}
    attributes = replace(SideFeatures.create_empty(3), embedding_columns=embedding_columns)
    store.save(attributes, tmp_path / "attributes")
    with pytest.raises(CuveeError, match="'image' has the wrong shape"):
        store.load(tmp_path / "attributes", SideFeatures)


@pytest.fixture
def old_file(tmp_path):
    """A file written by an earlier version of a class."""

    class OldName(Stored, tag="renamed"):
        spread: float
        offset: Annotated[Floats, Shape("items")]

    store.save(OldName(1.5, np.ones(3, np.float32)), tmp_path / "old")
    yield tmp_path / "old"
    del STORED_CLASSES[OldName.stored_tag]


def test_renamed_class_and_fields_read_and_write_the_same_file(old_file, tmp_path):
    class NewName(Stored, tag="renamed"):
        std: Annotated[float, StoredAs("spread")]
        bias: Annotated[Floats, Shape("items"), StoredAs("offset")]

    loaded = store.load(old_file, NewName)
    assert (loaded.std, loaded.bias.tolist()) == (1.5, [1, 1, 1])
    store.save(loaded, tmp_path / "new")
    assert (tmp_path / "new").read_bytes() == old_file.read_bytes()


def test_added_field_gets_its_default(old_file):
    class Extended(Stored, tag="renamed"):
        spread: float
        offset: Annotated[Floats, Shape("items")]
        epochs: int = 7

    assert store.load(old_file, Extended).epochs == 7


def test_field_renamed_without_its_key_is_an_error(old_file):
    class Incompatible(Stored, tag="renamed"):
        offset: Annotated[Floats, Shape("items")]
        std: float = 0.0

    with pytest.raises(CuveeError, match=r"cannot be loaded.*'spread'"):
        store.load(old_file, Incompatible)
