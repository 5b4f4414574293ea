"""Loads files into partitions. Ratings stay on the workers; the client sees only ids and counts."""

import math
from dataclasses import replace
from itertools import repeat
from operator import attrgetter
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import polars as pl

from cuvee import progress
from cuvee.arrays import Floats, Ints, Longs
from cuvee.cluster.connection import Cluster, Future
from cuvee.cluster.files import (
    ReadPlan,
    concatenate_frames,
    infer_read_options,
    plan_chunks,
    read_chunk,
    sample_chunk,
)
from cuvee.cluster.partitions import PartitionPlacement, Partitions
from cuvee.cluster.raw_shuffle import has_dependent_rows, has_ranked_positions, read_by_user
from cuvee.cluster.shuffle import (
    PartitionFormat,
    build_partitions,
    concatenate_ids,
    extract_guests,
    is_split_by_user,
)
from cuvee.data.ids import IdMap
from cuvee.data.metadata import DatasetMetadata, MarginalCounts
from cuvee.data.ratings import MAX_LEVELS, Kind, Ratings
from cuvee.limits import MAX_IDS, require_within
from cuvee.tables.messages import quote_values

type _Layout = Literal["by user", "regrouped", "mixed"]
"""Each user is in one chunk as in the files, or after a shuffle of raw rows; or is in several."""


class _PartitionStatistics(NamedTuple):
    """The counts and rating statistics of one partition."""

    users: pl.Series
    user_counts: Longs
    row_count: int
    mean: float
    variance: float
    scale: tuple[float, float]
    levels: Floats | None
    has_order: bool


def load_partitions(
    cluster: Cluster,
    directory: str | PathLike[str],
    read_options: dict[str, Any],
    partition_count: int | None = None,
    items: IdMap | None = None,
    keep_order: bool = False,
) -> Partitions:
    """Read `directory` on the workers and partition it by user.

    Args:
        items: The item index to use. Rows of other items are dropped.
        keep_order: Keep the times and the event log.
    """
    directory = Path(directory).absolute()
    with progress.track_task("Reading partitions"):
        plan = cluster.get_result(cluster.submit(plan_chunks, directory, partition_count))
        placement = PartitionPlacement(cluster, len(plan.chunks))
        chunks, kind, layout = _read_chunks(placement, plan, directory, read_options, keep_order)
        guest_counts = list(cluster.gather(placement.map(_count_guest_rows, chunks)))
        notes = list(cluster.get_result(cluster.submit(attrgetter("notes"), chunks[0]))[:1])
        if items is None:
            chunk_items = placement.map(attrgetter("items.external_ids"), chunks)
            external_ids = cluster.get_result(placement.tree_reduce(chunk_items, _unite_ids))
            items = IdMap.factorize(external_ids)[0]
            require_within(len(items), MAX_IDS, "items")

        partition_format = PartitionFormat(items, kind, keep_order)
        futures = build_partitions(placement, chunks, partition_format, layout == "mixed")
        if any(guest_counts):
            guests = build_partitions(
                placement, placement.map(extract_guests, chunks), partition_format, shuffle=True
            )
            futures = placement.map(_attach_guests, futures, guests)
            notes.append(f"Kept {sum(guest_counts):,} rows with no user as guest sessions.")
        del chunks  # Releases the workers' memory.
        statistics = list(cluster.gather(placement.map(_compute_statistics, futures)))
        column_counts = placement.map(attrgetter("rows.column_counts"), futures)
        item_counts = cluster.get_result(placement.tree_reduce(column_counts))

    metadata, users = _build_metadata(statistics, items, item_counts, kind)
    method = "without a shuffle" if layout == "by user" else "with a shuffle"
    notes.append(f"Split the users into {len(futures):,} partitions, {method}.")
    if dropped_count := plan.row_count - len(metadata) - sum(guest_counts):
        notes.append(f"{dropped_count:,} rows were dropped, or merged with a duplicate pair.")
    if plan.skipped_files:
        notes.append(f"Skipped files that are not Parquet: {quote_values(plan.skipped_files)}.")
    return Partitions(placement, futures, users, replace(metadata, notes=tuple(notes)))


def _read_chunks(
    placement: PartitionPlacement,
    plan: ReadPlan,
    directory: Path,
    read_options: dict[str, Any],
    keep_order: bool,
) -> tuple[list[Future], Kind, _Layout]:
    """Return the `Ratings` of each chunk, their kind, and how users are spread over them."""
    cluster = placement.cluster
    samples = placement.map(sample_chunk, plan.chunks, repeat(plan.row_count))
    sample = placement.tree_reduce(samples, concatenate_frames)
    inferred = cluster.submit(infer_read_options, sample, directory, read_options)
    read_options = cluster.get_result(inferred)
    chunks, kind = (
        placement.map(read_chunk, plan.chunks, repeat(read_options)),
        read_options["kind"],
    )
    is_split = is_split_by_user(cluster, chunks)
    # That proves nothing for returns: a chunk does not list a user who has only a return in it.
    checks = placement.map(has_dependent_rows, chunks, repeat(keep_order))
    if keep_order and not is_split:
        checks.append(cluster.submit(has_ranked_positions, sample, read_options))
    if len(chunks) > 1 and any(cluster.gather(checks)):
        del chunks  # Releases the workers' memory.
        return read_by_user(placement, plan.chunks, read_options), kind, "regrouped"
    return chunks, kind, "by user" if is_split else "mixed"


def _build_metadata(
    statistics: list[_PartitionStatistics], items: IdMap, item_counts: Longs, kind: Kind
) -> tuple[DatasetMetadata, list[Ints]]:
    users, indices = IdMap.factorize(concatenate_ids([entry.users for entry in statistics]))
    require_within(len(users), MAX_IDS, "users")
    user_counts = np.empty(len(users), np.int64)
    user_counts[indices] = np.concatenate([entry.user_counts for entry in statistics])

    nonempty, total = (
        [entry for entry in statistics if entry.row_count],
        max(int(item_counts.sum()), 1),
    )
    mean = math.fsum(entry.row_count * entry.mean for entry in nonempty) / total
    sum_of_squares = math.fsum(
        entry.row_count * (entry.variance + (entry.mean - mean) ** 2) for entry in nonempty
    )
    extremes = [end for entry in nonempty for end in entry.scale] or [0.0]
    scale = min(extremes), max(extremes)
    std = math.sqrt(sum_of_squares / total) if scale[0] < scale[1] else 1.0
    counts = MarginalCounts(user_counts, item_counts)
    levels, has_order = _merge_levels(statistics), any(entry.has_order for entry in statistics)
    metadata = DatasetMetadata(users, items, counts, kind, mean, std, scale, levels, (), has_order)
    return metadata, np.split(indices, np.cumsum([len(entry.users) for entry in statistics])[:-1])


def _merge_levels(statistics: list[_PartitionStatistics]) -> Floats | None:
    """Return what `Ratings.levels` would be for all partitions together."""
    partition_levels = [entry.levels for entry in statistics if entry.levels is not None]
    if len(partition_levels) < len(statistics):
        return None
    levels = np.unique(np.concatenate(partition_levels))
    return levels if len(levels) <= MAX_LEVELS else None


# The functions below run on the workers.


def _unite_ids(external_ids: list[pl.Series]) -> pl.Series:
    return concatenate_ids(external_ids).unique()


def _count_guest_rows(chunk: Ratings) -> int:
    return len(chunk.guests or ())


def _attach_guests(partition: Ratings, guests: Ratings) -> Ratings:
    return replace(partition, guests=guests)


def _compute_statistics(partition: Ratings) -> _PartitionStatistics:
    variance = partition.std**2 if partition.scale[0] < partition.scale[1] else 0.0
    return _PartitionStatistics(
        partition.users.external_ids,
        partition.rows.counts,
        len(partition),
        partition.mean,
        variance,
        partition.scale,
        partition.levels,
        partition.has_order,
    )
