"""The head of the catalogue: the most popular items, to which dense models are limited."""

import numpy as np

from cuvee.arrays import Floats, Ints
from cuvee.compute.kernel import kernel
from cuvee.data.csr import CSRPattern
from cuvee.models.implicit.base import NO_WEIGHTS, take_weights
from cuvee.retrieval.scores import DenseScores, Scores
from cuvee.retrieval.sparse_scores import SparseScores

_MIN_DENSE_FRACTION = 0.125


def select_head_items(rows: CSRPattern, max_items: int) -> tuple[Ints, Ints]:
    """Return the sorted head items, and each item's index among them or -1."""
    head = np.sort(np.argsort(-rows.column_counts, kind="stable")[:max_items]).astype(np.int32)
    head_index = np.full(rows.column_count, -1, np.int32)
    head_index[head] = np.arange(len(head))
    return head, head_index


def restrict_to_head(
    rows: CSRPattern, head_index: Ints, head_size: int, values: Floats = NO_WEIGHTS
) -> tuple[CSRPattern, Floats]:
    """Return the entries of the head items, with their head indices as columns."""
    columns = head_index[rows.indices]
    keep = columns >= 0
    return CSRPattern(rows.offsets, columns, head_size).take(keep), take_weights(values, keep)


def wrap_head_scores(head_scores: Floats, head_items: Ints, item_count: int) -> Scores:
    """Return a (queries, head) matrix as scores of all items, in which the others score 0."""
    if len(head_items) >= _MIN_DENSE_FRACTION * item_count:
        return DenseScores(_expand_head(head_scores, head_items, item_count))
    offsets = np.arange(len(head_scores) + 1, dtype=np.int64) * len(head_items)
    items = np.tile(head_items, len(head_scores))
    return SparseScores(offsets, items, head_scores.reshape(-1), item_count)


@kernel
def _expand_head(head_scores: Floats, head_items: Ints, item_count: int) -> Floats:
    scores = np.zeros((len(head_scores), item_count), np.float32)
    for row in range(len(scores)):
        for column, item in enumerate(head_items):
            scores[row, np.uint32(item)] = head_scores[row, column]
    return scores
