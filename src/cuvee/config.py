"""Immutable, validated configuration objects, and their conversion to and from dicts."""

import sys
from collections.abc import Mapping
from difflib import get_close_matches
from importlib.metadata import entry_points
from inspect import isabstract
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from cuvee.errors import CuveeError

_CONFIG_CLASSES: dict[str, type[Config]] = {}


class Config(BaseModel):
    """The single definition of a component's arguments, TOML keys and reference docs.

    The constructor raises `CuveeError` for an unknown setting or an invalid value.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
        validate_default=True,
    )

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Files identify a config by its class name, so a duplicate would replace Cuvee's class.
        modules = {cls.__module__, _CONFIG_CLASSES.get(cls.__name__, cls).__module__}
        if len(modules) > 1 and any(module.startswith("cuvee.") for module in modules):
            raise CuveeError(
                f"Cuvee already has a class named {cls.__name__}; rename that of {cls.__module__}"
            )
        _CONFIG_CLASSES[cls.__name__] = cls

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise CuveeError(self._format_validation_error(error)) from None

    def __repr_args__(self) -> list[tuple[str | None, Any]]:
        return list(self.get_overrides().items())

    def get_overrides(self) -> dict[str, Any]:
        """Return the settings that differ from their defaults."""
        fields = type(self).model_fields
        return {
            name: value
            for name, value in self
            if value != fields[name].get_default(call_default_factory=True)
        }

    def replace(self, **settings: Any) -> Self:
        """Return a validated copy in which `settings` are changed."""
        explicit_settings = {name: value for name, value in self if name in self.model_fields_set}
        return type(self)(**explicit_settings | settings)

    def to_dict(self, *, complete: bool = False) -> dict[str, Any]:
        """Return the settings, and the class name under "type". `complete` includes defaults."""
        settings = dict(self) if complete else self.get_overrides()
        return {"type": type(self).__name__, **_serialize_value(settings, complete)}

    @classmethod
    def from_dict(cls, serialized: Mapping[str, Any]) -> Self:
        """Invert `to_dict`.

        Raises:
            CuveeError: "type" names no concrete subclass of `cls`, or a setting is invalid.
        """
        settings = dict(serialized)
        name = str(settings.pop("type", ""))
        if name not in _CONFIG_CLASSES and (failure := load_plugins().get(name)):
            raise CuveeError(failure)
        choices: dict[str, Any] = {
            key: config_class
            for key, config_class in _CONFIG_CLASSES.items()
            if _is_concrete_subclass(config_class, cls)
        }
        if not name:
            raise CuveeError(
                f"{cls.__name__}: the key 'type' is missing{format_suggestion('', [*choices])}"
            )
        if name not in choices:
            message = f"unknown type {name!r}"
            if name not in _CONFIG_CLASSES:
                message += ", which neither Cuvee nor an installed plug-in defines"
            # The subclasses of Config itself are unrelated to each other, so they are not listed.
            has_suggestion = cls is not Config or get_close_matches(name, choices)
            raise CuveeError(
                message + (format_suggestion(name, list(choices)) if has_suggestion else "")
            )
        return choices[name](**_deserialize_value(settings))

    @classmethod
    def _format_validation_error(cls, error: ValidationError) -> str:
        first_error = error.errors()[0]
        key = str(first_error["loc"][0]) if first_error["loc"] else ""
        if first_error["type"] == "extra_forbidden":
            suggestion = format_suggestion(key, list(cls.model_fields))
            return f"{cls.__name__} has no setting {key!r}{suggestion}"
        reason = first_error["msg"].removeprefix("Value error, ")
        if not key or first_error["type"] == "missing":
            return f"{cls.__name__}: {key + ': ' if key else ''}{reason}"
        return f"{cls.__name__}: {key} = {first_error['input']!r}: {reason}"


def load_plugins() -> dict[str, str]:
    """Import and register the plug-ins' models. Return an error message by name for failures."""
    failures = {}
    for plugin in entry_points(group="cuvee.models"):
        try:
            plugin.load()
        except Exception as error:  # One broken package must not disable the others.
            cause = f"{type(error).__name__}: {error}"
            failures[plugin.name] = f"the plug-in {plugin.value} cannot be imported: {cause}"
            if plugin.module not in sys.modules:  # The failed import may have registered classes.
                for name, config_class in list(_CONFIG_CLASSES.items()):
                    if config_class.__module__ == plugin.module:
                        del _CONFIG_CLASSES[name]
    return failures


def format_suggestion(word: str, choices: list[str]) -> str:
    """Return an error message's suffix: the closest of `choices` to `word`, or all of them."""
    if matches := get_close_matches(word, choices, n=1):
        return f"; did you mean {matches[0]!r}?"
    return f"; choose from {', '.join(sorted(choices))}" if choices else ""


def _is_concrete_subclass(config_class: type, base: type) -> bool:
    return issubclass(config_class, base) and not isabstract(config_class)


def _serialize_value(value: Any, complete: bool) -> Any:
    if isinstance(value, Config):
        return value.to_dict(complete=complete)
    if isinstance(value, Mapping):
        return {key: _serialize_value(element, complete) for key, element in value.items()}
    if isinstance(value, list | tuple):
        return [_serialize_value(element, complete) for element in value]
    return value


def _deserialize_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        if "type" in value:
            return Config.from_dict(value)
        return {key: _deserialize_value(element) for key, element in value.items()}
    if isinstance(value, list):
        return [_deserialize_value(element) for element in value]
    return value
