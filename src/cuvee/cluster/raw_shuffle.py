"""Regroups raw rows by user before they are read, where a row's meaning depends on other rows.

A return cancels an earlier purchase, a row without a time precedes its user's others, and positions
that are not 32-bit integers become ranks. Raw rows are larger than the shards of `shuffle`, so this
is only for such tables.
"""

from itertools import repeat
from typing import Any

import polars as pl

from cuvee import tables
from cuvee.arrays import Ints
from cuvee.cluster.connection import Future
from cuvee.cluster.files import Chunk, concatenate_frames, read_frame
from cuvee.cluster.partitions import PartitionPlacement
from cuvee.cluster.shuffle import hash_ids
from cuvee.data.ids import IdMap, normalize_ids
from cuvee.data.ratings import Ratings
from cuvee.tables.accounting import IMPUTED_ORDER_NOTE, RETURNS_REASON, has_note
from cuvee.tables.column_mapping import ColumnMapping, apply_export_layout, map_columns
from cuvee.tables.id_columns import parse_ids
from cuvee.tables.orders import fill_order_lines
from cuvee.tables.table import Table


def read_by_user(
    placement: PartitionPlacement, chunks: list[Chunk], read_options: dict[str, Any]
) -> list[Future]:
    """Return as many `Ratings` as `chunks`, each read from all the rows of its users."""
    rows = placement.map(_assign_rows, chunks, repeat(read_options), repeat(len(chunks)))
    shards = [placement.map(_select_rows, rows, repeat(index)) for index in range(len(chunks))]
    return placement.map(_read_shards, shards, repeat(read_options))


# The functions below run on the workers.


def has_dependent_rows(chunk: Ratings, keep_order: bool) -> bool:
    """Return whether the reader found returns or, with `keep_order`, filled in times."""
    has_imputed_order = keep_order and has_note(chunk.notes, IMPUTED_ORDER_NOTE)
    return has_imputed_order or has_note(chunk.notes, RETURNS_REASON)


def has_ranked_positions(sample: pl.DataFrame, read_options: dict[str, Any]) -> bool:
    """Return whether the reader would replace the positions with their ranks."""
    if (name := _map_columns(Table.from_frame(sample), read_options).get("order")) is None:
        return False
    positions = sample[name].cast(pl.Float64, strict=False).drop_nans().drop_nulls()
    return not positions.cast(pl.Int32, strict=False).eq_missing(positions).all()


def _map_columns(table: Table, read_options: dict[str, Any]) -> ColumnMapping:
    options = tables.ReadOptions.from_keywords(read_options)
    return map_columns(table, apply_export_layout(table, options))


def _assign_rows(
    chunk: Chunk, read_options: dict[str, Any], partition_count: int
) -> tuple[pl.DataFrame, Ints]:
    """Return the rows, and the partition of each: by its user or, for a guest, by its session."""
    table = Table.from_frame(read_frame(chunk))
    mapping = _map_columns(table, read_options)
    rows = pl.concat(fill_order_lines(table, mapping).iter_batches({}), how="vertical_relaxed")
    keys = _parse_keys(table, rows, mapping["user"])
    if "session" in mapping:
        is_guest = keys.is_in(["", *read_options.get("guest_ids", "").split(",")])
        keys = _parse_keys(table, rows, mapping["session"]).zip_with(is_guest, keys)
    ids, indices = IdMap.factorize(keys)
    return rows.select(table.columns), hash_ids(ids, partition_count, True)[indices]


def _parse_keys(table: Table, rows: pl.DataFrame, column: str) -> pl.Series:
    return normalize_ids(parse_ids(table, rows, column).cast(pl.String)).fill_null("")


def _select_rows(rows: tuple[pl.DataFrame, Ints], partition: int) -> pl.DataFrame:
    frame, partitions = rows
    return frame.filter(partitions == partition)


def _read_shards(shards: list[pl.DataFrame], read_options: dict[str, Any]) -> Ratings:
    return tables.read(concatenate_frames(shards), allow_empty=True, **read_options)
