"""Ridge regression of each item's column on all the others, in closed form (Steck).

With X a users × items matrix and P = (X'X + penalty I)^-1, the score of item i is the sum of
-x_j P[j, i] / P[i, i] over the user's other items j.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray

from cuvee.arrays import Floats, Ints, Longs
from cuvee.compute.inverse import invert_positive_definite
from cuvee.compute.kernel import kernel
from cuvee.compute.memory import require_memory
from cuvee.compute.threads import over, spans, split_rows_by_nnz
from cuvee.data.csr import CSRPattern
from cuvee.data.ratings import Pairs
from cuvee.errors import DivergedError
from cuvee.models.implicit.base import NO_WEIGHTS, get_weight, transpose_weighted
from cuvee.models.implicit.head import restrict_to_head, select_head_items, wrap_head_scores
from cuvee.models.implicit.item_to_item import FittedItemToItem
from cuvee.models.precision import is_large
from cuvee.retrieval.scores import Scores
from cuvee.retrieval.sparse_scores import CSRArrays
from cuvee.stored import Shape

_QUANTIZATION_LEVELS = 32_767
_STEPS_PER_MEAN_WEIGHT = 8
_MIN_COARSENING = 1.25
_SAMPLED_ROW_COUNT = 128
_TILE_SIZE = 32
_CHUNK_PAIR_COUNT = 1 << 13


class FittedItemRegression(FittedItemToItem, tag="fitted_item_regression"):
    """The regression among the head items. P is symmetric, so one copy serves both directions."""

    weights: Annotated[NDArray[np.int16], Shape("head", "head")]
    """P[j, i] / sqrt(P[j, j] P[i, i]) off the diagonal, in steps that `scale` includes."""
    diagonal_sqrt: Annotated[Floats, Shape("head")]
    scale: Annotated[Floats, Shape("head")]
    head_items: Annotated[Ints, Shape("head", below="items")]
    head_index: Annotated[Ints, Shape("items", below="head", or_unknown=True)]
    """Each item's index in `head_items`, or -1."""

    def predict(self, pairs: Pairs) -> Floats:
        predictions, order = np.zeros(len(pairs), np.float32), pairs.sort_known_by_user()
        arguments = order, pairs.user, pairs.item, *self._get_kernel_arguments(), predictions
        over(spans(len(order), _CHUNK_PAIR_COUNT), _predict_pairs, *arguments)
        return predictions

    def score_items(self, users: Ints, items: int, time: int) -> Floats:
        return self.score_query(users, items, time).to_dense()

    def score_query(self, users: Ints, item_count: int, time: int) -> Scores:
        head_scores = _score_head(users, *self._get_kernel_arguments())
        return wrap_head_scores(head_scores, self.head_items, item_count)

    def quantize_weights(self) -> Self:
        """Widen the step to a fraction of the typical weight, for about five bits on each."""
        if not is_large(old := self.weights):
            return self
        mean_weight = np.abs(old[:: 1 + len(old) // _SAMPLED_ROW_COUNT]).mean()
        if (step := np.float32(mean_weight / _STEPS_PER_MEAN_WEIGHT)) < _MIN_COARSENING:
            return self
        new = np.empty_like(old)

        def round_rows(start: int, stop: int) -> None:
            np.rint(old[start:stop] / step, out=new[start:stop], casting="unsafe")

        over(spans(len(old), _TILE_SIZE), round_rows)
        return replace(self, weights=new, scale=self.scale * step)

    def _get_kernel_arguments(self) -> tuple[CSRArrays, Ints, np.ndarray, Floats, Floats]:
        history = self.history.offsets, self.history.indices, self.history_weights
        return history, self.head_index, self.weights, self.diagonal_sqrt, self.scale


def fit_item_regression(
    name: str,
    rows: CSRPattern,
    values: Floats,
    max_items: int,
    compute_penalty: Callable[[Floats], float],
    penalty_scale: Floats = NO_WEIGHTS,
) -> FittedItemRegression:
    """Fit the regression among the `max_items` items with the most rows, with X as the history.

    Args:
        name: The model's name in error messages.
        values: The entries of X, or `NO_WEIGHTS` for ones.
        compute_penalty: Takes the diagonal of X'X.
        penalty_scale: A multiplier of the penalty for each item.

    Raises:
        DivergedError: The penalty is too low for a Cholesky factorization.
    """
    head, head_index = select_head_items(rows, max_items)
    require_memory(6 * len(head) ** 2, f"{name} with {len(head):,} items")
    is_whole = len(head) == rows.column_count
    matrix = (rows, values) if is_whole else restrict_to_head(rows, head_index, len(head), values)
    gram = _compute_lower_gram(*matrix)
    penalty = compute_penalty(gram.diagonal()) * (penalty_scale[head] if len(penalty_scale) else 1)
    np.fill_diagonal(gram, gram.diagonal() + penalty)
    try:
        invert_positive_definite(inverse := gram)
    except np.linalg.LinAlgError:
        raise DivergedError(f"{name}: the Gram matrix is singular; use a higher penalty") from None
    diagonal_sqrt = np.sqrt(inverse.diagonal())
    weights = np.empty(inverse.shape, np.int16)
    over(spans(len(head), 8 * _TILE_SIZE), _quantize_rows, inverse, 1 / diagonal_sqrt, weights)
    scale = -1 / (diagonal_sqrt * _QUANTIZATION_LEVELS)
    return FittedItemRegression(rows, values, None, weights, diagonal_sqrt, scale, head, head_index)


def _compute_lower_gram(rows: CSRPattern, values: Floats) -> Floats:
    """Return the lower triangle of X'X."""
    columns, column_values = transpose_weighted(rows, values)
    gram = np.zeros((rows.column_count, rows.column_count), np.float32)
    by_item = columns.offsets, columns.indices, column_values
    by_user = rows.offsets, rows.indices, values
    over(split_rows_by_nnz(columns.offsets), _sum_products, *by_item, *by_user, gram)
    return gram


@kernel
def _sum_products(
    start: int,
    stop: int,
    item_offsets: Longs,
    users: Ints,
    column_values: Floats,
    user_offsets: Longs,
    items: Ints,
    values: Floats,
    gram: Floats,
) -> None:
    for item in range(start, stop):
        sums = gram[item]
        for column_entry in range(item_offsets[item], item_offsets[item + 1]):
            # A user's items are sorted and include `item`, which therefore ends the loop.
            entry: Any = np.uint64(user_offsets[users[column_entry]])
            value = get_weight(column_values, column_entry)
            while items[entry] < item:
                sums[np.uint32(items[entry])] += value * get_weight(values, entry)
                entry += np.uint64(1)
            sums[item] += value * value


@kernel
def _quantize_rows(start: int, stop: int, lower: Floats, scale: Floats, out: np.ndarray) -> None:
    for tile_start in range(0, stop, _TILE_SIZE):
        for row in range(start, stop):
            for column in range(tile_start, min(tile_start + _TILE_SIZE, row + 1)):
                value = lower[row, column] * scale[row] * scale[column] if row != column else 0
                out[row, column] = out[column, row] = np.rint(value * _QUANTIZATION_LEVELS)


@kernel
def _predict_pairs(
    start: int,
    stop: int,
    order: Longs,
    users: Ints,
    items: Ints,
    history: CSRArrays,
    head_index: Ints,
    weights: np.ndarray,
    diagonal_sqrt: Floats,
    scale: Floats,
    predictions: Floats,
) -> None:
    offsets, history_items, history_weights = history
    sources, source_weights = np.empty(len(scale), np.uint32), np.empty(len(scale), np.float32)
    user, count = -1, 0
    for pair in order[start:stop]:
        if users[pair] != user:  # A history may be far longer than its part in the head.
            user, count = users[pair], 0
            for entry in range(offsets[user], offsets[user + 1]):
                source = head_index[history_items[entry]]
                if source >= 0 and count < len(sources):
                    sources[count] = source
                    source_weights[count] = (
                        get_weight(history_weights, entry) * diagonal_sqrt[source]
                    )
                    count += 1
        target = head_index[items[pair]]
        if target >= 0:
            row, total = weights[target], np.float32(0)
            for index in range(count):
                total += source_weights[index] * np.float32(row[sources[index]])
            predictions[pair] = total * scale[target]


@kernel
def _score_head(
    users: Ints,
    history: CSRArrays,
    head_index: Ints,
    weights: np.ndarray,
    diagonal_sqrt: Floats,
    scale: Floats,
) -> Floats:
    offsets, history_items, history_weights = history
    scores = np.zeros((len(users), len(scale)), np.float32)
    sources, factors = np.zeros(4, np.int32), np.zeros(4, np.float32)
    for index, user in enumerate(users):
        if user < 0:
            continue
        totals, entry, stop = scores[index], offsets[user], offsets[user + 1]
        while entry < stop:
            # Four rows at a time overlap their cache misses. Unused slots have the weight 0.
            count = 0
            factors.fill(0)
            while count < 4 and entry < stop:
                source = head_index[history_items[entry]]
                if source >= 0:
                    sources[count] = source
                    factors[count] = get_weight(history_weights, entry) * diagonal_sqrt[source]
                    count += 1
                entry += 1
            w0, w1, w2, w3 = factors[0], factors[1], factors[2], factors[3]
            row0, row1 = weights[sources[0]], weights[sources[1]]
            row2, row3 = weights[sources[2]], weights[sources[3]]
            for target in range(len(totals)):
                low = w0 * np.float32(row0[target]) + w1 * np.float32(row1[target])
                high = w2 * np.float32(row2[target]) + w3 * np.float32(row3[target])
                totals[target] += low + high
        for target in range(len(totals)):
            totals[target] *= scale[target]
    return scores
