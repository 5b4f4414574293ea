"""The base class of implicit-feedback models, and the interaction weights that they share."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from cuvee.arrays import Floats, Ints, Longs
from cuvee.compute.kernel import inline
from cuvee.data.csr import CSRPattern
from cuvee.data.ratings import DAY, Ratings
from cuvee.models.base import Fitted, Model, Search
from cuvee.models.time_options import NeedsTimes

Days = Annotated[Annotated[float, Field(gt=0)] | None, Search(1, 1000), NeedsTimes()]

NO_WEIGHTS = np.empty(0, np.float32)
"""Stands for a weight of 1 on every entry, without the memory for them."""

REFERENCE_TIME_QUANTILE = 0.999

_MAX_HALVINGS = 40
"""Keeps decay weights clear of denormal numbers, which are slow."""


class ImplicitModel(Model):
    """A model in which each rating or event is one interaction. Its scores only order items."""

    predicts_ratings: ClassVar[bool] = False


def replace_users[F: Fitted](fitted: F, shared_cache: str, **user_fields: Any) -> F:
    """Return `fitted` with other user fields, sharing its cached property `shared_cache`.

    That property must depend on the items only. A fold-in then never pays to rebuild it.
    """
    result = replace(fitted, **user_fields)
    vars(result)[shared_cache] = getattr(fitted, shared_cache)
    return result


@inline
def get_weight(weights: Floats, entry: int) -> np.float32:
    """Return `weights[entry]`, or 1 if `weights` is `NO_WEIGHTS`."""
    return weights[entry] if len(weights) else np.float32(1)


def take_weights(weights: Floats, entries: np.ndarray) -> Floats:
    """Return `weights[entries]`, or `NO_WEIGHTS` if that is what `weights` is."""
    return weights[entries] if len(weights) else weights


def transpose_weighted(rows: CSRPattern, weights: Floats = NO_WEIGHTS) -> tuple[CSRPattern, Floats]:
    """Return the transposed pattern and weights, in a third of `CSRPattern.transpose`'s memory."""
    columns = rows.to_scipy(weights if len(weights) else np.ones(len(rows), np.bool_)).tocsc()
    row_indices = columns.indices.astype(np.int32, copy=False)
    pattern = CSRPattern(columns.indptr.astype(np.int64), row_indices, rows.row_count)
    return pattern, columns.data if len(weights) else NO_WEIGHTS


def compute_decay_weight(age: Ints | Longs, half_life: float) -> Floats:
    """Return the exponential decay for `age` in seconds and `half_life` in days."""
    halvings = np.minimum(age / (half_life * DAY), _MAX_HALVINGS, dtype=np.float32)
    return np.exp2(-halvings, out=halvings)


def compute_time_quantile(times: Ints, quantile: float) -> int:
    """Return a quantile of `times`, estimated from at most a million of them."""
    return int(np.quantile(times[:: 1 + len(times) // 1_000_000], quantile, method="higher"))


def get_reference_time(data: Ratings) -> int:
    """Return the origin of time decay: a high quantile, so that a few wrong dates do not set it."""
    if data.time is None or not len(data):
        return 0
    return compute_time_quantile(data.time, REFERENCE_TIME_QUANTILE)


def compute_decayed_counts(
    data: Ratings, half_life: float | None, reference_time: int | None = None
) -> Floats:
    """Return each item's user count, with each user decayed by the age of their last event on it.

    Nothing decays if `half_life` (in days) is None or `data` has no times. Ages count from
    `reference_time`, by default that of `data`.
    """
    if half_life is None or data.time is None:
        return data.rows.column_counts.astype(np.float32)
    counts, chunk_size = np.zeros(len(data.items)), max(1 << 22, len(data.items))
    origin = np.int64(get_reference_time(data) if reference_time is None else reference_time)
    for start in range(0, len(data), chunk_size):
        chunk = slice(start, start + chunk_size)
        age = np.maximum(origin - data.time[chunk], 0)
        counts += np.bincount(data.item[chunk], compute_decay_weight(age, half_life), len(counts))
    return counts.astype(np.float32)


def get_last_event_times(data: Ratings) -> Longs:
    """Return the time of each user's last event, or 0 for a user without one."""
    last_times, active_mask = np.zeros(len(data.users), np.int64), data.rows.counts > 0
    if data.time is not None and len(data):
        starts = data.rows.offsets[:-1][active_mask]
        last_times[active_mask] = np.maximum.reduceat(data.time, starts)
    return last_times


def compute_recency_weights(data: Ratings, half_life: float | None) -> Floats:
    """Return each row's decay relative to its user's last event, or `NO_WEIGHTS` for no decay."""
    if half_life is None or data.time is None:
        return NO_WEIGHTS
    age = np.repeat(get_last_event_times(data), data.rows.counts) - data.time
    return compute_decay_weight(age, half_life)
