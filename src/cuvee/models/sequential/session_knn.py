"""Session nearest neighbours: what came next in the past sessions most like the current one."""

from typing import Annotated

import numpy as np
from pydantic import Field

from cuvee.arrays import Floats, Ints, Longs, compute_offsets
from cuvee.data.csr import group_by_key
from cuvee.data.ratings import Ratings
from cuvee.models.base import Search, TrainingContext
from cuvee.models.implicit.base import ImplicitModel
from cuvee.models.sequential.base import Decay, FittedSequenceModel, get_event_log
from cuvee.models.sequential.counting import prune_rows
from cuvee.retrieval.sparse_scores import SparseScores, sum_item_rows
from cuvee.stored import Precision, Shape


class SessionKNN(ImplicitModel):
    """Sums the items of the training sessions that share most with the history's latest items."""

    decay: Decay = 0.8
    """The weight of an item in the history falls by this factor with each later step."""
    neighbours: Annotated[int, Field(ge=1, le=10_000), Search(20, 500)] = 100
    """How many sessions vote."""
    sessions_per_item: Annotated[int, Field(ge=1, le=100_000), Search(50, 2000)] = 300
    """Only so many of an item's latest sessions are compared with a query."""
    max_length: Annotated[int, Field(ge=2, le=1000), Search(5, 100)] = 20
    """A longer session is cut into parts of so many events."""
    sharpness: Annotated[float, Field(ge=0, le=8), Search(0.5, 4)] = 1.0
    """A session's vote is its similarity to this power."""

    def train(self, data: Ratings, run: TrainingContext) -> FittedSessionKNN:
        log, item_count = get_event_log(data), len(data.items)
        is_first = np.diff(log.session_index, prepend=-1) > 0
        starts = np.flatnonzero(is_first)
        is_first |= (np.arange(len(log)) - starts[log.session_index]) % self.max_length == 0
        offsets, session = np.append(np.flatnonzero(is_first), len(log)), np.cumsum(is_first) - 1
        lengths = np.diff(offsets)[session]
        # Sessions of one event predict nothing. Without times, a hash samples the sessions.
        events = np.flatnonzero(lengths > 1)
        recency = session * 2654435761 % 2**32 if log.time is None else log.time.astype(np.int64)
        events = events[np.argsort(-recency[events], kind="stable")]
        item_offsets, order = group_by_key(log.item[events], item_count)
        counts = np.diff(item_offsets)
        is_kept = np.arange(len(order)) - item_offsets[:-1].repeat(counts) < self.sessions_per_item
        events = events[order[is_kept]]
        rarity = np.log1p(len(offsets) / (counts + 1.0))
        return FittedSessionKNN(
            log,
            compute_offsets(np.minimum(counts, self.sessions_per_item)),
            session[events].astype(np.int32),
            (rarity[log.item[events]] / np.sqrt(lengths[events])).astype(np.float32),
            offsets,
            log.item,
            np.ones(len(log), np.float32),
            self.decay,
            self.neighbours,
            self.sharpness,
        )


class FittedSessionKNN(FittedSequenceModel, tag="fitted_session_knn"):
    """An inverted index from items to sessions, and the items of those sessions."""

    index_offsets: Annotated[Longs, Shape("items+1", splits="postings")]
    index_sessions: Annotated[Ints, Shape("postings", below="sessions")]
    index_weights: Annotated[Floats, Shape("postings"), Precision(8)]
    session_offsets: Annotated[Longs, Shape("sessions+1", splits="session_events")]
    session_items: Annotated[Ints, Shape("session_events", below="items")]
    session_weights: Annotated[Floats, Shape("session_events")]
    decay: float
    neighbours: int
    sharpness: float

    @property
    def item_count(self) -> int:
        return len(self.index_offsets) - 1

    def score_query(self, users: Ints, item_count: int, time: int) -> SparseScores:
        index = self.index_offsets, self.index_sessions, self.index_weights
        histories = self.weight_histories(users, self.decay)
        similarity = sum_item_rows(histories, index, len(self.session_offsets) - 1)
        offsets, sessions, weights = prune_rows(similarity, self.neighbours)
        members = self.session_offsets, self.session_items, self.session_weights
        return sum_item_rows((offsets, sessions, weights**self.sharpness), members, item_count)
