"""Shrinkage of a blend toward the mean of its base models, where validation rows were few."""

from typing import Self

import numpy as np

from cuvee.arrays import Floats
from cuvee.stored import Stored

_MAX_OUTLIER_COUNT = 100
_SHRINKAGE_ROW_COUNT = 600
"""A blender trained on this many rows gets the same weight as the base models' mean."""


class BlendShrinkage(Stored, tag="blend_shrinkage"):
    """The size of the validation set, and the shortest histories that it covered."""

    validation_row_count: int
    min_log_rating_count: float
    """The lowest log rating count of a user in the validation set, ignoring outliers."""

    @classmethod
    def from_log_rating_counts(cls, log_rating_counts: Floats) -> Self:
        outlier_count = min(_MAX_OUTLIER_COUNT, len(log_rating_counts) // 50)
        minimum = np.partition(log_rating_counts, outlier_count)[outlier_count]
        return cls(len(log_rating_counts), float(minimum))

    def compute_shrinkage_weight(self, log_rating_counts: Floats) -> Floats:
        """Return the weight of the base models' mean for each query.

        It is 1 where `log_rating_counts` is below `min_log_rating_count`, and otherwise
        600 / (600 + `validation_row_count`).
        """
        min_weight = _SHRINKAGE_ROW_COUNT / (_SHRINKAGE_ROW_COUNT + self.validation_row_count)
        return np.maximum(log_rating_counts < self.min_log_rating_count, np.float32(min_weight))
