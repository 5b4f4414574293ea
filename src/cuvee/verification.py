"""Verifying a loaded object against its declarations, so that no kernel can index out of bounds."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from types import NoneType
from typing import Annotated, Any, Literal, TypeAliasType, Union, get_args, get_origin

import numpy as np
import polars as pl

from cuvee.stored import Shape, Sizes, Stored, get_field_types

_INHERITED_SIZES = ("users", "items")


@dataclass
class _Size:
    """A size variable, which its first occurrence binds."""

    value: int | None = None

    def assert_equal(self, value: int, location: str) -> None:
        if self.value not in (None, value):
            raise ValueError(f"{location} has size {value}, expected {self.value}")
        self.value = value


type _Scope = defaultdict[str, _Size]


def verify_object(root: Stored) -> None:
    """Raise ValueError unless every field has its declared type, sizes and range."""
    verifier = _Verifier()
    verifier.verify_value(root, type(root), (), defaultdict(_Size), type(root).__name__)
    for check in verifier.deferred_checks:
        check()


class _Verifier:
    def __init__(self) -> None:
        self.deferred_checks: list[Callable[[], None]] = []
        """These need all sizes to be bound."""

    def verify_value(
        self, value: Any, hint: Any, markers: tuple, scope: _Scope, location: str
    ) -> None:
        origin, arguments = get_origin(hint), get_args(hint)
        if isinstance(hint, TypeAliasType):
            self.verify_value(value, hint.__value__, markers, scope, location)
        elif origin is Annotated:
            self.verify_value(value, arguments[0], markers + arguments[1:], scope, location)
        elif not _is_instance(value, hint):
            dtype = f" of {value.dtype}" if isinstance(value, np.ndarray) else ""
            raise ValueError(f"{location} has the wrong type, {type(value).__name__}{dtype}")
        elif origin is Union:
            member = next(member for member in arguments if _is_instance(value, member))
            self.verify_value(value, member, markers, scope, location)
        elif isinstance(value, Stored):
            self._verify_fields(value, markers, scope)
        elif isinstance(value, np.ndarray | pl.Series):
            for shape in (marker for marker in markers if isinstance(marker, Shape)):
                self._verify_array(value, shape, scope, location)
        elif origin is dict:
            for element in value.values():
                self.verify_value(element, arguments[1], markers, scope, location)
        elif origin is tuple:
            hints = arguments[:1] * len(value) if arguments[-1] is ... else arguments
            for element, element_hint in zip(value, hints, strict=True):
                self.verify_value(element, element_hint, markers, scope, location)

    def _verify_fields(self, stored: Stored, markers: tuple, outer_scope: _Scope) -> None:
        bindings = {name: name for name in _INHERITED_SIZES}
        for sizes in (marker for marker in markers if isinstance(marker, Sizes)):
            bindings |= sizes.outer_by_inner
        scope = defaultdict(_Size, {inner: outer_scope[outer] for inner, outer in bindings.items()})
        stored_class: Any = type(stored)
        for name, hint in get_field_types(stored_class).items():
            value, location = getattr(stored, name), f"{type(stored).__name__}.{name}"
            self.verify_value(value, hint, (), scope, location)
            if hint is int:
                scope[name].assert_equal(value, location)
        self.deferred_checks.append(stored.check_invariants)

    def _verify_array(self, array: Any, shape: Shape, scope: _Scope, location: str) -> None:
        if len(array.shape) != len(shape.sizes):
            raise ValueError(
                f"{location} has {len(array.shape)} dimensions, expected {len(shape.sizes)}"
            )
        for actual, declared in zip(array.shape, shape.sizes, strict=True):
            if isinstance(declared, int):
                _Size(declared).assert_equal(actual, location)
            else:
                name, _, increment = declared.partition("+")
                scope[name].assert_equal(actual - int(increment or 0), location)
        if shape.below or shape.splits:
            self.deferred_checks.append(lambda: _check_range(array, shape, scope, location))


def _check_range(array: np.ndarray, shape: Shape, scope: _Scope, location: str) -> None:
    size_name = shape.below or shape.splits or ""
    if (limit := scope[size_name].value) is None:
        raise ValueError(f"{location} indexes the size {size_name!r}, which no field defines")
    if shape.splits:
        if not len(array) or array[0] != 0 or array[-1] != limit or (array[1:] < array[:-1]).any():
            raise ValueError(f"{location} does not increase from 0 to {limit}")
    elif array.size:
        lowest = -int(shape.or_unknown)
        for index in (array.min(), array.max()):
            if not lowest <= index < limit:
                raise ValueError(
                    f"{location} has index {index}, outside the valid range [{lowest}, {limit})"
                )


def _is_instance(value: Any, hint: Any) -> bool:
    origin, arguments = get_origin(hint), get_args(hint)
    if isinstance(hint, TypeAliasType):
        return _is_instance(value, hint.__value__)
    if origin is Annotated:
        return _is_instance(value, arguments[0])
    if origin is Union:
        return any(_is_instance(value, member) for member in arguments)
    if origin is Literal:
        return value in arguments
    if isinstance(value, np.ndarray):
        return bool(arguments) and value.dtype.type is arguments[0]  # NDArray[scalar]
    if hint is float:
        return isinstance(value, int | float)
    expected_class = NoneType if hint is None else origin or hint
    return isinstance(expected_class, type) and isinstance(value, expected_class)
