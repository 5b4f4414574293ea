"""`cuvee similar`"""

from pathlib import Path
from typing import Any, Literal

from cuvee.cli.display import print_lines, show_progress
from cuvee.cli.list_output import Offset, Rules, show_lists, write_or_collect
from cuvee.cli.options import Json, K, Reading, Threads, get_read_keywords, select_id_source
from cuvee.cli.sources import OutputTable, OverwriteTable, TableSource, resolve_output
from cuvee.errors import CuveeError
lazy from cuvee import load


def similar(
    model: Path,
    /,
    *,
    item: list[str] | None = None,
    for_items: TableSource | None = None,
    user: str | None = None,
    by: Literal["blend", "baskets", "users", "content"] = "blend",
    k: K = 10,
    offset: Offset = 0,
    only: TableSource | None = None,
    exclude: TableSource | None = None,
    rules: Rules = None,
    out: TableSource | None = None,
    out_table: OutputTable = None,
    overwrite_table: OverwriteTable = False,
    threads: Threads = None,
    json: Json = False,
    read_options: Reading = None,
) -> None:
    """List related items for some items or all, or the users most similar to a user.

    Args:
        model: A model file.
        item: An item's id or title. Repeat it for more; without it, every item gets a list.
        for_items: A table of items' ids or titles.
        user: A user's id.
        by: baskets (bought together), users (customers also liked), content (alternatives), or
            their learned blend.
        k: The length of each list.
        only: A table of the only items allowed, such as a stock list.
        exclude: A table of items never to list.
        out: A .csv or .parquet file, or a database URL. By default, standard output.
    """
    output = resolve_output(
        out, out_table, overwrite_table, [model, for_items, only, exclude, rules]
    )
    items: Any = select_id_source(item, for_items, "--item or --for-items")
    is_subset = items is not None or user is not None
    if json and not (output or is_subset):
        raise CuveeError("--json needs --item, --for-items, --user or --out")
    if item and len(item) == 1 and not output:
        items = item[0]
    with show_progress(threads):
        batches = load(model).similar_in_pieces(
            items,
            k,
            user=user,
            by=by,
            only=only,
            exclude=exclude,
            rules=rules,
            offset=offset,
            **get_read_keywords(read_options),
        )
        table = write_or_collect(batches, output, collect=json or bool(item or user))
    if table is not None and table.is_empty() and not json:
        print_lines("The model has no evidence of anything related.")
    else:
        show_lists(table, output, "similar" if json else None)
