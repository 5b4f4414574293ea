"""Greedy selection of a list under the rules that depend on its other items.

Each position takes the eligible item of the lowest cost: its rank in the model's order, divided by
its boost and multiplied by its diversity penalty. Ranks, unlike scores, mean the same for every
model. They also bound the cost of the items beyond any depth, so a short prefix of the order is
usually enough for the exact result. No choice depends on `k`, so a longer list extends a shorter.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cuvee.arrays import Doubles, Floats, Ints, Longs, Mask
from cuvee.compute.kernel import inline, kernel
from cuvee.compute.selection import TopK

DIVERSITY_DEPTH = 100
"""Items beyond this rank get the full diversity penalty, so their similarity is never computed."""

_EXHAUSTED, _TOO_SHALLOW = -1, -2
_DEPTH_GROWTH = 6

type RankItems = Callable[[int, Mask | None], TopK]
"""Returns the best `depth` items of each row of a batch, among those of an optional item mask."""


class ListRules(NamedTuple):
    """The arrays of the rules that reorder a list. An unused rule has neutral values."""

    boost: Doubles
    """The factor of each item."""
    max_boost: float
    group_offsets: Longs
    groups: Ints
    """CSR pattern of each item's cap groups. A group is one value of one capped attribute."""
    group_limits: Ints
    max_length: int
    """An upper bound on the length of a list that satisfies the caps."""
    pinned_items: Ints
    pinned_positions: Ints
    """From 0, ascending."""
    vector_offsets: Longs
    vector_indices: Ints
    vector_values: Floats
    """CSR matrix of unit-length item vectors with sorted indices, for diversity."""
    max_penalty: float
    """The factor on the rank of an item that is identical to a listed one."""
    is_new: Mask
    new_share: float


@dataclass(frozen=True, eq=False)
class CompiledRules:
    """Business rules as arrays over the item indices of one model."""

    excluded_mask: Mask | None
    """True for the items that `never` and `filters` remove; None if there are none."""
    list_rules: ListRules | None
    """None if the rules only filter."""

    def select_top_k(self, rank_items: RankItems, k: int, pinned: TopK | None = None) -> TopK:
        """Return each row's list of up to `k` items, with the model's scores.

        Args:
            rank_items: The model's order for a batch, from which the caller has removed
                `excluded_mask` and its own exclusions. It is called again with a greater depth
                until every list is full or no item is left.
            k: The list length.
            pinned: The pinned items that are eligible in each row, in any order. By default, those
                that `rank_items` returns.
        """
        if (rules := self.list_rules) is None:
            return rank_items(k, None)
        item_count = len(rules.boost)
        k = min(k, item_count)
        depth, new_depth = _estimate_depth(rules, k), _estimate_depth(rules, k * rules.new_share)
        ranked = rank_items(depth, None)
        row_count = len(ranked.items)
        unused = TopK(np.full((row_count, 1), -1, np.int32), np.zeros((row_count, 1), np.float32))
        ranked_new = rank_items(new_depth, rules.is_new) if rules.new_share else unused
        if pinned is None and len(rules.pinned_items):
            is_pinned = np.zeros(item_count, np.bool_)
            is_pinned[rules.pinned_items] = True
            pinned = rank_items(len(rules.pinned_items), is_pinned)

        result = TopK(np.empty((row_count, k), np.int32), np.empty((row_count, k), np.float32))
        rows = np.arange(row_count)
        while True:
            ranked, ranked_new, pinned = map(
                _make_contiguous, (ranked, ranked_new, pinned or unused)
            )
            shallow_order = _select_rows(rules, rows, ranked, ranked_new, pinned, result)
            rows = rows[shallow_order >= 0]
            if not len(rows):
                return result
            if (shallow_order == 0).any():
                depth = min(depth * _DEPTH_GROWTH, item_count)
                ranked = rank_items(depth, None)
            if (shallow_order == 1).any():
                new_depth = min(new_depth * _DEPTH_GROWTH, item_count)
                ranked_new = rank_items(new_depth, rules.is_new)


def _estimate_depth(rules: ListRules, length: float) -> int:
    """Return a depth that is usually enough to select `length` items."""
    depth = (length + 1) * rules.max_boost * (4 if len(rules.groups) else 1)
    depth = max(depth, min(depth * rules.max_penalty, DIVERSITY_DEPTH))
    return min(math.ceil(depth), len(rules.boost))


def _make_contiguous(order: TopK) -> TopK:
    """One array layout, so that the kernel is compiled once."""
    items = np.ascontiguousarray(order.items, np.int32)
    return TopK(items, np.ascontiguousarray(order.scores, np.float32))


class _ListState(NamedTuple):
    """Scratch space for one list. Index 0 of the last four is all items, and 1 the new items."""

    is_listed: Mask
    group_counts: Ints
    first_eligible: Longs
    max_similarity: Doubles
    penalty: Doubles
    compared_count: Longs


@kernel
def _select_rows(
    rules: ListRules, rows: Longs, ranked: TopK, ranked_new: TopK, pinned: TopK, result: TopK
) -> Longs:
    """Fill `rows` of `result`. For each, return -1 or which order was too shallow (0 or 1)."""
    pin_count = len(rules.pinned_items)
    state = _ListState(
        np.zeros(len(rules.boost), np.bool_),
        np.zeros(len(rules.group_limits), np.int32),
        np.zeros(2, np.int64),
        np.zeros((2, DIVERSITY_DEPTH), np.float64),
        np.ones((2, DIVERSITY_DEPTH), np.float64),
        np.zeros((2, DIVERSITY_DEPTH), np.int64),
    )
    shallow_order = np.full(len(rows), -1, np.int64)
    pins, pin_scores = np.empty(pin_count, np.int64), np.empty(pin_count, np.float32)
    for task, row in enumerate(rows):
        items, scores = result.items[row], result.scores[row]
        for position in range(len(items)):
            items[position], scores[position] = -1, -np.inf
        state.first_eligible[:] = 0
        state.max_similarity[:] = 0
        state.penalty[:] = 1
        state.compared_count[:] = 0

        # Every eligible pin reserves its room under the caps, whatever the list length.
        eligible_count = 0
        for pin in range(pin_count):
            for column in range(pinned.items.shape[1]):
                if pinned.items[row, column] == rules.pinned_items[pin]:
                    pins[eligible_count] = pin
                    pin_scores[eligible_count] = pinned.scores[row, column]
                    eligible_count += 1
                    _count_item(rules, state, rules.pinned_items[pin], 1)

        next_pin = new_count = 0
        for position in range(len(items)):
            later_pins = pins[next_pin:eligible_count]
            is_pin_due = len(later_pins) and rules.pinned_positions[later_pins[0]] <= position
            column, source, order = _EXHAUSTED, 0, ranked
            if not is_pin_due and position + len(later_pins) < rules.max_length:
                is_new_due = _is_new_item_due(rules, later_pins, position, new_count)
                for source in range(int(is_new_due), -1, -1):
                    order = ranked_new if source else ranked
                    column = _find_best(rules, state, source, order.items[row], items[:position])
                    if column != _EXHAUSTED:
                        break
            if column == _TOO_SHALLOW:
                shallow_order[task] = source
                break
            if column >= 0:
                items[position] = order.items[row, column]
                scores[position] = order.scores[row, column]
                _count_item(rules, state, items[position], 1)
            elif len(later_pins):  # In a list that ends before its position, a pin moves up.
                items[position] = rules.pinned_items[later_pins[0]]
                scores[position] = pin_scores[next_pin]
                next_pin += 1
            else:
                break
            new_count += rules.is_new[items[position]]

        for item in items:
            if item >= 0:
                _count_item(rules, state, item, -1)
        for pin in pins[next_pin:eligible_count]:
            _count_item(rules, state, rules.pinned_items[pin], -1)
    return shallow_order


@inline
def _count_item(rules: ListRules, state: _ListState, item: int, change: int) -> None:
    state.is_listed[item] = change > 0
    for entry in range(rules.group_offsets[item], rules.group_offsets[item + 1]):
        state.group_counts[rules.groups[entry]] += change


@inline
def _is_new_item_due(rules: ListRules, later_pins: Longs, position: int, new_count: int) -> bool:
    """Whether an old item at `position` would break the quota, here or at a later pin."""
    is_due = new_count < int(rules.new_share * (position + 1) + 1e-9)
    old_pin_count = 0
    for pin in later_pins:
        pin_position = rules.pinned_positions[pin]
        old_pin_count += not rules.is_new[rules.pinned_items[pin]]
        max_new_count = new_count + pin_position - position - old_pin_count
        is_due |= max_new_count < int(rules.new_share * (pin_position + 1) + 1e-9)
    return is_due


@inline
def _find_best(rules: ListRules, state: _ListState, source: int, order: Ints, listed: Ints) -> int:
    """Return the column of `order` with the lowest cost, `_EXHAUSTED` or `_TOO_SHALLOW`."""
    best_column, best_cost = _EXHAUSTED, np.inf
    for column in range(state.first_eligible[source], len(order) + 1):
        min_penalty = rules.max_penalty if column >= DIVERSITY_DEPTH else 1.0
        if (column + 1) * min_penalty >= best_cost * rules.max_boost:
            break
        if column == len(order):
            return best_column if column >= len(rules.boost) else _TOO_SHALLOW
        item = order[column]
        if item < 0:
            break
        if not _is_eligible(rules, state, item):
            if column == state.first_eligible[source]:
                state.first_eligible[source] = column + 1
            continue
        cost = (column + 1) * min_penalty / rules.boost[item]
        if cost < best_cost and rules.max_penalty > min_penalty:
            for position in range(state.compared_count[source, column], len(listed)):
                similarity = min(_compute_cosine(rules, item, listed[position]), 1.0)
                if similarity > state.max_similarity[source, column]:
                    state.max_similarity[source, column] = similarity
                    state.penalty[source, column] = rules.max_penalty**similarity
            state.compared_count[source, column] = len(listed)
            cost = cost * state.penalty[source, column]
        if cost < best_cost:
            best_column, best_cost = column, cost
    return best_column


@inline
def _is_eligible(rules: ListRules, state: _ListState, item: int) -> bool:
    for entry in range(rules.group_offsets[item], rules.group_offsets[item + 1]):
        group = rules.groups[entry]
        if state.group_counts[group] >= rules.group_limits[group]:
            return False
    return not state.is_listed[item]


@inline
def _compute_cosine(rules: ListRules, first: int, second: int) -> float:
    left, left_stop = rules.vector_offsets[first], rules.vector_offsets[first + 1]
    right, right_stop = rules.vector_offsets[second], rules.vector_offsets[second + 1]
    total = 0.0
    while left < left_stop and right < right_stop:
        left_index, right_index = rules.vector_indices[left], rules.vector_indices[right]
        if left_index == right_index:
            total += rules.vector_values[left] * rules.vector_values[right]
        left += left_index <= right_index
        right += right_index <= left_index
    return total
