"""Attribute columns as binary item × token matrices: words, n-grams, categories and bins."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from cuvee.arrays import Floats
from cuvee.data.attributes import SideFeatures

type TokenKind = Literal["word", "word bigram", "character n-gram", "category", "number"]

# Scripts without spaces give one token for each character, so their bigrams stand for words.
_WORD = r"[\p{Han}\p{Hiragana}\p{Katakana}]|[\w--\p{Han}\p{Hiragana}\p{Katakana}]+"
_BRACKETED_YEAR = r"\(\d{4}\)"
MAX_TEXT_LENGTH = 2000
_MAX_NGRAM_TEXT_LENGTH = 150
"""Text of a higher mean length has enough whole words to match without character n-grams."""
_NGRAM_LENGTH = 4
_BIN_COUNTS = 4, 12, 36
"""Quantile bins of several widths, so that closer numbers share more tokens."""
_HASH_TABLE_COUNT, _HASH_BUCKET_SIZE, _MIN_HASH_BIT_COUNT = 96, 128, 4


class TokenBlock(NamedTuple):
    """The tokens of one kind from one column."""

    kind: TokenKind
    matrix: csr_array
    """Float32 ones, of shape (item_count, token_count)."""


def tokenize_attributes(features: SideFeatures) -> Iterator[TokenBlock]:
    """Yield the tokens of the titles, the years and every column except embeddings."""
    frame, titles = features.to_frame().drop(features.embedding_columns), features.titles
    if titles is not None:
        yield from _tokenize_text(titles)
    if features.year is not None:
        yield TokenBlock("number", _encode_bins(pl.Series(features.year, nan_to_null=True)))
    if not frame.width:  # Files of format 1 have the features, and not their columns.
        yield TokenBlock("category", features.features.to_scipy(np.ones_like(features.weight)))
    for column in frame:
        if column.dtype == pl.Float64:
            yield TokenBlock("number", _encode_bins(column))
        elif features.is_title_column(column):
            continue
        elif column.dtype == pl.String and is_free_text(column):
            yield from _tokenize_text(column)
        else:
            lists = column if column.dtype == pl.List else column.reshape((-1, 1)).arr.to_list()
            categories = lists.list.eval(_normalize_text(pl.element()).str.strip_chars())
            yield TokenBlock("category", _encode_lists(categories)[0])


def encode_words(text: pl.Series) -> csr_array:
    """Return a binary matrix with a row for each value of `text` and a column for each word."""
    return _encode_lists(_split_words(text))[0]


def normalize_embeddings(matrix: Floats) -> Floats:
    """Return rows of length 1, or 0 if missing. Centring removes the direction that all share."""
    is_present = np.isfinite(matrix).all(axis=1, keepdims=True)
    centred = np.where(is_present, matrix, 0).astype(np.float64)
    centred -= is_present * centred.sum(axis=0) / max(int(is_present.sum()), 1)
    norms = np.linalg.norm(centred, axis=1, keepdims=True)
    return (centred / np.where(norms > 0, norms, 1)).astype(np.float32)


def hash_embeddings(matrix: Floats) -> csr_array:
    """Return binary tokens, of which two rows share more the smaller their angle is (SimHash)."""
    item_count, unit_rows = len(matrix), normalize_embeddings(matrix)
    bit_count = max(int(np.log2(max(item_count / _HASH_BUCKET_SIZE, 1))), _MIN_HASH_BIT_COUNT)
    rows, generator = np.flatnonzero(unit_rows.any(axis=1)), np.random.default_rng(0)
    buckets = np.empty((len(rows), _HASH_TABLE_COUNT), np.int64)
    for table in range(_HASH_TABLE_COUNT):
        normals = generator.standard_normal((matrix.shape[1], bit_count), np.float32)
        signs = (unit_rows @ normals)[rows] > 0
        buckets[:, table] = (table << bit_count) + signs @ (1 << np.arange(bit_count))
    coordinates = rows.repeat(_HASH_TABLE_COUNT), buckets.reshape(-1)
    shape = item_count, _HASH_TABLE_COUNT << bit_count
    return csr_array((np.ones(buckets.size, np.float32), coordinates), shape)


def is_free_text(column: pl.Series) -> bool:
    """Return whether most values of a String column are unique and have several words."""
    sample = column.drop_nulls()
    if 2 * sample.is_unique().sum() <= len(sample):
        return False
    sample = sample.head(1000)
    is_prose = (sample.str.count_matches(_WORD) > 1) & ~sample.str.contains("^https?://")
    return 2 * is_prose.sum() > len(sample)


def select_texts(features: SideFeatures) -> list[pl.Series]:
    """Return the titles, if any, and then each other column of free text."""
    columns = [
        column
        for column in features.text_columns.values()
        if is_free_text(column) and not features.is_title_column(column)
    ]
    return columns if features.titles is None else [features.titles, *columns]


def _tokenize_text(text: pl.Series) -> Iterator[TokenBlock]:
    word_lists = _split_words(text)
    words, vocabulary = _encode_lists(word_lists)
    yield TokenBlock("word", words)
    bigrams = word_lists.list.eval(pl.element() + " " + pl.element().shift(-1))
    yield TokenBlock("word bigram", _encode_lists(bigrams)[0])
    if text.str.len_chars().sum() <= _MAX_NGRAM_TEXT_LENGTH * text.count():
        # Each distinct word is cut once, however many items have it.
        ngrams = words @ _encode_character_ngrams(vocabulary)
        ngrams.data[:] = 1
        yield TokenBlock("character n-gram", ngrams)


def _split_words(text: pl.Series) -> pl.Series:
    normalized = _normalize_text(pl.lit(text).str.head(MAX_TEXT_LENGTH))
    words = normalized.str.replace_all(_BRACKETED_YEAR, "").str.extract_all(_WORD)
    return pl.select(words).to_series()


def _normalize_text(text: pl.Expr) -> pl.Expr:
    return text.str.normalize("NFKC").str.to_lowercase()


def _encode_character_ngrams(words: pl.Series) -> csr_array:
    """Return a row for each word, with the n-grams of the word between two spaces."""
    padded = pl.DataFrame({"word": " " + words + " "}).with_row_index("row")
    start_count = pl.col("word").str.len_chars().cast(pl.Int32) + 1 - _NGRAM_LENGTH
    starts = padded.with_columns(start=pl.int_ranges(start_count)).explode("start")
    pairs = starts.select("row", token=pl.col("word").str.slice("start", _NGRAM_LENGTH))
    return _encode_pairs(pairs, len(words))[0]


def _encode_bins(numbers: pl.Series) -> csr_array:
    quantile = (numbers.rank("average") - 0.5) / numbers.count()
    tokens = [(quantile * count).cast(pl.Int32) * 64 + count for count in _BIN_COUNTS]
    # The exact value is a token too, since a number may be the code of a category.
    tokens.append(-numbers.rank("dense").cast(pl.Int32))
    return _encode_lists(pl.select(pl.concat_list(tokens)).to_series())[0]


def _encode_lists(lists: pl.Series) -> tuple[csr_array, pl.Series]:
    pairs = lists.alias("token").to_frame().with_row_index("row").explode("token")
    return _encode_pairs(pairs, len(lists))


def _encode_pairs(pairs: pl.DataFrame, row_count: int) -> tuple[csr_array, pl.Series]:
    """Return the binary matrix of the columns "row" and "token", and each column's token."""
    pairs = pairs.drop_nulls()
    vocabulary = pairs["token"].unique(maintain_order=True)
    indexed = vocabulary.to_frame().with_row_index("column")
    coordinates = pairs.join(indexed, "token").select("row", "column").cast(pl.Int32).to_numpy().T
    values = np.ones(len(pairs), np.float32)
    matrix = csr_array((values, tuple(coordinates)), (row_count, len(vocabulary)))
    matrix.data[:] = 1
    return matrix, vocabulary
