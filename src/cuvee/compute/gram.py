"""Products of tall factor matrices, in chunks that do not depend on the thread count."""

import numpy as np

from cuvee.arrays import Doubles, Floats
from cuvee.compute.threads import over, spans

_CHUNK_ROW_COUNT = 4096


def compute_gram(factors: Floats) -> Doubles:
    """Return Q'Q for the factors Q."""
    gram = np.zeros((factors.shape[1],) * 2)
    chunks = spans(len(factors), _CHUNK_ROW_COUNT)
    for partial_gram in over(chunks, lambda a, b: factors[a:b].T @ factors[a:b]):
        gram += partial_gram
    return gram


def transform_factors(factors: Floats, transform: Floats, out: Floats) -> None:
    """Write `factors @ transform` to `out`, which may be `factors`."""
    chunks = spans(len(factors), _CHUNK_ROW_COUNT)
    over(chunks, lambda a, b: np.matmul(factors[a:b], transform, out=out[a:b]))
