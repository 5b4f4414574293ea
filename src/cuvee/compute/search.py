"""Binary search inside kernels."""

import numpy as np

from cuvee.compute.kernel import inline


@inline
def lower_bound(sorted_values: np.ndarray, low: int, high: int, value: float) -> int:
    """Return the first index in [low, high) whose element is >= `value`, or `high` if none is."""
    remaining = high - low
    while remaining > 0:
        half = (remaining + 1) >> 1
        # Branchless, because a branch would be mispredicted.
        low += half * (sorted_values[np.uint64(low + half - 1)] < value)
        remaining -= half
    return low
