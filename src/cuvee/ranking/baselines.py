"""Rankings that are the same for every user."""

import numpy as np

from cuvee.arrays import Floats
from cuvee.data.csr import count_keys
from cuvee.data.metadata import Dataset, DatasetMetadata
from cuvee.data.ratings import DAY, Ratings
from cuvee.ensemble.fitted_graph import FittedModelGraph
from cuvee.models.implicit.base import compute_decayed_counts, get_reference_time
from cuvee.models.implicit.popularity import Popularity
from cuvee.models.sequential.trend import TrendForecast

POPULARITY, TRENDING = "popularity", "trending"
TRENDING_DAYS = 14


def compute_baseline_scores(data: Dataset) -> dict[str, Floats]:
    """Return the scores of all-time popularity and, with times, of the recent best-sellers."""
    if isinstance(data, DatasetMetadata):
        return {POPULARITY: data.rows.column_counts.astype(np.float32)}
    scores = {POPULARITY: _remove_negative_events(data).rows.column_counts.astype(np.float32)}
    return scores if data.time is None else scores | {TRENDING: compute_trending_scores(data)}


def compute_trending_scores(data: Ratings) -> Floats:
    """Return each item's number of users in the last `TRENDING_DAYS`. Popularity breaks ties."""
    data = _remove_negative_events(data)
    counts = data.rows.column_counts
    if data.time is None:
        return counts.astype(np.float32)
    is_recent = data.time >= np.int64(get_reference_time(data)) - TRENDING_DAYS * DAY
    recent_counts = count_keys(data.item[is_recent], len(counts))
    return (recent_counts + counts / (counts.max(initial=0) + 1)).astype(np.float32)


def compute_cold_start_scores(data: Dataset, base_models: FittedModelGraph) -> Floats:
    """Return the scores for users without a history: a base model's trend, or else counts."""
    if isinstance(data, DatasetMetadata):
        return data.rows.column_counts.astype(np.float32)
    for model, fitted in zip(base_models.graph.models, base_models.stages, strict=True):
        if isinstance(model, TrendForecast):
            return fitted.score_items(np.array([-1], np.int32), len(data.items), 0)[0]
    half_lives = (
        each.half_life for each in base_models.graph.models if isinstance(each, Popularity)
    )
    return compute_decayed_counts(_remove_negative_events(data), next(half_lives, None))


def _remove_negative_events(data: Ratings) -> Ratings:
    if data.kind == "events" and data.scale[0] < 0:
        return data.take(data.value > 0)
    return data
