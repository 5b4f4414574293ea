"""A million items: fit time and memory, latency, and what retrieval costs in NDCG."""

import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

import cuvee
from benchmarks.harness import Row, Split, run_command
from benchmarks.top_k import compute_metrics

_K = 10
_SCAN_SHAPE = 1_000_000, 64
_FILTER_FRACTION = 0.01


def run(splits: list[Split], queries: int = 200, model: str = "") -> Iterator[Row]:
    """Fit the default recipe to each split, or load `model`; time `queries` single users."""
    for split in splits:
        if model:
            yield from _measure_model(cuvee.load(model), split, int(queries))
            continue
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "model.cuvee"
            _, seconds, peak_gib = run_command("fit", split.train, "--out", path)
            yield {
                "fit": split.name,
                "seconds": f"{seconds:.0f}",
                "peak GiB": f"{peak_gib:.1f}",
                "file, MiB": path.stat().st_size >> 20,
            }
            yield from _measure_model(cuvee.load(path), split, int(queries))


def _measure_model(model: cuvee.Recommender, split: Split, query_count: int) -> Iterator[Row]:
    test = pl.read_parquet(split.test).select("user", "item").unique(maintain_order=True)
    users = test["user"].unique(maintain_order=True)
    exact_model = replace(model, ranker=replace(model.ranker, exact_scan=True))
    ndcg, exact_ndcg = (
        compute_metrics(recommender.recommend(users, k=_K), test, _K)["NDCG"]
        for recommender in (model, exact_model)
    )
    yield {
        "NDCG@10": split.name,
        "with retrieval": f"{ndcg:.4f}",
        "all items scored": f"{exact_ndcg:.4f}",
        "loss": f"{1 - ndcg / exact_ndcg:.1%}",
    }

    generator, sample = np.random.default_rng(0), users.head(query_count).to_list()
    vectors = generator.standard_normal(_SCAN_SHAPE, np.float32)
    scan_seconds = _measure_median_seconds(lambda row: vectors @ vectors[row], list(range(20)))
    items = model.ratings.items.external_ids
    allowed = items.sample(fraction=_FILTER_FRACTION, seed=0)
    histories = [
        model.ratings.items.decode(rows.indices).to_list()
        for user in model.ratings.users.encode(sample)
        if len(rows := model.ratings.rows.select_rows(np.array([user]))[0])
    ]
    for name, call, arguments in (
        ("stored user", lambda user: model.recommend(user, k=_K), sample),
        ("new user's history", lambda history: model.recommend(history=history, k=_K), histories),
        ("1% of items allowed", lambda user: model.recommend(user, k=_K, only=allowed), sample),
    ):
        seconds = _measure_median_seconds(call, arguments)
        yield {
            "one list": name,
            "median ms": f"{1000 * seconds:.2f}",
            "NumPy scan of 1M × 64, ms": f"{1000 * scan_seconds:.1f}",
            "scans": f"{seconds / scan_seconds:.2f}",
            "shortest list": min(len(call(argument)) for argument in arguments),
        }


def _measure_median_seconds(call: Callable, arguments: list) -> float:
    call(arguments[0])  # Builds the search structures, which a server does once.
    durations = []
    for argument in arguments:
        start = time.perf_counter()
        call(argument)
        durations.append(time.perf_counter() - start)
    return float(np.median(durations))
