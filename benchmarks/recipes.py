"""`cuvee fit` as a whole command: test RMSE with and without query times, seconds and memory.

A split whose name ends in "latest" is fitted with `--holdout latest`, and others with `random`.
"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import cuvee
from benchmarks import peers
from benchmarks.harness import Row, Split, run_command
from benchmarks.synthetic import make_netflix_split


def run(splits: list[Split], recipes: str = "fast default") -> Iterator[Row]:
    for split in splits or [make_netflix_split(1_000_000)]:
        holdout = "latest" if split.name.endswith("latest") else "random"
        loaded = peers.LoadedSplit(split)
        for recipe in recipes.split():
            with tempfile.TemporaryDirectory() as directory:
                model_path = Path(directory) / "model.cuvee"
                flags = "--recipe", recipe, "--holdout", holdout, "--out", model_path, "--json"
                output, seconds, peak_gib = run_command("fit", split.train, *flags)
                model = cuvee.load(model_path)
            rmse_without_times = loaded.compute_rmse(
                model.predict(loaded.test.select("user", "item"))
            )
            yield {
                "Split": split.name,
                "Recipe": recipe,
                "Test RMSE": f"{loaded.compute_rmse(model.predict(loaded.test)):.4f}",
                "Without times": f"{rmse_without_times:.4f}" if "timestamp" in loaded.test else "",
                "Reported": f"{json.loads(output)['table'][-1]['rmse']:.4f}",
                "Seconds": f"{seconds:.1f}",
                "GiB": f"{peak_gib:.1f}",
            }
