"""Reading (user, item) queries, keeping the source's rows and columns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from cuvee.arrays import Doubles
from cuvee.data.ratings import EPOCH, Ratings
from cuvee.tables.column_mapping import map_columns
from cuvee.tables.columns import LoadedTable
from cuvee.tables.compact import load_compact
from cuvee.tables.read_options import ReadOptions


@dataclass(frozen=True)
class PairTable:
    """Queries in the source's order."""

    table: pl.DataFrame
    """All columns of the source."""
    user: pl.Series
    item: pl.Series
    time: Doubles | None
    """Seconds since `EPOCH`, with NaN for a missing value; None if the source has no times."""


def read_pairs(source: Any, **read_options: Any) -> PairTable:
    """Read queries from any table, from (user, item[, time]) tuples, or from `Ratings`."""
    options = ReadOptions.from_keywords(read_options)
    if isinstance(source, list | tuple) and not source:
        source = {"user": [], "item": []}
    if (ratings := source if isinstance(source, Ratings) else load_compact(source)) is not None:
        source = {"user": ratings.users.decode(ratings.user)}
        source["item"] = ratings.items.decode(ratings.item)
        if ratings.time is not None:
            source["time"] = pl.from_epoch(pl.Series(ratings.time.astype(np.int64) + EPOCH), "s")
    loaded = LoadedTable.load(source, options)
    mapping = map_columns(loaded.table, options, ("user", "item", "time"))
    user, item = loaded.parse_ids(mapping["user"]), loaded.parse_ids(mapping["item"])
    time = None
    if "time" in mapping:
        time = loaded.parse_times(mapping["time"]).cast(pl.Float64).to_numpy(writable=True)
    names = {} if loaded.table.has_header else {column: role for role, column in mapping.items()}
    return PairTable(loaded.frame.rename(names), user, item, time)
