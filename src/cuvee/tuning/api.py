"""`cuvee.tune`: from a model, a recipe and data to the recipe with the best hyperparameters."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

import polars as pl

from cuvee.compute.threads import limit_threads
from cuvee.data.ratings import Ratings
from cuvee.ensemble.recipe import Holdout, Recipe, make_unique_name
from cuvee.errors import CuveeError
from cuvee.limits import MAX_K
from cuvee.models.base import Chain, Model
from cuvee.models.time_options import check_time_options, get_time_options
from cuvee.ranking.config import Lists
from cuvee.recipes.ranking_presets import build_ranking_config
from cuvee.recommender.fit import RecipeSource, find_recipe, resolve_recipe, select_default_holdout
from cuvee.recommender.remote import on_cluster
from cuvee.tables import read
from cuvee.tuning.objective import Objective, TrialResult
from cuvee.tuning.ranking_objective import RankingObjective
from cuvee.tuning.rating_objective import RatingObjective
from cuvee.tuning.result import Goal, Metric, TuningResult
from cuvee.tuning.search import run_search
from cuvee.tuning.space import SearchSpace, build_search_space, get_hyperparameter

MAX_TRIALS = 10_000


def tune(
    data: Any,
    model: Model | str,
    recipe: RecipeSource | None = None,
    *,
    goal: Goal | None = None,
    metric: Metric | None = None,
    k: int | None = None,
    vary: Sequence[str] = (),
    trials: int = 40,
    holdout: Holdout | None = None,
    seed: int = 0,
    threads: int | None = None,
    client: Any = None,
    **read_options: Any,
) -> TuningResult:
    """Search the hyperparameters of a model, or of a chain's last stage.

    Args:
        data: What `cuvee.read` takes or returns.
        model: A model or chain, the name of a base model of `recipe`, or a model's class name.
        recipe: The blend that the model belongs to, or joins.
        goal: Optimize the model's "own" metric, or the RMSE of the "blend", which is the default
            if `recipe` has other base models and `metric` is "rmse".
        metric: "rmse" or "ndcg". The default is "ndcg" for events, and for an implicit-feedback
            model without a recipe.
        k: The cutoff of NDCG; by default, 10.
        vary: The hyperparameters to search. By default, all that the model marks with `Search`.
        trials: How many configurations to try besides the given one.
        holdout: The validation set, as in `cuvee.fit`.
        seed: The same seed gives the same result, on any number of threads or workers.
        threads: By default, all cores.
        client: A Dask client, or a scheduler's address, to distribute the trials over.
        **read_options: The options of `cuvee.read`, such as `items` and `order_col`.

    Raises:
        CuveeError: The options do not suit the model or the data, or the given model fails.
    """
    for option, value, kind in (
        ("goal", goal, Goal.__value__),
        ("metric", metric, Metric.__value__),
        ("holdout", holdout, Holdout),
    ):
        if value not in (None, *get_args(kind)):
            raise CuveeError(f"{option} must be {' or '.join(get_args(kind))}, not {value!r}")
    for option, count, limit in ("trials", trials, MAX_TRIALS), ("k", k, MAX_K):
        if count is not None and not 1 <= count <= limit:
            raise CuveeError(f"{option} must be from 1 to {limit:,}, not {count}")
    source = Recipe() if recipe is None else find_recipe(recipe)
    source = Recipe(extends=source) if isinstance(source, str) else source
    with limit_threads(threads), on_cluster(client):
        ratings = read(data, **read_options)
        recipe = resolve_recipe(source, ratings, holdout)
        recipe = recipe.replace(holdout=holdout or recipe.holdout)
        metric = metric or _select_default_metric(ratings, model, recipe)
        objective: Objective
        if metric == "rmse":
            if k is not None:
                raise CuveeError(f"k={k} is the cutoff of the metric 'ndcg', not of 'rmse'")
            lists = None
            name, model = _find_member(model, recipe.members)
            space = _build_space(model, vary, ratings)
            goal, objective = _build_rating_objective(ratings, recipe, name, model, goal, seed)
        else:
            holdout = recipe.holdout or select_default_holdout(ratings)
            recipe, lists = _resolve_lists(ratings, recipe, source.extends, holdout)
            name, model = _find_member(model, (lists or recipe).members)
            space = _build_space(model, vary, ratings)
            _validate_ranking_model(ratings, name, model, goal)
            options = recipe.lists if isinstance(recipe.lists, Lists) else None
            objective = RankingObjective.from_ratings(
                ratings, model, options, holdout, k or 10, seed
            )
        results, best = run_search(objective, model.stages[-1], space, trials, seed)

    tuned = Chain(models=(*model.stages[:-1], best.model)) if model.stages[:-1] else best.model
    if lists is None:
        recipe = recipe.replace(members={**recipe.members, name: tuned})
    else:
        recipe = recipe.replace(lists=lists.replace(members={**lists.members, name: tuned}))
    before, after, margin = objective.compare_trials(results[0], best)
    table = _build_trial_table(results, space, metric)
    scores = {f"{metric}_before": before, f"{metric}_after": after}
    return TuningResult(name, tuned, recipe, goal or "own", metric, table, margin, **scores)


def _build_space(model: Model, vary: Sequence[str], data: Ratings) -> SearchSpace:
    check_time_options([model], data)
    last_stage = model.stages[-1]
    unusable = get_time_options(last_stage) if data.time is None else ()
    return build_search_space(last_stage, vary, unusable)


def _select_default_metric(data: Ratings, model: Model | str, recipe: Recipe) -> Metric:
    if data.kind == "events":
        return "ndcg"
    models = [*recipe.members.values()] or [_find_member(model, {})[1]]
    return "rmse" if any(member.stages[-1].predicts_ratings for member in models) else "ndcg"


def _find_member(model: Model | str, members: Mapping[str, Model]) -> tuple[str, Model]:
    """Return the name that `model` has, or gets, among `members`, and the model itself."""
    if isinstance(model, str):
        if model in members:
            return model, members[model]
        try:
            model = Model.from_dict({"type": model})
        except CuveeError as error:
            names = f". The recipe's base models: {', '.join(members)}"
            raise CuveeError(f"{error}{names if members else ''}") from None
    if not isinstance(model, Model):
        raise CuveeError(f"give a model to tune, such as SVD(), or its name; not {model!r}")
    for name, member in members.items():
        if member == model:
            return name, model
    (default_name,) = Recipe([model]).members
    return make_unique_name(default_name, members), model


def _build_rating_objective(
    data: Ratings, recipe: Recipe, name: str, model: Model, goal: Goal | None, seed: int
) -> tuple[Goal, RatingObjective]:
    if data.kind != "ratings":
        raise CuveeError("the metric 'rmse' needs ratings, and the data holds events; use 'ndcg'")
    others = {key: member for key, member in recipe.members.items() if key != name}
    goal = goal or ("blend" if others else "own")
    if goal == "blend" and not others:
        raise CuveeError("the goal 'blend' needs a recipe with other base models")
    if goal == "own" and not model.stages[-1].predicts_ratings:
        raise CuveeError(f"{name} predicts no ratings; use the goal 'blend' or the metric 'ndcg'")
    recipe = recipe.replace(members=others if goal == "blend" else {})
    if data.time is None and data.has_order:  # As in `fit`, rating models need times for that.
        recipe = recipe.replace(holdout="random")
    return goal, RatingObjective.from_ratings(data, model.stages[:-1], recipe, seed)


def _resolve_lists(
    data: Ratings, recipe: Recipe, preset: str | None, holdout: Holdout
) -> tuple[Recipe, Lists | None]:
    """Return the recipe with its preset's ranking options, and those if they hold its rankers."""
    has_rating_models = any(model.stages[-1].predicts_ratings for model in recipe.members.values())
    lists = recipe.lists if isinstance(recipe.lists, Lists) else None
    if not has_rating_models and (lists or not preset):
        return recipe, None
    preset_lists = build_ranking_config(data, preset or "default", holdout)
    if not has_rating_models:
        return recipe.replace(lists=preset_lists.replace(members={})), None
    lists = lists or preset_lists
    return recipe, lists.replace(members=lists.members or preset_lists.members, by="blend")


def _validate_ranking_model(data: Ratings, name: str, model: Model, goal: Goal | None) -> None:
    if goal == "blend":
        raise CuveeError("the goal 'blend' needs the metric 'rmse'; NDCG is the model's own")
    if len(model.stages) > 1:
        raise CuveeError(f"{name} is a chain, which can be tuned only for the metric 'rmse'")
    if model.predicts_ratings and data.kind == "events":
        raise CuveeError(
            f"{name} predicts ratings, and the data holds events; tune an implicit-feedback model, "
            "such as ImplicitALS or EASE"
        )


def _build_trial_table(
    results: list[TrialResult], space: SearchSpace, metric: Metric
) -> pl.DataFrame:
    rows = []
    for index, result in enumerate(results):
        score = result.loss if metric == "rmse" else 1 - result.loss
        row: dict[str, Any] = {"trial": index, "state": result.state}
        row[metric] = score if result.state == "complete" else None
        for name in space:
            value = get_hyperparameter(result.model, name)
            row[name] = value if isinstance(value, int | float) else None
        rows.append(row)
    return pl.DataFrame(rows, infer_schema_length=None)
