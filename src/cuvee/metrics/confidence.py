"""Confidence intervals of metrics."""

import numpy as np
from scipy.special import stdtrit


def estimate_mean(values: np.ndarray, cluster: np.ndarray) -> tuple[float, float | None]:
    """Return the mean of `values`, and the half-width of its 95% confidence interval.

    Values with the same `cluster` index, from 0, may be correlated, as one user's are. A single
    cluster gives no interval.
    """
    mean = float(values.mean())
    residuals = np.bincount(cluster, values - mean)
    if (count := len(residuals)) < 2:
        return mean, None
    standard_error = np.sqrt(residuals @ residuals * count / (count - 1)) / len(values)
    return mean, float(stdtrit(count - 1, 0.975) * standard_error)
