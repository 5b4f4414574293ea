"""The Adam optimizer, with decoupled weight decay."""

import math

import numpy as np

from cuvee.arrays import Floats
from cuvee.compute.kernel import kernel


@kernel
def apply_adam_step(
    weights: Floats,
    gradient: Floats,
    moments: Floats,
    step: int,
    learning_rate: float,
    weight_decay: float,
) -> None:
    """Update the contiguous `weights` and `moments`, of shape (2, *weights.shape), in place.

    `step` counts from 1.
    """
    step_size = np.float32(
        learning_rate * math.sqrt(1 - math.pow(0.999, step)) / (1 - math.pow(0.9, step))
    )
    decay_factor = np.float32(1 - learning_rate * weight_decay)
    floor = np.float32(1e-20)  # Under a zero gradient, the moments would become denormal.
    flat_weights, flat_gradient = weights.reshape(-1), gradient.reshape(-1)
    mean, mean_square = moments[0].reshape(-1), moments[1].reshape(-1)
    for i in range(len(flat_weights)):
        value = flat_gradient[i]
        mean[i] += np.float32(0.1) * (value + floor - mean[i])
        mean_square[i] += np.float32(0.001) * (value * value + floor - mean_square[i])
        flat_weights[i] = decay_factor * flat_weights[i] - step_size * mean[i] / (
            np.sqrt(mean_square[i]) + np.float32(1e-6)
        )
