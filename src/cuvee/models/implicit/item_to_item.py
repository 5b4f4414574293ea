"""The base classes of models that score an item by a weighted sum over the user's history."""

from dataclasses import KW_ONLY, replace
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array

from cuvee.arrays import Floats, Ints, Longs
from cuvee.data.csr import CSRPattern, select_ranges
from cuvee.data.metadata import Dataset
from cuvee.data.ratings import DAY, Ratings
from cuvee.models.base import Fitted, Search
from cuvee.models.implicit.base import (
    Days,
    ImplicitModel,
    compute_decayed_counts,
    compute_recency_weights,
)
from cuvee.models.time_options import NeedsTimes
from cuvee.retrieval.sparse_scores import CSRArrays
from cuvee.stored import Shape, Sizes

Activity = Annotated[float, Field(ge=0, le=2), Search(0, 1, log=False)]
Damping = Annotated[float, Field(ge=0, le=1), Search(0, 1, log=False)]
OpenDamping = Annotated[Annotated[float, Field(ge=0, le=1)] | None, Search(0, 0.5, log=False)]

_LOWEST_RATING_WEIGHT = 0.5
"""Ranking removes dislikes before training, so the lowest rating that remains is a neutral one."""
_TREND_PRIOR_COUNT = 5.0
"""An item's trend is shrunk as if it had this many more events, of average age."""


class ItemToItem(ImplicitModel):
    """Scores item i by the sum of w[j, i] over the items j of the user's history."""

    half_life: Days = None
    """An interaction counts half when it came this many days before the user's last one."""
    trend: Days = None
    """Scale each item by the recent share of its events, with this half-life in days."""
    baskets: Annotated[bool, NeedsTimes()] = False
    """Learn from co-occurrence within one user's day, and not within whole histories."""
    weighted: bool = False
    """Weight each item of a history by its rating or its event count."""

    def build_history_fields(self, data: Ratings) -> dict[str, Any]:
        """Return the fields of `FittedItemToItem` for the users of `data`."""
        value_scale = self.compute_value_scale(data, data.value)
        return {
            "history": data.rows,
            "history_weights": _compute_history_weights(data, self.half_life, value_scale),
            "half_life": self.half_life,
            "value_scale": value_scale,
        }

    def compute_value_scale(self, data: Dataset, values: Floats) -> tuple[float, float] | None:
        """Return `FittedItemToItem.value_scale`. `values` are those of `data`, or a sample."""
        if not self.weighted:
            return None
        has_counts = data.kind == "events" and len(values) > 0
        return (0.0, float(np.median(values))) if has_counts else data.scale

    def get_cooccurrence_sets(self, data: Ratings) -> CSRPattern:
        """Return a row for each set of items that count as co-occurring."""
        return _build_baskets(data) if self.baskets and data.time is not None else data.rows

    def compute_trend_factors(self, data: Ratings) -> Floats:
        """Return a multiplier for each item's score, which is 1 on average."""
        if self.trend is None or data.time is None or not len(data):
            return np.ones(len(data.items), np.float32)
        return compute_count_ratios(
            compute_decayed_counts(data, self.trend), data.rows.column_counts
        )


class FittedItemToItem(Fitted):
    """The weighted histories of an `ItemToItem` model's users."""

    history: Annotated[CSRPattern, Sizes(rows="users", column_count="items")]
    history_weights: Annotated[Floats, Shape("weighted")]
    """One for each entry of `history`, or `NO_WEIGHTS`."""
    half_life: float | None
    _: KW_ONLY
    value_scale: tuple[float, float] | None = None
    """For weights by value: the lowest and highest rating, or 0 and the median count."""

    def check_invariants(self) -> None:
        if len(self.history_weights) not in (0, len(self.history)):
            raise ValueError(
                f"history_weights has {len(self.history_weights)} entries; "
                f"expected 0 or {len(self.history)}"
            )

    def for_users(self, data: Ratings) -> Self:
        return replace(self, **self.build_user_fields(data))

    def build_user_fields(self, data: Ratings) -> dict[str, Any]:
        """Return the fields that a fold-in of the users of `data` replaces."""
        weights = _compute_history_weights(data, self.half_life, self.value_scale)
        return {"history": data.rows, "history_weights": weights}

    def select_histories(self, users: Ints) -> CSRArrays:
        """Return the weighted histories of `users`. The index -1 has an empty one."""
        offsets, entries = select_ranges(self.history.offsets, users)
        weights = self.history_weights
        weights = weights[entries] if len(weights) else np.ones(len(entries), np.float32)
        return offsets, self.history.indices[entries], weights


def compute_count_ratios(recent_counts: Floats, counts: Longs) -> Floats:
    """Return each item's shrunk ratio of `recent_counts` to `counts`, at equal totals."""
    recent_counts = (recent_counts * (counts.sum() / recent_counts.sum())).astype(np.float32)
    return ((recent_counts + _TREND_PRIOR_COUNT) / (counts + _TREND_PRIOR_COUNT)).astype(np.float32)


def _compute_history_weights(
    data: Ratings, half_life: float | None, value_scale: tuple[float, float] | None
) -> Floats:
    recency_weights = compute_recency_weights(data, half_life)
    if value_scale is None or value_scale[0] >= value_scale[1]:
        return recency_weights
    low, high = value_scale
    relative = np.maximum(data.value - np.float32(low), 0) / np.float32(high - low)
    if data.kind == "ratings":
        weights = _LOWEST_RATING_WEIGHT + (1 - _LOWEST_RATING_WEIGHT) * np.minimum(relative, 1)
    else:
        weights = np.sqrt(np.log2(1 + relative))
    return weights * recency_weights if len(recency_weights) else weights


def _build_baskets(data: Ratings) -> CSRPattern:
    """Return the distinct items of each user and UTC day."""
    events = data.to_events()
    assert events.time is not None
    basket_keys = (events.user.astype(np.int64) << 20) + events.time // DAY
    unique_keys, basket_index = np.unique(basket_keys, return_inverse=True)
    shape = len(unique_keys), len(data.items)
    matrix = csr_array((np.ones(len(events), np.bool_), (basket_index, events.item)), shape)
    return CSRPattern(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), shape[1])
