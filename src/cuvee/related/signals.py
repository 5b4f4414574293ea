"""The kinds of evidence that two items are related, each as a product of two sparse matrices.

A signal links items through groups: baskets, users or content tokens. Its value for a source item
i and a target item j is the sum over groups g of `item_groups[i, g] * group_items[g, j]`.
"""

from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from cuvee.arrays import Doubles, Floats, Ints, Longs
from cuvee.related.interactions import Interactions

# These bound the cost of one item's neighbours, however popular it is.
_MAX_GROUPS_PER_ITEM = 2000
_MAX_ITEMS_PER_GROUP = 500
_MAX_ITEMS_PER_TOKEN = 2000

_PRIOR_GROUP_COUNT = 5
"""Co-occurrence rates are shrunk as if the source item had this many more groups, all empty."""
_RECENT_PERIOD_COUNT = 5
_SLOW_DECAY_PERIODS = 3
_GROUP_SIZE_OFFSET = 5
_TINY = 1e-12


class SignalKind(IntEnum):
    """The index of a signal in weight matrices."""

    BASKETS = 0
    RECENT_BASKETS = 1
    USERS = 2
    CONTENT = 3


class SparseMatrix(NamedTuple):
    """A CSR matrix in the form that kernels take."""

    offsets: Longs
    indices: Ints
    values: Floats

    @classmethod
    def from_scipy(cls, matrix: csr_array) -> SparseMatrix:
        return cls(
            matrix.indptr.astype(np.int64),
            matrix.indices.astype(np.int32, copy=False),
            matrix.data.astype(np.float32, copy=False),
        )


class Signal(NamedTuple):
    """The two factors of an item x item matrix."""

    item_groups: SparseMatrix
    group_items: SparseMatrix
    shrinkage: Floats
    """For each source item, an s that turns a value v into v * v / (v + s). It is the value of one
    typical group, so that a single coincidence counts half."""
    base_rate: Floats
    """For each target item, the fraction of all groups that hold it. Only the excess over it is
    evidence of a relation: a carrier bag is in every basket, and related to nothing."""

    @classmethod
    def from_scipy(
        cls,
        item_groups: csr_array,
        group_items: csr_array,
        shrinkage: Doubles | float = 0.0,
        base_rate: Doubles | float = 0.0,
    ) -> Signal:
        item_count = item_groups.shape[0]
        return cls(
            SparseMatrix.from_scipy(item_groups),
            SparseMatrix.from_scipy(group_items),
            np.full(item_count, shrinkage + _TINY, np.float32),
            np.full(item_count, base_rate, np.float32),
        )

    @classmethod
    def create_empty(cls, item_count: int) -> Signal:
        return cls.from_scipy(csr_array((item_count, 0)), csr_array((0, item_count)))


def build_signal(kind: SignalKind, events: Interactions, content: csr_array | None) -> Signal:
    """Return one signal, which is empty if the data has no evidence of that kind."""
    if kind == SignalKind.CONTENT:
        if content is None:
            return Signal.create_empty(events.item_count)
        counts = np.bincount(events.item, _compute_slow_decay(events.age), events.item_count)
        postings = content.T.tocsr()
        postings = _truncate_rows(postings, _MAX_ITEMS_PER_TOKEN, counts[postings.indices])
        return Signal.from_scipy(content, postings)

    group = events.user if kind == SignalKind.USERS else events.basket
    if group is None or (kind == SignalKind.RECENT_BASKETS and not events.age.any()):
        return Signal.create_empty(events.item_count)
    item, decay = events.item, _compute_slow_decay(events.age)
    if kind == SignalKind.RECENT_BASKETS:
        is_recent = events.age < _RECENT_PERIOD_COUNT
        group, item, decay = group[is_recent], item[is_recent], np.exp2(-events.age[is_recent])
    item_groups, group_items, totals = build_cooccurrence_factors(
        group, item, decay, events.item_count
    )
    # Weighted by itself, so that many decayed groups do not hide how much a recent one counts.
    values = item_groups.data.astype(np.float64)
    group_value = float(values @ values / values.sum()) if len(values) else 1.0
    denominators = totals + _PRIOR_GROUP_COUNT * group_value
    item_groups.data /= denominators.repeat(np.diff(item_groups.indptr))
    return Signal.from_scipy(
        item_groups, group_items, group_value / denominators, compute_base_rates(group_items)
    )


def build_cooccurrence_factors(
    group: Ints, item: Ints, decay: Floats, item_count: int
) -> tuple[csr_array, csr_array, Doubles]:
    """Return the two factors of the weighted co-occurrence counts, and each item's own count.

    A pair in a group of n items counts `_compute_group_weight(n)`, times the geometric mean of the
    two `decay` weights. An item that recurs in a group counts once.
    """
    # The imaginary parts count the repeats. Groups mostly ascend, so these rows need no sorting.
    shape = item_count, int(group.max(initial=-1)) + 1
    item_groups = csr_array((decay + np.complex64(1j), (item, group)), shape)
    item_groups.data = np.sqrt(item_groups.data.real / item_groups.data.imag)
    group_items = item_groups.T.tocsr()
    group_weight = _compute_group_weight(np.diff(group_items.indptr))

    item_groups = _truncate_rows(item_groups, _MAX_GROUPS_PER_ITEM, item_groups.data)
    totals = item_groups.power(2) @ group_weight.astype(np.float64)
    item_groups.data *= group_weight[item_groups.indices]
    return item_groups, _truncate_rows(group_items, _MAX_ITEMS_PER_GROUP, group_items.data), totals


def compute_item_features(events: Interactions) -> Doubles:
    """Return 1, log popularity and two log trends for each item, as an item_count x 4 matrix.

    The trends are 0 for an item that sells like the whole catalogue, and for one without events.
    """
    weight = _compute_group_weight(np.bincount(events.group))[events.group]
    weight /= weight.mean() if len(weight) else 1
    decays = _compute_slow_decay(events.age), np.exp2(-events.age), np.exp2(-4 * events.age)
    counts = [np.bincount(events.item, weight * decay, events.item_count) for decay in decays]
    features = [np.ones(events.item_count), np.log(counts[0] + _PRIOR_GROUP_COUNT)]
    for slower, faster in pairwise(counts):
        expected = slower * (faster.sum() / (slower.sum() or 1))
        features.append(np.log((faster + 0.5) / (expected + 0.5)))
    return np.column_stack(features)


def compute_base_rates(group_items: csr_array) -> Doubles:
    """Return the weighted fraction of the groups that hold each item."""
    sizes, decay = np.diff(group_items.indptr), group_items.power(2)
    weight = _compute_group_weight(sizes).astype(np.float64)
    total = weight @ (decay.sum(axis=1) / np.maximum(sizes, 1))
    return weight @ decay / (total or 1)


def _compute_group_weight(sizes: np.ndarray) -> Floats:
    """Two items of a wholesale order, or of a long history, are less related than two of few."""
    return np.sqrt(_GROUP_SIZE_OFFSET / (_GROUP_SIZE_OFFSET + sizes), dtype=np.float32)


def _compute_slow_decay(age: Floats) -> Floats:
    """Hyperbolic, so that an item whose events are all old keeps its neighbours."""
    return np.divide(_SLOW_DECAY_PERIODS, _SLOW_DECAY_PERIODS + age, dtype=np.float32)


def _truncate_rows(matrix: csr_array, limit: int, priority: np.ndarray) -> csr_array:
    """Return `matrix` with the `limit` entries of the highest `priority` in each row."""
    if not len(long_rows := np.flatnonzero(np.diff(matrix.indptr) > limit)):
        return matrix
    truncated = matrix.copy()
    for start, stop in zip(matrix.indptr[long_rows], matrix.indptr[long_rows + 1], strict=True):
        truncated.data[start + np.argsort(-priority[start:stop], kind="stable")[limit:]] = 0
    truncated.eliminate_zeros()
    return truncated
