"""Leave-one-out attribution: how far an item's score falls without each item of a history."""

from dataclasses import replace

import numpy as np

from cuvee.arrays import Floats, Ints
from cuvee.data.ids import IdMap
from cuvee.data.metadata import require_histories
from cuvee.data.ratings import Pairs, Ratings
from cuvee.ranking.ranker import Ranker, RatingRanker


def get_max_attributed_items(event_count: int) -> int:
    """Each attributed item costs one pass of the whole history through the base models."""
    return int(np.clip(1_000_000 // max(event_count, 1), 20, 200))


def compute_attributions(
    strategy: Ranker | RatingRanker, user: int, item: int, history_items: Ints, repeats: bool
) -> Floats:
    """Return, for each of `history_items`, the score of `item` less its score without that one."""
    source = strategy.scorer if isinstance(strategy, Ranker) else strategy
    variants = _make_leave_one_out_histories(require_histories(source.data), user, history_items)
    count = len(history_items) + 1
    time = None if variants.time is None else np.full(count, source.now, np.int32)
    pairs = Pairs(np.arange(count, dtype=np.int32), np.full(count, item, np.int32), time)
    if isinstance(strategy, RatingRanker):
        base_models = strategy.predictor.base_models
        predictions = base_models.for_users(variants).predict(pairs)
        scores = np.mean(predictions[: base_models.graph.rating_model_count], axis=0)
    else:
        scores = _score_variants(strategy, user, variants, pairs, repeats)
    return scores[-1] - scores[:-1]


def _score_variants(
    ranker: Ranker, user: int, variants: Ratings, pairs: Pairs, repeats: bool
) -> Floats:
    scorer, reranker = ranker.scorer, ranker.get_reranker(repeats)
    folded_in = scorer.for_users(variants)
    predictions = folded_in.members.predict(pairs)
    if isinstance(reranker, int):
        return predictions[reranker]
    views = folded_in.score_views(pairs.user)
    predictions += [view.score_candidates(pairs.item[:, None])[:, 0] for view in views]
    users = np.array([user], np.int32)
    scores, levels = np.stack(predictions), scorer.score_all_models(users).levels
    # Tuned weights are positive. A reranker's, of many correlated features, have arbitrary signs.
    if reranker is None or ranker.fusion_weights is not None:
        return ranker.get_fusion_weights(repeats) @ (scores / levels)[scorer.rating_model_count :]
    # Only the linear part, because trees would answer a small change with a jump.
    features = scorer.compute_features(scores[:, None], levels, users, pairs.item[None], False)[0]
    return reranker.score_linear(features)


def _make_leave_one_out_histories(data: Ratings, user: int, items: Ints) -> Ratings:
    """Return copies of one user: copy n lacks `items[n]`, and the last lacks nothing."""
    users = np.full(len(items) + 1, user, np.int32)
    copies = replace(data.select_users(users), users=IdMap.from_count(len(users)))
    return copies.take(copies.item != np.append(items, -1)[copies.user])
