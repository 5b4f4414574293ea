"""A user's own items, by how often and how recently they chose each."""

import numpy as np

from cuvee.data.ratings import Ratings
from cuvee.models.base import TrainingContext
from cuvee.models.implicit.base import ImplicitModel
from cuvee.models.sequential.base import Decay, get_event_log
from cuvee.models.sequential.item_matrix import FittedSequenceMatrix


class RecentItems(ImplicitModel):
    """Sums `decay` to the power of the age in steps over the user's events on an item."""

    decay: Decay = 0.8
    """The weight of an event falls by this factor with each later step."""

    def train(self, data: Ratings, run: TrainingContext) -> FittedSequenceMatrix:
        count = len(data.items)
        identity = np.arange(count + 1), np.arange(count, dtype=np.int32), np.ones(count, "f4")
        return FittedSequenceMatrix(get_event_log(data), *identity, self.decay)
