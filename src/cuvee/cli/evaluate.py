"""`cuvee evaluate`"""

from pathlib import Path
from typing import Any

from cuvee.cli.display import print_lines, show_json, show_progress, show_table
from cuvee.cli.options import By, History, Json, K, Reading, Repeats, Threads, get_read_keywords
from cuvee.cli.sources import TableSource
lazy from cuvee import load


def evaluate(
    model: Path,
    test: TableSource,
    /,
    *,
    history: History = None,
    compare: TableSource | None = None,
    k: K = 10,
    repeats: Repeats = False,
    liked: float | None = None,
    by: By = "blend",
    threads: Threads = None,
    json: Json = False,
    read_options: Reading = None,
) -> None:
    """Score a model on ratings or events that it has not seen.

    Args:
        model: A model file.
        test: A table of held-out ratings or events.
        compare: A table of lists made elsewhere, to score too: user, item, and rank or score.
        k: The number of recommendations to score for each user.
        liked: The lowest rating that is relevant; by default, the mean rating.
    """
    with show_progress(threads):
        options: dict[str, Any] = {"k": k, "repeats": repeats, "liked": liked, "by": by}
        result = load(model).evaluate(
            test, history=history, compare=compare, **options | get_read_keywords(read_options)
        )
    if json:
        show_json(result)
        return
    if result.get("rows"):
        parts = {"all": result, "known": result["known"], "unknown user or item": result["unknown"]}
        rows = [
            {"pairs": name, **{key: part[key] for key in ("rows", "rmse", "mae")}}
            for name, part in parts.items()
            if part is result or result["unknown"]["rows"]
        ]
        show_table(rows, "Predicted ratings")
        print_lines(f"The global mean has RMSE {result['global_mean_rmse']:.4f}.")
    if "users" not in result:
        print_lines("The model holds no users' histories, so rankings were not scored.")
        return
    if not result["users"]:
        print_lines(
            "No held-out row is one that a recommendation could match, so rankings were not scored."
        )
        return
    baselines = [
        result["baseline"],
        *(name for name in ("compare", "trending", "popularity") if name in result),
    ]
    rows = [{"ranking": name, **result[name]} for name in dict.fromkeys(baselines)]
    model_row = {"ranking": "model", **{key: result[key] for key in result["popularity"]}}
    show_table([model_row, *rows], f"Top {k}")
    relevance = "" if result["liked"] is None else f" rated {result['liked']:.3g} or more"
    print_lines(f"Over {result['users']:,} users with a held-out item{relevance}.")
