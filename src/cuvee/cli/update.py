"""`cuvee update`"""

from pathlib import Path

from cuvee.cli.display import print_lines, show_json, show_progress
from cuvee.cli.options import Json, Reading, Threads, get_read_keywords, select_id_source
from cuvee.cli.sources import TableSource
from cuvee.errors import CuveeError
from cuvee.tables.output import check_output, lock_output
lazy from cuvee import load


def update(
    model: Path,
    data: TableSource | None = None,
    /,
    *,
    out: Path,
    remove_user: list[str] | None = None,
    remove_users: TableSource | None = None,
    remove_item: list[str] | None = None,
    remove_items: TableSource | None = None,
    items: TableSource | None = None,
    users: TableSource | None = None,
    event_store: TableSource | None = None,
    threads: Threads = None,
    json: Json = False,
    read_options: Reading = None,
) -> None:
    """Add ratings or events to a model without a full fit, or remove users or items.

    DATA is read with the read options of the fit, unless flags override them.

    Args:
        model: A model file.
        data: A table of new rows, which may contain new users and items.
        out: The model file to write, which may be MODEL itself.
        remove_user: The id of a user to erase. Repeat it for more.
        remove_users: A table of user ids to erase.
        remove_item: The id of an item to remove. Repeat it for more.
        remove_items: A table of item ids to remove.
        items: A table of new items, or of changed item attributes.
        users: A table of new users, or of changed user attributes.
        event_store: The event store of `cuvee serve`, whose new events and erasures are applied.
    """
    erased_users = select_id_source(remove_user, remove_users, "--remove-user or --remove-users")
    removed_items = select_id_source(remove_item, remove_items, "--remove-item or --remove-items")
    if not (data or items or users or event_store or erased_users or removed_items):
        raise CuveeError("update requires DATA, --items, --users, --event-store, or ids to remove")
    check_output(out, [data, remove_users, remove_items, items, users, event_store])
    # Loading under the lock means that a concurrent update of the same file is never undone.
    with show_progress(threads), lock_output(out):
        old_model = load(model)
        new_model = old_model.update(
            data,
            remove_users=erased_users,
            remove_items=removed_items,
            items=items,
            users=users,
            event_store=event_store,
            **get_read_keywords(read_options),
        )
        new_model.save(out)

    old_counts = len(old_model.ratings), *old_model.ratings.shape
    new_counts = len(new_model.ratings), *new_model.ratings.shape
    if json:
        show_json(
            {"model": out, **dict(zip(("ratings", "users", "items"), new_counts, strict=True))}
        )
    else:
        counts = zip(("rows", "users", "items"), new_counts, old_counts, strict=True)
        changes = (f"{new:,} {name} ({new - old:+,})" for name, new, old in counts)
        print_lines(f"Saved {out}: {', '.join(changes)}.")
