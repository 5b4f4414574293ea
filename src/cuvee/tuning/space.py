"""The hyperparameters that a model marks with `Search`. A nested one is named "outer.inner"."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, TypeAliasType, get_args

from optuna.distributions import FloatDistribution, IntDistribution

from cuvee.config import Config, format_suggestion
from cuvee.errors import CuveeError
from cuvee.models.base import Search

type SearchSpace = dict[str, FloatDistribution | IntDistribution]


def build_search_space(
    config: Config, names: Sequence[str] = (), needs_times: Sequence[str] = ()
) -> SearchSpace:
    """Return the range of each marked hyperparameter, or of those at or under `names`.

    Args:
        needs_times: The hyperparameters to leave out, because the data has no times.
    """
    names = [names] if isinstance(names, str) else names
    class_name, space = type(config).__name__, dict(_iter_distributions(config))
    for name in needs_times:
        if name in names:
            raise CuveeError(f"{class_name} cannot vary {name!r}, because the data has no times")
        space.pop(name, None)
    if not space:
        raise CuveeError(f"{class_name} has no hyperparameters to search")
    for name in names:
        if not any(_is_prefix(name, key) for key in space):
            hint = format_suggestion(name, list(space))
            raise CuveeError(f"{class_name} cannot vary {name!r}{hint}")
    selected_keys = [key for key in space if any(_is_prefix(name, key) for name in names)]
    return {key: space[key] for key in selected_keys or space}


def get_hyperparameter(config: Config, name: str) -> Any:
    return reduce(getattr, name.split("."), config)


def replace_hyperparameters[ConfigType: Config](
    config: ConfigType, values: Mapping[str, Any]
) -> ConfigType:
    """Return a copy with `values`, rounded to three digits to keep recipe files readable."""
    for name, value in values.items():
        outer, _, inner = name.partition(".")
        if inner:
            value = replace_hyperparameters(getattr(config, outer), {inner: value})
        elif isinstance(value, float):
            value = float(f"{value:.3g}")
        config = config.replace(**{outer: value})
    return config


def _is_prefix(name: str, key: str) -> bool:
    return f"{key}.".startswith(f"{name}.")


def _iter_distributions(
    config: Config,
) -> Iterator[tuple[str, FloatDistribution | IntDistribution]]:
    for name, field in type(config).model_fields.items():
        value, parts = getattr(config, name), list(_walk_annotation(field.annotation))
        if isinstance(value, Config):
            for inner_name, distribution in _iter_distributions(value):
                yield f"{name}.{inner_name}", distribution
            continue
        # A marker inside an optional type counts only while the value is set.
        markers = [*field.metadata, *(parts if value is not None else ())]
        if search := next((marker for marker in markers if isinstance(marker, Search)), None):
            if int in parts and float not in parts:
                yield name, IntDistribution(int(search.low), int(search.high), log=search.log)
            else:
                yield name, FloatDistribution(search.low, search.high, log=search.log)


def _walk_annotation(annotation: Any) -> Iterator[Any]:
    yield annotation
    is_alias = isinstance(annotation, TypeAliasType)
    for argument in [annotation.__value__] if is_alias else get_args(annotation):
        yield from _walk_annotation(argument)
