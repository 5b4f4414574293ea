"""Training a graph's stages on folds. Each tree of stages on each fold is an independent job."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Annotated

import numpy as np

from cuvee import progress
from cuvee.arrays import Floats
from cuvee.compute.jobs import estimate_job_bytes, run_jobs
from cuvee.compute.random import derive_seed
from cuvee.data.fold import Fold
from cuvee.data.ratings import Ratings
from cuvee.ensemble.graph import ROOT, ModelGraph
from cuvee.errors import DivergedError
from cuvee.models.base import Fitted, Model, TrainingContext
from cuvee.models.plugins import check_plugin_scores
from cuvee.models.precision import round_weights
from cuvee.models.validation import NDCG
from cuvee.stored import Shape, Stored


class StageResult(Stored, tag="stage_result"):
    """One stage after one fold."""

    model: Model
    """With the hyperparameters that training chose."""
    fitted: Fitted | None
    predictions: Annotated[Floats, Shape("variants", "rows")]
    """The chain's predictions for each of `Fold.get_queries`."""
    seconds: float
    training_curve: tuple[float, ...]
    validation_curve: tuple[float, ...]


class StageCache:
    """Keeps trained stages between runs. This base class keeps nothing."""

    def get_or_train(self, key: object, train: Callable[[], StageResult]) -> StageResult:
        return train()


@dataclass(frozen=True)
class _TreeJob:
    """What all stages of one tree share."""

    graph: ModelGraph
    fold: Fold
    seed: int
    stage_cache: StageCache
    ranking_validation_set: Ratings | None = None


def train_folds(
    graph: ModelGraph, folds: list[Fold], seed: int, stage_cache: StageCache
) -> list[list[StageResult]]:
    """Return each stage's result on each fold. The first fold settles open hyperparameters."""

    def train_together(graph: ModelGraph, folds: list[Fold]) -> list[list[StageResult]]:
        roots = graph.get_children(ROOT)
        jobs = [(_TreeJob(graph, fold, seed, stage_cache), at) for at in roots for fold in folds]
        trees = _run_tree_jobs(jobs)
        return [_merge_trees(trees[index :: len(folds)]) for index in range(len(folds))]

    (first,) = train_together(graph, folds[:1])
    settled = graph.replace_models([stage.model for stage in first])
    return [first, *(train_together(settled, folds[1:]) if folds[1:] else [])]


def train_for_ranking(
    graph: ModelGraph,
    data: Ratings,
    name: str,
    validation_set: Ratings | None,
    seed: int,
    stage_cache: StageCache,
) -> list[StageResult]:
    """Return each stage's result on `data`, which `name` identifies in the cache.

    Implicit-feedback models choose open hyperparameters by their NDCG on `validation_set`.
    """
    name = f"{name} without values up to {graph.dislike_threshold}"
    jobs = [
        (_TreeJob(graph, Fold(rows, name), seed, stage_cache, validation_set), root)
        for root, rows in graph.select_root_data(data).items()
    ]
    return _merge_trees(_run_tree_jobs(jobs))


def derive_stage_seed(graph: ModelGraph, stage: int, seed: int) -> int:
    return derive_depth_seed(len(graph.get_path(stage)), seed)


def derive_depth_seed(depth: int, seed: int) -> int:
    """A stage's seed depends on its depth alone, so that adding a base model changes no other."""
    return derive_seed(seed, "stage", depth)


def compute_residuals(fitted: Fitted, data: Ratings) -> Ratings:
    """Return the targets of the next stage."""
    return data.replace_values(data.value - fitted.predict_training(data))


def _run_tree_jobs(jobs: list[tuple[_TreeJob, int]]) -> list[dict[int, StageResult]]:
    job_bytes = estimate_job_bytes(max((len(job.fold.data) for job, _ in jobs), default=0))
    with progress.track_task("Base models", len(jobs)) as advance:
        return run_jobs(_train_tree, jobs, job_bytes=job_bytes, on_complete=advance)


def _merge_trees(trees: list[dict[int, StageResult]]) -> list[StageResult]:
    results = {stage: result for tree in trees for stage, result in tree.items()}
    return [results[stage] for stage in range(len(results))]


def _train_tree(
    job: _TreeJob,
    stage: int,
    get_targets: Callable[[], Ratings] | None = None,
    parent_predictions: Floats | None = None,
) -> dict[int, StageResult]:
    """Train a stage and all that follow it.

    `get_targets` is lazy, because residuals are costly and a cached stage needs none.
    """
    graph, fold = job.graph, job.fold
    get_own_targets, model = cache(get_targets or fold.get_training_set), graph.models[stage]
    chain = [graph.models[index].to_dict(complete=True) for index in graph.get_path(stage)]
    context = TrainingContext(derive_stage_seed(graph, stage, job.seed))
    if job.ranking_validation_set is not None and not model.predicts_ratings:
        context.probe, context.metric = job.ranking_validation_set, NDCG()
    result = job.stage_cache.get_or_train(
        [fold.name, job.seed, chain],
        lambda: _train_stage(model, get_own_targets, fold, parent_predictions, context),
    )
    fitted = result.fitted
    assert fitted is not None
    # Only the refit's models are used again, and the others may be large.
    tree = {stage: result if fold.holdout_set is None else replace(result, fitted=None)}
    get_residuals = cache(lambda: compute_residuals(fitted, get_own_targets()))
    for child in graph.get_children(stage):
        tree |= _train_tree(job, child, get_residuals, result.predictions)
    return tree


def _train_stage(
    model: Model,
    get_targets: Callable[[], Ratings],
    fold: Fold,
    parent_predictions: Floats | None,
    context: TrainingContext,
) -> StageResult:
    start, holdout = time.perf_counter(), fold.holdout_set
    if holdout is not None and fold.test_mask is not None:
        explained = 0 if parent_predictions is None else parent_predictions[0]
        context.probe = holdout.replace_values(holdout.value - explained).take(~fold.test_mask)
    fitted = round_weights(model.train(get_targets(), context))
    check_plugin_scores(model, fitted, fold.data)
    predictions = np.empty((1, 0), np.float32)
    if holdout is not None:
        predictions = np.stack([fitted.predict(pairs) for pairs in fold.get_queries()])
        if not np.isfinite(predictions).all():
            raise DivergedError(f"{model!r} predicts values that are not finite")
    return StageResult(
        model.replace(**context.settled),
        fitted,
        predictions if parent_predictions is None else parent_predictions + predictions,
        time.perf_counter() - start,
        tuple(context.training_curve),
        tuple(context.validation_curve),
    )
