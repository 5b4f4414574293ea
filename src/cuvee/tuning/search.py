"""The search loop: Optuna's TPE sampler proposes batches of trials."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import optuna
from optuna.distributions import FloatDistribution, IntDistribution

from cuvee import progress
from cuvee.compute.jobs import estimate_job_bytes, run_jobs
from cuvee.compute.random import derive_seed
from cuvee.models.base import Model
from cuvee.tuning.objective import Objective, TrialResult, compute_pruning_thresholds
from cuvee.tuning.space import SearchSpace, get_hyperparameter, replace_hyperparameters

_BATCH_SIZE = 4
"""Trials that are proposed together. It is fixed, so that more workers give the same result."""


def run_search(
    objective: Objective, model: Model, space: SearchSpace, trial_count: int, seed: int
) -> tuple[list[TrialResult], TrialResult]:
    """Return all trials, with `model` itself first, and the best one.

    Only the first and the best keep their `test_values`.
    """
    job_bytes = estimate_job_bytes(objective.row_count)
    with _silence_optuna(), progress.track_task("Trials", trial_count + 1) as advance:
        (best,) = results = run_jobs(
            Objective.run_trial, [(objective, model, None)], on_complete=advance
        )
        study = _create_study(best, space, seed)
        for start in range(0, trial_count, _BATCH_SIZE):
            trials = [study.ask(dict(space)) for _ in range(min(_BATCH_SIZE, trial_count - start))]
            curves = [result.curve for result in results if result.state == "complete"]
            thresholds = compute_pruning_thresholds(curves)
            models = (replace_hyperparameters(model, trial.params) for trial in trials)
            jobs = [(objective, trial_model, thresholds) for trial_model in models]
            batch = run_jobs(Objective.run_trial, jobs, job_bytes=job_bytes, on_complete=advance)
            for trial, result in zip(trials, batch, strict=True):
                _report_trial(study, trial, result)
                best = result if result.loss < best.loss else best
                results.append(result._replace(test_values=np.empty(0, np.float32)))
    return results, best


def _create_study(initial: TrialResult, space: SearchSpace, seed: int) -> optuna.Study:
    """The initial hyperparameters are probably good, so the sampler starts at or near them."""
    sampler_seed = derive_seed(seed, "search") % 2**32
    sampler = optuna.samplers.TPESampler(seed=sampler_seed, n_startup_trials=2 * _BATCH_SIZE)
    study = optuna.create_study(sampler=sampler)
    values = {name: get_hyperparameter(initial.model, name) for name in space}
    in_range = {name: value for name, value in values.items() if _is_in_range(value, space[name])}
    if len(in_range) == len(space):
        study.add_trial(
            optuna.trial.create_trial(
                params=in_range, distributions=dict(space), value=initial.loss
            )
        )
    else:
        for _ in range(_BATCH_SIZE // 2):
            study.enqueue_trial(in_range)  # The sampler draws the other hyperparameters.
    return study


def _is_in_range(value: object, distribution: FloatDistribution | IntDistribution) -> bool:
    return isinstance(value, int | float) and distribution.low <= value <= distribution.high


def _report_trial(study: optuna.Study, trial: optuna.Trial, result: TrialResult) -> None:
    if result.state == "complete":
        study.tell(trial, result.loss)
        return
    # The sampler learns to avoid pruned trials, but would ignore failed ones.
    for epoch, loss in enumerate(result.curve):
        trial.report(loss, epoch)
    study.tell(trial, state=optuna.trial.TrialState.PRUNED)


@contextmanager
def _silence_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
