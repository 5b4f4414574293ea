"""`cuvee cross-validate`"""

from typing import Annotated, Literal

from cyclopts import Parameter

from cuvee.cli.display import print_lines, show_json, show_notes, show_progress, show_table
from cuvee.cli.options import Items, Json, Reading, Repeats, Seed, Threads, Users, get_read_keywords
from cuvee.cli.sources import TableSource
lazy from cuvee import cross_validation, progress, tables
lazy from cuvee.cross_validation.api import resolve_candidate
lazy from cuvee.data.profile import describe_ratings


def cross_validate(
    data: TableSource,
    /,
    *,
    models: Annotated[
        tuple[str, ...], Parameter(name=["--model", "--recipe"], consume_multiple=True)
    ] = ("fast",),
    split: Literal["random", "date", "last"] | None = None,
    folds: int | None = None,
    metric: Literal["rmse", "ndcg"] | None = None,
    k: int | None = None,
    repeats: Repeats = False,
    items: Items = None,
    users: Users = None,
    seed: Seed = 0,
    threads: Threads = None,
    json: Json = False,
    read_options: Reading = None,
) -> None:
    """Compare models and recipes on the same folds, with paired confidence intervals.

    Args:
        data: A table of ratings or events.
        models: Class names of models, such as SVD, names of recipes, or TOML recipe files. Gains
            are over the first.
        split: K-fold on random rows; the last periods; or each user's last event. For ndcg, the
            default is date with times, and last with only an order. Otherwise it is random.
        folds: The number of folds. By default 5, and 1 for --split last.
        metric: By default, rmse if every model predicts ratings, and otherwise ndcg.
        k: The cutoff of the ranking metrics; by default, 10.
    """
    with show_progress(threads):
        candidates = {name: resolve_candidate(name) for name in models}
        with progress.track_task("Reading"):
            keywords = get_read_keywords(read_options)
            ratings = tables.read(data, items=items, users=users, **keywords)
        show_notes([describe_ratings(ratings)[0], *ratings.notes])
        table = cross_validation.cross_validate(
            ratings,
            candidates,
            split=split,
            folds=folds,
            metric=metric,
            k=k,
            repeats=repeats,
            seed=seed,
        )
    if json:
        show_json({"results": table.to_dicts()})
        return
    show_table(table.to_dicts())
    print_lines("", f"Bounds are 95% intervals over users. A gain is over {table['model'][0]}.")
