"""Business rules as validated data, from a TOML file, a dict or objects.

A rule holds only attribute names and literal values, so nothing in it is ever evaluated. This
module rejects the contradictions that are visible without a catalogue.
"""

import tomllib
from collections import Counter
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from cuvee.config import Config
from cuvee.errors import CuveeError
from cuvee.limits import MAX_K

MAX_RULE_COUNT = 100
"""The limit for each of `filters`, `caps`, `boosts` and `pins`."""


def _wrap_scalar(value: Any) -> Any:
    return (value,) if isinstance(value, str | int | float) else value


ItemId = str | int
ItemIds = Annotated[tuple[ItemId, ...], BeforeValidator(_wrap_scalar)]
AttributeValues = Annotated[
    tuple[str | bool | int | float, ...], BeforeValidator(_wrap_scalar), Field(min_length=1)
]


def normalize_value(value: str | float) -> str:
    """Return the form in which attribute values compare: 7 is 7.0, and "Tea " is "tea"."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).strip().lower()


class FilterRule(Config):
    """A condition on one item attribute. An item must meet every test that is given."""

    attribute: str
    """The name of a column of the item table."""
    any_of: AttributeValues | None = None
    """The item must have at least one of these values."""
    none_of: AttributeValues | None = None
    """The item must have none of these values."""
    min: float | None = None
    """The inclusive lower bound of a numeric attribute."""
    max: float | None = None
    """The inclusive upper bound of a numeric attribute."""

    @model_validator(mode="after")
    def _validate_tests(self) -> Self:
        if (self.any_of, self.none_of, self.min, self.max) == (None,) * 4:
            raise ValueError(f"attribute {self.attribute!r} needs any_of, none_of, min or max")
        _require_satisfiable([self])
        return self


class CapRule(Config):
    """An upper limit on the items of one list that share a value of an attribute."""

    attribute: str
    """The name of a column of the item table. Items with a missing value are not limited."""
    max_items: int = Field(ge=1, le=MAX_K)
    """The limit for each value. An item with several values counts toward each."""


class BoostRule(Config):
    """Moves items up or down: those in `items`, or those that meet the condition `where`."""

    factor: float = Field(ge=0.001, le=1000)
    """The divisor of an item's rank: with 3, the 30th item competes as the 10th."""
    items: ItemIds | None = None
    """Item ids or titles."""
    where: FilterRule | None = None
    """A condition on an attribute."""

    @model_validator(mode="after")
    def _validate_target(self) -> Self:
        if (self.items is None) == (self.where is None):
            raise ValueError("exactly one of items and where is required")
        return self


class PinRule(Config):
    """Fixes one item at one position, in every list for which it passes the filters."""

    item: ItemId
    """An item id or title."""
    position: int = Field(ge=1, le=MAX_K)
    """The rank, from 1."""


class DiversityRule(Config):
    """Maximal marginal relevance: penalizes items that are similar to one already listed."""

    weight: float = Field(ge=0, le=0.9)
    """The weight of the similarity penalty; relevance has 1 - weight."""
    attribute: str | None = None
    """Items are similar if they share values of this attribute. By default, by their content."""


class NewItemRule(Config):
    """Reserves a share of every list for new items."""

    share: float = Field(gt=0, le=1)
    """At least floor(share * n) of the first n items are new, as far as new items qualify."""
    max_age_days: float = Field(default=30, ge=0)
    """An item is new if it has no event earlier than this before the model's latest event."""


class BusinessRules(Config):
    """The rules that every list satisfies. Each key is optional.

    Raises:
        CuveeError: A key is unknown, a value is invalid, or two rules contradict each other.
    """

    never: ItemIds = ()
    """Ids or titles of items that are never recommended."""
    filters: tuple[FilterRule, ...] = Field(default=(), max_length=MAX_RULE_COUNT)
    """Conditions that every listed item meets."""
    caps: tuple[CapRule, ...] = Field(default=(), max_length=MAX_RULE_COUNT)
    """Limits on the items that share a value."""
    boosts: tuple[BoostRule, ...] = Field(default=(), max_length=MAX_RULE_COUNT)
    """Promotions and demotions. The factors that apply to one item multiply."""
    pins: tuple[PinRule, ...] = Field(default=(), max_length=MAX_RULE_COUNT)
    """Items at fixed positions."""
    diversity: DiversityRule | None = None
    """The trade-off between relevance and diversity."""
    new_items: NewItemRule | None = None
    """The share of exposure for new items."""

    def merge(self, other: BusinessRules | None) -> BusinessRules:
        """Return these rules together with `other`, such as a server's with a request's.

        Lists are concatenated, so `other` cannot lift a restriction. Its `diversity` and
        `new_items` replace these.

        Raises:
            CuveeError: The combined rules are contradictory.
        """
        if other is None:
            return self
        return BusinessRules(
            never=self.never + other.never,
            filters=self.filters + other.filters,
            caps=self.caps + other.caps,
            boosts=self.boosts + other.boosts,
            pins=self.pins + tuple(pin for pin in other.pins if pin not in self.pins),
            diversity=other.diversity or self.diversity,
            new_items=other.new_items or self.new_items,
        )

    def group_filters(self) -> list[list[FilterRule]]:
        """Return the filters, grouped by their attribute."""
        groups: dict[str, list[FilterRule]] = {}
        for rule in self.filters:
            groups.setdefault(rule.attribute.lower(), []).append(rule)
        return list(groups.values())

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        for rules in self.group_filters():
            _require_satisfiable(rules)
        for position, pin_count in Counter(pin.position for pin in self.pins).items():
            if pin_count > 1:
                items = [pin.item for pin in self.pins if pin.position == position]
                raise ValueError(f"contradictory pins: position {position} has the items {items}")
        return self


type RulesSource = BusinessRules | Mapping[str, Any] | str | PathLike[str] | None


def load_rules(source: RulesSource) -> BusinessRules | None:
    """Return the rules of a TOML file or a dict. `BusinessRules` and None pass through.

    Raises:
        CuveeError: The file is unreadable or not TOML, or the rules are invalid.
    """
    if source is None or isinstance(source, BusinessRules):
        return source
    if isinstance(source, Mapping):
        return BusinessRules(**source)
    if not isinstance(source, str | PathLike):
        raise CuveeError(
            f"rules must be BusinessRules, a dict or a TOML path; got {type(source).__name__}"
        )
    try:
        return BusinessRules(**tomllib.loads(Path(source).read_text("utf-8-sig")))
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError, CuveeError) as error:
        raise CuveeError(f"cannot load the rules in {source}: {error}") from None


def _require_satisfiable(rules: Sequence[FilterRule]) -> None:
    """Raise ValueError if no value meets all `rules`, which test one attribute."""
    prefix = f"contradictory conditions on attribute {rules[0].attribute!r}"
    lower = max((rule.min for rule in rules if rule.min is not None), default=-float("inf"))
    upper = min((rule.max for rule in rules if rule.max is not None), default=float("inf"))
    if lower > upper:
        raise ValueError(f"{prefix}: min = {lower:g} is above max = {upper:g}")
    forbidden = {normalize_value(value) for rule in rules for value in rule.none_of or ()}
    for rule in rules:
        if rule.any_of and forbidden.issuperset(map(normalize_value, rule.any_of)):
            raise ValueError(f"{prefix}: none_of has every value of any_of = {list(rule.any_of)}")
