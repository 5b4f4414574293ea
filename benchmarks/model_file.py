"""The size of model files, the time to save and load them, and what quantization costs in accuracy.

Each split is fitted at full precision, and that model is then quantized. Two separate fits would
differ by as much as two seeds do, because any change to its inputs trains another reranker.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import polars as pl

import cuvee
from benchmarks.harness import Row, Split, time_call
from benchmarks.top_k import compute_metrics
from cuvee.metrics.rating import rmse
from cuvee.models import precision
from cuvee.store.codec import encode_document

_LIST_LENGTH = 10


def run(splits: list[Split], recipe: str = "default", holdout: str | None = None) -> Iterator[Row]:
    for split in splits:
        test = pl.read_parquet(split.test)
        with patch.object(precision, "MIN_ROUNDED_SIZE", 2**62):
            model = cuvee.fit(split.train, recipe, holdout=holdout)
        exact = measure_accuracy(model, test)
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "model.cuvee")
            _, save_seconds = time_call(
                partial(precision.round_weights(model).save, path), repeats=2
            )
            model, load_seconds = time_call(partial(cuvee.load, path), repeats=2)
            file_size = path.stat().st_size
        memory_size = sum(array.nbytes for array in encode_document(model).arrays.values())
        metrics = {
            f"{name} (unrounded)": f"{value:.4f} ({exact[name]:.4f})"
            for name, value in measure_accuracy(model, test).items()
        }
        yield {
            "Split": split.name,
            "File MB": f"{file_size / 1e6:.1f}",
            "Arrays MB": f"{memory_size / 1e6:.0f}",
            "Save s": f"{save_seconds:.2f}",
            "Load s": f"{load_seconds:.2f}",
            **metrics,
        }


def measure_accuracy(model: cuvee.Recommender, test: pl.DataFrame) -> dict[str, float]:
    """Return the NDCG and recall on `test`, and the RMSE if it has ratings."""
    metrics = {}
    if "rating" in test.columns:
        metrics["RMSE"] = rmse(model.predict(test), test["rating"].to_numpy())
        test = test.filter(pl.col("rating") >= model.relevance_threshold)
    recommendations = model.recommend(test["user"].unique(), _LIST_LENGTH)
    return metrics | compute_metrics(recommendations, test, _LIST_LENGTH)
