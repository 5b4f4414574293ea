"""`cuvee explain`"""

from pathlib import Path

from cuvee.cli.display import print_lines, show_json, show_progress, show_table
from cuvee.cli.options import History, Json, K, Reading, Threads, get_read_keywords
lazy from cuvee import load


def explain(
    model: Path,
    /,
    *,
    item: str,
    user: str | None = None,
    history: History = None,
    k: K = 5,
    threads: Threads = None,
    json: Json = False,
    read_options: Reading = None,
) -> None:
    """Name the user's own items that count most toward recommending an item.

    Args:
        model: A model file.
        item: The recommended item's id or title.
        user: A user's id.
        k: How many to name.
    """
    with show_progress(threads):
        options = get_read_keywords(read_options)
        reasons = load(model).explain(user, item, k, history=history, **options).to_dicts()
    if json:
        show_json({"reasons": reasons})
    elif reasons:
        show_table(reasons, f"Item {item} would score so much lower without each of these")
    else:
        print_lines(f"None of the user's items counts toward item {item}.")
