"""The Transformer alone, and what it or a text encoder adds to the blend, with paired intervals.

A split's items.parquet and candidates.parquet are used if it has them. It needs the neural extra.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl

import cuvee
from benchmarks.harness import Row, Split, time_call
from benchmarks.top_k import compute_user_metrics
from cuvee.metrics.confidence import estimate_mean
from cuvee.models import Transformer


def run(
    splits: list[Split],
    systems: str = "alone,blend,transformer",
    holdout: str | None = "next",
    k: int = 10,
    epochs: int = Transformer().epochs,
    device: str = "cpu",
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2",
    threads: int | None = None,
) -> Iterator[Row]:
    """`systems` are "alone", "blend", and the blend with "transformer", "encoder" or "both"."""
    transformer = Transformer(epochs=epochs, device=device)
    extended = cuvee.Recipe([transformer], extends="default")
    fit_blend = partial(cuvee.fit, holdout=holdout)
    fit_functions = {
        "alone": transformer.fit,
        "blend": fit_blend,
        "transformer": partial(fit_blend, recipe=extended),
        "encoder": partial(fit_blend, text_encoder=encoder),
        "both": partial(fit_blend, recipe=extended, text_encoder=encoder),
    }
    for split in splits:
        paths = {path.stem: path for path in split.directory.glob("*.parquet")}
        data, test = cuvee.read(split.train, items=paths.get("items")), pl.read_parquet(split.test)
        blend_ndcg = None
        for system in systems.split(","):
            model, seconds = time_call(partial(fit_functions[system], data, threads=threads))
            users, only = test["user"].unique(), paths.get("candidates")
            lists = model.recommend(users, k, repeats=False, only=only)
            ndcg = compute_user_metrics(lists, test, k)["NDCG"]
            yield {
                "split": split.name,
                "system": system,
                f"NDCG@{k}": f"{ndcg.mean():.4f}",
                "gain over the blend, 95% interval": _format_gain(ndcg, blend_ndcg),
                "fit seconds": f"{seconds:.0f}",
            }
            blend_ndcg = ndcg if system == "blend" else blend_ndcg


def _format_gain(ndcg: np.ndarray, baseline: np.ndarray | None) -> str:
    """The interval is that of the mean difference for each user, relative to the baseline."""
    if baseline is None:
        return ""
    mean, margin = estimate_mean((ndcg - baseline) / baseline.mean(), np.arange(len(ndcg)))
    return f"{mean:+.1%} ({mean - margin:+.1%} to {mean + margin:+.1%})"
