"""Timing that excludes JIT compilation."""

import time
from collections.abc import Callable

import numpy as np

from cuvee.compute.threads import get_thread_count
from cuvee.experiments.study import Study
from cuvee.models.base import Fitted, Model, TrainingContext

_WARM_UP_USERS = 50


def measure_min_seconds(function: Callable[[], object], repeats: int = 5) -> float:
    """Return the time of the fastest call, which excludes compilation and interference."""
    durations = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return min(durations)


def time_training(study: Study, model: Model) -> tuple[Fitted, TrainingContext, float]:
    """Return the fitted model, its training context, and the training time in seconds."""
    users = np.flatnonzero(study.training.rows.counts)[:_WARM_UP_USERS].astype(np.int32)
    sample = study.training.select_users(users)
    model.train(sample, TrainingContext(study.seed, sample))
    context, start = TrainingContext(study.seed, study.validation), time.perf_counter()
    return model.train(study.training, context), context, time.perf_counter() - start


def list_thread_counts() -> list[int]:
    """Return the powers of two below the thread limit, and the limit itself."""
    limit = get_thread_count()
    return sorted({limit, *(2**power for power in range(limit.bit_length()))})
