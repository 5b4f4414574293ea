"""Synthetic ratings and events in shapes on which no default was tuned, for timing only."""

from collections.abc import Callable

import numpy as np
import polars as pl

from benchmarks.harness import Split
from benchmarks.synthetic import CACHE_DIRECTORY

_HEAVY_USER_RATINGS = 50_000
_RANK = 8
_BASKET_SIZES = {"baskets": 20, "sessions": 3}
"""The shapes of events, and how many consecutive rows of each share a time."""
_START_TIME, _DURATION_SECONDS = 1_500_000_000, 1000 * 86_400

type Pattern = tuple[np.ndarray, np.ndarray]
"""The user and the item of each row."""


def _sample_zipf(rng: np.random.Generator, limit: int, count: int) -> np.ndarray:
    """Sample `count` integers below `limit`, with probability proportional to 1 / (n + 10)."""
    return (10 * (1 + limit / 10) ** rng.random(count) - 10).astype(np.int64)


def _sample_wide(rng: np.random.Generator, row_count: int) -> Pattern:
    """The catalogue has about fifty times as many items as there are users."""
    users = rng.integers(0, row_count // 200, row_count)
    return users, _sample_zipf(rng, 2 * row_count // 5, row_count)


def _sample_heavy(rng: np.random.Generator, row_count: int) -> Pattern:
    """Each user has 50,000 ratings, or half of all ratings if that is fewer."""
    per_user = min(_HEAVY_USER_RATINGS, row_count // 2)
    user_count = row_count // per_user
    items = [rng.choice(2 * per_user, per_user, replace=False) for _ in range(user_count)]
    return np.repeat(np.arange(user_count), per_user), np.concatenate(items)


def _sample_typical(rng: np.random.Generator, row_count: int) -> Pattern:
    users = rng.integers(0, row_count // 20, row_count)
    return users, _sample_zipf(rng, round(6 * row_count**0.5), row_count)


def _sample_single(rng: np.random.Generator, row_count: int) -> Pattern:
    """Each user has one rating."""
    return np.arange(row_count), _sample_typical(rng, row_count)[1]


def _sample_baskets(rng: np.random.Generator, row_count: int) -> Pattern:
    """A few customers place most orders, and order the same items again and again."""
    order_count = row_count // _BASKET_SIZES["baskets"]
    users = _sample_zipf(rng, row_count // 30, order_count).repeat(_BASKET_SIZES["baskets"])
    return users, (users * 7 + _sample_zipf(rng, 500, len(users))) % round(6 * row_count**0.5)


def _sample_sessions(rng: np.random.Generator, row_count: int) -> Pattern:
    """Each visitor views three nearby items, of a catalogue with ten events for each item."""
    users = np.arange(row_count) // _BASKET_SIZES["sessions"]
    first_item = _sample_zipf(rng, row_count // 10, users[-1] + 1)
    return users, first_item[users] + rng.integers(0, 20, row_count)


SHAPES: dict[str, Callable[[np.random.Generator, int], Pattern]] = {
    "wide": _sample_wide,
    "heavy": _sample_heavy,
    "text": _sample_typical,
    "single": _sample_single,
    "baskets": _sample_baskets,
    "sessions": _sample_sessions,
}


def make_shape_split(shape: str, row_count: int) -> Split:
    """Return a cached split of about `row_count` rows, with 5% (of events, the latest) to test."""
    split = Split(CACHE_DIRECTORY / f"{shape}-{row_count}")
    if not split.test.exists():
        table = _generate_table(shape, row_count)
        split.directory.mkdir(parents=True, exist_ok=True)
        table.slice(len(table) // 20).write_parquet(split.train)
        table.head(len(table) // 20).write_parquet(split.test)
    return split


def make_item_table(items: pl.Series) -> pl.DataFrame:
    """Return a title, one of 50 categories and a price for each of the ids `items`."""
    index = pl.int_range(pl.len())
    return pl.DataFrame({"item": items}).with_columns(
        title=pl.format("brand{} model{} size{}", index % 97, index // 5, index % 7),
        category=pl.format("category {}", index % 50),
        price=index % 100 + 0.99,
    )


def _generate_table(shape: str, row_count: int) -> pl.DataFrame:
    rng = np.random.default_rng(1)
    user, item = SHAPES[shape](rng, row_count)
    if basket_size := _BASKET_SIZES.get(shape):
        basket = np.arange(len(user)) // basket_size
        time = _START_TIME + rng.integers(0, _DURATION_SECONDS, basket[-1] + 1)[basket]
        table = pl.DataFrame({"user": user, "item": item, "timestamp": time})
        return table.sort("timestamp", descending=True)
    score = rng.normal(3.5, 0.8, len(user))
    for factor in range(_RANK):
        p, q = (rng.normal(0, 0.45, indices.max() + 1)[indices] for indices in (user, item))
        score += p * q if factor else p + q  # The first pair are the biases.
    time = _START_TIME + rng.integers(0, _DURATION_SECONDS, len(user))
    rating = np.clip(np.rint(score), 1, 5).astype(np.int8)
    table = pl.DataFrame({"user": user, "item": item, "rating": rating, "timestamp": time})
    if shape == "text":
        table = table.with_columns(
            user=pl.format("{}-{}", pl.col("user").hash(1), pl.col("user").hash(2)),
            item=pl.format(
                "https://shop.example/catalogue/products/{}/{}",
                pl.col("item").hash(1),
                pl.col("item").hash(2),
            ),
        )
    table = table.unique(["user", "item"], maintain_order=True)
    return table.sample(fraction=1, shuffle=True, seed=0)
