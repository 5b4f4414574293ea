"""Recommendations that another system made, as a table."""

from typing import Any

import polars as pl

from cuvee.errors import CuveeError
from cuvee.tables.column_mapping import map_columns
from cuvee.tables.column_names import find_named, get_role
from cuvee.tables.columns import load_side_table
from cuvee.tables.read_options import ReadOptions


def read_ranked_lists(source: Any, options: ReadOptions) -> pl.DataFrame:
    """Return the rows of `source`, each user's best first: item and, if it has them, user and time.

    The order is by a `rank` column, else by a descending `score`, else that of the rows. `time` is
    in seconds since `EPOCH`. Of `options`, `user_col` and `item_col` apply if `source` has them.

    Raises:
        CuveeError: The table is unreadable or empty, or a column is ambiguous or invalid.
    """
    loaded = load_side_table(source, options)
    table, names = loaded.table, loaded.table.columns
    given = {key: name for key in ("user_col", "item_col") if (name := vars(options)[key]) in names}
    mapping = map_columns(table, ReadOptions(**given), ["user", "item"], user_optional=True)
    frame = pl.DataFrame({role: loaded.parse_ids(name) for role, name in mapping.items()})
    if times := [*find_named(names, "cutoff"), *(n for n in names if get_role(n) == "time")]:
        frame = frame.with_columns(time=loaded.parse_times(times[0]))
        table.reject_rows(loaded.rows, frame["time"].is_null(), times[0], "is not a date")
    if keys := find_named(names, "rank", "score"):
        key, is_score = loaded.parse_numbers(keys[0]), not find_named(keys, "rank")
        frame = frame.sort(key, descending=is_score, nulls_last=True, maintain_order=True)
    if (frame := frame.drop_nulls()).is_empty():
        raise CuveeError(f"{table.name} has no recommendations to compare with")
    return frame
