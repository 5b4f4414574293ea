"""`cuvee tune`"""

from pathlib import Path
from typing import Literal

from cuvee.cli.display import print_lines, show_json, show_notes, show_progress, show_table
from cuvee.cli.options import (
    Hidden,
    Holdout,
    Items,
    Json,
    Reading,
    Scheduler,
    Seed,
    Threads,
    Users,
    Without,
    get_read_keywords,
)
from cuvee.cli.sources import TableSource
from cuvee.recommender.remote import on_cluster
from cuvee.tables import check_output
lazy from cuvee import progress, tables
lazy from cuvee.data.profile import describe_ratings
lazy from cuvee.recommender.fit import find_recipe
lazy from cuvee.tuning import TuningResult
lazy from cuvee.tuning import tune as tune_model

_SHOWN_TRIAL_COUNT = 5
_MAX_SHOWN_HYPERPARAMETERS = 8


def tune(
    data: TableSource,
    /,
    *,
    model: str,
    out: Path,
    recipe: str | None = None,
    goal: Literal["own", "blend"] | None = None,
    metric: Literal["rmse", "ndcg"] | None = None,
    k: int | None = None,
    vary: tuple[str, ...] = (),
    trials: int = 40,
    holdout: Holdout = None,
    items: Items = None,
    users: Users = None,
    hidden: Hidden = None,
    without: Without = None,
    seed: Seed = 0,
    threads: Threads = None,
    scheduler: Scheduler = None,
    json: Json = False,
    read_options: Reading = None,
) -> None:
    """Search a model's hyperparameters, and write them as a recipe file.

    Args:
        data: A table of ratings or events.
        model: A model's class name, such as SVD, or the name of a base model of --recipe.
        out: The .toml file to write, for `cuvee fit --recipe`.
        recipe: The blend that the model belongs to, or joins: a recipe's name or a TOML file.
        goal: Optimize the model's own metric, or the blend's RMSE: the default, given --recipe.
        metric: By default, ndcg for events or a lone implicit-feedback model, and otherwise rmse.
        k: The cutoff of NDCG; by default, 10.
        vary: A hyperparameter to search; by default, all that the model marks. May be repeated.
        trials: How many configurations to try besides the given one.
    """
    check_output(out, [data, recipe, items, users, hidden, without], (".toml",))
    with show_progress(threads), on_cluster(scheduler):
        source = None if recipe is None else find_recipe(recipe)
        with progress.track_task("Reading"):
            keywords = get_read_keywords(read_options)
            ratings = tables.read(
                data, items=items, users=users, hidden=hidden, without=without, **keywords
            )
        show_notes([describe_ratings(ratings)[0], *ratings.notes])
        result = tune_model(
            ratings,
            model,
            source,
            goal=goal,
            metric=metric,
            k=k,
            vary=vary,
            trials=trials,
            holdout=holdout,
            seed=seed,
        )
        result.save(out)
    if json:
        keys = "name", "goal", "metric", f"{result.metric}_before", f"{result.metric}_after"
        summary = {key: getattr(result, key) for key in (*keys, "margin")}
        best = result.model.stages[-1].to_dict()
        show_json({"recipe": out, **summary, "settings": best, "trials": result.trials.to_dicts()})
    else:
        _show_result(result)
        print_lines(f"Wrote {out}.")


def _show_result(result: TuningResult) -> None:
    metric = result.metric
    complete = result.trials.drop_nulls(metric).drop("state")
    best = complete.sort(metric, "trial", descending=[metric == "ndcg", False])
    if best.width - 2 > _MAX_SHOWN_HYPERPARAMETERS:
        best = best.select("trial", metric)
    title = "The best trials; trial 0 has the given hyperparameters"
    show_table(best.head(_SHOWN_TRIAL_COUNT).to_dicts(), title)
    subject = "The linear blend's" if result.goal == "blend" else "Its"
    before, after = getattr(result, f"{metric}_before"), getattr(result, f"{metric}_after")
    print_lines(
        "",
        f"{len(complete)} of {len(result.trials)} trials completed. Best: {result.model!r}",
        f"{subject} test {metric.upper()}: {before:.4f} before, {after:.4f} after "
        f"(95% interval of the difference: ±{result.margin:.4f}).",
    )
