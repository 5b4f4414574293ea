"""A fitted model in use: the latency of one list, fold-in and `update`."""

from collections.abc import Iterator

import numpy as np
import polars as pl

import cuvee
from benchmarks.harness import Row, Split, time_call

_CALL_COUNT = 300


def run(splits: list[Split], recipe: str = "default", holdout: str = "random") -> Iterator[Row]:
    """Three fits for each split of ratings."""
    for split in splits:
        train, test = pl.read_parquet(split.train), pl.read_parquet(split.test)

        def fit_model(rows: pl.DataFrame) -> cuvee.Recommender:
            return cuvee.fit(rows, recipe, holdout=holdout)

        model = fit_model(train)
        yield {"one list": split.name, **_measure_latency(model, train)}

        is_held_out = pl.col("user").is_in(train["user"].unique().sort()[::10].to_list())
        trained = model.evaluate(test.filter(is_held_out))
        folded_in = fit_model(train.filter(~is_held_out)).evaluate(
            test.filter(is_held_out), history=train.filter(is_held_out)
        )
        for name, result in (("in training", trained), ("by fold-in", folded_in)):
            yield {"a tenth of the users": name, **_format_metrics(result)}

        old, new = split_latest_rows(train)
        stale, fit_seconds = time_call(lambda old=old: fit_model(old))
        updated, update_seconds = time_call(lambda stale=stale, new=new: stale.update(new), 2)
        for name, candidate, seconds in (
            ("left out", stale, f"{fit_seconds:.1f}"),
            ("by update", updated, f"{update_seconds:.1f}"),
            ("by a full fit", model, ""),
        ):
            metrics = _format_metrics(candidate.evaluate(test))
            yield {"the latest 5%": name, **metrics, "seconds": seconds}


def split_latest_rows(rows: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the first 95% and the last 5% by time or, without times, at random."""
    has_times = "timestamp" in rows.columns
    rows = rows.sort("timestamp") if has_times else rows.sample(fraction=1, shuffle=True, seed=0)
    return rows[: len(rows) * 19 // 20], rows[len(rows) * 19 // 20 :]


def _format_metrics(result: dict) -> Row:
    return {"RMSE": f"{result['rmse']:.4f}", "NDCG@10": f"{result['ndcg']:.4f}"}


def _measure_latency(model: cuvee.Recommender, train: pl.DataFrame) -> Row:
    users = train.group_by("user").agg("item", "rating").sort("user")
    rows = users.sample(_CALL_COUNT, with_replacement=True, seed=0).rows()
    histories = [dict(zip(items, ratings, strict=True)) for _, items, ratings in rows]
    stored = [time_call(lambda user=user: model.recommend(user))[1] for user, *_ in rows]
    folded_in = [
        time_call(lambda history=history: model.recommend(history=history))[1]
        for history in histories
    ]
    return {
        "median ms": f"{1000 * np.median(stored):.2f}",
        "with fold-in": f"{1000 * np.median(folded_in):.2f}",
    }
