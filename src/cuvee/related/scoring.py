"""The score of a pair of items, and each item's best neighbours by it.

The rate at which item j accompanies item i is a sum over the signals s:

    rate(i, j) = sum_s exp(a_s . f(i)) * exp(b_s . f(j)) * signal_s(i, j) ** EXPONENTS[s]

f are the item features, a and b the weights, and each signal is net of its `base_rate` and
`shrinkage`. The score is rate / (1 + rate).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cuvee.arrays import Doubles, Floats, Ints, Mask
from cuvee.compute.kernel import kernel
from cuvee.compute.selection import TopK
from cuvee.compute.topk import clear_heap, push_heap, sort_heap
from cuvee.related.signals import Signal, SignalKind

EXPONENTS = (1, 1, 2, 3)
"""For each signal. Shared users and shared words mean little until the overlap is large."""

MIN_EXCESS = 0.1
"""The fraction of a signal that counts even at the base rate, so that lists stay full."""

_SIGNAL_COUNT = len(SignalKind)


class SignalWeights(NamedTuple):
    """Matrices of shape (signal_count, feature_count)."""

    source: Doubles
    target: Doubles


@dataclass(frozen=True, eq=False)
class NeighbourScorer:
    """Signals, in the order of `SignalKind`, and each item's factors as a source and a target."""

    signals: tuple[Signal, ...]
    source_factors: Floats
    target_factors: Floats
    rate_exponent: float
    """Undoes the exponent of a signal that stands alone, which keeps its scores readable."""

    @classmethod
    def from_weights(
        cls, signals: tuple[Signal, ...], features: Doubles, weights: SignalWeights
    ) -> NeighbourScorer:
        source, target = (np.exp(features @ matrix.T).astype(np.float32) for matrix in weights)
        exponents = [
            exponent
            for exponent, signal in zip(EXPONENTS, signals, strict=True)
            if len(signal.item_groups.indices)
        ]
        return cls(signals, source, target, 1 / min(exponents, default=1))

    def find_neighbours(self, items: Ints, k: int, excluded_mask: Mask | None = None) -> TopK:
        """Return up to `k` other items with a score above 0, for each of `items`."""
        return self._search_neighbours(items, k, excluded_mask, 0)[0]

    def find_evidence(self, items: Ints, k: int, excluded_mask: Mask) -> tuple[Ints, Floats]:
        """Return the neighbours, and their signals raised to `EXPONENTS` on a third axis."""
        neighbours, evidence = self._search_neighbours(items, k, excluded_mask, _SIGNAL_COUNT)
        return neighbours.items, evidence

    @cached_property
    def _base_rates(self) -> Floats:
        return np.column_stack([signal.base_rate for signal in self.signals])

    def _search_neighbours(
        self, items: Ints, k: int, excluded_mask: Mask | None, evidence_count: int
    ) -> tuple[TopK, Floats]:
        item_count = len(self.target_factors)
        shape = len(items), max(min(k, item_count), 1)
        result = TopK(np.empty(shape, np.int32), np.empty(shape, np.float32))
        evidence = np.zeros((*shape, evidence_count), np.float32)
        _search_rows(
            self.signals,
            np.array(items, np.int32),
            self.source_factors,
            self.target_factors,
            self._base_rates,
            self.rate_exponent,
            np.zeros(item_count, np.bool_) if excluded_mask is None else excluded_mask,
            result,
            evidence,
        )
        return result, evidence


@kernel
def _search_rows(
    signals: tuple[Signal, ...],
    sources: Ints,
    source_factors: Floats,
    target_factors: Floats,
    base_rates: Floats,
    rate_exponent: float,
    excluded_mask: Mask,
    result: TopK,
    evidence: Floats,
) -> None:
    item_count = len(target_factors)
    sums = np.zeros((item_count, _SIGNAL_COUNT), np.float32)
    is_reached, reached = np.zeros(item_count, np.bool_), np.empty(item_count + 1, np.uint32)
    shrinkage = np.empty(_SIGNAL_COUNT, np.float32)
    for row, source in enumerate(sources):
        reached_count = np.uint64(0)
        for kind in range(_SIGNAL_COUNT):
            item_groups, (offsets, indices, values), shrinkages, _ = signals[kind]
            shrinkage[kind] = shrinkages[source]
            for link in range(item_groups.offsets[source], item_groups.offsets[source + 1]):
                group, weight = item_groups.indices[link], item_groups.values[link]
                for entry in range(np.uint64(offsets[group]), np.uint64(offsets[group + 1])):
                    target = np.uint32(indices[entry])
                    sums[target, kind] += weight * values[entry]
                    reached[reached_count] = target  # Kept only if new: no branch to mispredict.
                    reached_count += np.uint64(not is_reached[target])
                    is_reached[target] = True

        heap_items, heap_rates = result.items[row], result.scores[row]
        clear_heap(heap_rates, heap_items)
        for target in reached[:reached_count]:
            rate = np.float32(0)
            for kind in range(_SIGNAL_COUNT):
                value = sums[target, kind]
                excess = max(value - base_rates[target, kind], np.float32(MIN_EXCESS) * value)
                value = excess * value / (value + shrinkage[kind])
                power = value * value if EXPONENTS[kind] > 1 else value
                power = power * value if EXPONENTS[kind] > 2 else power
                sums[target, kind] = power
                rate += source_factors[source, kind] * target_factors[target, kind] * power
            if (
                rate >= heap_rates[0]
                and rate > 0
                and target != source
                and not excluded_mask[target]
            ):
                push_heap(heap_rates, heap_items, rate, np.int32(target))  # type: ignore[arg-type]
        sort_heap(heap_rates, heap_items)

        for column, neighbour in enumerate(heap_items):
            if neighbour >= 0:
                odds = heap_rates[column] ** rate_exponent
                heap_rates[column] = odds / (1 + odds)
                for kind in range(evidence.shape[2]):
                    evidence[row, column, kind] = sums[neighbour, kind]
        for target in reached[:reached_count]:
            is_reached[target] = False
            for kind in range(_SIGNAL_COUNT):
                sums[target, kind] = 0
