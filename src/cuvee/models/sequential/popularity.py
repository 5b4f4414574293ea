"""Popularity at the ends of histories, which stands in for trends where there are no times."""

from typing import ClassVar

import numpy as np

from cuvee.data.ratings import Ratings
from cuvee.models.base import TrainingContext
from cuvee.models.implicit.base import ImplicitModel
from cuvee.models.implicit.popularity import FittedPopularity
from cuvee.models.sequential.base import Decay, get_event_log


class LatePopularity(ImplicitModel):
    """Sums, over an item's events, `decay` to the power of the number of the user's later steps."""

    fusion_weight: ClassVar[float] = 0.25
    decay: Decay = 0.3
    """The weight of an event falls by this factor with each later step."""

    def train(self, data: Ratings, run: TrainingContext) -> FittedPopularity:
        log = get_event_log(data)
        totals = np.bincount(log.item, self.decay**log.later_step_counts, len(data.items))
        return FittedPopularity(totals.astype(np.float32))
