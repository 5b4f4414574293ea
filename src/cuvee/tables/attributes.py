"""Reading a table of user or item attributes, and aligning its rows with their ids."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from cuvee.arrays import Ints
from cuvee.data.attributes import SideFeatures
from cuvee.data.ids import IdMap
from cuvee.errors import CuveeError
from cuvee.tables.column_names import (
    find_named,
    get_role,
    is_named,
    normalize_column_name,
    rank_roles,
)
from cuvee.tables.columns import LoadedTable, load_side_table
from cuvee.tables.features import extract_side_features
from cuvee.tables.messages import format_count, quote_value, quote_values
from cuvee.tables.read_options import ReadOptions

_MAX_CONFLICT_SHARE = 0.05
"""A column is an attribute if at most this share of the ids have several values in it."""


@dataclass(frozen=True)
class AttributeReadResult:
    ids: IdMap
    """The given ids, followed by those that only the table has."""
    attributes: SideFeatures
    notes: list[str]


def read_attributes(
    source: Any, ids: IdMap, role: str, options: ReadOptions, allow_all_new: bool
) -> AttributeReadResult:
    """Read the attributes of users or items.

    Args:
        source: What `open_table` takes.
        ids: The users or items of the interactions.
        role: "user" or "item".
        options: Only the encoding and the name of the id column apply.
        allow_all_new: Whether the table may have none of `ids`.

    Raises:
        CuveeError: The table is unreadable, or no column of it holds the ids.
    """
    loaded = load_side_table(source, options)
    table, key_hint = loaded.table, getattr(options, f"{role}_col")
    key = find_key_column(loaded, ids, role, key_hint, allow_all_new)
    all_ids = ids.append_ids(external_ids := loaded.parse_ids(key))
    indices = all_ids.encode(external_ids)
    frame, varying_names = _align_rows(loaded.frame, indices, len(all_ids), key)
    attributes, roles = extract_side_features(frame, key, role == "item", table.has_header)

    notes = [f"From {table.name}, took {quote_value(key)} as {role}, {roles}.", *table.notes]
    if varying_names:
        names = quote_values(varying_names)
        notes.append(f"Did not use {names}, which differ among the rows of one {role}.")
    for count, noun, template in (
        (len(all_ids) - len(ids), role, "Added {} with attributes and no rows."),
        (len(all_ids) - frame[key].count(), role, "Found no attributes for {}."),
        (int((indices < 0).sum()), "row", "Left out {} of attributes, for empty ids."),
    ):
        if count:
            notes.append(template.format(format_count(count, noun)))
    return AttributeReadResult(all_ids, attributes, notes)


def _align_rows(
    frame: pl.DataFrame, indices: Ints, id_count: int, key: str
) -> tuple[pl.DataFrame, list[str]]:
    """Return a row for each id, and the names of the dropped columns, which vary within an id.

    In a log, such columns describe the event and not its item. Where only a few ids have
    conflicting values, those are typos or corrections, and the most frequent value counts.
    """
    frame, id_index = frame.filter(indices >= 0), pl.Series("id", indices[indices >= 0])
    repeated_count = int((np.bincount(id_index) > 1).sum())
    max_conflict_count = max(repeated_count / 2, id_index.n_unique() * _MAX_CONFLICT_SHARE, 1)
    columns, varying_names = [], []
    for column in frame:
        values = pl.DataFrame([id_index, column.alias("value")]).with_row_index("row").drop_nulls()
        if repeated_count:
            values = values.group_by("id", "value").agg(pl.len(), pl.max("row")).sort("len", "row")
            conflict_count = values.filter(pl.col("id").is_duplicated())["id"].n_unique()
            if conflict_count and column.dtype == pl.String and is_named(column.name, "list"):
                values = values.group_by("id").agg(pl.col("value").str.join("|"))
            elif column.name != key and conflict_count > max_conflict_count:
                varying_names.append(column.name)
                continue
        last_rows = np.full(id_count, -1)
        np.maximum.at(last_rows, values["id"].to_numpy(), np.arange(values.height))
        aligned = values["value"].gather(pl.Series(last_rows).replace(-1, None))
        columns.append(aligned.alias(column.name))
    return pl.DataFrame(columns), varying_names


def find_key_column(
    loaded: LoadedTable, ids: IdMap, role: str, key_hint: str | None, allow_all_new: bool
) -> str:
    """Return the column, among those named like ids of `role`, that holds the most of `ids`."""
    table, rows, hint = loaded.table, loaded.rows, normalize_column_name(key_hint or "")
    ranks = {name: rank_roles(name)[role] for name in table.columns if get_role(name) == role}
    ranks |= dict.fromkeys(find_named(table.columns, "id"), 2)
    ranks |= {name: -1 for name in table.columns if hint and normalize_column_name(name) == hint}
    candidates = sorted(ranks, key=ranks.__getitem__)
    for names in (candidates, table.columns[:1], find_named(table.columns, "name")):
        known_counts = {
            name: np.count_nonzero(np.unique(ids.encode(rows[name])) >= 0)
            for name in names
            if not rows[name].dtype.is_nested()
        }
        if max_count := max(known_counts.values(), default=0):
            # Another numbering may cover the ids by chance, so a likelier name wins a near tie.
            return next(name for name, count in known_counts.items() if 2 * count > max_count)
    if allow_all_new and (candidates or not table.has_header):
        return (candidates or table.columns)[0]
    raise CuveeError(
        f"no column of {table.name} holds any of the {role}s, "
        f"such as {quote_values(ids.external_ids[:3].to_list())}; "
        f"it has {quote_values(table.columns)}"
    )
