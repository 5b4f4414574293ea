"""From a table and a recipe to a recommender."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any, get_args

from cuvee.blend.openmp import require_openmp
from cuvee.compute.jobs import estimate_job_bytes, run_side_by_side
from cuvee.compute.threads import limit_threads
from cuvee.config import format_suggestion
from cuvee.data.ratings import Ratings
from cuvee.ensemble.fold_training import StageCache
from cuvee.ensemble.recipe import Holdout, Recipe
from cuvee.errors import CuveeError
from cuvee.models.base import Model
from cuvee.models.content.text_embeddings import add_text_embeddings
from cuvee.models.time_options import check_time_options
from cuvee.prediction.predictor import RatingEnsemble
from cuvee.prediction.results import RatingEvaluation
from cuvee.prediction.training import fit_blend, fit_chain
from cuvee.ranking.config import Lists
from cuvee.ranking.splits import select_strategy
from cuvee.ranking.training import fit_ranker
from cuvee.recipes.ranking_presets import build_ranking_config
from cuvee.recipes.rating_presets import PRESETS
from cuvee.recipes.toml import read_recipe
from cuvee.recommender.model import Recommender, load
from cuvee.recommender.remote import on_cluster
from cuvee.recommender.update import merge_event_store
from cuvee.recommender.update_state import UpdateState
from cuvee.store.stage_cache import DiskStageCache
from cuvee.tables import read

RecipeSource = Recipe | Model | str | PathLike[str]


def fit(
    data: Any,
    recipe: RecipeSource = "default",
    *,
    holdout: Holdout | None = None,
    items: Any = None,
    users: Any = None,
    text_encoder: str | PathLike[str] | None = None,
    event_store: Any = None,
    erasures_from: Recommender | str | PathLike[str] | None = None,
    seed: int = 0,
    threads: int | None = None,
    workdir: str | PathLike[str] | None = None,
    client: Any = None,
    **read_options: Any,
) -> Recommender:
    """Fit a recipe's base models, blend them, and refit them on all the data.

    Args:
        data: What `cuvee.read` takes or returns.
        recipe: "fast", "default", "best", "kdd2010", the path of a TOML file, a `Recipe`, or one
            model or its class name.
        holdout: The validation set, which should resemble the later queries: "latest" (the
            default with times), "next" (with only an order) or "random" (with neither).
        items: A table of the items' titles and attributes.
        users: A table of the users' attributes.
        text_encoder: A sentence-transformers model, by its name on the Hugging Face Hub or its
            directory, that embeds the items' titles and text. It requires the `neural` extra.
        event_store: The path or URL of a server's event store, whose changes join `data`.
        erasures_from: An earlier model, or its file. The users that it has erased stay erased.
        seed: The same seed gives the same model, on any number of threads.
        threads: By default, all cores.
        workdir: A directory that caches each trained base model for later runs.
        client: A Dask client, or a scheduler's address, to distribute the work over.
        **read_options: The options of `cuvee.read`, such as `order_col`.

    Raises:
        CuveeError: A table cannot be read, the recipe does not suit the data, or a base model
            diverged or would not fit in memory.
    """
    if holdout not in (None, *get_args(Holdout)):
        raise CuveeError(f"holdout must be latest, next or random, not {holdout!r}")
    recipe = find_recipe(recipe)
    preset = recipe if isinstance(recipe, str) else recipe.extends or "default"
    with limit_threads(threads), on_cluster(client):
        update_state = _read_update_state(erasures_from)
        ratings = read(data, items=items, users=users, **read_options)
        ratings, update_state = merge_event_store(ratings, event_store, update_state)
        recipe = resolve_recipe(recipe, ratings, holdout)
        holdout = holdout or recipe.holdout or select_default_holdout(ratings)
        select_strategy(ratings, holdout)  # Rejects an impossible holdout before any training.
        lists = _resolve_lists(ratings, recipe, preset, holdout)
        _check_models([*recipe.members.values(), *lists.members.values()], ratings)
        require_openmp(recipe.blend, lists.trees if lists.by == "blend" and lists.folds else 0)
        if text_encoder is not None:
            attributes = add_text_embeddings(ratings.item_attributes, fspath(text_encoder))
            ratings = replace(ratings, item_attributes=attributes)
        cache = StageCache()
        if workdir is not None:
            cache = DiskStageCache.from_directory(Path(workdir), ratings)
        has_rating_models = _has_rating_models(recipe, ratings)
        (recipe, predictor, summary), (ranker, list_summary) = run_side_by_side(
            partial(_fit_predictor, ratings, recipe, holdout, seed, cache),
            partial(fit_ranker, ratings, lists, holdout, seed, cache),
            estimate_job_bytes(len(ratings)),
        )
        if ranker is not None:
            selected = ranker.scorer.members.graph.to_members()
            lists = lists.replace(members={name: selected[name] for name in lists.members})
        if not has_rating_models:
            recipe, lists = recipe.replace(members=lists.members), lists.replace(members={})
        recipe = recipe.replace(holdout=holdout, lists=lists)
        return Recommender(
            ratings, recipe, seed, predictor, summary, ranker, list_summary, update_state
        )


def fit_single_model(model: Model, data: Any, *, seed: int, threads: int | None) -> Recommender:
    """Implement `Model.fit`. The model ranks by its own score, and nothing else is trained."""
    with limit_threads(threads):
        ratings: Ratings = read(data)
        if not _has_rating_models(Recipe([model]), ratings):
            return fit(ratings, Recipe([model], lists=Lists(folds=0)), seed=seed)
        check_time_options([model], ratings)
        result = fit_chain(ratings, model, seed)
        recipe = result.recipe.replace(lists=Lists(by="rating"))
        return Recommender(ratings, recipe, seed, result.ensemble)


def select_default_holdout(data: Ratings) -> Holdout:
    if data.time is not None:
        return "latest"
    return "next" if data.has_order else "random"


def find_recipe(recipe: RecipeSource) -> Recipe | str:
    """Return the recipe, or the name of a preset, which needs the data to become one."""
    if isinstance(recipe, Model):
        return Recipe([recipe])
    if not isinstance(recipe, Recipe | str | PathLike):
        raise CuveeError("a recipe is a name, a TOML file or a Recipe([...]) of models")
    if isinstance(recipe, Recipe):
        if recipe.extends is not None:
            _validate_preset_name(recipe.extends)
        return recipe
    if recipe in PRESETS:
        return str(recipe)
    if Path(recipe).suffix or Path(recipe).exists():
        return find_recipe(read_recipe(recipe))
    with suppress(CuveeError):
        return Recipe([Model.from_dict({"type": recipe})])
    return _validate_preset_name(str(recipe))


def resolve_recipe(recipe: Recipe | str, data: Ratings, holdout: Holdout | None = None) -> Recipe:
    """Return what `find_recipe` gave, with the preset that it names or extends sized for `data`."""
    preset = recipe if isinstance(recipe, str) else recipe.extends
    if preset == "kdd2010" and data.kind == "events":
        raise CuveeError(
            "the recipe kdd2010 predicts ratings, and the data holds events; "
            "use fast, default or best"
        )
    if isinstance(recipe, str):
        return PRESETS[recipe](data) if data.kind == "ratings" else Recipe()
    if recipe.extends is None:
        return recipe
    if data.kind == "ratings":
        return recipe.extend_base(PRESETS[recipe.extends](data))
    holdout = holdout or recipe.holdout or select_default_holdout(data)
    return recipe.extend_base(Recipe(build_ranking_config(data, recipe.extends, holdout).members))


def _fit_predictor(
    data: Ratings, recipe: Recipe, holdout: Holdout, seed: int, cache: StageCache
) -> tuple[Recipe, RatingEnsemble | None, RatingEvaluation | None]:
    """Return the recipe with the selected hyperparameters, and the rating blend if it has one."""
    if not _has_rating_models(recipe, data):
        return recipe, None, None
    holdout = holdout if data.time is not None else "random"
    result = fit_blend(data, recipe.replace(holdout=holdout), seed, cache)
    return result.recipe, result.ensemble, result.evaluation


def _read_update_state(model: Recommender | str | PathLike[str] | None) -> UpdateState | None:
    if model is None:
        return None
    return (model if isinstance(model, Recommender) else load(model)).update_state


def _check_models(models: list[Model], data: Ratings) -> None:
    """Reject, before any training, a base model that cannot train on `data` on this machine."""
    check_time_options(models, data)
    for stage in (stage for model in models for stage in model.stages):
        stage.check_requirements(data)


def _validate_preset_name(name: str) -> str:
    if name not in PRESETS:
        raise CuveeError(f"unknown recipe {name!r}{format_suggestion(name, list(PRESETS))}")
    return name


def _has_rating_models(recipe: Recipe, data: Ratings) -> bool:
    """Return whether the recipe's members predict ratings. Otherwise they rank."""
    names = [name for name, model in recipe.members.items() if model.stages[-1].predicts_ratings]
    if names and data.kind == "events":
        raise CuveeError(
            f"{names[0]} predicts ratings, and the data holds events. Use an implicit-feedback "
            "model, such as ImplicitALS or EASE, or give --kind ratings if the values are ratings"
        )
    return bool(names)


def _resolve_lists(data: Ratings, recipe: Recipe, preset: str, holdout: Holdout) -> Lists:
    """Return the recipe's ranking options, with their base models."""
    lists, has_rating_models = recipe.lists, _has_rating_models(recipe, data)
    if lists is not None and not isinstance(lists, Lists):
        raise CuveeError(f"a recipe's lists are set by Lists, not by {type(lists).__name__}")
    unused = sorted(recipe.get_overrides().keys() & {"blend", "context", "folds"})
    if unused and not has_rating_models:
        raise CuveeError(
            f"the recipe's {unused[0]} applies to base models that predict ratings, and it has "
            "none. The options of top-K recommendation are in lists=Lists(...)"
        )
    if lists is not None and lists.by == "rating":
        if not has_rating_models:
            raise CuveeError("lists by rating need a member that predicts ratings")
        return lists
    members = ({} if has_rating_models else recipe.members) | (lists.members if lists else {})
    if lists is None or not members:
        preset_lists = build_ranking_config(data, preset, holdout)
        lists, members = lists or preset_lists, members or preset_lists.members
    if all(model.stages[-1].predicts_ratings for model in members.values()):
        raise CuveeError("lists need an implicit-feedback model, such as EASE or ImplicitALS")
    return lists.replace(members=members)
