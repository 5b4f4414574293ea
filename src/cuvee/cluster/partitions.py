"""Ratings partitioned by user across the workers, and map and reduce over the partitions."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import batched, repeat
from operator import attrgetter
from typing import Any

import numpy as np

from cuvee.arrays import Ints
from cuvee.cluster.connection import Cluster, Future
from cuvee.data.guests import append_guests
from cuvee.data.ids import IdMap
from cuvee.data.metadata import DatasetMetadata, MarginalCounts
from cuvee.data.ratings import Ratings
from cuvee.ensemble.graph import remove_dislikes

_REDUCTION_FAN_IN = 4
_MAX_SAMPLE_SIZE = 1_000_000
_MAX_CONCURRENT_BLOCKS = 4
"""Bounds the partial results that a fast worker holds while it waits for a slow one."""


def _sum_arrays(arrays: list[np.ndarray]) -> np.ndarray:
    return reduce(np.add, arrays)


class PartitionPlacement:
    """The preferred worker of each partition. Only a lost worker's partitions are reassigned."""

    def __init__(self, cluster: Cluster, partition_count: int) -> None:
        self.cluster = cluster
        workers = cluster.wait_for_workers()
        self.addresses = [
            workers[n * len(workers) // partition_count] for n in range(partition_count)
        ]

    def map(self, function: Callable[..., Any], *iterables: Iterable[Any]) -> list[Future]:
        """Like the built-in `map`, but submit call n to the worker of partition n."""
        task_counts = Counter(dict.fromkeys(self.cluster.wait_for_workers(), 0))
        task_counts.update(address for address in self.addresses if address in task_counts)
        for n, address in enumerate(self.addresses):
            if address not in task_counts:
                self.addresses[n] = min(task_counts, key=task_counts.__getitem__)
                task_counts[self.addresses[n]] += 1
        digest_cache: dict[int, Any] = {}
        return [
            self.cluster.submit(
                function,
                *arguments,
                preferred_worker=address,
                task_count=task_counts[address],
                digest_cache=digest_cache,
            )
            for address, *arguments in zip(self.addresses, *iterables, strict=False)
        ]

    def tree_reduce(
        self, values: list[Future], combine: Callable[[list[Any]], Any] = _sum_arrays
    ) -> Future:
        """Combine one value per partition in a fixed tree, so that rounding is reproducible."""
        addresses = self.addresses
        while len(values) > 1:
            addresses = addresses[::_REDUCTION_FAN_IN]
            values = [
                self.cluster.submit(
                    combine,
                    values[n * _REDUCTION_FAN_IN :][:_REDUCTION_FAN_IN],
                    preferred_worker=address,
                )
                for n, address in enumerate(addresses)
            ]
        return values[0]


@dataclass(frozen=True)
class Partitions:
    """One future per partition, whose value is a `Ratings` of its users over all items."""

    placement: PartitionPlacement
    futures: list[Future]
    user_indices: list[Ints]
    """For each partition, the indices of its users in `metadata.users`."""
    metadata: DatasetMetadata

    @property
    def cluster(self) -> Cluster:
        return self.placement.cluster

    def merge_user_rows(self, partition_rows: Iterable[np.ndarray]) -> np.ndarray:
        """Merge one array per partition, with a row per user, into an array over all users."""
        merged = None
        for indices, rows in zip(self.user_indices, partition_rows, strict=True):
            if merged is None:
                merged = np.empty((len(self.metadata.users), *rows.shape[1:]), rows.dtype)
            merged[indices] = rows
        assert merged is not None
        return merged

    def gather_user_rows(
        self, results: list[Future], select_rows: Callable[[Any], np.ndarray]
    ) -> np.ndarray:
        """Apply `select_rows` to each of `results` on its worker, then `merge_user_rows`."""
        return self.merge_user_rows(self.cluster.gather(self.placement.map(select_rows, results)))

    def sum_results(self, results: list[Future]) -> Any:
        """Return the sum of one array or number per partition."""
        return self.cluster.get_result(self.placement.tree_reduce(results))

    def sample_column(self, name: str) -> np.ndarray:
        """Return a column of `Ratings`, evenly sampled if it has over a million values."""
        stride = 1 + len(self.metadata) // _MAX_SAMPLE_SIZE
        samples = self.placement.map(_sample_column, self.futures, repeat(name), repeat(stride))
        return np.concatenate(list(self.cluster.gather(samples)))

    def map_item_blocks[Block](
        self, submit_block: Callable[[Block], Future], blocks: list[Block]
    ) -> Iterator[Any]:
        """Yield the value of `submit_block(block)` for each block, with few in progress at once."""
        for batch in batched(blocks, _MAX_CONCURRENT_BLOCKS, strict=False):
            yield from self.cluster.gather([submit_block(block) for block in batch])

    def count_rows(self, subsets: list[Future]) -> MarginalCounts:
        """Return each user's and item's number of rows in `subsets`, one of each partition."""
        return MarginalCounts(
            self.gather_user_rows(subsets, attrgetter("rows.counts")),
            self.sum_results(self.placement.map(attrgetter("rows.column_counts"), subsets)),
        )

    def select_implicit_feedback(self, dislike_threshold: float | None) -> Partitions:
        """Return what an implicit-feedback model trains on: guests too, and no dislikes.

        Guests follow the other users. Of the metadata, only counts and the scale are updated.
        """
        with_guests = self.placement.map(append_guests, self.futures)
        futures = self.placement.map(remove_dislikes, with_guests, repeat(dislike_threshold))
        summaries = self.placement.map(attrgetter("rows.counts", "scale"), futures)
        user_counts, scales = zip(*self.cluster.gather(summaries), strict=True)
        user_indices, user_count = [], len(self.metadata.users)
        for indices, counts in zip(self.user_indices, user_counts, strict=True):
            guests = np.arange(user_count, user_count + len(counts) - len(indices), dtype=np.int32)
            user_indices.append(np.append(indices, guests))
            user_count += len(guests)
        metadata = replace(self.metadata, users=IdMap.from_count(user_count))
        selected = Partitions(self.placement, futures, user_indices, metadata)
        rows = selected.count_rows(futures)
        pairs = zip(scales, user_counts, strict=True)
        extremes = [end for scale, counts in pairs if counts.any() for end in scale] or [0.0]
        scale = min(extremes), max(extremes)
        return replace(selected, metadata=replace(metadata, rows=rows, scale=scale))

    def compute_rmse(self, squared_error: float) -> float:
        """Convert the total `squared_error` in standardized units to an RMSE in rating units."""
        return self.metadata.std * math.sqrt(max(squared_error, 0) / len(self.metadata))


# The functions below run on the workers.


def _sample_column(partition: Ratings, name: str, stride: int) -> np.ndarray:
    column = getattr(partition, name)
    return np.empty(0, np.int32) if column is None else column[::stride].copy()
