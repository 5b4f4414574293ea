"""The output that `cuvee recommend` and `cuvee similar` share."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
lazy import polars as pl

from cuvee.cli.display import show_json, show_table
lazy from cuvee.databases.writing import DatabaseOutput
lazy from cuvee.tables import write_csv, write_table

Rules = Annotated[Path | None, Parameter(help="A TOML file of business rules.")]
Offset = Annotated[int, Parameter(help="Skip this many items of each list, for pagination.")]

_MAX_DISPLAYED_ROWS = 200


def write_or_collect(
    batches: Iterator[pl.DataFrame], output: Path | DatabaseOutput | None, collect: bool
) -> pl.DataFrame | None:
    """Stream `batches` to `output`; without one, return them if `collect`, or else print CSV."""
    if output is not None:
        write_table(batches, output)
    elif collect:
        return pl.concat(batches)
    else:
        write_csv(batches, sys.stdout.buffer)
    return None


def show_lists(table: pl.DataFrame | None, output: object, json_key: str | None) -> None:
    """Print the result of `write_or_collect`, as JSON under `json_key` if that is given."""
    if json_key:
        show_json({"out": str(output)} if table is None else {json_key: table.to_dicts()})
    elif table is not None and 0 < len(table) <= _MAX_DISPLAYED_ROWS:
        show_table(table.to_dicts())
    elif table is not None:
        write_csv(table, sys.stdout.buffer)
