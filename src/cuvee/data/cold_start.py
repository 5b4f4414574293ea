"""The prior for cold-start users and items, which have no training rows."""

import numpy as np

from cuvee.arrays import Longs

_NEW_ID_QUERY_FRACTION = 0.02
"""The assumed fraction of queries whose user or item is new, and not merely rare."""


def estimate_new_id_probability(counts: Longs) -> float:
    """Return the probability that an id without rows is new and typical, as opposed to rare.

    Rare items have low ratings, so treating a new item as rare would underestimate it.

    Args:
        counts: The row count of each known user, or of each known item.
    """
    # The Good-Turing estimate: the mass of unseen ids is about that of ids seen once.
    unseen_mass = np.count_nonzero(counts == 1) / max(int(counts.sum()), 1)
    return float(_NEW_ID_QUERY_FRACTION / (_NEW_ID_QUERY_FRACTION + unseen_mass))
