"""Recognizing rows that a model already has, so that logs may overlap or be applied twice."""

import hashlib

import numpy as np
import polars as pl

from cuvee.arrays import Mask
from cuvee.data.events import Events
from cuvee.data.ids import normalize_ids
from cuvee.data.ratings import Ratings


def find_order_column(old: Events, new: Events) -> str | None:
    """Return the column, time or position, that tells a repeated row from a repeated event."""
    for name in ("time", "position"):
        if getattr(old, name) is not None and getattr(new, name) is not None:
            return name
    return None


def find_duplicates(old: Events, new: Events, key_columns: list[str], has_returns: bool) -> Mask:
    """Mark the `new` events that equal an `old` one in `key_columns`, value and type.

    Each old event matches at most one new one, since a log may hold equal rows. An event without
    a type matches any type. With `has_returns`, a new event may also have a lower value, because
    the reader has subtracted a later return from it.
    """
    is_duplicate = np.zeros(len(new), np.bool_)
    if not (len(old) and len(new)):
        return is_duplicate
    is_candidate = np.ones(len(old), np.bool_)
    for name in {"user", "item", "time"}.intersection(key_columns):
        is_candidate &= np.isin(getattr(old, name), getattr(new, name))
    old_rows, new_rows = _to_frame(old.take(is_candidate), key_columns), _to_frame(new, key_columns)

    is_untyped, is_any = pl.col("type") == "", pl.lit(True)
    # Each pass matches what the stricter ones before it have left.
    passes = [
        (["value", "type"], is_any, is_any),
        (["value"], is_untyped, is_any),
        (["value"], is_any, is_untyped),
        *([([], is_any, is_any)] if has_returns else []),
    ]
    for further_keys, old_filter, new_filter in passes:
        keys = [*key_columns, *further_keys]
        copy_number = pl.int_range(pl.len()).over(keys).alias("copy")
        matches = (
            new_rows.filter(new_filter)
            .with_columns(copy_number)
            .join(old_rows.filter(old_filter).with_columns(copy_number), [*keys, "copy"])
        )
        if "value" not in keys:
            matches = matches.filter(pl.col("value").is_between(0, pl.col("value_right")))
        is_duplicate[matches["index"].to_numpy()] = True
        new_rows = new_rows.join(matches, "index", "anti", maintain_order="left")
        old_rows = old_rows.filter(~pl.col("index").is_in(matches["index_right"].implode()))
    return is_duplicate


def compute_content_digest(data: Ratings) -> str:
    """Return a digest of the rows that depends on neither their order nor their file format."""
    digest = hashlib.blake2b(digest_size=16)
    for part in (data, data.guests):
        if part is None:
            continue
        has_rows = part.rows.column_counts > 0
        for ids in (part.users.external_ids, part.items.external_ids.filter(has_rows)):
            digest.update("\0".join([*normalize_ids(ids.cast(pl.String)), "\1"]).encode())
        item_ranks = np.cumsum(has_rows, dtype=np.int32)[part.item]
        for array in (part.rows.offsets, item_ranks, part.value, part.time):
            digest.update(b"" if array is None else np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _to_frame(events: Events, key_columns: list[str]) -> pl.DataFrame:
    types: pl.Series | pl.Expr = pl.lit("")
    if events.event_type is not None:
        types = pl.Series(events.event_type_names, dtype=pl.String).gather(events.event_type)
    frame = pl.DataFrame({name: getattr(events, name) for name in [*key_columns, "value"]})
    return frame.with_columns(type=types).with_row_index()
