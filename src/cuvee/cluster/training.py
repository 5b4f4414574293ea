"""`fit_partitioned`: trains one model on ratings that stay on the workers."""

from collections.abc import Callable
from dataclasses import replace
from itertools import repeat
from os import PathLike
from typing import Any

import numpy as np

from cuvee.cluster.als import train_als
from cuvee.cluster.connection import connect_cluster
from cuvee.cluster.gradient import train_by_gradient
from cuvee.cluster.implicit import train_implicit
from cuvee.cluster.item_matrices import train_event_knn, train_transitions
from cuvee.cluster.loading import load_partitions
from cuvee.cluster.partitions import Partitions
from cuvee.cluster.sgd import train_svd
from cuvee.compute.threads import limit_threads
from cuvee.data.metadata import Dataset, DatasetMetadata
from cuvee.ensemble.fitted_graph import FittedModelGraph
from cuvee.ensemble.fold_training import derive_stage_seed
from cuvee.ensemble.graph import ModelGraph, remove_dislikes
from cuvee.ensemble.recipe import Recipe
from cuvee.errors import CuveeError
from cuvee.models import (
    ALS,
    SVD,
    Baseline,
    BatchMF,
    EventKNN,
    ImplicitALS,
    PrefixRidge,
    Transitions,
)
from cuvee.models.base import Fitted, Model, TrainingContext
from cuvee.models.implicit.als import FittedImplicitMF
from cuvee.models.precision import round_weights
from cuvee.models.time_options import check_time_options
from cuvee.prediction.predictor import RatingEnsemble
from cuvee.ranking.config import Lists
from cuvee.ranking.feedback import get_dislike_threshold, get_relevance_threshold
from cuvee.ranking.ranker import Ranker
from cuvee.ranking.scorer import CandidateScorer
from cuvee.ranking.static_features import ITEM_FEATURE_COUNT
from cuvee.recommender.fit import RecipeSource, find_recipe
from cuvee.recommender.model import Recommender
from cuvee.tables import ReadOptions

_TRAINERS: dict[type[Model], Callable[..., Fitted]] = {
    ALS: train_als,
    ImplicitALS: train_implicit,
    SVD: train_svd,
    BatchMF: train_by_gradient,
    Baseline: train_by_gradient,
    EventKNN: train_event_knn,
    Transitions: train_transitions,
    PrefixRidge: train_transitions,
}

_MIN_ALS_EQUATION_BUDGET = 1_000_000


def fit_partitioned(
    directory: str | PathLike[str],
    recipe: RecipeSource = "default",
    *,
    client: Any,
    partitions: int | None = None,
    seed: int = 0,
    threads: int | None = None,
    **read_options: Any,
) -> Recommender:
    """Fit one model to Parquet files that are too large for one process.

    Args:
        directory: The files, at a path that every worker can read. Hive-style directories such as
            `rating=4/` add their column.
        recipe: ALS, ImplicitALS, SVD, BatchMF, Baseline, EventKNN, Transitions or PrefixRidge, or
            a recipe with only one of them. The default is ImplicitALS for events, and ALS for
            ratings, or SVD with very many items.
        client: A Dask client, or a scheduler address.
        partitions: The approximate number of partitions. The default depends on the row count.
        seed: The same seed and partition count give the same model on any workers.
        threads: The thread limit of the calling process. By default, all cores.
        read_options: The options of `cuvee.read` that name columns and the kind of data.

    Returns:
        A model without user histories; see `recommend_partitioned`.

    Raises:
        CuveeError: The recipe is unsupported, a file cannot be read, or the cluster fails.
    """
    ReadOptions.from_keywords(read_options)
    model = None if recipe == "default" else _get_single_model(recipe)
    with connect_cluster(client) as cluster, limit_threads(threads):
        keep_order = model is not None and requires_order(model)
        data = load_partitions(cluster, directory, read_options, partitions, None, keep_order)
        model = model or _select_default_model(data)
        if data.metadata.kind == "events" and model.predicts_ratings:
            raise CuveeError(
                f"{model!r} predicts ratings, but the data holds events. Use ImplicitALS, or pass "
                "--kind ratings if the values are ratings"
            )
        if keep_order:
            cluster.get_result(cluster.submit(check_time_options, [model], data.futures[0]))
        run = TrainingContext(derive_stage_seed(ModelGraph.from_members({"model": model}), 0, seed))
        metadata = _remove_dislikes_from_counts(data)
        if not model.predicts_ratings:
            data = data.select_implicit_feedback(_resolve_dislike_threshold(metadata, model))
        fitted = round_weights(_TRAINERS[type(model)](model, data, run))
    if isinstance(fitted, FittedImplicitMF):  # Guests train the items, and are then dropped.
        fitted = replace(fitted, user_factors=fitted.user_factors[: len(metadata.users)])
    return _build_recommender(metadata, model.replace(**run.settled), fitted, seed)


def requires_order(model: Model) -> bool:
    """Return whether `model` reads the times or the order of events."""
    if isinstance(model, EventKNN):
        return bool(model.half_life or model.trend or model.baskets)
    return isinstance(model, Transitions | PrefixRidge)


def _remove_dislikes_from_counts(data: Partitions) -> DatasetMetadata:
    """The counts rank items by popularity, in which a local fit does not count dislikes either."""
    metadata = data.metadata
    if metadata.kind != "events" or metadata.scale[0] >= 0:
        return metadata
    counts = data.count_rows(data.placement.map(remove_dislikes, data.futures, repeat(0.0)))
    note = f"Left out {len(metadata) - counts.counts.sum():,} pairs whose total is 0 or less."
    return replace(metadata, rows=counts, notes=(*metadata.notes, note))


def _resolve_dislike_threshold(metadata: DatasetMetadata, model: Model) -> float | None:
    """Return the highest value that `model` must not train on, as in a local fit."""
    if model.predicts_ratings:
        return None
    return get_dislike_threshold(metadata, get_relevance_threshold(metadata, None))


def _select_default_model(data: Partitions) -> Model:
    metadata = data.metadata
    if metadata.kind == "events":
        return ImplicitALS()
    # ALS sends one system per item and partition, and each costs as much as about ten ratings.
    equation_count = len(metadata.items) * len(data.futures)
    return ALS() if equation_count <= max(_MIN_ALS_EQUATION_BUDGET, len(metadata) // 10) else SVD()


def _get_single_model(source: RecipeSource) -> Model:
    recipe = find_recipe(source)
    base_models = [] if isinstance(recipe, str) or recipe.extends else list(recipe.members.values())
    if len(base_models) != 1 or type(base_models[0]) not in _TRAINERS:
        names = ", ".join(model_type.__name__ for model_type in _TRAINERS)
        raise CuveeError(f"partitioned training requires exactly one base model, one of {names}")
    if base_models[0].needs_probe:
        raise CuveeError(
            f"{base_models[0]!r} requires a validation set, which partitioned training lacks; "
            "tune its hyperparameters on a sample first"
        )
    return base_models[0]


def _build_recommender(
    metadata: DatasetMetadata, model: Model, fitted: Fitted, seed: int
) -> Recommender:
    recipe = Recipe([model], lists=Lists(by="rating") if model.predicts_ratings else Lists(folds=0))
    graph = ModelGraph.from_members(recipe.members, _resolve_dislike_threshold(metadata, model))
    base_models = FittedModelGraph(graph, (fitted,))
    if model.predicts_ratings:
        return Recommender(metadata, recipe, seed, RatingEnsemble(base_models))
    return Recommender(metadata, recipe, seed, None, ranker=build_ranker(base_models, metadata))


def build_ranker(base_models: FittedModelGraph, data: Dataset) -> Ranker:
    """Return the ranker of one implicit-feedback model, which is bound to the users of `data`."""
    # The model ranks alone, so the reranker's item features are never read.
    item_features = np.zeros((len(data.items), ITEM_FEATURE_COUNT), np.float32)
    liked = get_relevance_threshold(data, None)
    scorer = CandidateScorer(base_models, data, item_features, 0, 0, liked, 1.0)
    return Ranker(scorer, Lists().shortlist, 0, 0)
