"""The region of inputs that a blender was trained on, outside which it would extrapolate."""

from typing import Annotated, Self

import numpy as np

from cuvee.arrays import Floats
from cuvee.blend.base import Inputs
from cuvee.compute.threads import limit_threads
from cuvee.prediction.meta_features import COUNT_FEATURE_NAMES
from cuvee.stored import Shape, Stored

_MAX_SAMPLE_ROWS = 20_000
_COVERED_FRACTION, _MARGIN = 0.999, 2
"""The squared radius is `_MARGIN` times the one that holds this fraction of the training rows."""
_CORRELATION_JITTER = 1e-3
"""Added to the diagonal of the correlation matrix, because base models are nearly collinear."""
_MIN_LOG_COUNT_STD = 0.3
"""The refit raises log rating counts by up to this much, which must not leave the domain."""


class BlenderDomain(Stored, tag="blender_domain"):
    """An ellipsoid around a blender's training rows, by Mahalanobis distance.

    Ranges of single columns would not do: opposite weights on correlated columns give a large
    error for a query that breaks the correlation, even if each value is within its range.
    """

    mean: Annotated[Floats, Shape("inputs")]
    whitening: Annotated[Floats, Shape("inputs", "inputs")]
    squared_radius: float

    @classmethod
    def from_inputs(cls, inputs: Inputs) -> Self:
        sample = inputs.values[:: 1 + len(inputs) // _MAX_SAMPLE_ROWS].astype(np.float64)
        mean = sample.mean(axis=0)
        std = sample.std(axis=0)
        count_columns = np.isin(inputs.names, COUNT_FEATURE_NAMES)
        std = np.maximum(std, np.where(count_columns, _MIN_LOG_COUNT_STD, 1e-5 * np.abs(mean)))
        std[std == 0] = 1
        standardized = (sample - mean) / std
        with limit_threads():
            correlation = standardized.T @ standardized / len(sample)
            np.fill_diagonal(correlation, 1 + _CORRELATION_JITTER)
            whitening = np.linalg.inv(np.linalg.cholesky(correlation)).T
            squared_distances = np.square(standardized @ whitening).sum(axis=1)
        # A typical row is at a squared distance of one for each column that varies.
        squared_radius = max(np.quantile(squared_distances, _COVERED_FRACTION), len(mean))
        whitening /= std[:, None]
        return cls(
            mean.astype(np.float32), whitening.astype(np.float32), _MARGIN * float(squared_radius)
        )

    def check_invariants(self) -> None:
        if not self.squared_radius > 0:
            raise ValueError(f"BlenderDomain.squared_radius is {self.squared_radius}, not positive")

    def compute_shrinkage_weight(self, values: Floats) -> Floats:
        """Return 0 for rows inside the ellipsoid, and 1 − (radius / distance)² for the others.

        A linear blender's error grows with the distance, so its share of the error then decays.
        """
        with limit_threads():
            whitened = (values - self.mean) @ self.whitening
        squared_distances = np.einsum("rc,rc->r", whitened, whitened)
        return 1 - self.squared_radius / np.maximum(squared_distances, self.squared_radius)
