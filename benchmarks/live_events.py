"""The accuracy of a server that gets the latest events live, beside `update` with the same ones."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
from fastapi.testclient import TestClient

import cuvee
from benchmarks.fold_in import split_latest_rows
from benchmarks.harness import Row, Split
from benchmarks.top_k import compute_metrics
from cuvee.metrics.confidence import estimate_mean
from cuvee.serve import Watcher, create_app

_REQUEST_ROW_COUNT = 1000
_USER_GROUP_COUNT = 40
_REFRESHED_SHARES = (0, 0.9, 0.99, 1)
"""The share of the live events that each server has had at its last refresh."""
_EVENT_FIELDS = {"rating": "value", "quantity": "value", "count": "value", "timestamp": "time"}


def run(splits: list[Split], recipe: str = "default", model: str = "") -> Iterator[Row]:
    """Fit without the latest 5% of the training rows, post those, and score the served top 10.

    Args:
        splits: Ratings or events. Without times, the 5% are random.
        recipe: The recipe to fit.
        model: A model file of the first 95% of the split, to use instead of a fit.
    """
    for split in splits:
        old, new = split_latest_rows(pl.read_parquet(split.train))
        fitted = cuvee.load(model) if model else cuvee.fit(old, recipe)
        test = pl.read_parquet(split.test)
        if "rating" in test.columns:
            test = test.filter(pl.col("rating") >= fitted.relevance_threshold)
        lists = _collect_lists(fitted, new, test["user"].unique().sort())
        for label, rows in (("with live events", test.join(new, "user", "semi")), ("all", test)):
            users = f"{split.name}, {rows['user'].n_unique():,} users: {label}"
            expected = _compute_group_ndcg(lists["update"], rows)
            for name, table in lists.items():
                ndcg = _compute_group_ndcg(table, rows)
                gaps = (ndcg - expected) / expected.mean()
                gap, margin = estimate_mean(gaps, np.arange(len(gaps)))
                interval = f"{gap:+z.1%} ± {margin:.1%}"
                yield {users: name, "NDCG@10": f"{ndcg.mean():.4f}", "against update": interval}


def _collect_lists(
    model: cuvee.Recommender, new: pl.DataFrame, users: pl.Series
) -> dict[str, pl.DataFrame]:
    events = new.rename(_EVENT_FIELDS, strict=False).select(pl.col("^(user|item|value|time)$"))
    lists = {"left out": model.recommend(users)}
    with tempfile.TemporaryDirectory() as directory:
        model.save(path := Path(directory) / "model.cuvee")
        store = Path(directory) / "events.db"

        def open_client(watcher: Watcher) -> TestClient:
            return TestClient(create_app(watcher, event_store=store, refresh_interval=0))

        watchers, posted_count = {share: Watcher(path) for share in _REFRESHED_SHARES}, 0
        with open_client(watchers[0]) as client:
            for share, watcher in watchers.items():
                stop = round(share * len(events))
                _post_events(client, events[posted_count:stop])
                watcher.refresh_model(store)
                posted_count = stop
        for share, watcher in watchers.items():
            with open_client(watcher) as client:
                lists[_describe_refresh(events, share)] = _request_lists(client, users)
    return lists | {"update": model.update(new).recommend(users)}


def _describe_refresh(events: pl.DataFrame, share: float) -> str:
    name = f"live, refreshed after {share:.0%}" if share else "live, never refreshed"
    if "time" not in events.columns or share == 1:
        return name
    times = events["time"][round(share * len(events)) :]
    return f"{name} ({(times[-1] - times[0]) / 3600:,.0f} hours behind)"


def _post_events(client: TestClient, events: pl.DataFrame) -> None:
    for chunk in events.iter_slices(_REQUEST_ROW_COUNT):
        client.post("/events", json={"events": chunk.to_dicts()}).raise_for_status()


def _request_lists(client: TestClient, users: pl.Series) -> pl.DataFrame:
    rows = []
    for chunk in users.to_frame().iter_slices(_REQUEST_ROW_COUNT):
        response = client.post("/recommend/batch", json={"requests": chunk.to_dicts()})
        for user, result in zip(chunk["user"], response.json()["results"], strict=True):
            rows += [{"user": user, **entry} for entry in result["items"]]
    return pl.DataFrame(rows)


def _compute_group_ndcg(lists: pl.DataFrame, test: pl.DataFrame) -> np.ndarray:
    """Return the mean NDCG of each of some equal groups of users, for a paired interval."""
    group = pl.col("user").rank("dense") % _USER_GROUP_COUNT
    parts = test.sort("user").with_columns(group=group).partition_by("group")
    return np.array([compute_metrics(lists, part, 10)["NDCG"] for part in parts])
