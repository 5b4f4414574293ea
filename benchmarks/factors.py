"""The factor models: SVD++ against Surprise, ALS against cmfrec, and the cost of an epoch of each.

Surprise's SVD++ takes minutes on a million ratings; `--surprise False` skips it.
"""

import time
from collections.abc import Iterator

import numpy as np

import cuvee
from benchmarks import peers
from benchmarks.harness import Row, Split
from benchmarks.synthetic import make_netflix_split
from cuvee import progress
from cuvee.compute.threads import limit_threads
from cuvee.models import AFM, ALS, SVD, BatchMF, SVDe, SVDpp
from cuvee.models.base import TrainingContext


def run(
    splits: list[Split],
    surprise: bool = True,
    factors: int = 32,
    penalty: float = 0.08,
    ratings: int = 10_000_000,
) -> Iterator[Row]:
    """`penalty` is cmfrec's; `ratings` is the data size at which epochs are timed (0 for none)."""
    for split in splits:
        loaded = peers.LoadedSplit(split)
        result = peers.run_cuvee(loaded, SVDpp(factors=20, epochs=20), repeats=3)
        yield _format_row(split, "SVDpp(factors=20, epochs=20)", result, result)
        if surprise:
            reference = peers.run_surprise(loaded, "SVDpp", cache_ratings=True, random_state=0)
            yield _format_row(split, "Surprise SVDpp", reference, result)

        reference = min(
            (peers.run_cmfrec(loaded, factors, penalty, epochs=10) for _ in range(2)),
            key=lambda result: result.seconds,
        )
        for epochs in (2, 3, 4, 5, 6, 8, 10, 15):  # The fewest that reach cmfrec's RMSE.
            result = peers.run_cuvee(loaded, ALS(factors=factors, epochs=epochs), repeats=2)
            if result.rmse <= reference.rmse:
                break
        yield _format_row(split, f"ALS(factors={factors}, epochs={epochs})", result, result)
        yield _format_row(split, f"cmfrec, {factors} factors, 10 epochs", reference, result)
    if ratings:
        yield from _time_epochs(make_netflix_split(ratings), factors)


def _format_row(split: Split, name: str, result: peers.Result, cuvee_result: peers.Result) -> Row:
    return {
        "split": split.name,
        "model": name,
        "RMSE": f"{result.rmse:.4f}",
        "seconds": f"{result.seconds:.2f}",
        "relative to Cuvee": f"{result.seconds / cuvee_result.seconds:.1f}",
    }


class _EpochTimer(progress.Listener):
    """Records the time at which each epoch ends."""

    def __init__(self) -> None:
        self.end_times: list[float] = []

    def advance_task(self, handle: object, steps: int) -> None:
        self.end_times.append(time.perf_counter())


def _time_epochs(split: Split, factors: int) -> Iterator[Row]:
    data, svd_seconds = cuvee.read(split.train), 0.0
    for model_class in (SVD, AFM, SVDpp, SVDe, ALS, BatchMF):
        with limit_threads(), progress.use_listener(timer := _EpochTimer()):
            model_class(factors=factors, epochs=5).train(data, TrainingContext())
        # The differences omit the first epoch, which may include compilation.
        seconds = float(np.median(np.diff(timer.end_times)))
        svd_seconds = svd_seconds or seconds
        yield {
            "model": f"{model_class.__name__}, {factors} factors",
            "ratings": f"{len(data):,}",
            "seconds per epoch": f"{seconds:.3f}",
            "relative to SVD": f"{seconds / svd_seconds:.1f}",
        }
