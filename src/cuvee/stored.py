"""Field declarations, from which one codec saves, loads and verifies every fitted object.

A `Stored` subclass is a frozen dataclass. Its fields are numbers, strings, None, configs, arrays,
Polars series, other `Stored` objects, and tuples or string-keyed dicts of those. Kernels do not
check bounds, so each array declares its sizes, and loading a model file verifies them.
"""

from dataclasses import dataclass, fields
from functools import cache
from typing import Any, ClassVar, Self, dataclass_transform, get_args, get_type_hints

STORED_CLASSES: dict[str, type[Stored]] = {}
"""The classes that a model file may hold, by tag."""


class Shape:
    """An array's sizes: `Annotated[Ints, Shape("items", "k", below="items")]`.

    A name is a size variable, scoped to one object; nested objects inherit "users" and "items".
    "users+1" adds a constant. An integer field binds the variable with its name.

    Args:
        sizes: A name or a constant for each dimension.
        below: The values are indices from 0 up to this size.
        or_unknown: The index -1 is valid too.
        splits: The values are offsets that increase from 0 to this size.
    """

    def __init__(
        self,
        *sizes: str | int,
        below: str | None = None,
        or_unknown: bool = False,
        splits: str | None = None,
    ) -> None:
        self.sizes, self.below, self.or_unknown, self.splits = sizes, below, or_unknown, splits


class Sizes:
    """Binds an inner object's sizes to the outer's: `Annotated[IdMap, Sizes(count="users")]`."""

    def __init__(self, **outer_by_inner: str) -> None:
        self.outer_by_inner = outer_by_inner


@dataclass(frozen=True)
class Precision:
    """The significant bits that an array of weights needs: `Annotated[Floats, Precision(8)]`.

    Training and updating round a large array to them, and the model file then compresses it well.
    The relative error of an element is at most 2 ** -bits.
    """

    bits: int


@dataclass(frozen=True)
class StoredAs:
    """A field's key in model files, if it is not its name: `Annotated[float, StoredAs("old")]`."""

    key: str


@dataclass_transform(frozen_default=True, eq_default=False)
class Stored:
    """An object that a model file can hold: `class FittedX(Stored, tag="fitted_x")`.

    Files identify a class by its tag, so that the class can be renamed or moved. A plug-in's tag is
    prefixed with its package and defaults to the class name. Cuvee's base classes have no tag.
    """

    stored_tag: ClassVar[str | None] = None

    def __init_subclass__(cls, tag: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        dataclass(frozen=True, eq=False, repr=False)(cls)
        package = cls.__module__.partition(".")[0]
        cls.stored_tag = tag if package == "cuvee" else f"{package}.{tag or cls.__name__}"
        if cls.stored_tag is not None:
            STORED_CLASSES[cls.stored_tag] = cls

    def check_invariants(self) -> None:
        """Raise ValueError if a condition that `Shape` cannot state fails. Runs after loading."""

    def quantize_weights(self) -> Self:
        """Return this object after any rounding that `Precision` cannot state. It is idempotent."""
        return self


@cache
def get_field_types(stored_class: Any) -> dict[str, Any]:
    """Return the annotation of each field of a `Stored` class, by field name."""
    hints = get_type_hints(stored_class, include_extras=True)
    return {field.name: hints[field.name] for field in fields(stored_class)}


@cache
def get_field_keys(stored_class: Any) -> dict[str, str]:
    """Return the key in model files of each field of a `Stored` class, by field name."""
    markers = get_field_markers(stored_class, StoredAs)
    return {
        name: markers[name].key if name in markers else name
        for name in get_field_types(stored_class)
    }


def get_field_markers[Marker](stored_class: Any, marker_class: type[Marker]) -> dict[str, Marker]:
    """Return the `marker_class` of each field that is annotated with one, by field name."""
    return {
        name: marker
        for name, hint in get_field_types(stored_class).items()
        for member in (hint, *get_args(hint))  # The members of a union such as `X | None`.
        for marker in getattr(member, "__metadata__", ())
        if isinstance(marker, marker_class)
    }
