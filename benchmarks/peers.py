"""Runs a rating model of Cuvee or of a reference library on a split, and scores it.

The reference libraries themselves are called in `peer_worker.py`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

import cuvee
from benchmarks import peer_worker
from benchmarks.harness import Split, call_peer, time_call
from cuvee.compute.threads import get_thread_count
from cuvee.data.ratings import DAY, EPOCH, Ratings
from cuvee.metrics.rating import rmse
from cuvee.models import Model


class Result(NamedTuple):
    """A model's test RMSE and timings."""

    rmse: float
    seconds: float
    predict_seconds: float = 0.0
    log_loss: float | None = None
    """Of the rating levels, for a model that predicts their probabilities."""


class ImplicitResult(NamedTuple):
    """The factors of implicit's ALS, and the seconds of each timed call by name."""

    user_factors: np.ndarray
    item_factors: np.ndarray
    seconds: dict[str, float]


@dataclass(frozen=True)
class LoadedSplit:
    """A split in memory. Test ids that the training set lacks share one extra index per side."""

    split: Split

    @cached_property
    def train(self) -> Ratings:
        return cuvee.read(self.split.train)

    @cached_property
    def test(self) -> pl.DataFrame:
        return pl.read_parquet(self.split.test)

    @cached_property
    def arrays(self) -> dict[str, tuple[np.ndarray, ...]]:
        """The `train` and `test` arguments of the functions in `peer_worker`."""
        data = self.train
        sides = (data.users, "user"), (data.items, "item")
        test = tuple(ids.encode(self.test[column]) % (len(ids) + 1) for ids, column in sides)
        return {"train": (data.user, data.item, data.value), "test": test}

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.train.users) + 1, len(self.train.items) + 1

    def compute_rmse(self, predictions: np.ndarray) -> float:
        """Return the test RMSE of `predictions`, clipped to the rating scale."""
        return rmse(np.clip(predictions, *self.train.scale), self.test["rating"].to_numpy())

    def compute_log_loss(self, probabilities: np.ndarray) -> float:
        """Return the test log loss of `probabilities`, which has a column for each rating level."""
        levels = np.searchsorted(self.train.levels, self.test["rating"].to_numpy())
        return float(-np.log(probabilities[np.arange(len(levels)), levels]).mean())


def copy_without_caches(data: Ratings) -> Ratings:
    """Return `data` without the derived arrays that an earlier fit cached on it."""
    return replace(data, rows=replace(data.rows))


def run_cuvee(split: LoadedSplit, model: Model, repeats: int = 1) -> Result:
    """Fit one of Cuvee's models or chains."""
    data, test = split.train, split.test
    fitted, seconds = time_call(lambda: model.fit(copy_without_caches(data)), repeats)
    predictions, predict_seconds = time_call(lambda: fitted.predict(test), repeats)
    return Result(split.compute_rmse(predictions), seconds, predict_seconds)


def run_libmf(
    split: LoadedSplit, factors: int = 32, penalty: float = 0.03, epochs: int = 12
) -> Result:
    """Fit LIBMF's parallel SGD."""
    options = {"factors": factors, "penalty": penalty, "epochs": epochs}
    return _run_threaded_peer(peer_worker.run_libmf, split, **options)


def run_cmfrec(split: LoadedSplit, factors: int, penalty: float, epochs: int) -> Result:
    """Fit cmfrec's ALS."""
    options = {"factors": factors, "penalty": penalty, "epochs": epochs}
    return _run_threaded_peer(peer_worker.run_cmfrec, split, **options)


def run_myfm(split: LoadedSplit, rank: int, sweeps: int, probit: bool) -> Result:
    """Fit myFM's Bayesian timeSVD++ flipped. The seconds include prediction."""
    data, days = split.train, None
    if data.time is not None:
        days = np.concatenate([data.time, split.test["timestamp"].to_numpy() - EPOCH]) // DAY
    options = {"rank": rank, "sweeps": sweeps, "levels": data.levels if probit else None}
    predictions, seconds = _call_threaded_peer(peer_worker.run_myfm, split, days=days, **options)
    if not probit:
        return Result(split.compute_rmse(predictions), seconds)
    log_loss = split.compute_log_loss(predictions)
    return Result(split.compute_rmse(predictions @ data.levels), seconds, log_loss=log_loss)


def run_surprise(split: LoadedSplit, algorithm: str, **options: object) -> Result:
    """Fit the class `algorithm` of Surprise, constructed with `options`."""
    arguments = {"scale": split.train.scale, "algorithm": algorithm, "options": options}
    predictions, *seconds = call_peer(peer_worker.run_surprise, **split.arrays, **arguments)
    return Result(split.compute_rmse(predictions), *seconds)


def run_implicit_als(
    data: Ratings,
    factors: int,
    penalty: float,
    confidence: float,
    epochs: int,
    *,
    user_count: int = 0,
    query_item: int | None = None,
) -> ImplicitResult:
    """Fit implicit's ALS to the pairs of `data`. See `peer_worker.run_implicit_als`."""
    result = call_peer(
        peer_worker.run_implicit_als,
        offsets=data.rows.offsets,
        indices=data.rows.indices,
        shape=data.shape,
        factors=factors,
        penalty=penalty,
        confidence=confidence,
        epochs=epochs,
        threads=get_thread_count(),
        user_count=user_count,
        query_item=query_item,
    )
    return ImplicitResult(*result)


def _run_threaded_peer(function, split: LoadedSplit, **options: object) -> Result:
    predictions, seconds = _call_threaded_peer(function, split, **options)
    return Result(split.compute_rmse(predictions), seconds)


def _call_threaded_peer(
    function, split: LoadedSplit, **options: object
) -> tuple[np.ndarray, float]:
    return call_peer(
        function, **split.arrays, shape=split.shape, threads=get_thread_count(), **options
    )
