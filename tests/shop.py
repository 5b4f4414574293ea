"""A synthetic shop whose customers have known preferences."""

import numpy as np
import polars as pl

AISLES, SHELF, DAYS = 6, 20, 200
NOVELTY = AISLES * SHELF
"""An item that everyone wants, but only from day 160 on."""


def make_purchases(users=400, seed=0):
    """Customer u mostly shops in aisle u % 6 (items 20a to 20a + 19), and rebuys one staple."""
    rng, rows = np.random.default_rng(seed), []
    for user in range(users):
        aisle = user % AISLES * SHELF
        staple = aisle + rng.integers(SHELF)
        for day in rng.integers(0, DAYS, 6).tolist():
            basket = [staple, aisle + rng.integers(SHELF), aisle + rng.integers(SHELF)]
            basket += [rng.integers(NOVELTY)] * (rng.random() < 0.3)
            basket += [NOVELTY] * (day >= 160 and rng.random() < 0.5)
            rows += [(user, int(item), 1, 1_600_000_000 + 86_400 * day) for item in basket]
    return pl.DataFrame(rows, ["user", "item", "quantity", "timestamp"], orient="row")
