"""Gamma variates inside kernels, for the posteriors of precisions."""

import math

from cuvee.compute.kernel import kernel
from cuvee.compute.random import RandomState, sample_normal, sample_uniform


@kernel
def sample_gamma(state: RandomState, shape: float) -> float:
    """Sample from Gamma(`shape`, 1) by Marsaglia and Tsang's method, which needs `shape` >= 1."""
    center = shape - 1 / 3
    scale = 1 / math.sqrt(9 * center)
    while True:
        normal = sample_normal(state)
        cube = (1 + scale * normal) ** 3
        if cube <= 0:
            continue
        log_acceptance = normal * normal / 2 + center * (1 - cube + math.log(cube))
        if math.log(sample_uniform(state)) < log_acceptance:
            return center * cube
