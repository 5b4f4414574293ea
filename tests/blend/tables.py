"""Tables of predictions with a known best blend."""

import numpy as np

from cuvee.blend import Inputs


def make_switching_table(row_count, seed=0):
    """Model "a" is accurate at low support and "b" at high, which no linear blend can exploit."""
    rng = np.random.default_rng(seed)
    truth, support = rng.normal(3.5, 0.6, row_count), rng.normal(4, 1, row_count)
    a_noise_share = 1 / (1 + np.exp(-2 * (support - 4)))
    a, b = (
        truth + rng.normal(0, 0.7, row_count) * noise_share
        for noise_share in (a_noise_share, 1 - a_noise_share)
    )
    values = np.column_stack([a, b, support]).astype(np.float32)
    target = (truth + rng.normal(0, 0.2, row_count)).astype(np.float32)
    return Inputs(values, ("a", "b", "log_support"), 2), target


def make_noise_table(row_count, column_count, seed=0):
    values = (
        np.random.default_rng(seed).normal(3, 1, (row_count, column_count + 1)).astype(np.float32)
    )
    names = tuple(f"m{index}" for index in range(column_count))
    return Inputs(values[:, 1:].copy(), names, column_count), values[:, 0].copy()
