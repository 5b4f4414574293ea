"""Top-10 recommendations: NDCG against popularity, implicit's ALS and EASE, and ALS speed."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl
import scipy.sparse

import cuvee
from benchmarks.harness import Row, Split, time_call
from benchmarks.peers import run_implicit_als
from benchmarks.synthetic import make_netflix_split
from cuvee.data.ratings import DAY, Ratings
from cuvee.models import SVD, ImplicitALS, Repeats
from cuvee.ranking.splits import select_period

_K = 10
_ALS_GRID = [(64, 30, 2), (64, 30, 5), (128, 100, 15)]
"""Factors, penalty and confidence. Each baseline is reported at its best on the test set."""
_EASE_PENALTIES = 50, 200, 600
_MAX_EASE_ITEMS = 8000
_LARGE_SHORTLIST = 1000


def run(splits: list[Split], ratings: int = 10_000_000, log: str = "") -> Iterator[Row]:
    """NDCG on `splits`; speed on synthetic `ratings` (0 for none); repeats on an event `log`."""
    for split in splits:
        yield _compare_ndcg(split)
    if ratings:
        yield from _compare_speed(cuvee.read(make_netflix_split(int(ratings)).train))
    if log:
        yield _compare_repeats(cuvee.read(log, kind="events"))


def _compare_ndcg(split: Split) -> Row:
    data, test = cuvee.read(split.train), cuvee.read(split.test)
    is_temporal = data.time is not None and test.time.min() >= data.time.max()
    # Top-K does not depend on the rating ensemble, so a cheap one replaces it.
    recipe = cuvee.Recipe([SVD()], folds=1) if data.kind == "ratings" else "default"
    model = cuvee.fit(data, recipe, holdout="latest" if is_temporal else "random")
    metrics = model.evaluate(test)
    large_shortlist = replace(model, ranker=replace(model.ranker, shortlist=_LARGE_SHORTLIST))

    relevant, als_ndcg = _read_relevant_pairs(split, metrics["liked"]), {}
    for parameters in _ALS_GRID:
        user_factors, item_factors, _ = run_implicit_als(data, *parameters, epochs=15)
        als_ndcg[parameters] = _compute_ndcg(user_factors @ item_factors.T, data, relevant)
    best = max(als_ndcg, key=als_ndcg.get)
    ease_scores = _iter_ease_scores(data.rows.to_scipy())
    ndcg = {
        "popularity": metrics["popularity"]["ndcg"],
        "implicit's ALS": als_ndcg[best],
        "ImplicitALS, same settings": _build_als(*best, epochs=15).fit(data).evaluate(test)["ndcg"],
        "EASE": max((_compute_ndcg(s, data, relevant) for s in ease_scores), default=np.nan),
        "Cuvee": metrics["ndcg"],
        f"shortlist of {_LARGE_SHORTLIST}": large_shortlist.evaluate(test)["ndcg"],
    }
    return {"NDCG@10": split.name, **{name: f"{value:.4f}" for name, value in ndcg.items()}}


def _compare_speed(
    data: Ratings, factors: int = 64, penalty: float = 10, confidence: float = 2
) -> Iterator[Row]:
    def format_row(name: str, epochs: int, loss: float, fit: float, recommend: float) -> Row:
        return {
            f"ALS on {len(data):,} rows": name,
            "epochs": epochs,
            "loss per row": f"{loss / len(data):.5f}",
            "fit, s": f"{fit:.2f}",
            "top 10 for all users, s": f"{recommend:.2f}",
        }

    parameters = factors, penalty, confidence
    reference = run_implicit_als(data, *parameters, epochs=10, user_count=len(data.users))
    reference_loss = _compute_loss(reference, data, penalty, confidence)
    seconds = reference.seconds
    yield format_row("implicit", 10, reference_loss, seconds["fit"], seconds["recommend_batch"])

    sample = data.select_users(np.arange(min(100, len(data.users)), dtype=np.int32))
    _build_als(*parameters, epochs=1).fit(sample).recommend()  # Loads the kernels.
    for epochs in (10, 15, 20, 30):
        model, fit_seconds = time_call(partial(_build_als(*parameters, epochs=epochs).fit, data))
        loss = _compute_loss(model.ranker.scorer.members.stages[0], data, penalty, confidence)
        if loss <= reference_loss:
            break
    yield format_row("Cuvee", epochs, loss, fit_seconds, time_call(model.recommend)[1])


def _compare_repeats(log: Ratings, days: int = 30) -> Row:
    cutoff = log.now - (days + 1) * DAY
    train, test = select_period(log, stop=cutoff), select_period(log, start=cutoff)
    test = test.take(train.rows.counts[test.user] > 0)
    totals = replace(train, time=None, events=None)
    models = {
        "own items by quantity": Repeats().fit(totals),
        "own items by orders": Repeats().fit(train),
        "Cuvee": cuvee.fit(train),
    }
    ndcg = {name: model.evaluate(test, repeats=True)["ndcg"] for name, model in models.items()}
    return {
        "NDCG@10 with repeats": f"last {days} days",
        **{name: f"{value:.4f}" for name, value in ndcg.items()},
    }


def _build_als(factors: int, penalty: float, confidence: float, epochs: int) -> ImplicitALS:
    """Return the model that has the same objective as implicit's ALS with these parameters."""
    return ImplicitALS(
        factors=factors, epochs=epochs, penalty=penalty, alpha=confidence - 1, counts="ignore"
    )


def _iter_ease_scores(seen: scipy.sparse.csr_array) -> Iterator[np.ndarray]:
    if seen.shape[1] <= _MAX_EASE_ITEMS:
        gram, identity = (seen.T @ seen).toarray(), np.eye(seen.shape[1], dtype=np.float32)
        for penalty in _EASE_PENALTIES:
            precision = np.linalg.inv(gram + penalty * identity)
            yield seen @ (identity - precision / precision.diagonal())


def _compute_loss(model, data: Ratings, penalty: float, confidence: float) -> float:
    """Return the implicit ALS objective of an object with `user_factors` and `item_factors`."""
    users, items = model.user_factors.astype(np.float64), model.item_factors.astype(np.float64)
    total = np.sum((users.T @ users) * (items.T @ items))
    total += penalty * (np.sum(users**2) + np.sum(items**2))
    for rows in np.array_split(np.arange(len(data)), 1 + len(data) // 10_000):
        score = np.vecdot(users[data.user[rows]], items[data.item[rows]])
        total += np.sum(confidence * (1 - score) ** 2 - score**2)
    return float(total)


def _read_relevant_pairs(split: Split, min_rating: float | None) -> pl.DataFrame:
    test = pl.read_parquet(split.test)
    if min_rating is not None:
        test = test.filter(pl.col("rating") >= min_rating)
    return test.select("user", "item")


def _compute_ndcg(scores: np.ndarray, data: Ratings, relevant: pl.DataFrame) -> float:
    """Return the NDCG of a users × items score matrix, independently of Cuvee's metric code."""
    scores[data.user, data.item] = -np.inf
    user, item = data.users.encode(relevant["user"]), data.items.encode(relevant["item"])
    top_scores = np.sort(np.partition(scores, -_K)[:, -_K:])
    rank = (top_scores[user] > scores[user, item][:, None]).sum(axis=1)
    gain = np.where((user >= 0) & (item >= 0) & (rank < _K), 1 / np.log2(rank + 2), 0)
    users = relevant.with_columns(gain=gain).group_by("user").agg(pl.sum("gain"), pl.len())
    ideal_dcg = np.cumsum(1 / np.log2(np.arange(_K) + 2))
    return float(np.mean(users["gain"].to_numpy() / ideal_dcg[users["len"].clip(0, _K) - 1]))
