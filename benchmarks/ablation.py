"""Leave-one-out ablation: the increase in cross-validated RMSE without each base model."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

import cuvee
from benchmarks.harness import Row, Split
from benchmarks.synthetic import make_netflix_split
from cuvee.blend import Ridge
from cuvee.compute.threads import limit_threads
from cuvee.metrics.rating import rmse
from cuvee.prediction.training import fit_blend
from cuvee.recipes.rating_presets import PRESETS


def run(splits: list[Split], recipe: str = "default") -> Iterator[Row]:
    splits = splits or [make_netflix_split(1_000_000)]
    columns = {split.name: _measure_rmse_increases(split, recipe) for split in splits}
    for model_name in dict.fromkeys(name for column in columns.values() for name in column):
        cells = {
            split_name: f"{increases[model_name]:.4f}" if model_name in increases else ""
            for split_name, increases in columns.items()
        }
        yield {"Without": model_name, **cells}


def _measure_rmse_increases(split: Split, preset: str) -> dict[str, float]:
    data = cuvee.read(split.train)
    holdout = "latest" if split.name.endswith("latest") else "random"
    recipe = PRESETS[preset](data).replace(holdout=holdout, blend=Ridge())
    with limit_threads():
        table = fit_blend(data, recipe, seed=0).holdout_table
    inputs = table.inputs[0]

    def compute_rmse(excluded_name: str | None) -> float:
        columns = [index for index, name in enumerate(inputs.names) if name != excluded_name]
        names = tuple(inputs.names[index] for index in columns)
        values = np.ascontiguousarray(inputs.values[:, columns])
        subset = replace(inputs, values=values, names=names, members=1)
        return rmse(Ridge().fit(subset, table.target, 0)[1], table.target)

    full_rmse = compute_rmse(None)
    return {name: compute_rmse(name) - full_rmse for name in recipe.members}
