"""Binding business rules to one model's items."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import polars as pl
import scipy.sparse
from scipy.sparse import csr_array

from cuvee import progress
from cuvee.arrays import Doubles, Ints, Mask
from cuvee.data.catalogue import Catalogue
from cuvee.data.content_vectors import build_content_vectors, normalize_rows
from cuvee.data.guests import append_guests
from cuvee.data.metadata import Dataset, DatasetMetadata
from cuvee.data.ratings import DAY
from cuvee.errors import CuveeError
from cuvee.ranking.rules.attributes import AttributeTable
from cuvee.ranking.rules.config import (
    BusinessRules,
    DiversityRule,
    ItemId,
    NewItemRule,
    RulesSource,
    load_rules,
)
from cuvee.ranking.rules.selection import DIVERSITY_DEPTH, CompiledRules, ListRules

_CACHE_SIZE = 8
_SKETCH_USER_COUNT = 32
_MAX_BOOST = 1000.0


class RuleCompiler:
    """Compiles rules for one model, and caches the latest results. Threads may share it.

    Args:
        data: The model's interactions.
        catalogue: The model's items, by id and title.
        attributes: One row for each item, with the types of `SideFeatures.to_frame`. By default,
            the attribute table of `data`.
    """

    def __init__(
        self, data: Dataset, catalogue: Catalogue, attributes: pl.DataFrame | None = None
    ) -> None:
        self._data, self._catalogue, self._frame = data, catalogue, attributes
        # `lru_cache` on a bound method is a reference cycle, which keeps a replaced model alive.
        self._cache: dict[BusinessRules, CompiledRules] = {}

    def compile_rules(self, source: RulesSource | CompiledRules) -> CompiledRules:
        """Return the rules of `source` as arrays. None gives rules that change nothing.

        Raises:
            CuveeError: The rules are invalid, name an unknown attribute or pin an unknown item, or
                a pin contradicts `never` or a cap.
        """
        if isinstance(source, CompiledRules):
            return source
        if (rules := load_rules(source)) is None:
            return CompiledRules(None, None)
        compiled = self._cache.pop(rules, None) or self._build_arrays(rules)
        self._cache[rules] = compiled
        for stale_rules in list(self._cache)[:-_CACHE_SIZE]:
            self._cache.pop(stale_rules, None)
        return compiled

    def _build_arrays(self, rules: BusinessRules) -> CompiledRules:
        is_never = self._select_items(rules.never, "never")
        is_excluded = is_never.copy()
        for filters in rules.group_filters():
            is_excluded |= ~self._attributes.evaluate_filters(filters)
        if is_excluded.all():
            progress.log_message("No item passes the rules' filters, so every list is empty.")
        excluded_mask = is_excluded if is_excluded.any() else None
        if not (rules.caps or rules.boosts or rules.pins or rules.diversity or rules.new_items):
            return CompiledRules(excluded_mask, None)

        pins = sorted(rules.pins, key=lambda pin: pin.position)
        pinned_items = self._encode_pins([pin.item for pin in pins], is_never, is_excluded)
        groups, group_limits, max_length = self._compile_caps(rules, pinned_items, ~is_excluded)
        boost = self._compile_boosts(rules)
        vectors = self._select_vectors(rules.diversity)
        weight = rules.diversity.weight if rules.diversity else 0.0
        is_new = self._find_new_items(rules.new_items)
        list_rules = ListRules(
            boost=boost,
            max_boost=float(boost[~is_excluded].max(initial=1.0)),
            group_offsets=groups.indptr.astype(np.int64),
            groups=groups.indices.astype(np.int32),
            group_limits=group_limits,
            max_length=max_length,
            pinned_items=pinned_items,
            pinned_positions=np.array([pin.position - 1 for pin in pins], np.int32),
            vector_offsets=vectors.indptr.astype(np.int64),
            vector_indices=vectors.indices.astype(np.int32),
            vector_values=vectors.data.astype(np.float32),
            max_penalty=float(DIVERSITY_DEPTH ** (weight / (1 - weight))),
            is_new=is_new,
            new_share=rules.new_items.share if rules.new_items and is_new.any() else 0.0,
        )
        return CompiledRules(excluded_mask, list_rules)

    def _select_items(self, items: Sequence[ItemId], key: str) -> Mask:
        indices = self._catalogue.encode(list(items))
        if unknown := [item for item, index in zip(items, indices, strict=True) if index < 0]:
            progress.log_message(
                f"Rule {key!r} names {len(unknown):,} unknown items, such as {unknown[0]!r}."
            )
        is_selected = np.zeros(len(self._catalogue), np.bool_)
        is_selected[indices[indices >= 0]] = True
        return is_selected

    def _encode_pins(self, items: list[ItemId], is_never: Mask, is_excluded: Mask) -> Ints:
        indices = self._catalogue.encode(items)
        for item, index in zip(items, indices, strict=True):
            if index < 0:
                raise CuveeError(f"pins: the model does not know the item {item!r}")
            if is_never[index]:
                raise CuveeError(f"contradictory rules: item {item!r} is in both pins and never")
            if np.count_nonzero(indices == index) > 1:
                raise CuveeError(f"contradictory pins: item {item!r} has several positions")
            if is_excluded[index]:  # No error: stock and prices change while the rules stay.
                progress.log_message(f"The pinned item {item!r} fails a filter and is not listed.")
        return indices

    def _compile_caps(
        self, rules: BusinessRules, pinned_items: Ints, is_allowed: Mask
    ) -> tuple[csr_array, Ints, int]:
        """Return the item x group matrix, each group's limit, and the longest possible list."""
        item_count = max_length = len(is_allowed)
        matrices, limits = [csr_array((item_count, 0))], [np.empty(0, np.int32)]
        for cap in rules.caps:
            values, matrix = self._attributes.encode_one_hot(cap.attribute)
            pin_counts = matrix[pinned_items].sum(axis=0)
            if pin_counts.max(initial=0) > cap.max_items:
                raise CuveeError(
                    f"contradictory rules: {pin_counts.max():.0f} pinned items have "
                    f"{cap.attribute} = {values[int(pin_counts.argmax())]!r}, and the cap is "
                    f"max_items = {cap.max_items}"
                )
            capped_count = np.minimum(is_allowed @ matrix, cap.max_items).sum(dtype=np.float64)
            uncapped_count = np.count_nonzero(is_allowed & (np.diff(matrix.indptr) == 0))
            max_length = min(max_length, int(capped_count + uncapped_count))
            matrices.append(matrix)
            limits.append(np.full(len(values), cap.max_items, np.int32))
        return scipy.sparse.hstack(matrices, "csr"), np.concatenate(limits), max_length

    def _compile_boosts(self, rules: BusinessRules) -> Doubles:
        boost = np.ones(len(self._catalogue))
        for rule in rules.boosts:
            if rule.where:
                boost[self._attributes.evaluate_condition(rule.where)] *= rule.factor
            else:
                boost[self._select_items(rule.items or (), "boosts")] *= rule.factor
        return boost.clip(1 / _MAX_BOOST, _MAX_BOOST)

    def _select_vectors(self, rule: DiversityRule | None) -> csr_array:
        if rule is None:
            return csr_array((0, 0))
        if rule.attribute is None:
            return self._default_vectors
        return normalize_rows(self._attributes.encode_one_hot(rule.attribute).matrix)

    def _find_new_items(self, rule: NewItemRule | None) -> Mask:
        if rule is None:
            return np.zeros(len(self._catalogue), np.bool_)
        return self._item_ages <= rule.max_age_days

    @cached_property
    def _attributes(self) -> AttributeTable:
        frame, features = self._frame, self._data.item_attributes
        if frame is None:
            frame = features.to_frame() if features else pl.DataFrame()
        if features and features.year is not None and "year" not in map(str.lower, frame.columns):
            year = pl.Series("year", features.year, nan_to_null=True).cast(pl.Float64)
            frame = pl.DataFrame([*frame, year])
        return AttributeTable(frame)

    @cached_property
    def _default_vectors(self) -> csr_array:
        """Content vectors or, without content, a sketch of each item's users."""
        if (vectors := build_content_vectors(self._data.item_attributes)) is not None:
            return vectors
        if isinstance(self._data, DatasetMetadata):
            raise CuveeError("diversity needs item attributes or interactions; the model has none")
        by_item = self._data.rows.transpose[0]
        # The first users in one common order are a bottom-k sketch: it preserves overlap.
        column = np.arange(len(by_item)) - by_item.offsets[by_item.row_index]
        return normalize_rows(by_item.take(column < _SKETCH_USER_COUNT).to_scipy())

    @cached_property
    def _item_ages(self) -> Doubles:
        """Days from each item's first event to the latest event of all; 0 without events."""
        data = self._data if isinstance(self._data, DatasetMetadata) else append_guests(self._data)
        if isinstance(data, DatasetMetadata) or data.time is None:
            return np.where(data.rows.column_counts > 0, np.inf, 0.0)
        events = data.to_events()
        assert events.time is not None
        latest_time = events.time.max()
        first_times = np.full(len(data.items), latest_time)
        np.minimum.at(first_times, events.item, events.time)
        return (np.float64(latest_time) - first_times) / DAY
