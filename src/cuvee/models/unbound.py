"""A model that scores from histories, stored without any."""

from typing import Annotated

import numpy as np
import polars as pl

from cuvee.arrays import Floats, Ints
from cuvee.data.csr import CSRPattern
from cuvee.data.ids import IdMap
from cuvee.data.metadata import NO_HISTORIES_MESSAGE, Dataset
from cuvee.data.ratings import Pairs, Ratings
from cuvee.errors import CuveeError
from cuvee.models.base import Fitted
from cuvee.stored import Sizes


class UnboundModel(Fitted, tag="unbound_model"):
    """An item × item model that was fitted on partitions. `for_users` gives it histories."""

    fitted: Annotated[Fitted, Sizes(users="bound_users")]
    """It is bound to no users."""

    def predict(self, pairs: Pairs) -> Floats:
        raise CuveeError(NO_HISTORIES_MESSAGE)

    def score_items(self, users: Ints, items: int, time: int) -> Floats:
        raise CuveeError(NO_HISTORIES_MESSAGE)

    def for_users(self, data: Ratings) -> Fitted:
        return self.fitted.for_users(data)

    def compute_item_similarity(self, data: Dataset, item: int) -> Floats:
        """Return r / (1 + r) for each item's score r after a history of only `item`."""
        rows = CSRPattern(np.arange(2), np.array([item], np.int32), len(data.items))
        value = np.array([data.scale[1]], np.float32)
        history = Ratings(IdMap(pl.Series([0])), data.items, rows, value, kind=data.kind)
        scores = self.for_users(history).score_items(np.zeros(1, np.int32), len(data.items), 0)
        scores = np.maximum(scores[0], 0)
        return scores / (1 + scores)
