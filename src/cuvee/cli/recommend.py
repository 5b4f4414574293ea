"""`cuvee recommend`"""

import sys
from pathlib import Path
from typing import Any

from cuvee.cli.display import show_progress
from cuvee.cli.list_output import Offset, Rules, show_lists, write_or_collect
from cuvee.cli.options import (
    By,
    History,
    Json,
    K,
    Reading,
    Repeats,
    Scheduler,
    Threads,
    get_read_keywords,
    select_id_source,
)
from cuvee.cli.sources import OutputTable, OverwriteTable, TableSource, resolve_output
from cuvee.errors import CuveeError
lazy from cuvee import cluster, load


def recommend(
    model: Path,
    /,
    *,
    user: list[str] | None = None,
    for_users: TableSource | None = None,
    history: History = None,
    k: K = 10,
    offset: Offset = 0,
    only: TableSource | None = None,
    exclude: TableSource | None = None,
    rules: Rules = None,
    repeats: Repeats = False,
    by: By = "blend",
    out: TableSource | None = None,
    out_table: OutputTable = None,
    overwrite_table: OverwriteTable = False,
    threads: Threads = None,
    scheduler: Scheduler = None,
    seen: Path | None = None,
    json: Json = False,
    read_options: Reading = None,
) -> None:
    """List the top-K items for some users or all: user, item, rank, score.

    The read options apply to --history or --seen, or else to the tables of ids.

    Args:
        model: A model file.
        user: A user's id. Repeat it for more; without it, every user gets a list.
        for_users: A table of users' ids.
        k: The length of each list.
        only: A table of the only items allowed, such as a stock list; those out of stock are left
            out. With a user column, it restricts the users that it names.
        exclude: A table of items never to list; with a user column, only for that user.
        out: A .csv or .parquet file, or a database URL. By default, CSV on standard output, or a
            table on a terminal.
        seen: For a model from `fit --partitioned`: the directory of its users' rows, which the
            workers of --scheduler read.
    """
    inputs = [model, for_users, history, only, exclude, rules, seen]
    output = resolve_output(out, out_table, overwrite_table, inputs)
    users = select_id_source(user, for_users, "--user or --for-users")
    is_subset = users is not None or history is not None
    if json and not (output or is_subset):
        raise CuveeError("all users' lists are too many for --json: give --user, or --out FILE")
    if seen and (history or not scheduler or by != "blend"):
        raise CuveeError("--seen needs --scheduler, and cannot be combined with --history or --by")
    options: dict[str, Any] = {
        "only": only,
        "exclude": exclude,
        "rules": rules,
        "offset": offset,
        "repeats": repeats,
        "client": scheduler,
        **get_read_keywords(read_options),
    }
    with show_progress(threads):
        if seen:
            batches = cluster.recommend_partitioned(load(model), seen, users, k, **options)
        else:
            batches = load(model).recommend_in_pieces(users, k, history=history, by=by, **options)
        table = write_or_collect(batches, output, json or (is_subset and sys.stdout.isatty()))
    show_lists(table, output, "recommendations" if json else None)
