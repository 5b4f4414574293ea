"""A trained Transformer. Scoring, fold-in and updates need no PyTorch."""

from functools import cached_property
from typing import Annotated, Self

import numpy as np

from cuvee.arrays import Floats, Ints, Longs, Mask, rows_of
from cuvee.compute.simd import LANES, pad_matrix
from cuvee.compute.threads import spans
from cuvee.data.events import EventLog
from cuvee.data.ratings import Ratings
from cuvee.models.implicit.base import replace_users
from cuvee.models.sequential.base import FittedSequenceModel, get_event_log
from cuvee.models.transformer.network import NetworkWeights, NumPyOperations, compute_states
from cuvee.models.transformer.windows import build_windows, select_latest_events
from cuvee.retrieval.factor_scores import FactorScores, ItemFactorIndex
from cuvee.stored import Precision, Shape

MAX_LENGTH = 1024

_PRIOR_EXPONENT = 0.75
_QUERY_BATCH_EVENTS = 2048


def compute_log_prior(event_counts: Longs) -> Floats:
    """Return the part of each item's score that is the same for all histories."""
    log_prior = _PRIOR_EXPONENT * np.log(event_counts + 0.5)
    return (log_prior - log_prior.mean()).astype(np.float32)


def build_item_factors(embeddings: Floats, log: EventLog) -> Floats:
    """Return `FittedTransformer.item_factors`."""
    log_prior = compute_log_prior(np.bincount(log.item, minlength=len(embeddings)))
    return pad_matrix(np.column_stack([embeddings, log_prior]))


class FittedTransformer(FittedSequenceModel, tag="fitted_transformer"):
    weights: NetworkWeights
    head_count: int
    max_length: int
    item_factors: Annotated[Floats, Shape("items", "k"), Precision(8)]
    """The embeddings and then the log prior, padded."""
    trained_mask: Annotated[Mask, Shape("items")]
    """The items that had events when the network was trained."""

    def check_invariants(self) -> None:
        factors, width = len(self.weights.output_scale), self.item_factors.shape[1]
        if width % LANES or width <= factors:
            raise ValueError("FittedTransformer.item_factors is not padded")
        if self.head_count < 1 or factors % self.head_count:
            raise ValueError(f"FittedTransformer.head_count does not divide {factors}")
        if not 1 <= self.max_length <= MAX_LENGTH:
            raise ValueError(f"FittedTransformer.max_length is not from 1 to {MAX_LENGTH}")

    @property
    def item_count(self) -> int:
        return len(self.item_factors)

    @property
    def embeddings(self) -> Floats:
        return self.item_factors[:, : len(self.weights.output_scale)]

    def score_query(self, users: Ints, item_count: int, time: int) -> FactorScores:
        factors = self.embeddings.shape[1]
        queries = np.zeros((len(users), self.item_factors.shape[1]), np.float32)
        queries[users >= 0, factors] = 1
        counts = rows_of(self.log.counts, users)
        # Histories of similar length share a batch, since each is padded to the batch's longest.
        order = np.argsort(counts, kind="stable")[np.count_nonzero(counts == 0) :]
        for start, stop in spans(len(order), _QUERY_BATCH_EVENTS // self.max_length):
            rows = order[start:stop]
            queries[rows, :factors] = self._compute_queries(users[rows])
        return FactorScores(queries, self._index)

    def for_users(self, data: Ratings) -> Self:
        return replace_users(self, "_index", log=get_event_log(data))

    def _compute_queries(self, users: Ints) -> Floats:
        """Return the mean state of the last step of each of `users`, who must have events."""
        log, weights = self.log, self.weights
        events = select_latest_events(log, users, self.max_length)
        windows = build_windows(log, events, self.head_count, len(weights.gap_embeddings))
        # Those are the events that the last one sees at no distance.
        is_last = windows.attention_bias[:, 0, -1] == 0
        count = int(is_last.sum(axis=1).max())
        embeddings = self.embeddings[log.item[events]]
        states = compute_states(NumPyOperations(), weights, embeddings, windows, count)
        return states.mean(axis=1, where=is_last[:, -count:, None])

    @cached_property
    def _index(self) -> ItemFactorIndex:
        return ItemFactorIndex(self.item_factors)
