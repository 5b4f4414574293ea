"""The recommendations of a few users, without anything that identifies them."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from cuvee.arrays import Ints
from cuvee.data.metadata import DatasetMetadata
from cuvee.data.ratings import Ratings
from cuvee.recommender.model import Recommender
from cuvee.recommender.results import build_item_table

_ACTIVITY_QUANTILES = {"A light user": 0.2, "A typical user": 0.5, "A heavy user": 0.9}
_RECOMMENDATION_COUNT, _FAVOURITE_COUNT = 8, 3
_MIN_USERS_PER_FAVOURITE = 10
"""A rarer item could identify its user."""


@dataclass(frozen=True)
class Sample:
    """One anonymous user's items, by title or else by id."""

    caption: str
    favourites: list[str]
    recommendations: list[str]


def build_samples(model: Recommender) -> list[Sample]:
    """Return users with few, some and many rows, among those who have unseen items."""
    data = model.ratings
    if isinstance(data, DatasetMetadata):
        return []
    counts = data.rows.counts
    users = np.flatnonzero((counts > 0) & (counts < len(data.items)))
    users = users[np.argsort(counts[users], kind="stable")]
    caption_by_user = {
        users[int(quantile * len(users))]: caption
        for caption, quantile in _ACTIVITY_QUANTILES.items()
        if len(users)
    }
    samples = []
    for user, caption in caption_by_user.items():
        user_id = data.users.decode(np.array([user], np.int32))
        recommendations = model.recommend(user_id, k=_RECOMMENDATION_COUNT)
        items = _select_favourites(data, user)
        favourites = build_item_table(data, items, np.zeros(len(items), np.float32))
        samples.append(Sample(caption, _list_names(favourites), _list_names(recommendations)))
    return samples


def _select_favourites(data: Ratings, user: int) -> Ints:
    rows = slice(*data.rows.offsets[user : user + 2])
    items, values = data.item[rows], data.value[rows]
    user_counts = data.rows.column_counts[items]
    is_liked = values > 0 if data.kind == "events" else values >= data.mean
    is_shown = is_liked & (user_counts >= _MIN_USERS_PER_FAVOURITE)
    order = np.lexsort((-user_counts[is_shown], -values[is_shown]))
    return items[is_shown][order[:_FAVOURITE_COUNT]]


def _list_names(table: pl.DataFrame) -> list[str]:
    return [str(row.get("title") or row["item"]) for row in table.iter_rows(named=True)]
