"""Each item's nearest warm items by content, and its kernel ridge regression on them.

For an item j with the neighbours N, the weights are (K[N, N] + penalty I)^-1 K[N, j], where K is
the cosine of content vectors. The cost for one item does not depend on the catalogue's size.
"""

from typing import NamedTuple

import numpy as np

from cuvee.arrays import Floats, Ints, Longs
from cuvee.compute.kernel import inline, kernel
from cuvee.compute.simd import add_scaled, dot
from cuvee.compute.threads import parallel_map, spans
from cuvee.compute.topk import clear_heap, push_heap, sort_heap
from cuvee.models.content.vectors import ContentVectors, get_csr_arrays
from cuvee.retrieval.factor_scores import FactorScores, ItemFactorIndex
from cuvee.retrieval.filters import ItemFilter
from cuvee.retrieval.ivf import train_partition
from cuvee.retrieval.sparse_scores import CSRArrays, SparseScores

_POSTINGS_PER_NEIGHBOUR = 80
"""The search for one item reads so many entries of the inverted index for each neighbour."""
_CANDIDATES_PER_NEIGHBOUR = 2
_BATCH_ITEM_COUNT = 256
_CG_ITERATIONS = 5


class ContentNeighbours(NamedTuple):
    """A row for each target item, most similar first. Padding has the item -1 and the value 0."""

    items: Ints
    similarities: Floats
    weights: Floats


def regress_on_neighbours(
    vectors: ContentVectors, user_counts: Longs, targets: Ints, count: int, penalty: float
) -> ContentNeighbours:
    """Return up to `count` neighbours of each of `targets`. No item is its own neighbour.

    Args:
        vectors: The content of all items.
        user_counts: Each item's number of users. Only items with some are neighbours, and the
            search reads the most popular items of a token that has too many.
        targets: The items to find neighbours for.
        count: The number of neighbours.
        penalty: The ridge penalty, relative to an item's similarity of 1 to itself.
    """
    warm = np.argsort(-user_counts, kind="stable")[: np.count_nonzero(user_counts)].astype("i4")
    tokens, postings = (
        get_csr_arrays(vectors.tokens),
        get_csr_arrays(vectors.tokens[warm].T.tocsr()),
    )
    embedding_index = _build_embedding_index(vectors.embeddings[warm])
    shape, budget = (len(targets), count), _POSTINGS_PER_NEIGHBOUR * count
    result = ContentNeighbours(
        np.full(shape, -1, "i4"), np.zeros(shape, "f4"), np.zeros(shape, "f4")
    )

    def regress_range(item_range: tuple[int, int]) -> None:
        # A zero for each token, which each kernel call restores.
        scratch = np.zeros(vectors.tokens.shape[1], np.float32)
        for first in range(*item_range, _BATCH_ITEM_COUNT):
            rows = slice(first, min(first + _BATCH_ITEM_COUNT, item_range[1]))
            batch, no_filter = targets[rows], ItemFilter(rows.stop - rows.start)
            partial = SparseScores(
                *_search_postings(batch, tokens, postings, len(warm), budget), len(warm)
            )
            found = partial.search_items(_CANDIDATES_PER_NEIGHBOUR * count, no_filter).items
            if embedding_index is not None:
                dense = FactorScores(vectors.embeddings[batch], embedding_index)
                found = np.hstack([found, dense.search_items(count + 1, no_filter).items])
            candidates = np.sort(np.where(found >= 0, warm[found], -1), axis=1)
            content = tokens, vectors.embeddings, scratch
            neighbours = result.items[rows], result.similarities[rows]
            _select_neighbours(batch, candidates, *content, *neighbours)
            _solve_ridge(*content, penalty, *neighbours, result.weights[rows])

    if len(warm):
        parallel_map(regress_range, spans(len(targets), 4 * _BATCH_ITEM_COUNT))
    return result


def _build_embedding_index(embeddings: Floats) -> ItemFactorIndex | None:
    if not embeddings.size:
        return None
    return ItemFactorIndex(embeddings, train_partition(embeddings, embeddings))


@kernel
def _search_postings(
    targets: Ints, tokens: CSRArrays, postings: CSRArrays, warm_count: int, budget: int
) -> CSRArrays:
    """Return the targets' dot products with warm items, from at most `budget` postings each."""
    (offsets, indices, values), (posting_offsets, posting_items, posting_values) = tokens, postings
    out_offsets, size = np.zeros(len(targets) + 1, np.int64), 0
    items = np.empty(len(targets) * min(budget, warm_count) + 1, np.int32)
    scores, totals = np.empty(len(items), np.float32), np.zeros(warm_count, np.float32)
    for row, target in enumerate(targets):
        first, token_count = offsets[target], offsets[target + 1] - offsets[target]
        lengths = np.empty(token_count, np.int64)
        for index in range(token_count):
            token = indices[first + index]
            lengths[index] = posting_offsets[token + 1] - posting_offsets[token]
        remaining = budget
        # Rare tokens come first, and leave the rest of their share of the budget to the others.
        for position, index in enumerate(np.argsort(lengths)):
            length = min(lengths[index], remaining // (token_count - position))
            start, value = posting_offsets[indices[first + index]], values[first + index]
            for entry in range(np.uint64(start), np.uint64(start + length)):
                item = np.uint32(posting_items[entry])
                items[np.uint64(size)] = item
                size += totals[item] == 0
                totals[item] += value * posting_values[entry]
            remaining -= length
        for index in range(out_offsets[row], size):
            scores[index], totals[items[index]] = totals[items[index]], 0
        out_offsets[row + 1] = size
    return out_offsets, items[:size], scores[:size]


@inline
def _add_row(tokens: CSRArrays, item: int, scale: np.float32, scratch: Floats) -> None:
    offsets, indices, values = tokens
    for entry in range(np.uint64(offsets[item]), np.uint64(offsets[item + 1])):
        scratch[np.uint32(indices[entry])] += scale * values[entry]


@inline
def _clear_row(tokens: CSRArrays, item: int, scratch: Floats) -> None:
    offsets, indices, _ = tokens
    for entry in range(np.uint64(offsets[item]), np.uint64(offsets[item + 1])):
        scratch[np.uint32(indices[entry])] = 0


@inline
def _dot_row(tokens: CSRArrays, item: int, scratch: Floats) -> np.float32:
    (offsets, indices, values), total = tokens, np.float32(0)
    for entry in range(np.uint64(offsets[item]), np.uint64(offsets[item + 1])):
        total += scratch[np.uint32(indices[entry])] * values[entry]
    return total


@kernel
def _select_neighbours(
    targets: Ints,
    candidates: Ints,
    tokens: CSRArrays,
    embeddings: Floats,
    scratch: Floats,
    neighbours: Ints,
    similarities: Floats,
) -> None:
    """Keep each target's best candidates by their exact cosine. A row of those is sorted."""
    for row, target in enumerate(targets):
        clear_heap(similarities[row], neighbours[row])
        _add_row(tokens, target, np.float32(1), scratch)
        previous = np.int32(-1)
        for item in candidates[row]:
            if item not in (previous, target):
                cosine = _dot_row(tokens, item, scratch) + dot(embeddings, target, embeddings, item)
                if cosine > 0:
                    push_heap(similarities[row], neighbours[row], float(cosine), item)
            previous = item
        _clear_row(tokens, target, scratch)
        sort_heap(similarities[row], neighbours[row])
        for column in range(neighbours.shape[1]):
            similarities[row, column] = max(similarities[row, column], 0)


@kernel
def _solve_ridge(
    tokens: CSRArrays,
    embeddings: Floats,
    scratch: Floats,
    penalty: float,
    neighbours: Ints,
    similarities: Floats,
    weights: Floats,
) -> None:
    """Solve each row's system by conjugate gradients, without forming its kernel matrix."""
    residual, direction, product = np.empty((3, neighbours.shape[1]), np.float32)
    dense_sum = np.zeros((1, embeddings.shape[1]), np.float32)
    for row in range(len(neighbours)):
        items, size, squared_norm = neighbours[row], 0, 0.0
        while size < len(items) and items[size] >= 0:
            residual[size] = direction[size] = similarities[row, size]
            squared_norm += residual[size] ** 2
            size += 1
        for _ in range(_CG_ITERATIONS):
            if squared_norm < 1e-10:
                break
            for index in range(size):
                _add_row(tokens, items[index], direction[index], scratch)
                add_scaled(dense_sum, 0, direction[index], embeddings, items[index])
            curvature = 0.0
            for index in range(size):
                product[index] = penalty * direction[index] + _dot_row(
                    tokens, items[index], scratch
                )
                product[index] += dot(dense_sum, 0, embeddings, items[index])
                curvature += direction[index] * product[index]
            for index in range(size):
                _clear_row(tokens, items[index], scratch)
            dense_sum.fill(0)
            step, previous_norm, squared_norm = squared_norm / curvature, squared_norm, 0.0
            for index in range(size):
                weights[row, index] += step * direction[index]
                residual[index] -= step * product[index]
                squared_norm += residual[index] ** 2
            for index in range(size):
                direction[index] = residual[index] + squared_norm / previous_norm * direction[index]
