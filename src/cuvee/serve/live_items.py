"""The items as they are now: the model's, with the posted stock and attributes, and the rules."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import count
from typing import Any

import numpy as np
import polars as pl

from cuvee.arrays import Mask
from cuvee.data.attributes import merge_frames
from cuvee.event_store.export import build_item_table
from cuvee.event_store.store import ItemAttributes
from cuvee.ranking.rules import BusinessRules, CompiledRules, RuleCompiler
from cuvee.recommender.model import Recommender
from cuvee.serve.admission import UnavailableError
from cuvee.tables.column_names import is_named
from cuvee.tables.features import parse_attribute_column

_NO_RULES = CompiledRules(None, None)
_MAX_CACHED_DESCRIPTIONS = 20_000


@dataclass(frozen=True, eq=False)
class LiveItems:
    """An immutable snapshot. Each change of items or rules makes a new one."""

    model: Recommender
    attributes: dict[int, dict[str, Any]] = field(default_factory=dict)
    """The posted attributes, by item index."""
    is_out_of_stock: Mask | None = None
    rules: BusinessRules | None = None
    compiled_rules: CompiledRules = _NO_RULES
    is_usable: bool = True
    """False if no version of the server's rules has ever been valid for this model."""
    revision: int = field(default_factory=count().__next__, init=False)
    """Unique to this snapshot."""
    _descriptions: dict[int, dict[str, Any]] = field(default_factory=dict, init=False)

    def update_attributes(self, items: ItemAttributes) -> LiveItems:
        """Return a snapshot in which `items` have these posted attributes, and no others.

        Raises:
            CuveeError: The rules are invalid for the new attributes.
        """
        updated, changed_names = self.replace_attributes(items)
        # Stock changes often, and compiling costs time in proportion to the catalogue.
        if self.rules and changed_names.intersection(_iter_attributes(self.rules.model_dump())):
            return updated.replace_rules(self.rules)
        return updated

    def replace_attributes(self, items: ItemAttributes) -> tuple[LiveItems, set[str]]:
        """Like `update_attributes`, without recompiling. Also return the changed names."""
        attributes, changed_names = dict(self.attributes), set()
        mask = self.is_out_of_stock
        mask = np.zeros(len(self.model.catalogue), np.bool_) if mask is None else mask.copy()
        indices = self.model.ratings.items.encode(list(items)).tolist()
        for index, new in zip(indices, items.values(), strict=True):
            if index >= 0:
                old, attributes[index] = attributes.get(index, {}), new
                changed_names |= {name for name in old | new if old.get(name) != new.get(name)}
                mask[index] = any(_denies_availability(*entry) for entry in new.items())
        updated = replace(self, attributes=attributes, is_out_of_stock=mask if mask.any() else None)
        return updated, changed_names

    def replace_rules(self, rules: BusinessRules | None) -> LiveItems:
        """Return a snapshot with `rules`, or raise `CuveeError` if they do not fit the items."""
        compiled = _NO_RULES if rules is None else self._compiler.compile_rules(rules)
        return replace(self, rules=rules, compiled_rules=compiled, is_usable=True)

    def compile_request(self, rules: BusinessRules | None, excluded: Mask | None) -> CompiledRules:
        """Return the server's rules and stock, combined with a request's rules and exclusions."""
        if not self.is_usable:
            raise UnavailableError("the stored rules are invalid for this model: see /health")
        compiled = self.compiled_rules
        if rules is not None:
            compiled = self._compiler.compile_rules(
                self.rules.merge(rules) if self.rules else rules
            )
        masks = compiled.excluded_mask, self.is_out_of_stock, excluded
        if not (present := [mask for mask in masks if mask is not None]):
            return compiled
        return replace(compiled, excluded_mask=np.logical_or.reduce(present))

    def describe_item(self, index: int) -> dict[str, Any]:
        """Return an item's `item` and, if it or the model has one, `title`. Do not modify it."""
        if (entry := self._descriptions.get(index)) is None:
            catalogue, posted = self.model.catalogue, self.attributes.get(index, {})
            entry = {"item": catalogue.ids.external_ids[index]}
            if "title" in posted:
                entry["title"] = posted["title"]
            elif catalogue.titles is not None:
                entry["title"] = catalogue.titles[index]
            if len(self._descriptions) < _MAX_CACHED_DESCRIPTIONS:
                self._descriptions[index] = entry
        return entry

    @cached_property
    def _compiler(self) -> RuleCompiler:
        data, frame = self.model.ratings, None
        posted = build_item_table({str(index): row for index, row in self.attributes.items()})
        if posted is not None and posted.width > 1:
            frame = data.item_attributes.to_frame() if data.item_attributes else pl.DataFrame()
            row_indices = np.full(len(data.items), -1)
            row_indices[list(self.attributes)] = np.arange(len(posted))
            posted = pl.DataFrame([*map(parse_attribute_column, posted.drop("item"))])
            aligned = posted[pl.Series(row_indices).replace(-1, None)]
            model_names = {name.lower(): name for name in frame.columns}
            frame = merge_frames(frame, aligned.rename(lambda name: model_names.get(name, name)))
        return RuleCompiler(data, self.model.catalogue, frame)


def merge_rules(first: BusinessRules | None, second: BusinessRules | None) -> BusinessRules | None:
    """Return both sets of rules together, or raise `CuveeError` if they are contradictory."""
    return second if first is None else first.merge(second)


@lru_cache(maxsize=1024)
def is_stock_attribute(name: str) -> bool:
    """Return whether `name` is one that an item table's stock column may have."""
    return is_named(name, "stock") or is_named(name, "sold out")


def _denies_availability(name: str, value: Any) -> bool:
    if not (is_stock_attribute(name) and isinstance(value, int | float)):
        return False
    return (value > 0) == is_named(name, "sold out")


def _iter_attributes(node: Any) -> Iterator[str]:
    """Yield the lower-case attribute names in dumped rules."""
    if isinstance(node, dict):
        if node.get("attribute"):
            yield node["attribute"].lower()
        node = list(node.values())
    if isinstance(node, list | tuple):
        for child in node:
            yield from _iter_attributes(child)
