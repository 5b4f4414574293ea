"""One-thread workers on loopback: a recipe on two against one, and training on partitions.

`recipe` times the same fit on one worker and on two, and repeats it with a worker killed midway.
The calling process has one thread throughout.
`partitioned` compares each model with its local fit, and measures what docs/cluster.md
extrapolates: peak memory per process, bytes per rating, and worker CPU time. It needs Linux.
"""

import math
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import psutil

import cuvee
from benchmarks.harness import Row, Split, read_memory_gib, time_call
from benchmarks.synthetic import make_netflix_split
from cuvee import progress
from cuvee.cluster import fit_partitioned
from cuvee.data.ratings import Ratings
from cuvee.metrics.rating import rmse
from cuvee.models.base import Model


def run(
    splits: list[Split],
    part: str = "both",
    recipe: str = "default",
    recipe_ratings: int = 1_000_000,
    ratings: int = 30_000_000,
    models: str = "ALS",
    epochs: int = 5,
) -> Iterator[Row]:
    """`models` is a comma-separated list, such as ALS,SVD,BatchMF,ImplicitALS,Transitions."""
    if part in ("both", "partitioned"):
        for split in splits or [make_netflix_split(ratings)]:
            for name in models.split(","):
                model = Model.from_dict({"type": name})
                yield _measure_partitioned(split, _set_epochs(model, epochs))
    if part in ("both", "recipe"):
        for split in splits or [make_netflix_split(recipe_ratings)]:
            yield from _measure_recipe(split, recipe)


@contextmanager
def start_loopback_cluster(workers: int) -> Iterator[Any]:
    """Yield a client of one-thread worker processes, which restart if they die."""
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            env={"POLARS_MAX_THREADS": "1"},
            memory_limit=0,
            silence_logs=50,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


class WorkerKiller(progress.Listener):
    """Kills one of the client's workers once the task `title` has advanced by `after` steps."""

    def __init__(self, client: Any, title: str, after: int) -> None:
        self._worker_process = psutil.Process(min(client.run(os.getpid).values()))
        self._title, self._remaining_steps = title, after
        self.killed: int | None = None

    def start_task(self, title: str, steps: int | None) -> object:
        return title

    def advance_task(self, handle: object, steps: int) -> None:
        self._remaining_steps -= steps * (handle == self._title)
        if self._remaining_steps <= 0 and not self.killed:
            self._worker_process.kill()
            self.killed = self._worker_process.pid


def _measure_recipe(split: Split, recipe: str) -> Iterator[Row]:
    data, test = cuvee.read(split.train), pl.read_parquet(split.test)
    sample = data.select_users(np.arange(min(len(data.users), 400), dtype=np.int32))
    expected, single_worker_seconds = None, None
    for workers, kill_worker in ((1, False), (2, False), (2, True)):
        with start_loopback_cluster(workers) as client:
            cuvee.fit(sample, recipe, client=client)  # Loads the kernels.
            listener = (
                WorkerKiller(client, "Base models", 3) if kill_worker else progress.Listener()
            )
            with progress.use_listener(listener):
                model, seconds = time_call(
                    partial(cuvee.fit, data, recipe, client=client, threads=1)
                )
        predictions = model.predict(test)
        expected, single_worker_seconds = (
            predictions if expected is None else expected,
            single_worker_seconds or seconds,
        )
        yield {
            "data": split.name,
            "recipe": recipe,
            "workers": f"{workers}, one killed" if getattr(listener, "killed", None) else workers,
            "seconds": round(seconds, 1),
            "speed-up": round(single_worker_seconds / seconds, 2),
            "same predictions": np.array_equal(predictions, expected),
        }


class _WorkerMonitor(progress.Listener):
    """The workers' CPU seconds at each task's start and after each step, and their data sizes."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self.cpu_seconds: list[float] = []
        self.max_rating_counts: list[int] = []
        self.byte_count = 0

    def start_task(self, title: str, steps: int | None) -> object:
        self.cpu_seconds.append(sum(self._client.run(time.process_time).values()))

    def advance_task(self, handle: object, steps: int) -> None:
        self.start_task("", None)
        self.max_rating_counts.append(max(self._client.run(_count_ratings).values()))
        self.byte_count = sum(
            self._client.run(lambda dask_worker: dask_worker.state.nbytes).values()
        )


def _set_epochs(model: Model, epochs: int) -> Model:
    return model.replace(epochs=epochs) if "epochs" in type(model).model_fields else model


def _count_ratings(dask_worker: Any) -> int:
    values = [result.value for result in list(dask_worker.data.values())]
    return sum(len(value) for value in values if isinstance(value, Ratings))


def _read_peak_gib() -> float:
    return round(read_memory_gib("VmHWM"), 2)


def _measure_partitioned(split: Split, model: Model) -> Row:
    """The input is split by row position, not by user, so the cost includes the shuffle."""
    with start_loopback_cluster(2) as client, tempfile.TemporaryDirectory() as sample_directory:
        pl.read_parquet(split.train, n_rows=20_000).write_parquet(
            Path(sample_directory) / "sample.parquet"
        )
        fit_partitioned(
            sample_directory, _set_epochs(model, 1), client=client
        )  # Loads the kernels.
        Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak memory.
        with progress.use_listener(monitor := _WorkerMonitor(client)):
            remote, seconds = time_call(lambda: fit_partitioned(split.train, model, client=client))
        peaks = _read_peak_gib(), list(client.run(_read_peak_gib).values())
    local, local_seconds = time_call(lambda: model.fit(split.train))
    test, rating_count = pl.read_parquet(split.test), len(remote.ratings)
    errors = [
        rmse(fitted.predict(test), test["rating"].to_numpy()) if fitted.predictor else math.nan
        for fitted in (remote, local)
    ]
    read_ns, *epoch_ns = np.diff(monitor.cpu_seconds) * 1e9 / rating_count
    return {
        "data": split.name,
        "model": repr(model),
        "RMSE": round(errors[0], 5),
        "local RMSE": round(errors[1], 5),
        "seconds": round(seconds, 1),
        "local seconds": round(local_seconds, 1),
        "peak GiB: client and scheduler": peaks[0],
        "workers": " and ".join(map(str, peaks[1])),
        "local": _read_peak_gib(),
        "most ratings on a worker": f"{max(monitor.max_rating_counts) / rating_count:.0%}",
        "bytes per rating": round(monitor.byte_count / rating_count, 1),
        "CPU ns per rating: reading": round(read_ns),
        "per epoch or block of items": round(np.median(epoch_ns)),
    }
