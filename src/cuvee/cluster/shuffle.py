"""Regroups the rows of chunks into partitions that each hold whole users."""

import zlib
from dataclasses import dataclass, replace
from itertools import repeat
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import polars as pl

from cuvee.arrays import Ints, compute_offsets
from cuvee.cluster.connection import Cluster, Future
from cuvee.cluster.partitions import PartitionPlacement
from cuvee.data.assemble import assemble_events, assemble_ratings
from cuvee.data.events import EventLog, Events
from cuvee.data.ids import IdMap
from cuvee.data.ratings import Kind, Pairs, Ratings

_ORDER_COLUMNS = "time", "position", "session"
_EARLIEST = np.iinfo(np.int32).min


class _Shard(NamedTuple):
    """The rows that one chunk contributes to one partition, with global item indices."""

    users: pl.Series
    log: EventLog


@dataclass(frozen=True)
class PartitionFormat:
    """What all partitions share."""

    items: IdMap
    """Rows of other items are dropped."""
    kind: Kind
    keep_order: bool
    """Keep the times and the event log. Otherwise a partition has only the matrix."""


def build_partitions(
    placement: PartitionPlacement,
    chunks: list[Future],
    partition_format: PartitionFormat,
    shuffle: bool,
) -> list[Future]:
    """Return a partition for each chunk: of its own rows or, with `shuffle`, by a user hash."""
    count, keep_order = len(chunks), repeat(partition_format.keep_order)
    indices = placement.map(_encode_items, chunks, repeat(partition_format.items))
    if shuffle:
        dtypes = placement.cluster.gather(
            placement.map(attrgetter("users.external_ids.dtype"), chunks)
        )
        as_string = pl.String in list(dtypes)
        users = placement.map(attrgetter("users"), chunks)
        assignments = placement.map(hash_ids, users, repeat(count), repeat(as_string))
        shards = [
            placement.map(_extract_shard, chunks, indices, keep_order, assignments, repeat(index))
            for index in range(count)
        ]
    else:
        shards = [[shard] for shard in placement.map(_extract_shard, chunks, indices, keep_order)]
    return placement.map(_merge_shards, shards, repeat(partition_format))


def is_split_by_user(cluster: Cluster, chunks: list[Future]) -> bool:
    """Return whether no user is in two chunks. Batches double, so an overlap is found early."""
    external_ids: list[pl.Series] = []
    get_user_ids = attrgetter("users.external_ids")
    while len(external_ids) < len(chunks):
        batch = chunks[len(external_ids) : 2 * len(external_ids) + 2]
        external_ids += cluster.gather([cluster.submit(get_user_ids, chunk) for chunk in batch])
        if concatenate_ids(external_ids).n_unique() < sum(map(len, external_ids)):
            return False
    return True


def concatenate_ids(external_ids: list[pl.Series]) -> pl.Series:
    """Concatenate ids, as strings if any of them are strings."""
    return pl.concat(
        [ids.to_frame("id") for ids in external_ids], how="vertical_relaxed"
    ).to_series()


# The functions below run on the workers.


def extract_guests(chunk: Ratings) -> Ratings:
    """Return the guests of `chunk` as users. Their ids are session keys, which all chunks share."""
    if (guests := chunk.guests) is None:
        return replace(chunk.select_users(np.empty(0, np.int32)), users=IdMap.from_count(0))
    log = guests.events
    assert log is not None and log.session is not None
    return replace(guests, users=IdMap(pl.Series(log.session[log.offsets[:-1]], dtype=pl.Int64)))


def _encode_items(chunk: Ratings, items: IdMap) -> Ints:
    return items.encode(chunk.items.external_ids)


def hash_ids(ids: IdMap, partition_count: int, hash_as_string: bool) -> Ints:
    """Hash each id to a partition. Polars' own hash may differ between machines."""
    external_ids = ids.external_ids
    if hash_as_string:
        keys = np.array(
            [zlib.crc32(text.encode()) for text in external_ids.cast(pl.String)], np.uint64
        )
    else:
        keys = external_ids.to_numpy().astype(np.uint64)
    hashes = (keys * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)
    return (hashes * np.uint64(partition_count) >> np.uint64(32)).astype(np.int32)


def _extract_shard(
    chunk: Ratings,
    indices: Ints,
    keep_order: bool,
    assignments: Ints | None = None,
    partition: int = 0,
) -> _Shard:
    if not keep_order:
        # Times still decide which of two ratings of a pair is kept.
        chunk = replace(chunk, events=None, time=chunk.time if chunk.kind == "ratings" else None)
    if assignments is not None:
        chunk = chunk.select_users(np.flatnonzero(assignments == partition).astype(np.int32))
    if (indices < 0).any():
        chunk = chunk.take(indices[chunk.item] >= 0)
    log = chunk.events
    if log is None:
        log = EventLog(chunk.rows.offsets, chunk.item, chunk.value, chunk.time)
    return _Shard(chunk.users.external_ids, replace(log, item=indices[log.item]))


def _merge_shards(shards: list[_Shard], partition_format: PartitionFormat) -> Ratings:
    """Assemble a partition. The shards are in file order, which decides among equal times."""
    users, indices = IdMap.factorize(concatenate_ids([shard.users for shard in shards]))
    logs = [shard.log for shard in shards]
    columns = [
        name for name in _ORDER_COLUMNS if any(getattr(log, name) is not None for log in logs)
    ]
    starts = compute_offsets(np.array([len(shard.users) for shard in shards]))
    events = Events.concatenate(
        [
            _to_events(log, indices[start:], columns)
            for log, start in zip(logs, starts, strict=False)
        ]
    )
    items, kind = partition_format.items, partition_format.kind
    if partition_format.keep_order:
        return assemble_events(users, items, events, kind, overwrite=True)
    pairs = Pairs(events.user, events.item, events.time)
    return replace(assemble_ratings(users, items, pairs, events.value, kind, True), time=None)


def _to_events(log: EventLog, user_indices: Ints, columns: list[str]) -> Events:
    """Return the events of `log` with all `columns`. Rows that lack one come first."""
    events = log.to_events()
    missing = [name for name in columns if getattr(events, name) is None]
    filled: dict = {name: np.full(len(events), _EARLIEST, np.int32) for name in missing}
    return replace(events, user=user_indices[events.user], **filled)
