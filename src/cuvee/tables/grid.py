"""Converting wide formats, grids and adjacency lists, to one row for each user and item."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from cuvee.data.ids import cast_to_ids
from cuvee.errors import CuveeError
from cuvee.tables.ambiguity import AmbiguityError
from cuvee.tables.column_mapping import resolve_column
from cuvee.tables.column_names import get_role, is_named
from cuvee.tables.messages import quote_value
from cuvee.tables.number_parsing import coerce_numbers, is_numeric_column
from cuvee.tables.read_options import ReadOptions
from cuvee.tables.table import LINE, Request, Table


def explode_adjacency_lists(table: Table) -> Table:
    """Return a row for each item of lines that hold a user followed by that user's items."""
    if table.is_typed:
        raise CuveeError(f"--adjacency needs lines of text, and {table.name} has typed columns")
    line = pl.concat_str(pl.exclude(LINE), separator=" ", ignore_nulls=True)
    ids = line.str.extract_all(r"[^\s,;]+").list

    def explode_batch(batch: pl.DataFrame) -> pl.DataFrame:
        lists = batch.select(LINE, user=ids.first(), item=ids.slice(1))
        return lists.explode("item", empty_as_null=True)

    names = ["user", "item"]
    return table.map_batches(explode_batch, table.columns, columns=names, has_header=True)


def unpivot_grid(table: Table, options: ReadOptions) -> Table:
    """Return a row for each non-empty cell. Users and items without ids are numbered from 1."""
    user_column, item_columns = _split_grid_columns(table, options)
    items = item_columns if table.has_header else [str(n + 1) for n in range(len(item_columns))]
    origin = f"from {quote_value(user_column)}" if user_column else "numbered from 1"
    table.notes.append(f"Read a grid of {len(items):,} items, with users {origin} (--user-col).")

    def iter_batches(request: Request) -> Iterator[pl.DataFrame]:
        first_user = 1
        for batch in table.iter_batches({}):
            rows = np.arange(len(batch))
            users = cast_to_ids(batch[user_column]) if user_column else rows + first_user
            cells = pl.DataFrame({LINE: batch[LINE], "user": users})[np.tile(rows, len(items))]
            yield cells.with_columns(
                item=pl.Series(items).gather(np.arange(len(items)).repeat(len(batch))),
                rating=pl.concat([batch[column].cast(pl.String) for column in item_columns]),
            ).drop_nulls("rating")
            first_user += len(batch)

    names = ["user", "item", "rating"]
    return replace(table, columns=names, iter_batches=iter_batches, has_header=True, is_typed=False)


def _split_grid_columns(table: Table, options: ReadOptions) -> tuple[str | None, list[str]]:
    """Return the user column, if there is one, and the item columns."""
    first, *others = table.columns
    if not others:
        raise CuveeError(f"--grid needs several columns, and {table.name} has one")
    if options.user_col is not None and options.user_col.lower() != "none":
        user_column = resolve_column(table, options.user_col, "user")
        return user_column, [column for column in table.columns if column != user_column]

    sample = table.sample.select(pl.all().cast(pl.String))
    values = coerce_numbers(pl.concat(sample.get_columns())).to_numpy().reshape(sample.width, -1)
    leading, cells = values[0], values[1:].T
    marker = pl.Series([options.not_rated], dtype=pl.String).cast(pl.Float64, strict=False)[0]
    is_rated = ~np.isnan(cells) & (cells != marker)
    maximum = cells[is_rated].max(initial=-np.inf)
    if not table.has_header and len(leading) > 2 and len(others) > 5:
        if (leading == is_rated.sum(axis=1)).all():  # As in Jester.
            table.notes.append("Left out the first column, which counts each user's ratings.")
            return None, others
        if marker is None and (leading == (is_rated & (cells != maximum)).sum(axis=1)).all():
            message = f"{maximum:g} seems to mean no rating; give --not-rated {maximum:g}"
            raise AmbiguityError(message, not_rated=f"{maximum:g}")
    if options.user_col is None:
        has_id_name = get_role(first) == "user" or is_named(first, "row label")
        has_text = sample[first].count() > 0 and not is_numeric_column(sample[first], 0.5)
        if (table.has_header and has_id_name) or has_text:
            return first, others
        if len(leading) > 2 and (leading % 1 == 0).all() and len(set(leading)) == len(leading):
            if leading.max() <= maximum:
                problem = "may hold users or ratings; give --user-col 1 or --user-col none"
                raise AmbiguityError(f"the first column of {table.name} {problem}", user_col="1")
            return first, others
    return None, list(table.columns)
