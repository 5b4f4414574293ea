"""Top-K on the last days of a log, beside the best of the best-sellers of several periods."""

from collections.abc import Iterator

import polars as pl

import cuvee
from benchmarks.harness import Row, Split
from benchmarks.top_k import compute_metrics
from cuvee.models import SVD

_BASELINE_DAYS = (1, 3, 7, 14, 30, 90, 100_000)
_K = 10


def run(splits: list[Split], test_share: float = 0.1) -> Iterator[Row]:
    """Split each training file by date. The baseline's period is chosen on the test rows."""
    for split in splits:
        rows = pl.read_parquet(split.train)
        cutoff = rows["timestamp"].quantile(1 - test_share, "higher")
        train, test = (
            rows.filter((pl.col("timestamp") < cutoff) == side) for side in (True, False)
        )
        # The rating ensemble takes no part in top-K, so the cheapest one stands in for it.
        has_ratings = "rating" in rows.columns
        model = cuvee.fit(train, cuvee.Recipe([SVD()], folds=1) if has_ratings else "default")
        if has_ratings:
            test = test.filter(pl.col("rating") >= model.relevance_threshold)
        test = test.join(train, ["user", "item"], "anti")
        users = test["user"].unique()
        rankings = {days: _rank_best_sellers(train, users, cutoff, days) for days in _BASELINE_DAYS}
        recommendations = model.recommend(users, _K)
        for group, group_test in (("all", test), ("returning", test.join(train, "user", "semi"))):
            baselines = {
                days: compute_metrics(each, group_test, _K)["NDCG"]
                for days, each in rankings.items()
            }
            best_days = max(baselines, key=baselines.__getitem__)
            ndcg = compute_metrics(recommendations, group_test, _K)["NDCG"]
            yield {
                "split": split.name,
                "users": f"{group_test['user'].n_unique():,} ({group})",
                "best-sellers": f"{baselines[best_days]:.4f}",
                "of days": best_days,
                "Cuvee": f"{ndcg:.4f}",
                "gain": f"{ndcg / baselines[best_days] - 1:+.0%}",
            }


def _rank_best_sellers(
    train: pl.DataFrame, users: pl.Series, cutoff: int, days: int
) -> pl.DataFrame:
    recent = train.filter(pl.col("timestamp") >= cutoff - days * 86_400)
    items = recent["item"].value_counts().sort("count", "item", descending=True).head(300)
    pairs = users.to_frame().join(items, how="cross", maintain_order="left_right")
    unseen = pairs.join(train, ["user", "item"], "anti", maintain_order="left")
    ranked = unseen.with_columns(rank=pl.int_range(1, pl.len() + 1).over("user"))
    return ranked.filter(pl.col("rank") <= _K)
