"""Test RMSE of recipes with no options on random splits of rating tables, beside `SVD()`.

With times in the data, the default validation set is each user's latest ratings, so most test rows
of a random split are unlike it. `--tables` takes paths separated by spaces; without it, the suite
splits each split's train.parquet.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import cuvee
from benchmarks.harness import Row, Split
from cuvee.metrics.rating import rmse
from cuvee.models import SVD
from cuvee.ranking import Lists


def run(
    splits: list[Split], tables: str = "", recipes: str = "fast default", seeds: int = 5
) -> Iterator[Row]:
    for path in [*map(Path, tables.split()), *(split.train for split in splits)]:
        data = cuvee.read(path)
        for seed in range(seeds):
            test_mask = np.random.default_rng(seed).permutation(len(data)) % 5 == 3
            training_set, test_set = data.take(~test_mask), data.take(test_mask)
            models = {"SVD()": SVD().fit(training_set)}
            for name in recipes.split():
                recipe = cuvee.Recipe(extends=name, lists=Lists(by="rating"))
                models[name] = cuvee.fit(training_set, recipe)
            errors = {
                name: f"{rmse(model.predict(test_set), test_set.value):.4f}"
                for name, model in models.items()
            }
            yield {"Data": path.parent.name, "Seed": seed, **errors}
