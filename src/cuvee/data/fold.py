"""The one type of training and validation split, for ratings and for ranking."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cuvee.arrays import Mask
from cuvee.data.ratings import Pairs, Ratings


@dataclass(frozen=True)
class Fold:
    """One pass of training. Without masks, it is the refit on all the data."""

    data: Ratings
    name: str = "all"
    """Identifies how the rows were chosen, for seeds and cache keys."""
    excluded_mask: Mask | None = None
    """The rows that base models do not train on."""
    holdout_mask: Mask | None = None
    """The excluded rows that they predict."""
    test_mask: Mask | None = None
    """Of the holdout rows, those that no blender or stopping rule may see."""
    masks_events: bool = False
    """Whether the masks are over `data.event_log`, so that a pair can be on both sides."""

    def get_training_set(self) -> Ratings:
        return self.data if self.excluded_mask is None else self._take(~self.excluded_mask)

    @cached_property
    def holdout_set(self) -> Ratings | None:
        return None if self.holdout_mask is None else self._take(self.holdout_mask)

    def get_queries(self) -> list[Pairs]:
        """Return the holdout pairs as they are and, if they have times, also without those."""
        assert self.holdout_set is not None
        pairs = self.holdout_set.to_pairs()
        if pairs.time is None:
            return [pairs]
        return [pairs, replace(pairs, time=np.full_like(pairs.time, self.data.now))]

    def _take(self, mask: Mask) -> Ratings:
        return self.data.take_events(mask) if self.masks_events else self.data.take(mask)
