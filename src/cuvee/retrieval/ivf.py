"""Approximate top-K by inner product with a Faiss inverted-file (IVF) index.

A model file holds only the centroids and each item's list, as verified arrays. The Faiss index is
rebuilt from them, so no serialized Faiss object is ever read.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated

import numpy as np
lazy import faiss

from cuvee.arrays import Floats, Ints, rows_of
from cuvee.compute.random import create_generator
from cuvee.compute.selection import TopK
from cuvee.compute.threads import over, spans
from cuvee.retrieval.filters import ItemFilter
from cuvee.retrieval.pruned_scan import PrunedScan
from cuvee.stored import Shape, Stored

_MIN_ITEM_COUNT = 100_000
"""Smaller catalogues are always scanned exactly."""

_MIN_SCANNED_COUNT = 4096
"""An exact scan that prunes down to fewer items is as fast as any index."""
_MIN_SPEEDUP = 2
_CALIBRATION_QUERY_COUNT = 256
_CALIBRATION_DEPTH = 200
_TARGET_RECALL = 0.98
_SAMPLES_PER_LIST = 48
_KMEANS_ITERATION_COUNT = 8


class IVFPartition(Stored, tag="ivf_partition"):
    """The k-means clustering of item factors into inverted lists."""

    centroids: Annotated[Floats, Shape("lists", "k")]
    list_index: Annotated[Ints, Shape("items", below="lists")]
    probe_count: int
    """How many lists a query visits to find 98% of its exact top 200."""

    def check_invariants(self) -> None:
        if not 1 <= self.probe_count <= len(self.centroids):
            raise ValueError(
                f"probe_count must be from 1 to {len(self.centroids)}; got {self.probe_count}"
            )


class IVFIndex:
    """The Faiss index for a partition. It holds a copy of the item factors."""

    def __init__(self, partition: IVFPartition, item_factors: Floats) -> None:
        list_count, width = partition.centroids.shape
        self._probe_count = partition.probe_count
        quantizer = faiss.IndexFlatIP(width)
        quantizer.add(partition.centroids)
        self._index = faiss.IndexIVFFlat(quantizer, width, list_count, faiss.METRIC_INNER_PRODUCT)
        factors, lists = np.ascontiguousarray(item_factors), partition.list_index.astype(np.int64)
        with _use_one_thread():
            self._index.add_core(len(factors), faiss.swig_ptr(factors), None, faiss.swig_ptr(lists))

    def search(self, queries: Floats, count: int) -> TopK:
        """Return about the `count` best items for each row of `queries`, padded with item -1."""
        probe_count = self._probe_count * math.ceil(count / _CALIBRATION_DEPTH)
        parameters = faiss.SearchParametersIVF()
        parameters.nprobe = min(probe_count, self._index.nlist)
        with _use_one_thread():
            scores, items = self._index.search(queries, count, params=parameters)
        return TopK(items.astype(np.int32), np.where(items >= 0, scores, -np.inf))


def train_partition(item_factors: Floats, queries: Floats) -> IVFPartition | None:
    """Cluster `item_factors`, or return None where an exact scan is about as fast.

    Args:
        queries: Typical queries, such as the user factors. A sample of them sets `probe_count`.
    """
    if len(item_factors) < _MIN_ITEM_COUNT:
        return None
    generator = create_generator(0, "ivf")
    sample = generator.permutation(np.flatnonzero(queries.any(axis=1)))[:_CALIBRATION_QUERY_COUNT]
    queries, scan = queries[sample], PrunedScan.from_factors(item_factors)
    exact = scan.search(queries, _CALIBRATION_DEPTH, ItemFilter(len(queries)))
    exact_cost = scan.count_scanned_items(queries, exact.scores[:, -1]).sum()
    if exact_cost <= _MIN_SCANNED_COUNT * len(queries):
        return None

    # Sampling by norm gives the items that can rank high the smallest lists.
    list_count, weights = math.isqrt(len(item_factors)), scan.sorted_norms.astype(np.float64)
    sample = generator.choice(scan.order, list_count * _SAMPLES_PER_LIST, p=weights / weights.sum())
    kmeans_seed = int(generator.integers(1 << 30))
    kmeans = faiss.Kmeans(
        item_factors.shape[1], list_count, niter=_KMEANS_ITERATION_COUNT, seed=kmeans_seed
    )
    with _use_one_thread():
        kmeans.train(item_factors[sample])
    centroids = np.asarray(kmeans.centroids)
    list_index = _find_nearest_centroids(item_factors, centroids)

    probe_order = np.argsort(-(queries @ centroids.T), axis=1)
    probe_ranks = np.take_along_axis(probe_order.argsort(axis=1), list_index[exact.items], axis=1)
    probe_count = 1 + int(np.quantile(probe_ranks, _TARGET_RECALL, method="higher"))
    list_sizes = np.bincount(list_index, minlength=list_count)
    index_cost = list_sizes[probe_order[:, :probe_count]].sum() + list_count * len(queries)
    if _MIN_SPEEDUP * index_cost > exact_cost:
        return None
    return IVFPartition(centroids, list_index, probe_count)


def update_partition(
    partition: IVFPartition | None,
    item_factors: Floats,
    queries: Floats,
    old_item: Ints,
    changed_items: Ints,
) -> IVFPartition | None:
    """Return the partition of an updated catalogue. Existing centroids are kept.

    Args:
        old_item: The previous index of each item; -1 for a new one.
        changed_items: The items whose factors changed.
    """
    if partition is None:
        return train_partition(item_factors, queries)
    list_index = rows_of(partition.list_index, old_item)
    moved = np.union1d(changed_items, np.flatnonzero(old_item < 0))
    list_index[moved] = _find_nearest_centroids(item_factors[moved], partition.centroids)
    return replace(partition, list_index=list_index)


def _find_nearest_centroids(vectors: Floats, centroids: Floats) -> Ints:
    nearest = np.empty(len(vectors), np.int32)

    def assign_chunk(start: int, stop: int) -> None:
        with _use_one_thread():
            nearest[start:stop] = faiss.knn(vectors[start:stop], centroids, 1)[1][:, 0]

    over(spans(len(vectors)), assign_chunk)
    return nearest


@contextmanager
def _use_one_thread() -> Iterator[None]:
    """Keep Faiss on the calling thread, so that the thread budget holds and results repeat."""
    thread_count = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(thread_count)
