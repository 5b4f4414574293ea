"""From a Parquet file of Netflix's size to a saved model, and to the top 10 of every user."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import polars as pl

import cuvee
from benchmarks.harness import Row, Split, run_command
from benchmarks.synthetic import make_netflix_split
from cuvee.metrics.rating import rmse


def run(
    splits: list[Split], ratings: int = 100_000_000, recipe: str = "fast", lists: bool = True
) -> Iterator[Row]:
    for split in splits or [make_netflix_split(ratings)]:
        test = pl.read_parquet(split.test)
        with tempfile.TemporaryDirectory() as directory:
            model_path, output_path = Path(directory, "model.cuvee"), Path(directory, "top.parquet")
            flags = "--recipe", recipe, "--holdout", "random", "--out", model_path
            _, seconds, peak_gib = run_command("fit", split.train, *flags)
            error = rmse(cuvee.load(model_path).predict(test), test["rating"].to_numpy())
            result = f"RMSE {error:.4f}, {model_path.stat().st_size / 2**30:.1f} GiB file"
            yield _format_row(f"fit --recipe {recipe}", seconds, peak_gib, result)
            if lists:
                _, seconds, peak_gib = run_command("recommend", model_path, "--out", output_path)
                top_k = pl.read_parquet(output_path)
                fallback_count = top_k["popular"].sum() if "popular" in top_k else 0
                result = f"{top_k['user'].n_unique():,} users, {fallback_count} rows by popularity"
                yield _format_row("recommend", seconds, peak_gib, result)


def _format_row(command: str, seconds: float, peak_gib: float, result: str) -> Row:
    return {
        "Command": f"`{command}`",
        "Seconds": round(seconds),
        "GiB": f"{peak_gib:.1f}",
        "Result": result,
    }
