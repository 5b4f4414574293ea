"""The configuration of a fit: base models, the blender and the validation split."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf

from cuvee.blend import Ridge
from cuvee.blend.base import Blender
from cuvee.config import Config
from cuvee.limits import MAX_MEMBERS
from cuvee.models.base import Model

Holdout = Literal["latest", "random", "next"]


def make_unique_name(base_name: str, existing: Mapping[str, Any]) -> str:
    """Return `base_name`, with a numeric suffix if it is already a key of `existing`."""
    names = (base_name, *(f"{base_name} {number}" for number in range(2, len(existing) + 2)))
    return next(name for name in names if name not in existing)


def _name_models(members: Any) -> dict[str, Any]:
    if isinstance(members, Model) or not isinstance(members, Iterable):
        raise ValueError("expected a list of models, or a dict of models by name")
    if isinstance(members, Mapping):
        return dict(members)
    named: dict[str, Any] = {}
    for member in islice(members, MAX_MEMBERS + 1):
        stages = member.stages if isinstance(member, Model) else [member]
        base_name = " >> ".join(type(stage).__name__ for stage in stages)
        named[make_unique_name(base_name, named)] = member
    return named


def _validate_models(members: dict[str, Model]) -> dict[str, Model]:
    if "type" in members:
        raise ValueError("a base model cannot be named 'type', which is a reserved key")
    if max([len(members), *(len(model.stages) for model in members.values())]) > MAX_MEMBERS:
        raise ValueError(f"the limit is {MAX_MEMBERS} base models, of {MAX_MEMBERS} stages each")
    return members


NamedModels = Annotated[
    dict[str, InstanceOf[Model]], BeforeValidator(_name_models), AfterValidator(_validate_models)
]
"""Base models by name. Models in a list are named after the classes of their stages."""


class Recipe(Config):
    """Base models and residual chains, and the blender that combines their predictions."""

    members: NamedModels = Field(default_factory=dict)
    """The base models, as a list or a dict by name. Stages that chains share are fitted once."""
    blend: InstanceOf[Blender] = Ridge()
    """The blender, which is trained on the base models' predictions for the validation set."""
    context: Literal["support", "full"] = "support"
    """The blender's meta-features. "support": log rating counts. "full": also biases, standard
    deviations and ratings that are close in time."""
    holdout: Holdout | None = None
    """The validation split. By default "latest" with times, "next" with only an order, and
    otherwise "random"."""
    folds: int | None = Field(default=None, ge=1, le=10)
    """The number of validation folds for the base models. By default, more for smaller data."""
    lists: InstanceOf[Config] | None = None
    """The top-K options, a `cuvee.ranking.Lists`. By default, chosen from the size of the data."""
    extends: str | None = None
    """A preset, such as "default", to which `members` are added. It supplies omitted settings."""

    def __init__(
        self, members: Iterable[Model] | Mapping[str, Model] = (), **settings: Any
    ) -> None:
        super().__init__(members=members, **settings)

    def extend_base(self, base: Recipe) -> Recipe:
        """Return `base` with this recipe's base models appended and its explicit settings."""
        members = dict(base.members)
        for name, member in self.members.items():
            members[make_unique_name(name, members)] = member
        overrides = {name: value for name, value in self if name in self.model_fields_set}
        return base.replace(**overrides | {"members": members, "extends": None})
