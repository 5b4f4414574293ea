"""Lists of item indices as tables of external ids."""

from typing import Any

import numpy as np
import polars as pl

from cuvee.arrays import Floats, Ints, Longs
from cuvee.compute.selection import TopK
from cuvee.data.metadata import Dataset


def flatten_lists(data: Dataset, lists: TopK, offset: int = 0) -> tuple[Longs, dict[str, Any]]:
    """Return the source row of each listed item, and the columns item, rank, score and any title.

    The first `offset` items of each list are skipped, and ranks go on from there.
    """
    row, column = np.nonzero(lists.items[:, offset:] >= 0)
    column += offset
    items = lists.items[row, column]
    columns = {
        "item": data.items.decode(items),
        "rank": column + 1,
        "score": lists.scores[row, column],
    }
    if data.item_attributes and data.item_attributes.titles is not None:
        columns["title"] = data.item_attributes.titles[items]
    return row, columns


def build_item_table(data: Dataset, items: Ints, scores: Floats) -> pl.DataFrame:
    """Return item, rank, score and any title, for one list."""
    return pl.DataFrame(flatten_lists(data, TopK(items[None], scores[None]))[1])
