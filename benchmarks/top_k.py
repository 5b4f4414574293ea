"""Top-K and next-item accuracy of whole fits, with their time and memory.

A split's items.parquet, history.parquet and candidates.parquet are used if it has them.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

import cuvee
from benchmarks.harness import Row, Split, run_command


def run(
    splits: list[Split],
    recipe: str = "default",
    holdout: str | None = None,
    k: int = 10,
    repeats: bool = False,
    use_items: bool = True,
    control: str | None = None,
) -> Iterator[Row]:
    """`control` is "shuffle" (each user's events) or "relabel" (the ids), to test for leaks."""
    for split in splits:
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            tables = {
                path.stem: pl.read_parquet(path) for path in split.directory.glob("*.parquet")
            }
            for stem, table in _apply_control(tables, control).items():
                table.write_parquet(directory / f"{stem}.parquet")
            flags = ["--recipe", recipe, *(["--holdout", holdout] if holdout else [])]
            if use_items and "items" in tables:
                flags += ["--items", directory / "items.parquet"]
            model_path = directory / "model.cuvee"
            _, seconds, gib = run_command(
                "fit", Split(directory).train, "--out", model_path, *flags
            )
            model = cuvee.load(model_path)
            inputs = {"history": "history", "only": "candidates"}
            options = {key: directory / f"{s}.parquet" for key, s in inputs.items() if s in tables}
            test = pl.read_parquet(Split(directory).test)
            if "rating" in test.columns:
                test = test.filter(pl.col("rating") >= model.relevance_threshold)
            users = test["user"].unique()
            recommendations = model.recommend(users, k, repeats=repeats, **options)
            validation = model.list_summary.table(repeats)
            yield {
                "split": split.name,
                **{
                    f"{key}@{k}": f"{x:.4f}"
                    for key, x in compute_metrics(recommendations, test, k).items()
                },
                "seconds": f"{seconds:.0f}",
                "GiB": f"{gib:.1f}",
                "file MB": f"{model_path.stat().st_size / 1e6:.0f}",
                "candidate recall": f"{model.list_summary.candidate_recall:.2f}",
                "best validation model": validation[:-2].sort("ndcg")["model"][-1],
            }


def compute_metrics(recommendations: pl.DataFrame, test: pl.DataFrame, k: int) -> dict[str, float]:
    """Return the mean NDCG and recall over the users of `test`, from the tables alone."""
    by_user = compute_user_metrics(recommendations, test, k)
    return {name: float(values.mean()) for name, values in by_user.items()}


def compute_user_metrics(
    recommendations: pl.DataFrame, test: pl.DataFrame, k: int
) -> dict[str, np.ndarray]:
    """Return the NDCG and recall of each user of `test`, in the order of their ids as text."""
    ids = pl.col("user", "item").cast(pl.String)
    test = test.select(ids).unique()
    hits = test.join(recommendations.select(ids, "rank"), ["user", "item"], "left")
    gain = (1 / (pl.col("rank") + 1).log(2)).sum()
    users = hits.group_by("user").agg(gain=gain, hits=pl.col("rank").count(), count=pl.len())
    users = users.sort("user")
    ideal = np.cumsum(1 / np.log2(np.arange(k) + 2))[users["count"].clip(1, k).to_numpy() - 1]
    return {
        "NDCG": users["gain"].to_numpy() / ideal,
        "recall": (users["hits"] / users["count"]).to_numpy(),
    }


def _apply_control(tables: dict[str, pl.DataFrame], control: str | None) -> dict[str, pl.DataFrame]:
    if control == "shuffle":
        # The test events join the shuffle, so that they do not follow the others either.
        parts = [tables[stem].with_columns(part=pl.lit(stem)) for stem in ("train", "test")]
        order = (
            pl.concat(parts)
            .sample(fraction=1, shuffle=True, seed=0)
            .sort("user", maintain_order=True)
        )
        events = pl.concat(parts).sort("user", maintain_order=True).with_columns(order["item"])
        return tables | {stem: events.filter(part=stem).drop("part") for stem in ("train", "test")}
    if control == "relabel":
        ids = pl.col("^(user|item)$")
        return {stem: table.with_columns(ids.hash(seed=1) // 2) for stem, table in tables.items()}
    if control is not None:
        raise SystemExit(f"control must be shuffle or relabel, not {control!r}")
    return tables
