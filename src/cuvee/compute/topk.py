"""Top-K selection with a min-heap in two parallel arrays. Ties go to the lower index."""

import numpy as np

from cuvee.arrays import Floats, Ints
from cuvee.compute.kernel import inline, kernel


@inline
def clear_heap(scores: Floats, indices: Ints) -> None:
    """Empty the heap. The root, at position 0, is the worst entry; empty slots have index -1."""
    for position in range(len(scores)):
        scores[position], indices[position] = -np.inf, -1


@inline
def _is_worse(score: float, index: int, other_score: float, other_index: int) -> bool:
    return score < other_score or (score == other_score and index > other_index)


@kernel
def _replace_root(scores: Floats, indices: Ints, size: int, score: float, index: int) -> None:
    position = 0
    while 2 * position + 1 < size:
        child = 2 * position + 1
        if child + 1 < size and _is_worse(
            scores[child + 1], indices[child + 1], scores[child], indices[child]
        ):
            child += 1
        if not _is_worse(scores[child], indices[child], score, index):
            break
        scores[position], indices[position] = scores[child], indices[child]
        position = child
    scores[position], indices[position] = score, index


@inline
def push_heap(scores: Floats, indices: Ints, score: float, index: int) -> None:
    """Replace the root if (`score`, `index`) ranks above it. -inf and NaN are never inserted."""
    if _is_worse(scores[0], indices[0], score, index):
        _replace_root(scores, indices, len(scores), np.float32(score), np.int32(index))  # type: ignore[arg-type]


@kernel
def sort_heap(scores: Floats, indices: Ints) -> None:
    """Sort the heap in place by descending score, with empty slots last."""
    for size in range(len(scores) - 1, 0, -1):
        score, index = scores[size], indices[size]
        scores[size], indices[size] = scores[0], indices[0]
        _replace_root(scores, indices, size, score, index)
