"""Simulating new items in a fold, so that the reranker learns how far to trust their content."""

from dataclasses import replace

import numpy as np

from cuvee.compute.random import create_generator
from cuvee.data.fold import Fold

_COLD_SHARE = 0.05
"""About this share of a fold's holdout set is of items without training events."""
_BEST_SELLER_SHARE = 0.02
"""These stay, since a new item seldom is one, and each is in a large share of the histories."""


def hide_item_events(fold: Fold, seed: int) -> Fold:
    """Return `fold` without any training event of a random sample of the items.

    The holdout set stays as it is, so that a hidden item is relevant as often as it would be with
    its events. Fewer items are hidden if the holdout set has new items already.
    """
    data, excluded_mask = fold.data, fold.excluded_mask
    assert excluded_mask is not None and fold.holdout_mask is not None
    log = data.event_log if fold.masks_events else None
    item = data.item if log is None else log.item
    counts = np.bincount(item[~excluded_mask], minlength=len(data.items))
    is_new = counts[item[fold.holdout_mask]] == 0
    share = _COLD_SHARE - np.count_nonzero(is_new) / max(len(is_new), 1)
    if share <= 0 or not counts.any():
        return fold
    max_count = np.quantile(counts[counts > 0], 1 - _BEST_SELLER_SHARE)
    eligible = np.flatnonzero((counts > 0) & (counts <= max_count))
    generator = create_generator(seed, "cold items", fold.name)
    is_hidden = np.zeros(len(counts), np.bool_)
    is_hidden[generator.permutation(eligible)[: int(share * len(eligible))]] = True
    return replace(fold, name=f"{fold.name} cold", excluded_mask=excluded_mask | is_hidden[item])
