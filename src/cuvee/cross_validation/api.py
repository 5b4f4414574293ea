"""`cuvee.cross_validate`."""

import time
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args

import polars as pl

from cuvee import progress, tables
from cuvee.compute.threads import limit_threads
from cuvee.config import format_suggestion
from cuvee.cross_validation.scoring import (
    build_ranking_scorer,
    build_rating_scorer,
    summarize_samples,
)
from cuvee.cross_validation.splits import Split, iter_splits
from cuvee.data.ratings import Ratings
from cuvee.ensemble.recipe import Holdout, Recipe, make_unique_name
from cuvee.errors import CuveeError
from cuvee.limits import MAX_K
from cuvee.models.base import Model
from cuvee.ranking.ranker import RankingOptions
from cuvee.recipes.rating_presets import PRESETS
from cuvee.recommender.fit import RecipeSource, find_recipe, fit
from cuvee.recommender.model import Recommender
from cuvee.recommender.rating_fit import fit_for_ratings

type Metric = Literal["rmse", "ndcg"]
type Candidate = Model | Recipe

MAX_FOLDS = 100
_HOLDOUTS: dict[Split, Holdout] = {"random": "random", "date": "latest", "last": "next"}


def cross_validate(
    data: Any,
    models: RecipeSource | Iterable[RecipeSource] | Mapping[str, RecipeSource] = "fast",
    *,
    split: Split | None = None,
    folds: int | None = None,
    metric: Metric | None = None,
    k: int | None = None,
    repeats: bool = False,
    seed: int = 0,
    threads: int | None = None,
    **read_options: Any,
) -> pl.DataFrame:
    """Fit several models or recipes on the same folds, and compare them on the held-out rows.

    Args:
        data: What `cuvee.read` takes or returns.
        models: Models, their class names and chains, which are fitted alone, and recipes, their
            names or their TOML files: one, a list, or a dict that names them.
        split: "random" (k-fold), "date" (each of the last periods, after training on all before
            it) or "last" (leave each user's last event out). For "ndcg", the default is "date" with
            times and "last" with only an order. Otherwise it is "random".
        folds: The number of folds. By default 5, and 1 for "last".
        metric: "rmse" or "ndcg". The default is "rmse" if every model predicts ratings.
        k: The cutoff of the ranking metrics; by default, 10.
        repeats: For "ndcg", rank the items that a user already has too.
        seed: Seeds the random split and every fit.
        threads: By default, all cores.
        **read_options: The options of `cuvee.read`, such as `items` and `order_col`.

    Returns:
        A row for each model, over all folds' test rows: `model`; the metric, with `_lower` and
        `_upper` for its 95% interval; `mae`, or `recall` and `hit_rate`; the `gain` over the first
        model, with its paired interval; and the mean `seconds` of a fit.

    Raises:
        CuveeError: An option does not suit the data or a model, or no fold has test rows.
    """
    if split not in (None, *_HOLDOUTS):
        raise CuveeError(f"split must be random, date or last, not {split!r}")
    if k is not None and not 1 <= k <= MAX_K:
        raise CuveeError(f"k must be from 1 to {MAX_K:,}, not {k}")
    candidates = _name_candidates(models)
    samples: dict[str, list[pl.DataFrame]] = {name: [] for name in candidates}
    seconds = dict.fromkeys(candidates, 0.0)
    with limit_threads(threads):
        ratings = tables.read(data, **read_options)
        metric = _select_metric(metric, ratings, candidates)
        if metric == "rmse" and (k is not None or repeats):
            raise CuveeError("k and repeats apply to the metric 'ndcg', not to 'rmse'")
        if split is None:
            split = _select_split(ratings, metric)
            progress.log_message(f"The folds are split by {split!r} (--split).")
        fold_count = _resolve_fold_count(folds, split)
        options = RankingOptions(k or 10, repeats)
        with progress.track_task("Cross-validation", fold_count * len(candidates)) as advance:
            for training_set, test_set in iter_splits(ratings, split, fold_count, seed):
                if metric == "rmse":
                    scorer = build_rating_scorer(test_set)
                else:
                    scorer = build_ranking_scorer(training_set, test_set, options)
                if scorer is None or not len(training_set):
                    raise CuveeError(
                        f"one of the {fold_count} folds of split={split!r} has no training rows or "
                        "nothing to predict; use fewer folds or another split"
                    )
                for name, candidate in candidates.items():
                    start_time = time.perf_counter()
                    model = _fit_candidate(training_set, candidate, metric, split, seed)
                    seconds[name] += (time.perf_counter() - start_time) / fold_count
                    samples[name].append(scorer(model))
                    advance()
    reference = pl.concat(next(iter(samples.values())))
    return pl.DataFrame(
        {"model": name, **summarize_samples(pl.concat(parts), reference), "seconds": seconds[name]}
        for name, parts in samples.items()
    )


def resolve_candidate(source: RecipeSource) -> Candidate:
    """Return the model or recipe that `source` is or names."""
    if isinstance(source, Model):
        return source
    is_name = isinstance(source, str) and not (Path(source).suffix or Path(source).is_file())
    if is_name and source not in PRESETS:
        try:
            return Model.from_dict({"type": source})
        except CuveeError as error:
            hint = format_suggestion(str(source), list(PRESETS))
            raise CuveeError(f"{error}. It is no named recipe either{hint}") from None
    recipe = find_recipe(source)
    return Recipe(extends=recipe) if isinstance(recipe, str) else recipe


def _name_candidates(models: Any) -> dict[str, Candidate]:
    """Resolve every source now, so that an invalid one is rejected before any training."""
    if isinstance(models, Mapping):
        named_sources = list(models.items())
    else:
        is_single = isinstance(models, str | PathLike | Model | Recipe)
        sources = [models] if is_single or not isinstance(models, Iterable) else models
        named_sources = [
            ("recipe" if isinstance(source, Recipe) else _describe_source(source), source)
            for source in sources
        ]
    candidates: dict[str, Candidate] = {}
    for name, source in named_sources:
        candidates[make_unique_name(str(name), candidates)] = resolve_candidate(source)
    if not candidates:
        raise CuveeError("models is empty; give at least one model or recipe")
    return candidates


def _describe_source(source: object) -> str:
    return repr(source) if isinstance(source, Model) else str(source)


def _select_metric(
    metric: Metric | None, data: Ratings, candidates: dict[str, Candidate]
) -> Metric:
    if metric not in (None, *get_args(Metric.__value__)):
        raise CuveeError(f"metric must be rmse or ndcg, not {metric!r}")
    implicit_names = [name for name, value in candidates.items() if not _can_predict_ratings(value)]
    if metric == "rmse" and data.kind == "events":
        raise CuveeError("the metric 'rmse' needs ratings, and the data holds events; use 'ndcg'")
    if metric == "rmse" and implicit_names:
        raise CuveeError(f"{implicit_names[0]} predicts no ratings; use the metric 'ndcg'")
    return metric or ("ndcg" if data.kind == "events" or implicit_names else "rmse")


def _select_split(data: Ratings, metric: Metric) -> Split:
    """A random split would break up sequences, and show the models a test event's future."""
    if metric == "rmse" or not data.has_order:
        return "random"
    return "last" if data.time is None else "date"


def _resolve_fold_count(folds: int | None, split: Split) -> int:
    fold_count = (1 if split == "last" else 5) if folds is None else folds
    if not (min_folds := 2 if split == "random" else 1) <= fold_count <= MAX_FOLDS:
        raise CuveeError(f"folds must be from {min_folds} to {MAX_FOLDS}, not {fold_count}")
    return fold_count


def _can_predict_ratings(candidate: Candidate) -> bool:
    if isinstance(candidate, Model):
        return candidate.stages[-1].predicts_ratings
    members = candidate.members.values()
    return candidate.extends is not None or any(map(_can_predict_ratings, members))


def _fit_candidate(
    data: Ratings, candidate: Candidate, metric: Metric, split: Split, seed: int
) -> Recommender:
    if isinstance(candidate, Model):
        return candidate.fit(data, seed=seed)
    # Unless the recipe says otherwise, its validation set resembles the test set.
    holdout = candidate.holdout or _HOLDOUTS[split]
    if metric == "rmse":
        return fit_for_ratings(data, candidate, holdout=holdout, seed=seed)
    return fit(data, candidate, holdout=holdout, seed=seed)
