"""Recipes against myFM on very sparse data: about eight ratings a user, most of them high.

Each split's training file is thinned to that shape, and a random fifth of the result is the test
set. A gain is myFM's RMSE minus the recipe's, relative to myFM's, at its better likelihood.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks import peers
from benchmarks.harness import Row, Split
from cuvee.recommender.rating_fit import fit_for_ratings

_MEAN_RATING_COUNT, _MIN_RATING_COUNT = 10, 3
"""Of a user, before the test set is taken."""
_HIGH_RATING_PREFERENCE = 1.5
"""The log odds of keeping a rating rise by this much for each standard deviation."""
_TEST_FRACTION = 0.2


def run(
    splits: list[Split],
    recipes: str = "fast default best",
    rank: int = 4,
    sweeps: int = 200,
    seed: int = 1,
) -> Iterator[Row]:
    for split in splits:
        with tempfile.TemporaryDirectory() as directory:
            loaded = peers.LoadedSplit(thin_split(split, Path(directory), seed))
            data = loaded.train
            likelihoods = (False,) if data.levels is None else (False, True)
            reference = min(peers.run_myfm(loaded, rank, sweeps, each).rmse for each in likelihoods)
            row = {
                "Split": split.name,
                "Ratings a user": f"{len(data) / len(data.users):.1f}",
                "Top ratings": f"{np.mean(data.value == data.scale[1]):.0%}",
                "myFM": f"{reference:.4f}",
            }
            for recipe in recipes.split():
                model = fit_for_ratings(data, recipe, holdout="random")
                rmse = loaded.compute_rmse(model.predict(loaded.test))
                row[recipe] = f"{rmse:.4f} ({1 - rmse / reference:+.1%})"
            yield row


def thin_split(split: Split, output_directory: Path, seed: int) -> Split:
    """Write a very sparse split that is sampled from the training rows of `split`."""
    table, generator = pl.read_parquet(split.train), np.random.default_rng(seed)
    rating = table["rating"].to_numpy()
    # The highest keys are a weighted sample without replacement.
    keys = _HIGH_RATING_PREFERENCE * rating / rating.std() + generator.gumbel(size=len(table))
    ranks = table.with_columns(key=-keys).select(pl.col("key").rank().over("user")).to_series()
    users, user_index = np.unique(table["user"].to_numpy(), return_inverse=True)
    extra_counts = generator.geometric(1 / (1 + _MEAN_RATING_COUNT - _MIN_RATING_COUNT), len(users))
    table = table.filter(ranks.to_numpy() < _MIN_RATING_COUNT + extra_counts[user_index])
    thinned, test_mask = Split(output_directory), generator.random(len(table)) < _TEST_FRACTION
    table.filter(~test_mask).write_parquet(thinned.train)
    table.filter(test_mask).write_parquet(thinned.test)
    return thinned
