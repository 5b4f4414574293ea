"""The implementation of `Recommender.explain`: why an item is recommended."""

import numpy as np
import polars as pl

from cuvee.compute.selection import select_top_k
from cuvee.data.metadata import Dataset, require_histories
from cuvee.ensemble.fitted_graph import FittedModelGraph
from cuvee.ranking.attribution import compute_attributions, get_max_attributed_items
from cuvee.ranking.batch import BatchRecommender
from cuvee.ranking.ranker import PopularityRanker
from cuvee.ranking.similarity import compute_model_similarity
from cuvee.recommender.results import build_item_table


def explain_item(
    base_models: FittedModelGraph,
    training: Dataset,
    recommender: BatchRecommender,
    user: int,
    item: int,
    k: int,
) -> pl.DataFrame:
    """Return up to `k` items of the history of `user` without which `item` would score lower.

    `user` indexes `recommender.data`. Of a long history, only the items most similar to `item` are
    considered.
    """
    data, ranker = require_histories(recommender.data), recommender.personal
    rows = slice(*data.rows.offsets[user : user + 2])
    history, values = data.item[rows], data.value[rows]
    is_repeat = bool((history == item).any())
    event_count = len(history) if data.events is None else int(data.events.counts[user])
    if len(history) > (max_count := get_max_attributed_items(event_count)):
        similarity = compute_model_similarity(base_models, training, item, of_users=False)
        kept = select_top_k(similarity[None, history], max_count).items[0]
        history, values = history[kept], values[kept]
    assert not isinstance(ranker, PopularityRanker)
    weights = compute_attributions(ranker, user, item, history, is_repeat)
    best = np.argsort(-weights, kind="stable")[: min(k, np.count_nonzero(weights > 0))]
    return build_item_table(data, history[best], weights[best]).with_columns(value=values[best])
