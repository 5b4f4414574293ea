"""`cuvee export`"""

from pathlib import Path
from typing import Literal

from cuvee.cli.display import print_lines, show_json
from cuvee.cli.options import Json
from cuvee.cli.sources import OutputTable, OverwriteTable, TableSource, resolve_output
lazy from cuvee import tables
lazy from cuvee.recommender.model import load


def export(
    model: Path,
    /,
    *,
    embeddings: Literal["items", "users"],
    out: TableSource,
    base_model: str | None = None,
    out_table: OutputTable = None,
    overwrite_table: OverwriteTable = False,
    json: Json = False,
) -> None:
    """Write the embeddings of all items or users, with their ids.

    Args:
        model: A model file.
        embeddings: Whose embeddings to write.
        out: A .csv or .parquet file, or a database URL.
        base_model: The name of the factorization model to export; by default, the first.
    """
    output = resolve_output(out, out_table, overwrite_table, [model])
    assert output is not None
    table = load(model).embeddings(embeddings, base_model=base_model)
    tables.write_table(table, output)
    factor_count = sum(name.startswith("factor_") for name in table.columns)
    if json:
        show_json({"out": str(output), "rows": len(table), "factors": factor_count})
    else:
        print_lines(f"Wrote {len(table):,} {embeddings} with {factor_count} factors to {output}.")
