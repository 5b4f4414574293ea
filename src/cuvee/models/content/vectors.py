"""Content vectors of items, in which a token weighs as much as it predicts about their users."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array

from cuvee.arrays import Doubles, Floats
from cuvee.compute.kernel import kernel
from cuvee.compute.simd import pad_matrix
from cuvee.compute.threads import over, spans, split_rows_by_nnz
from cuvee.data.attributes import SideFeatures
from cuvee.data.content_tokens import TokenKind, normalize_embeddings, tokenize_attributes
from cuvee.models.content.text_embeddings import TEXT_EMBEDDING_COLUMN
from cuvee.retrieval.sparse_scores import CSRArrays

_KIND_WEIGHTS: dict[TokenKind, float] = {
    "word": 1.0,
    "word bigram": 0.6,
    "character n-gram": 0.75,
    "category": 1.0,
    "number": 0.7,
}
_MAX_ITEMS_PER_TOKEN = 300
"""So many of a token's items are enough to estimate its coherence."""
_PRIOR_PAIR_COUNT = 20
_MIN_COHERENCE = 1e-4
_COHERENCE_EXPONENT = 0.22
_IDF_EXPONENT = 0.1
_BLOCK_SIZE_EXPONENT = -0.25
"""A column with many tokens for each item weighs more than one with few, but not in proportion."""
_TEXT_EMBEDDING_NORM = 1.4
_AUDIENCE_EMBEDDING_WEIGHT = 0.7
_SMOOTHED_COLUMN_COUNT = 32


@dataclass(frozen=True)
class ContentVectors:
    """An item's vector is its row of `tokens` and of `embeddings`, and has length 1 or 0."""

    tokens: csr_array
    embeddings: Floats
    """Padded. It has no columns if the attributes have no embeddings."""


def build_item_vectors(features: SideFeatures, interactions: csr_array) -> ContentVectors:
    """Return the items' vectors, with token weights from `interactions`, a binary user × item."""
    item_count, audiences = interactions.shape[1], _normalize_audiences(interactions)
    blocks = [csr_array((item_count, 0), dtype=np.float32)]
    for kind, matrix in tokenize_attributes(features):
        matrix = matrix[:, matrix.sum(axis=0) > 1]  # A token of one item matches nothing.
        if matrix.nnz:
            mean_size = matrix.nnz / np.count_nonzero(np.diff(matrix.indptr))
            scale = _KIND_WEIGHTS[kind] * mean_size**_BLOCK_SIZE_EXPONENT
            matrix.data *= (scale * _weight_tokens(matrix, audiences))[matrix.indices]
            blocks.append(matrix)
    tokens = scipy.sparse.hstack(blocks, "csr")
    token_norms = np.sqrt(tokens.power(2).sum(axis=1))
    columns = [
        _smooth_embeddings(normalize_embeddings(matrix), audiences)
        * (_TEXT_EMBEDDING_NORM if name == TEXT_EMBEDDING_COLUMN else 1)
        for name, matrix in features.embedding_columns.items()
    ]
    embeddings = np.hstack([np.empty((item_count, 0), np.float32), *columns])
    # The tokens together weigh as much as one of the user's own embedding columns.
    norms = np.sqrt((token_norms > 0) + np.vecdot(embeddings, embeddings))
    tokens.data /= (token_norms * norms).repeat(np.diff(tokens.indptr))
    return ContentVectors(tokens, pad_matrix(embeddings / np.maximum(norms, 1)[:, None]))


def get_csr_arrays(matrix: csr_array) -> CSRArrays:
    """Return a SciPy matrix in the types that kernels take."""
    indices, values = matrix.indices.astype("i4", copy=False), matrix.data.astype("f4", copy=False)
    return matrix.indptr.astype(np.int64), indices, values


def _normalize_audiences(interactions: csr_array) -> csr_array:
    """Return a unit-length row of users for each item, in which active users weigh less."""
    audiences = interactions.T.tocsr().astype(np.float32)
    audiences.data /= np.sqrt(np.diff(interactions.indptr))[audiences.indices]
    audiences.data /= np.sqrt(audiences.power(2).sum(axis=1)).repeat(np.diff(audiences.indptr))
    return audiences


def _smooth_embeddings(embeddings: Floats, audiences: csr_array) -> Floats:
    """Move each row of length 1 toward those of the other items that its audience chose.

    A short text says little about its item, so this makes warm items better neighbours.
    """
    context, has_users = np.empty_like(embeddings), np.diff(audiences.indptr)[:, None] > 0
    for start, stop in spans(embeddings.shape[1], _SMOOTHED_COLUMN_COUNT):
        block = embeddings[:, start:stop]
        context[:, start:stop] = audiences @ (audiences.T @ block) - has_users * block
    # The floor keeps the rounding error of an item without co-occurrences small.
    context /= np.maximum(np.linalg.norm(context, axis=1, keepdims=True), 0.01)
    context *= np.float32(_AUDIENCE_EMBEDDING_WEIGHT) * embeddings.any(axis=1, keepdims=True)
    context += embeddings
    context /= np.maximum(np.linalg.norm(context, axis=1, keepdims=True), 0.01)
    return context


def _weight_tokens(matrix: csr_array, audiences: csr_array) -> Doubles:
    """Return a weight for each token, from its coherence and its inverse document frequency.

    The coherence is the mean cosine between the audiences of two items with the token, minus that
    of any two items. It is shrunk toward the mean of the tokens that are about as frequent.
    """
    is_warm, document_counts = np.diff(audiences.indptr) > 0, matrix.sum(axis=0)
    warm_count, postings = np.count_nonzero(is_warm), matrix[is_warm].T.tocsr()
    arrays = get_csr_arrays(postings), get_csr_arrays(audiences[is_warm]), audiences.shape[1]
    ranges = split_rows_by_nnz(arrays[0][0], max(1 << 16, audiences.shape[1]))
    cosine_sums = np.concatenate(over(ranges, _sum_audience_cosines, *arrays))
    item_counts = np.minimum(np.diff(postings.indptr), _MAX_ITEMS_PER_TOKEN)
    pair_counts = item_counts * (item_counts - 1.0)
    total = np.square(audiences.sum(axis=0), dtype=np.float64).sum()
    excess = cosine_sums - pair_counts * (total - warm_count) / max(warm_count**2 - warm_count, 1)
    bucket = np.log2(np.maximum(item_counts, 2)).astype(np.int32)
    prior = np.bincount(bucket, excess) / np.maximum(np.bincount(bucket, pair_counts), 1)
    coherence = (excess + _PRIOR_PAIR_COUNT * prior[bucket]) / (pair_counts + _PRIOR_PAIR_COUNT)
    idf = np.log((matrix.shape[0] + 1) / document_counts)
    return np.maximum(coherence, _MIN_COHERENCE) ** _COHERENCE_EXPONENT * idf**_IDF_EXPONENT


@kernel
def _sum_audience_cosines(
    start: int, stop: int, postings: CSRArrays, audiences: CSRArrays, user_count: int
) -> Doubles:
    """Return, for each token, the sum over ordered pairs of distinct items in a sample of its."""
    (offsets, items, _), (audience_offsets, users, values) = postings, audiences
    sums = np.zeros(stop - start)
    totals, last_token = np.zeros(user_count, np.float32), np.full(user_count, -1, np.int32)
    for token in range(start, stop):
        size = offsets[token + 1] - offsets[token]
        sample_size, total = min(size, _MAX_ITEMS_PER_TOKEN), 0.0
        for index in range(sample_size):
            item = items[offsets[token] + index * size // sample_size]
            for entry in range(audience_offsets[item], audience_offsets[item + 1]):
                user = np.uint32(users[entry])
                earlier = totals[user] if last_token[user] == token else np.float32(0)
                total += earlier * values[entry]
                totals[user], last_token[user] = earlier + values[entry], token
        sums[token - start] = 2 * total
    return sums
