"""Recipes as TOML: a table for each base model, with `after` for a residual chain."""

import tomllib
from os import PathLike
from pathlib import Path
from typing import Any

import tomli_w

from cuvee.config import format_suggestion
from cuvee.ensemble.graph import ROOT, ModelGraph
from cuvee.ensemble.recipe import Recipe, make_unique_name
from cuvee.errors import CuveeError
from cuvee.limits import MAX_MEMBERS
from cuvee.models.base import Model

_MAX_BYTES = 1 << 20
_TOML_NULL: dict[str, Any] = {}
"""TOML has no null, so an empty table stands for None."""


def to_toml(recipe: Recipe) -> str:
    """Serialize `recipe` as TOML that `from_toml` parses. Default values are omitted."""
    graph = ModelGraph.from_members(recipe.members)
    names = {stage: name for name, stage in reversed(graph.outputs.items())}
    tables = {name: graph.outputs[name] for name in recipe.members}
    for stage, model in enumerate(graph.models):
        if stage not in names:
            names[stage] = make_unique_name(type(model).__name__, tables)
            tables[names[stage]] = stage

    document = recipe.replace(members={}).to_dict()
    del document["type"]
    for name, stage in tables.items():
        table = graph.models[stage].to_dict()
        if graph.parents[stage] != ROOT:
            table["after"] = names[graph.parents[stage]]
        document.setdefault("members" if name in recipe.members else "stages", {})[name] = table
    return tomli_w.dumps(_replace_nested(document, None, _TOML_NULL))


def from_toml(text: str) -> Recipe:
    """Parse a recipe.

    Raises:
        CuveeError: `text` is invalid TOML, or has an invalid setting or `after` reference.
    """
    try:
        document = _replace_nested(tomllib.loads(text), _TOML_NULL, None) or {}
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise CuveeError(f"not valid TOML: {error}") from None
    members, stages = (_pop_tables(document, section) for section in ("members", "stages"))
    tables = stages | members
    if len(tables) < len(members) + len(stages):
        duplicate = min(members.keys() & stages.keys())
        raise CuveeError(f"{duplicate!r} is defined in both [members] and [stages]")

    def build_chain(name: str, later_stages: tuple[str, ...] = ()) -> Model:
        if name in later_stages:
            cycle = " -> ".join([*later_stages[later_stages.index(name) :], name])
            raise CuveeError(f"cyclic 'after' reference in recipe: {cycle}")
        if len(later_stages) >= MAX_MEMBERS:
            raise CuveeError(f"the chain of {later_stages[0]!r} exceeds {MAX_MEMBERS} stages")
        settings = dict(tables[name])
        after = settings.pop("after", None)
        try:
            model = Model.from_dict(settings)
        except CuveeError as error:
            raise CuveeError(f"in {name!r}: {error}") from None
        if after is None:
            return model
        if str(after) not in tables:
            suggestion = format_suggestion(str(after), list(tables))
            raise CuveeError(f"in {name!r}: 'after' names the unknown {after!r}{suggestion}")
        return build_chain(str(after), (*later_stages, name)) >> model

    recipe = Recipe.from_dict({**document, "type": "Recipe"})
    return recipe.replace(members={name: build_chain(name) for name in members})


def read_recipe(path: str | PathLike[str]) -> Recipe:
    """Read a TOML recipe. Raise `CuveeError`, naming `path`, if it is unreadable or invalid."""
    try:
        if Path(path).stat().st_size > _MAX_BYTES:
            raise CuveeError(f"the recipe file exceeds the limit of {_MAX_BYTES:,} bytes")
        return from_toml(Path(path).read_text("utf-8-sig"))
    except OSError as error:
        raise CuveeError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise CuveeError(f"{path}: TOML must be saved as UTF-8") from None
    except CuveeError as error:
        raise CuveeError(f"{path}: {error}") from None


def _pop_tables(document: dict[str, Any], section: str) -> dict[str, dict[str, Any]]:
    tables = document.pop(section, None) or {}
    if not isinstance(tables, dict) or not all(
        isinstance(table, dict) for table in tables.values()
    ):
        raise CuveeError(f"each entry of {section!r} must be a table, such as [{section}.svd]")
    return tables


def _replace_nested(value: Any, old: Any, new: Any) -> Any:
    if value == old:
        return new
    if isinstance(value, dict):
        return {key: _replace_nested(element, old, new) for key, element in value.items()}
    return (
        [_replace_nested(element, old, new) for element in value]
        if isinstance(value, list)
        else value
    )
