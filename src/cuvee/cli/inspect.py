"""`cuvee inspect`"""

from pathlib import Path

from cuvee.cli.display import print_lines, show_json, show_progress
from cuvee.cli.options import (
    Hidden,
    Items,
    Json,
    Reading,
    Threads,
    Users,
    Without,
    get_read_keywords,
)
from cuvee.cli.sources import TableSource
from cuvee.tables import check_output
lazy from cuvee import tables
lazy from cuvee.data.profile import compute_profile, describe_ratings


def inspect(
    data: TableSource,
    /,
    *,
    items: Items = None,
    users: Users = None,
    hidden: Hidden = None,
    without: Without = None,
    out: Path | None = None,
    threads: Threads = None,
    json: Json = False,
    read_options: Reading = None,
) -> None:
    """Show what was read: columns, scale, duplicates and sparsity.

    Args:
        data: A file, directory or database URL with ratings or events.
        out: Also save the data in a compact .ratings file, which loads faster.
    """
    if out:
        check_output(out, [data, items, users, hidden, without], [".ratings"])
    with show_progress(threads):
        ratings = tables.read(
            data,
            items=items,
            users=users,
            hidden=hidden,
            without=without,
            **get_read_keywords(read_options),
        )
        if out:
            tables.save_compact(ratings, out)
    if json:
        show_json(compute_profile(ratings))
    else:
        print_lines(*describe_ratings(ratings), *ratings.notes)
