"""The start-up cost of a command: imports, model loading, and the first compilation."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import polars as pl

import cuvee
from benchmarks.harness import Row, Split, run_command, time_call
from benchmarks.shapes import make_shape_split
from benchmarks.synthetic import make_netflix_split

_REPEAT_COUNT = 3


def run(splits: list[Split], rows: int = 100_000, parts: str = "help fit ahead") -> Iterator[Row]:
    """Without `splits`, synthetic ratings and events. "ahead" is `cuvee compile`."""
    splits = splits or [make_netflix_split(rows, 2000), make_shape_split("baskets", rows)]
    if "help" in parts:
        imports = [sys.executable, "-c", "import numpy, numba, polars"]
        seconds = time_call(lambda: subprocess.check_call(imports), _REPEAT_COUNT)[1]
        yield _format_row("Importing the libraries", seconds)
        yield _format_row("`cuvee --help`", _time_command("--help"))
    for split in splits if "fit" in parts else []:
        yield from _measure_first_fit(split)
    if "ahead" in parts:
        yield from _measure_compile_command(splits)


def _measure_first_fit(split: Split) -> Iterator[Row]:
    with _use_empty_cache() as (_, model_path):
        first, later = (run_command("fit", split.train, "--out", model_path)[1] for _ in range(2))
        yield _format_row(f"The first `fit` of {split.name}", first)
        yield _format_row("A later one", later)
        yield _format_row("The wait for compilation", first - later)
        user = cuvee.load(model_path).ratings.users.external_ids[0]
        seconds = _time_command("recommend", model_path, "--user", user)
        yield _format_row("One user's top 10 from that model", seconds)


def _measure_compile_command(splits: list[Split]) -> Iterator[Row]:
    with _use_empty_cache() as (cache_directory, model_path):
        yield _format_row("`cuvee compile`", run_command("compile")[1])
        for split in splits:
            compiled = set(cache_directory.iterdir())
            seconds = run_command("fit", split.train, "--out", model_path)[1]
            run_command("update", model_path, split.test, "--out", model_path)
            run_command("recommend", model_path, "--user", pl.read_parquet(split.test)["user"][0])
            new_count = len(set(cache_directory.iterdir()) - compiled)
            name = f"Then `fit` of {split.name} ({new_count} new kernels with an update and a list)"
            yield _format_row(name, seconds)


@contextmanager
def _use_empty_cache() -> Iterator[tuple[Path, Path]]:
    """Yield the kernel cache directory of later commands, and a path for a model file."""
    with tempfile.TemporaryDirectory() as directory:
        cache_directory = Path(directory) / "kernels"
        with patch.dict(os.environ, NUMBA_CACHE_DIR=str(cache_directory)):
            yield cache_directory, Path(directory) / "model.cuvee"


def _time_command(*arguments: object) -> float:
    return min(run_command(*arguments)[1] for _ in range(_REPEAT_COUNT))


def _format_row(name: str, seconds: float) -> Row:
    return {"Whole command": name, "Seconds": f"{seconds:.2f}"}
