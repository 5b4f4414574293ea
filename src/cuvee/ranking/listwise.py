"""The reranker's loss: the cross-entropy between a softmax over candidates and their gains."""

from typing import NamedTuple

import numpy as np

from cuvee.arrays import Floats

PADDING_SCORE = -1e4


class ListwiseExamples(NamedTuple):
    features: Floats
    """Shape (queries, candidates, features)."""
    offsets: Floats
    """Shape (queries, candidates): added to the scores; `PADDING_SCORE` for a missing candidate."""
    gains: Floats
    """Shape (queries, candidates): zero for an irrelevant candidate."""

    def take(self, queries: np.ndarray | slice) -> ListwiseExamples:
        return ListwiseExamples(*(array[queries] for array in self))


def compute_log_softmax(scores: Floats) -> Floats:
    shifted = scores - scores.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def compute_expected_gains(scores: Floats, gains: Floats) -> Floats:
    """Return each query's total gain, shared by the softmax. Less `gains`, it is the gradient."""
    weights = np.exp(np.maximum(scores - scores.max(axis=1, keepdims=True), -30))
    return weights * (gains.sum(axis=1, keepdims=True) / weights.sum(axis=1, keepdims=True))
