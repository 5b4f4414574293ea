"""Synthetic ratings with the size and skew of the Netflix Prize data, for timing only."""

from pathlib import Path

import numpy as np
import polars as pl
from platformdirs import user_cache_path

from benchmarks.harness import Split

CACHE_DIRECTORY = user_cache_path("cuvee-benchmarks")

_ITEM_COUNT, _RANK, _DAY_COUNT, _FIRST_DAY = 17_770, 40, 2243, 10_906
_BATCH_USERS = 4000
_SESSIONS_PER_USER = 8


def make_netflix_split(rating_count: int, item_count: int = _ITEM_COUNT) -> Split:
    """Return a cached split of `rating_count` ratings, about 209 for each user."""
    split = Split(CACHE_DIRECTORY / f"netflix-shaped-{rating_count}-{item_count}")
    if not split.test.exists():
        _write_split(split.directory, rating_count, item_count)
    return split


def _write_split(directory: Path, rating_count: int, item_count: int) -> None:
    rng = np.random.default_rng(0)
    popularity = np.clip(rng.lognormal(0, 2.3, item_count), 0.03, 600)
    spectrum = np.arange(1, _RANK + 1) ** -0.6
    item_factors = rng.normal(size=(item_count, _RANK)) * spectrum / np.linalg.norm(spectrum)
    item_factors = item_factors.astype("f4")
    item_mean = rng.normal(3.45, 0.38, item_count) + 0.05 * np.log(popularity)
    multiplicity = np.ceil(popularity / popularity.sum() * 2e6).astype(int)
    sampling_table = np.repeat(np.arange(item_count), multiplicity)
    batches, first_user, remaining = [], 0, rating_count
    while remaining:
        # Items are sampled with replacement, so the sample sizes exceed the final rating counts.
        sizes = np.clip(rng.lognormal(np.log(106), 1.34, _BATCH_USERS), 1, 30_000).astype(int)
        keys = np.repeat(np.arange(_BATCH_USERS), sizes) * item_count
        keys = np.sort(keys + rng.choice(sampling_table, len(keys)))
        user, item = np.divmod(keys[np.diff(keys, prepend=-1) > 0][:remaining], item_count)
        user_factors = rng.normal(0, 0.55, (_BATCH_USERS, _RANK)).astype("f4")
        session = user * _SESSIONS_PER_USER + rng.integers(0, _SESSIONS_PER_USER, len(user))
        join_time = np.repeat(rng.power(3, _BATCH_USERS), _SESSIONS_PER_USER)
        day = _FIRST_DAY + _DAY_COUNT * (join_time + (1 - join_time) * rng.random(len(join_time)))
        user_bias = np.repeat(rng.normal(0, 0.42, _BATCH_USERS), _SESSIONS_PER_USER)
        session_bias = user_bias + rng.normal(0, 0.18, len(day))
        interaction = (user_factors @ item_factors.T)[user, item]
        score = item_mean[item] + session_bias[session] + interaction
        columns = {
            "user": (first_user + user).astype("i4"),
            "item": item.astype("i2"),
            "rating": np.clip(np.rint(rng.normal(score, 0.76)), 1, 5).astype("i1"),
            "timestamp": day.astype("i4")[session] * 86_400,
            "is_test": rng.random(len(user)) < 0.014,
        }
        batches.append(pl.DataFrame(columns))
        first_user, remaining = first_user + _BATCH_USERS, remaining - len(user)
    table = pl.concat(batches)
    directory.mkdir(parents=True, exist_ok=True)
    table.filter(is_test=False).drop("is_test").write_parquet(directory / "train.parquet")
    table.filter(is_test=True).drop("is_test").write_parquet(directory / "test.parquet")
