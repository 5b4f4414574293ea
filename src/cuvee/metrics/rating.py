"""Error metrics of predicted ratings."""

import numpy as np
from numpy.typing import ArrayLike


def rmse(predictions: ArrayLike, targets: ArrayLike) -> float:
    """Return the root mean squared error."""
    return float(np.sqrt(np.mean(np.subtract(predictions, targets, dtype=np.float64) ** 2)))


def mae(predictions: ArrayLike, targets: ArrayLike) -> float:
    """Return the mean absolute error."""
    return float(np.mean(np.abs(np.subtract(predictions, targets, dtype=np.float64))))


def compute_paired_gain(
    predictions: ArrayLike, baseline: ArrayLike, targets: ArrayLike
) -> tuple[float, float]:
    """Return RMSE(baseline) − RMSE(predictions), and the half-width of its 95% interval."""
    squared_errors, baseline_squared_errors = (
        np.subtract(values, targets, dtype=np.float64) ** 2 for values in (predictions, baseline)
    )
    # The difference of two roots is the difference of their squares divided by their sum.
    rmse_sum = np.sqrt(squared_errors.mean()) + np.sqrt(baseline_squared_errors.mean())
    gains = (baseline_squared_errors - squared_errors) / (rmse_sum or 1.0)
    return float(gains.mean()), float(1.96 * gains.std() / np.sqrt(len(gains)))
