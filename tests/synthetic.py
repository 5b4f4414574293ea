"""Synthetic ratings with a known structure."""

import numpy as np

from cuvee.data.assemble import assemble_ratings
from cuvee.data.ids import IdMap
from cuvee.data.ratings import DAY, Pairs
from cuvee.data.splits import random_rows


def from_rows(rows, kind="ratings"):
    """Ratings from (user, item, value[, time]) tuples of indices."""
    user, item, value, *time = (np.array(column) for column in zip(*rows, strict=True))
    pairs = Pairs(*(column.astype(np.int32) for column in (user, item, *time)))
    ids = IdMap.from_count(user.max() + 1), IdMap.from_count(item.max() + 1)
    return assemble_ratings(*ids, pairs, value.astype(np.float32), kind)


def make_ratings(users=300, items=80, density=0.4, noise=0.4, stars=True, times=True, seed=0):
    """Biases, three factors and a bias for each session, around a mean of 3."""
    rng = np.random.default_rng(seed)
    interaction = rng.normal(0, 0.6, (users, 3)) @ rng.normal(0, 0.6, (3, items))
    truth = 3 + rng.normal(0, 0.4, (users, 1)) + rng.normal(0, 0.4, items) + interaction
    user, item = np.nonzero(rng.random((users, items)) < density)
    session = rng.integers(0, 4, len(user))
    session_bias = rng.normal(0, 0.2, (users, 4))[user, session]
    value = truth[user, item] + session_bias + rng.normal(0, noise, len(user))
    time = (user % 50 + 30 * session) * DAY + rng.integers(0, 3600, len(user))
    value = np.clip(np.round(value), 1, 5) if stars else value
    return from_rows(zip(user, item, value, *([time] if times else []), strict=True))


def split(ratings, share=0.15, seed=0):
    """Training rows and test rows."""
    holdout_mask = random_rows(ratings, share, seed)
    return ratings.take(~holdout_mask), ratings.take(holdout_mask)
