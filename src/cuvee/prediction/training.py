"""The training pipeline: fit base models on folds, blend their held-out predictions, refit."""

import time
from dataclasses import dataclass, replace

from cuvee import progress
from cuvee.blend import train_with_ridge_fallback
from cuvee.compute.threads import get_thread_count
from cuvee.data.fold import Fold
from cuvee.data.ratings import Ratings
from cuvee.ensemble.fitted_graph import FittedModelGraph
from cuvee.ensemble.fold_training import StageCache, StageResult, train_folds
from cuvee.ensemble.folds import get_default_fold_count, get_default_holdout, make_folds
from cuvee.ensemble.graph import ModelGraph
from cuvee.ensemble.recipe import Recipe
from cuvee.errors import CuveeError
from cuvee.models.base import Model
from cuvee.prediction.distribution import RatingDistribution
from cuvee.prediction.domain import BlenderDomain
from cuvee.prediction.evaluation import evaluate_ensemble
from cuvee.prediction.holdout_table import HoldoutTable
from cuvee.prediction.meta_features import MetaFeatures, select_meta_feature_names
from cuvee.prediction.predictor import TIMED, RatingEnsemble
from cuvee.prediction.results import RatingEvaluation
from cuvee.prediction.shrinkage import BlendShrinkage

_BLENDING_SECONDS_PER_ROW = 8e-5
_RANKING_OVERHEAD = 1.3
"""Training the top-K models adds about a third to the time."""


@dataclass(frozen=True)
class FitResult:
    ensemble: RatingEnsemble
    recipe: Recipe
    """With every hyperparameter that training selected."""
    evaluation: RatingEvaluation | None = None
    holdout_table: HoldoutTable | None = None


def fit_blend(
    data: Ratings, recipe: Recipe, seed: int, cache: StageCache | None = None
) -> FitResult:
    """Fit the base models and the blender of `recipe`.

    If `data` is too small to hold out rows, the ensemble averages the base models, and the result
    has no evaluation.
    """
    graph = ModelGraph.from_members(recipe.members)
    if not graph.rating_model_count:
        raise CuveeError("the recipe has no base model that predicts ratings")
    holdout = recipe.holdout or get_default_holdout(data)
    fold_count = recipe.folds or get_default_fold_count(data)
    feature_names = select_meta_feature_names(
        data, recipe.context == "full", recipe.blend.required_meta_features
    )
    folds = make_folds(data, holdout, fold_count, seed)
    progress.log_message(_describe_duration(data, graph, folds))
    fold_results = train_folds(graph, [*folds, Fold(data)], seed, cache or StageCache())
    base_models = _collect_base_models(graph, fold_results[-1])
    resolved = base_models.graph.to_members()
    recipe = recipe.replace(
        members={name: resolved[name] for name in recipe.members}, holdout=holdout, folds=fold_count
    )
    if not folds:
        return FitResult(RatingEnsemble(base_models), recipe)

    start_time = time.perf_counter()
    with progress.track_task("Blending"):
        table = HoldoutTable.from_folds(graph, feature_names, folds, fold_results[:-1])
        meta_features = MetaFeatures.from_ratings(data, feature_names, data.now)
        ensemble = _train_blenders(base_models, meta_features, recipe, table, seed)
    seconds = time.perf_counter() - start_time
    evaluation = evaluate_ensemble(ensemble, table, folds[0], holdout, fold_results, seconds)
    # The first fold's rows are the first of the table.
    distribution = RatingDistribution.from_fold(
        folds[0], lambda rows: ensemble.apply_blender(TIMED, table.inputs[TIMED].values[rows])
    )
    return FitResult(replace(ensemble, distribution=distribution), recipe, evaluation, table)


def fit_chain(data: Ratings, model: Model, seed: int) -> FitResult:
    """Fit one model or chain without a blender, and with a validation set only if it needs one."""
    recipe = Recipe([model])
    graph = ModelGraph.from_members(recipe.members)
    folds = make_folds(data, get_default_holdout(data), 1, seed) if model.needs_probe else []
    refit = train_folds(graph, [*folds, Fold(data)], seed, StageCache())[-1]
    base_models = _collect_base_models(graph, refit)
    recipe = recipe.replace(members=base_models.graph.to_members())
    return FitResult(RatingEnsemble(base_models), recipe)


def _train_blenders(
    base_models: FittedModelGraph,
    meta_features: MetaFeatures,
    recipe: Recipe,
    table: HoldoutTable,
    seed: int,
) -> RatingEnsemble:
    validation_mask = ~table.test_mask
    target, blenders, domains = table.target[validation_mask], [], []
    for inputs in table.inputs:
        validation_inputs = inputs.take(validation_mask)
        blenders.append(train_with_ridge_fallback(recipe.blend, validation_inputs, target, seed))
        domains.append(BlenderDomain.from_inputs(validation_inputs))
    values = table.inputs[TIMED].values
    return RatingEnsemble(
        base_models,
        meta_features,
        tuple(blenders),
        inputs=values.shape[1],
        shrinkage=BlendShrinkage.from_log_rating_counts(values[:, len(base_models.graph.outputs)]),
        domains=tuple(domains),
        is_validated_on_latest=recipe.holdout != "random",
    )


def _describe_duration(data: Ratings, graph: ModelGraph, folds: list[Fold]) -> str:
    pass_count = len(folds) + 1
    holdout_row_count = sum(len(fold.holdout_set) for fold in folds if fold.holdout_set)
    cpu_seconds = pass_count * sum(model.estimate_seconds(data) for model in graph.models)
    cpu_seconds += _BLENDING_SECONDS_PER_ROW * holdout_row_count
    seconds = 2 + _RANKING_OVERHEAD * cpu_seconds / get_thread_count() ** 0.7
    duration = (
        f"{seconds / 60:.0f} minutes" if seconds > 100 else f"{float(f'{seconds:.1g}'):.0f} s"
    )
    model_count = len(graph.outputs)
    return f"Fitting {model_count} base models in {pass_count} passes takes roughly {duration}."


def _collect_base_models(graph: ModelGraph, refit: list[StageResult]) -> FittedModelGraph:
    stages = tuple(stage.fitted for stage in refit if stage.fitted is not None)
    return FittedModelGraph(graph.replace_models([stage.model for stage in refit]), stages)
