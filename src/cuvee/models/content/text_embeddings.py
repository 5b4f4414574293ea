"""The embedding column that a text encoder computes from the items' titles and free text."""

from dataclasses import replace

import numpy as np
import polars as pl

from cuvee import progress
from cuvee.arrays import Floats, Ints
from cuvee.data.attributes import SideFeatures
from cuvee.data.content_tokens import MAX_TEXT_LENGTH, select_texts
from cuvee.errors import CuveeError
from cuvee.models.content.text_encoder import TextEncoder

TEXT_EMBEDDING_COLUMN = "<text embedding>"

_CHECKED_ITEM_COUNT = 4
_MIN_CHECKED_COSINE = 0.999


def add_text_embeddings(attributes: SideFeatures | None, source: str) -> SideFeatures:
    """Return `attributes` with the embeddings of their text by the model `source`.

    Raises:
        CuveeError: No item has any text, or the model cannot be loaded.
    """
    if attributes is None or not join_texts(attributes).count():
        raise CuveeError(
            f"text_encoder={source!r} needs the items' titles or other text: give --items"
        )
    return _encode_missing_rows(attributes, TextEncoder(source))


def update_text_embeddings(
    old: SideFeatures | None, new: SideFeatures | None, old_item: Ints, encode_text: bool
) -> SideFeatures | None:
    """Return `new` with embeddings that match its text, or `new` itself if they already do.

    The encoder is loaded only if some text is new, has changed, or was left without an embedding.

    Args:
        old: The attributes before an update.
        new: The attributes after it, which still have the embeddings of `old`.
        old_item: Each item's index in `old`; -1 for a new item.
        encode_text: False leaves such items without an embedding, and needs no PyTorch.

    Raises:
        CuveeError: The encoder is needed, and cannot be loaded.
    """
    if old is None or new is None or new.text_encoder is None:
        return new
    source, texts = new.text_encoder, join_texts(new)
    old_texts = join_texts(old).gather(pl.Series(old_item).replace(-1, None))
    embeddings = new.embedding_columns[TEXT_EMBEDDING_COLUMN]
    if (is_changed := texts.ne_missing(old_texts).to_numpy()).any():
        embeddings = np.where(is_changed[:, None], np.float32(np.nan), embeddings)
        new = _replace_embeddings(new, embeddings, source)
    if encode_text and texts.filter(np.isnan(embeddings[:, 0])).count():
        return _encode_missing_rows(new, TextEncoder(source))
    return new


def join_texts(attributes: SideFeatures) -> pl.Series:
    """Return each item's title and free text as one string, or null if it has neither."""
    columns = [
        pl.lit(text).str.strip_chars().replace("", None) for text in select_texts(attributes)
    ]
    if not columns:
        return pl.repeat(None, attributes.features.row_count, dtype=pl.String, eager=True)
    joined = pl.concat_str(columns, separator=". ", ignore_nulls=True)
    return pl.select(joined.str.head(MAX_TEXT_LENGTH).replace("", None)).to_series()


def _encode_missing_rows(attributes: SideFeatures, encoder: TextEncoder) -> SideFeatures:
    texts, known = join_texts(attributes), attributes.embedding_columns.get(TEXT_EMBEDDING_COLUMN)
    if known is not None and not _is_same_model(encoder, texts, known):
        progress.log_message(
            f"The stored embeddings are not those of {encoder.source}, so all text is encoded."
        )
        known = None
    is_missing = texts.is_not_null().to_numpy() & (known is None or np.isnan(known[:, 0]))
    if not is_missing.any():
        return replace(attributes, text_encoder=encoder.source)
    encoded = encoder.encode_texts(texts.filter(is_missing))
    shape = len(texts), encoded.shape[1]
    embeddings = np.full(shape, np.nan, np.float32) if known is None else known.copy()
    embeddings[is_missing] = encoded
    return _replace_embeddings(attributes, embeddings, encoder.source)


def _is_same_model(encoder: TextEncoder, texts: pl.Series, embeddings: Floats) -> bool:
    """Return whether `encoder` reproduces some `embeddings`. A name or a directory can change."""
    rows = np.flatnonzero(texts.is_not_null().to_numpy() & ~np.isnan(embeddings[:, 0]))
    if not len(rows := rows[:_CHECKED_ITEM_COUNT]):
        return False
    actual, expected = encoder.encode_texts(texts.gather(rows)), embeddings[rows]
    return (
        actual.shape == expected.shape and np.vecdot(actual, expected).min() > _MIN_CHECKED_COSINE
    )


def _replace_embeddings(attributes: SideFeatures, embeddings: Floats, source: str) -> SideFeatures:
    columns = attributes.embedding_columns | {TEXT_EMBEDDING_COLUMN: embeddings}
    return replace(attributes, embedding_columns=columns, text_encoder=source)
