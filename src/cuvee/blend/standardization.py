"""Standardization of a blender's inputs."""

from typing import Annotated

import numpy as np

from cuvee.arrays import Floats
from cuvee.blend.base import to_input_matrix
from cuvee.compute.kernel import kernel
from cuvee.stored import Shape, Stored

_MAX_Z_SCORE = 8


@kernel
def _standardize_columns(
    values: Floats, low: Floats, high: Floats, mean: Floats, scale: Floats, out: Floats
) -> None:
    for row in range(len(values)):
        for column in range(len(mean)):
            value = values[row, column]
            value = low[column] if value < low[column] else value
            value = high[column] if value > high[column] else value
            out[row, column] = (value - mean[column]) * scale[column]


class Standardizer(Stored, tag="standardizer"):
    """Scales columns to mean 0 and variance 1, after clipping them to their training range."""

    low: Annotated[Floats, Shape("inputs")]
    high: Annotated[Floats, Shape("inputs")]
    mean: Annotated[Floats, Shape("inputs")]
    scale: Annotated[Floats, Shape("inputs")]

    @classmethod
    def from_values(cls, values: Floats) -> Standardizer:
        sample = values[:: len(values) // 50_000 + 1].astype(np.float64)
        mean, std = sample.mean(axis=0), sample.std(axis=0)
        low = np.maximum(sample.min(axis=0), mean - _MAX_Z_SCORE * std)
        high = np.minimum(sample.max(axis=0), mean + _MAX_Z_SCORE * std)
        scale = 1 / np.where((high > low) & (std > 1e-30), std, np.inf)
        return cls(*(array.astype(np.float32) for array in (low, high, mean, scale)))

    def __len__(self) -> int:
        return len(self.mean)

    def transform(self, values: Floats, width: int = 0) -> Floats:
        """Return the standardized columns, padded with columns of ones up to `width`."""
        out = np.ones((len(values), max(width, len(self))), np.float32)
        _standardize_columns(
            to_input_matrix(values, len(self)), self.low, self.high, self.mean, self.scale, out
        )
        return out
