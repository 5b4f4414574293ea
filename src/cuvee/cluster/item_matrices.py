"""Transition and co-occurrence models on partitions.

Their counts add up over users. For one block of items at a time, each partition counts with the
model's own kernel, and the workers sum the counts and only then keep each item's neighbours.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import repeat
from operator import add, attrgetter, methodcaller
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from cuvee import progress
from cuvee.arrays import Floats, Ints, Longs, compute_offsets
from cuvee.cluster.connection import Future
from cuvee.cluster.partitions import Partitions
from cuvee.compute.memory import require_memory
from cuvee.compute.threads import split_rows_by_nnz
from cuvee.data.csr import CSRPattern
from cuvee.data.ids import IdMap
from cuvee.data.ratings import Ratings
from cuvee.models.base import TrainingContext
from cuvee.models.implicit.base import (
    REFERENCE_TIME_QUANTILE,
    compute_decayed_counts,
    compute_time_quantile,
)
from cuvee.models.implicit.cooccurrence import EventKNN
from cuvee.models.implicit.cooccurrence_counts import Cooccurrence, CooccurrenceCounts
from cuvee.models.implicit.item_to_item import compute_count_ratios
from cuvee.models.sequential.base import get_event_log
from cuvee.models.sequential.counting import TransitionCounter, concatenate_rows, prune_rows
from cuvee.models.sequential.transitions import TransitionModel
from cuvee.models.unbound import UnboundModel
from cuvee.retrieval.filters import ItemFilter
from cuvee.retrieval.sparse_scores import CSRArrays, SparseScores

_BLOCK_ENTRY_COUNT = 1 << 24
"""The summed counts of a block of items have at most about so many entries."""

type _Block = tuple[int, int]


def train_transitions(
    model: TransitionModel, data: Partitions, run: TrainingContext
) -> UnboundModel:
    """Train the same matrix as `model.train`, up to rounding."""
    placement = data.placement
    reference_time = repeat(_estimate_reference_time(data) if model.half_life else 0)
    weights = placement.map(model.weight_events, data.futures, reference_time)
    totals = data.cluster.gather(placement.map(partial(np.sum, dtype=np.float64), weights))
    event_count = sum(data.cluster.gather(placement.map(len, weights)))
    mean = math.fsum(totals) / event_count if event_count else 1.0
    counters = placement.map(model.build_counter, data.futures, weights, repeat(mean))
    matrix = model.compute_matrix(_PartitionedTransitions(data, counters))
    return UnboundModel(model.build_fitted(get_event_log(_build_empty_ratings(data)), matrix))


def train_event_knn(model: EventKNN, data: Partitions, run: TrainingContext) -> UnboundModel:
    """Train the same neighbours as `EventKNN.train`, up to rounding."""
    placement, metadata = data.placement, data.metadata
    trend_factors = np.ones(len(metadata.items), np.float32)
    if model.trend is not None and len(metadata):
        arguments = repeat(model.trend), repeat(_estimate_reference_time(data))
        recent = data.sum_results(placement.map(compute_decayed_counts, data.futures, *arguments))
        trend_factors = compute_count_ratios(recent, metadata.rows.column_counts)
    history = model.build_history_fields(_build_empty_ratings(data))
    if model.weighted:
        history["value_scale"] = model.compute_value_scale(metadata, data.sample_column("value"))
    sets = placement.map(model.get_cooccurrence_sets, data.futures)
    counters = placement.map(Cooccurrence.from_sets, sets, repeat(model.activity))
    cooccurrence = _PartitionedCooccurrence(data, counters)
    return UnboundModel(model.build_fitted(cooccurrence, trend_factors, history))


@dataclass(frozen=True)
class _PartitionedCounts:
    """One counter for each partition, on its worker."""

    data: Partitions
    counters: list[Future]

    def sum_over_counters(self, function: Callable[[Any], Any]) -> Any:
        return self.data.sum_results(self.data.placement.map(function, self.counters))

    def reduce_rows[Result](
        self,
        row_bounds: Longs,
        count_rows: Callable[[Any, _Block], CSRArrays],
        select: Callable[[SparseScores], Result],
    ) -> Iterator[Result]:
        """Yield `select` of the summed `count_rows(counter, block)` for consecutive blocks."""
        placement, item_count = self.data.placement, len(row_bounds)
        offsets = compute_offsets(np.minimum(row_bounds, item_count))
        blocks = split_rows_by_nnz(offsets, _BLOCK_ENTRY_COUNT)

        def submit_block(block: _Block) -> Future:
            rows = placement.map(count_rows, self.counters, repeat(block))
            total = placement.tree_reduce(rows, partial(_sum_rows, item_count))
            return self.data.cluster.submit(_select_entries, select, total, item_count)

        with progress.track_task("Counting pairs of items", len(blocks)) as advance:
            for result in self.data.map_item_blocks(submit_block, blocks):
                yield result
                advance()


class _PartitionedTransitions(_PartitionedCounts):
    """The `TransitionCounts` of all partitions."""

    @cached_property
    def item_totals(self) -> Floats:
        return self.sum_over_counters(attrgetter("item_totals"))

    @cached_property
    def item_counts(self) -> Longs:
        return self.sum_over_counters(attrgetter("item_counts"))

    def count_transitions(
        self, after: Floats, before: Floats, priority: Floats, max_count: int
    ) -> CSRArrays:
        bounds = self.sum_over_counters(methodcaller("compute_row_bounds", len(after)))
        byte_count = 16 * int(np.minimum(bounds, min(max_count, len(bounds))).sum())
        require_memory(byte_count, f"the transitions of {len(bounds):,} items")
        count_rows = partial(_count_transitions, after, before)
        select = partial(prune_rows, max_count=max_count, priority=priority)
        return concatenate_rows(list(self.reduce_rows(bounds, count_rows, select)))


class _PartitionedCooccurrence(_PartitionedCounts, CooccurrenceCounts):
    @cached_property
    def degrees(self) -> Floats:
        return self.sum_over_counters(attrgetter("degrees"))

    @cached_property
    def entry_count(self) -> int:
        return int(self.sum_over_counters(attrgetter("entry_count")))

    def find_neighbours(self, count: int, target_scale: Floats) -> tuple[Ints, Floats]:
        bounds = self.sum_over_counters(attrgetter("row_bounds"))
        byte_count = 16 * len(bounds) * min(count, len(bounds))
        require_memory(byte_count, f"{count} neighbours of {len(bounds):,} items")
        select = partial(_select_neighbours, count, target_scale.astype(np.float32))
        blocks = self.reduce_rows(bounds, _count_cooccurrences, select)
        neighbours, scores = map(np.concatenate, zip(*blocks, strict=True))
        return neighbours, scores


def _estimate_reference_time(data: Partitions) -> int:
    times = data.sample_column("time")
    return compute_time_quantile(times, REFERENCE_TIME_QUANTILE) if len(times) else 0


def _build_empty_ratings(data: Partitions) -> Ratings:
    items = data.metadata.items
    rows = CSRPattern(np.zeros(1, np.int64), np.empty(0, np.int32), len(items))
    return Ratings(IdMap.from_count(0), items, rows, np.empty(0, np.float32))


# The functions below run on the workers.


def _count_transitions(
    after: Floats, before: Floats, counter: TransitionCounter, block: _Block
) -> CSRArrays:
    priority = np.ones(counter.item_count, np.float32)
    return counter.count_transitions(after, before, priority, counter.item_count, block)


def _count_cooccurrences(counter: Cooccurrence, block: _Block) -> CSRArrays:
    return counter.count_rows(*block)


def _sum_rows(item_count: int, parts: list[CSRArrays]) -> CSRArrays:
    shape = len(parts[0][0]) - 1, item_count
    total = reduce(add, (csr_array(part[::-1], shape) for part in parts))
    return total.indptr.astype(np.int64), total.indices.astype(np.int32), total.data


def _select_entries[Result](
    select: Callable[[SparseScores], Result], rows: CSRArrays, item_count: int
) -> Result:
    return select(SparseScores(*rows, item_count))


def _select_neighbours(
    count: int, target_scale: Floats, shared: SparseScores
) -> tuple[Ints, Floats]:
    offsets, items, values = shared.arrays
    scores = SparseScores(offsets, items, values * target_scale[items], shared.item_count)
    return scores.search_items(count, ItemFilter(len(offsets) - 1))
