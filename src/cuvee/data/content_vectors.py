"""Sparse TF-IDF vectors of items, whose dot product is the similarity of their content."""

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array

from cuvee.data.attributes import SideFeatures
from cuvee.data.content_tokens import encode_words, hash_embeddings, select_texts

_TITLE_NORM = 4.5
"""A title, text or embedding weighs as much as a category that holds about 1% of the items."""
_UNSHARED_TOKEN_WEIGHT = 0.5
"""A token that no other item has matches nothing, yet it lengthens its vector."""


def build_content_vectors(features: SideFeatures | None) -> csr_array | None:
    """Return unit-length rows of features, words and hashed embeddings, or None without any.

    The result has the shape (item_count, token_count), float32 values and sorted indices.
    """
    if features is None:
        return None
    blocks = [_apply_idf(features.features.to_scipy(features.weight))]
    texts = select_texts(features)
    encoded = *map(encode_words, texts), *map(hash_embeddings, features.embedding_columns.values())
    blocks += [_TITLE_NORM * normalize_rows(_apply_idf(tokens)) for tokens in encoded]
    matrix = scipy.sparse.hstack(blocks, "csr")
    return normalize_rows(matrix) if matrix.nnz else None


def normalize_rows(matrix: csr_array) -> csr_array:
    """Return a float32 copy with sorted indices, whose non-empty rows have unit length."""
    normalized = matrix.astype(np.float32)
    norms = np.sqrt(normalized.power(2).sum(axis=1))
    normalized.data /= norms.repeat(np.diff(normalized.indptr))
    normalized.sort_indices()
    return normalized


def _apply_idf(matrix: csr_array) -> csr_array:
    document_counts = np.bincount(matrix.indices, minlength=matrix.shape[1])
    idf = np.log((matrix.shape[0] + 1) / np.maximum(document_counts, 1))
    idf[document_counts == 1] *= _UNSHARED_TOKEN_WEIGHT
    return csr_array(
        (matrix.data * idf[matrix.indices], matrix.indices, matrix.indptr), matrix.shape
    )
