"""Encoding id columns batch by batch, at about four bytes a row."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from cuvee.arrays import Ints, Mask
from cuvee.data.ids import IdMap, cast_to_ids, parse_integer_ids, strip_zero_fraction
from cuvee.limits import MAX_IDS, require_within
from cuvee.tables.number_parsing import NULL_TOKENS
from cuvee.tables.table import Table


def parse_ids(table: Table, batch: pl.DataFrame, column: str) -> pl.Series:
    """Return a column's ids as integers or text, with null for empty fields."""
    values = batch[column]
    if values.dtype.is_float():
        exact_limit = 2.0 ** (53 if values.dtype == pl.Float64 else 24)
        problem = "is an id that has lost digits as a float; store ids as integers or text"
        table.reject_rows(batch, values.fill_nan(None).abs() >= exact_limit, column, problem)
    ids = values if values.dtype in (pl.Int16, pl.Int32) else cast_to_ids(values)
    if ids.dtype == pl.String and (is_empty := ids == "").any():
        return ids.set(is_empty.fill_null(False), None)
    return ids


class IdEncoder:
    """Accumulates the chunks of an id column, and then converts them to indices."""

    def __init__(self, description: str) -> None:
        self._description, self._chunks = description, list[pl.Series]()
        self._text_dtype = pl.Categorical(pl.Categories.random())

    def append(self, ids: pl.Series) -> None:
        if ids.dtype == pl.String and ids.count():
            # Categories save memory, but would dominate the time for a table of a few rows.
            self._chunks.append(ids.cast(self._text_dtype) if self._chunks else ids)
        elif len(ids):
            narrow = ids.cast(pl.Int32, strict=False)
            self._chunks.append(ids if narrow.null_count() > ids.null_count() else narrow)

    def factorize(self) -> tuple[IdMap, Ints]:
        """Return the distinct ids and each row's index, which is -1 for a null."""
        column = self._concatenate_chunks()
        id_map, indices = IdMap.factorize(column.drop_nulls())
        require_within(len(id_map), MAX_IDS, self._description)
        if column.has_nulls():
            indices, present_indices = np.full(len(column), -1, np.int32), indices
            indices[column.is_not_null().to_numpy()] = present_indices
        return id_map, indices

    def _concatenate_chunks(self) -> pl.Series:
        chunks, self._chunks = self._chunks, []
        dtypes, text = {chunk.dtype for chunk in chunks}, self._text_dtype
        if len(dtypes) > 1 and all(dtype.is_integer() for dtype in dtypes):
            chunks = [c.cast(pl.Int128 if pl.UInt64 in dtypes else pl.Int64) for c in chunks]
        elif len(dtypes) > 1:
            chunks = [c if c.dtype == text else c.cast(pl.String).cast(text) for c in chunks]
        return pl.concat(chunks) if chunks else pl.Series(dtype=pl.Int64)


def finalize_ids(
    id_map: IdMap, indices: Ints, has_dropped_rows: bool, is_typed: bool
) -> tuple[IdMap, Ints]:
    """Drop the ids without rows. Those of a text file become integers, if all are spelled so."""
    if has_dropped_rows:
        is_used = np.zeros(len(id_map), np.bool_)
        is_used[indices] = True
        id_map = IdMap(id_map.external_ids.filter(is_used))
        indices = (np.cumsum(is_used, dtype=np.int32) - 1)[indices]
    if is_typed or id_map.external_ids.dtype != pl.String:
        return id_map, indices
    for ids in (id_map.external_ids.tail(1), id_map.external_ids):  # Other text is sorted last.
        if (integers := parse_integer_ids(strip_zero_fraction(ids))).has_nulls():
            return id_map, indices
    id_map, new_indices = IdMap.factorize(cast_to_ids(integers))
    return id_map, new_indices[indices]


def find_null_ids(id_map: IdMap, extra_tokens: Sequence[str] = ()) -> list[str]:
    """Return the ids that mean "missing". Tokens such as NA do so only among numeric ids."""
    if (ids := id_map.external_ids).dtype != pl.String:
        return []
    words = ids.filter(~ids.str.contains(r"^-?\d+(\.\d+)?$"))
    tokens = [*NULL_TOKENS, "(not set)", *extra_tokens]
    if len(words) < min(len(ids), 100) and words.str.to_lowercase().is_in(tokens).all():
        return words.to_list()
    return words.filter(words == "(not set)").to_list()


def match_ids(id_map: IdMap, indices: Ints, ids: list[str]) -> Mask:
    """Return whether each of `indices` is -1 or refers to one of `ids`."""
    is_match = np.zeros(len(id_map) + 1, np.bool_)
    is_match[[*id_map.encode(ids), -1]] = True
    return is_match[indices]
