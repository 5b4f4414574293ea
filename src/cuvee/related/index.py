"""The related items of one model, built on first use from its events and item attributes."""

import threading
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np
from scipy.sparse import csr_array

from cuvee.data.content_vectors import build_content_vectors
from cuvee.data.ratings import Ratings
from cuvee.errors import CuveeError
from cuvee.related.interactions import Interactions
from cuvee.related.scoring import NeighbourScorer, SignalWeights
from cuvee.related.signals import Signal, SignalKind, build_signal, compute_item_features
from cuvee.related.weights import PRIOR_WEIGHTS, learn_weights

Relation = Literal["blend", "baskets", "users", "content"]

_SIGNALS_BY_RELATION: dict[Relation, set[SignalKind]] = {
    "blend": set(SignalKind),
    "baskets": {SignalKind.BASKETS, SignalKind.RECENT_BASKETS},
    "users": {SignalKind.USERS},
    "content": {SignalKind.CONTENT},
}
_CONFIDENT_EVENT_COUNT = 8
_POPULARITY_DISCOUNTS = {
    "events": np.array([0.05, 0.05, 0.6, 0.3]),
    "ratings": np.array([0.8, 0.8, 1.3, 0.6]),
}
"""For each signal, the exponent of (source popularity / target popularity) in the final rate.

The most probable companion of any item is a best-seller, which is not specific to it. Users rate
whatever they remember, so their sessions need a larger discount than baskets do.
"""


class RelatedItems:
    """Finds the neighbours of items by index. Threads may share it.

    Args:
        data: The model's interactions and item attributes.
        relevance_threshold: The lowest rating that counts as a like.
    """

    def __init__(self, data: Ratings, relevance_threshold: float) -> None:
        self._data, self._relevance_threshold = data, relevance_threshold
        self._signals: dict[SignalKind, Signal] = {}
        self._scorers: dict[Relation, NeighbourScorer] = {}
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        # The server's workers share the built index through pickle, which cannot hold a lock.
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def get_scorer(self, by: Relation) -> NeighbourScorer:
        """Return the scorer of a relation, which the first call builds.

        Raises:
            CuveeError: `by` is unknown, or the data has no evidence of that kind.
        """
        if by not in get_args(Relation):
            raise CuveeError(f"by must be one of {', '.join(get_args(Relation))}; got {by!r}")
        if by not in self._scorers:
            with self._lock:
                if by not in self._scorers:
                    self._scorers[by] = self._build_scorer(by)
        return self._scorers[by]

    def _build_scorer(self, by: Relation) -> NeighbourScorer:
        kinds, events = _SIGNALS_BY_RELATION[by], self._events
        content = self._content if SignalKind.CONTENT in kinds else None
        if by == "baskets" and events.basket is None:
            raise CuveeError('by="baskets" needs data with sessions, positions or times')
        if by == "content" and content is None:
            raise CuveeError(
                'by="content" needs titles or attributes: give --items to fit or update'
            )

        empty = Signal.create_empty(events.item_count)
        weights = PRIOR_WEIGHTS
        if by in ("blend", "baskets"):
            training, validation = events.split_holdout()
            training_signals = tuple(
                build_signal(kind, training, content) if kind in kinds else empty
                for kind in SignalKind
            )
            weights = learn_weights(training_signals, training, validation)
            del training, validation, training_signals
        for kind in kinds - self._signals.keys():
            self._signals[kind] = build_signal(kind, events, content)
        signals = tuple(self._signals[kind] if kind in kinds else empty for kind in SignalKind)

        discount = np.zeros_like(weights.source)
        discount[:, 1] = _POPULARITY_DISCOUNTS[self._data.kind]
        weights = SignalWeights(weights.source + discount, weights.target - discount)
        scorer = NeighbourScorer.from_weights(signals, compute_item_features(events), weights)
        if by != "content":
            # This keeps each list's order, but lowers the scores of an item with few events.
            counts = np.bincount(events.item, minlength=events.item_count)
            scorer.source_factors[:] *= ((counts + 1) / (counts + _CONFIDENT_EVENT_COUNT))[:, None]
        return scorer

    @cached_property
    def _events(self) -> Interactions:
        return Interactions.from_ratings(self._data, self._relevance_threshold)

    @cached_property
    def _content(self) -> csr_array | None:
        return build_content_vectors(self._data.item_attributes)
