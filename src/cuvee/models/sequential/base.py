"""What sequence models share: ordered histories, weighted by recency."""

from dataclasses import replace
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from cuvee.arrays import Floats, Ints, Longs, Mask
from cuvee.compute.kernel import kernel
from cuvee.compute.threads import over, spans
from cuvee.data.events import EventLog
from cuvee.data.ratings import Pairs, Ratings
from cuvee.models.base import Fitted, Search
from cuvee.retrieval.scores import Scores
from cuvee.retrieval.sparse_scores import CSRArrays

Decay = Annotated[float, Field(gt=0, le=1), Search(0.3, 0.99, log=False)]

MAX_HISTORY_EVENTS = 100
"""A query reads at most so many of a history's latest events."""

_MIN_WEIGHT = 0.01
_PREDICTION_BATCH_SIZE = 64


def get_event_log(data: Ratings) -> EventLog:
    """Return the log of `data`. Without an order, each history is one basket."""
    if data.event_log is not None:
        return data.event_log
    return EventLog(data.rows.offsets, data.item, data.value, None, np.zeros_like(data.item))


class FittedSequenceModel(Fitted):
    """Holds the histories, and derives all other methods from `score_query`."""

    log: EventLog

    @property
    def item_count(self) -> int:
        raise NotImplementedError

    def score_query(self, users: Ints, item_count: int, time: int) -> Scores:
        raise NotImplementedError

    def score_items(self, users: Ints, items: int, time: int) -> Floats:
        return self.score_query(users, items, time).to_dense()

    def predict(self, pairs: Pairs) -> Floats:
        predictions, known = np.zeros(len(pairs), np.float32), pairs.sort_known_by_user()
        users, starts = np.unique(pairs.user[known], return_index=True)
        offsets = np.append(starts, len(known))

        def predict_batch(start: int, stop: int) -> None:
            indices = known[offsets[start] : offsets[stop]]
            items, columns = np.unique(pairs.item[indices], return_inverse=True)
            scores = self.score_query(users[start:stop], self.item_count, 0)
            matrix = scores.score_candidates(np.tile(items, (stop - start, 1)))
            rows = np.searchsorted(users[start:stop], pairs.user[indices])
            predictions[indices] = matrix[rows, columns]

        over(spans(len(users), _PREDICTION_BATCH_SIZE), predict_batch)
        return predictions

    def for_users(self, data: Ratings) -> Self:
        return replace(self, log=get_event_log(data))

    def weight_histories(
        self, users: Ints, decay: float, event_type: str | None = None
    ) -> CSRArrays:
        """Return each user's latest items, weighted by `decay` to the power of their age in steps.

        With `event_type`, only such events count. A `decay` of 0 leaves the last step alone.
        """
        log, types, type_mask = self.log, np.empty(0, np.uint8), np.empty(0, np.bool_)
        if event_type is not None:
            type_mask = np.array([name == event_type for name in log.event_type_names or ("",)])
            types = types if log.event_type is None else log.event_type
        arrays = log.offsets, log.item, log.step_index
        return _weight_histories(*arrays, types, type_mask, users, float(decay))


@kernel
def _weight_histories(
    offsets: Longs,
    item: Ints,
    step: Ints,
    event_type: np.ndarray,
    type_mask: Mask,
    users: Ints,
    decay: float,
) -> CSRArrays:
    out_offsets, count = np.zeros(len(users) + 1, np.int64), 0
    items = np.empty(len(users) * MAX_HISTORY_EVENTS, np.int32)
    weights = np.empty(len(items), np.float32)
    for row, user in enumerate(users):
        if user >= 0:
            stop, weight, later_step = offsets[user + 1], 1.0, -1
            for event in range(stop - 1, max(offsets[user], stop - MAX_HISTORY_EVENTS) - 1, -1):
                if len(type_mask) and not type_mask[event_type[event] if len(event_type) else 0]:
                    continue
                if later_step > step[event]:
                    weight *= decay
                if weight < _MIN_WEIGHT:
                    break
                items[count], weights[count], later_step = item[event], weight, step[event]
                count += 1
        out_offsets[row + 1] = count
    return out_offsets, items[:count], weights[:count]
