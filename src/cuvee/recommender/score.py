"""The ranking scores of given pairs of a user and an item."""

from collections.abc import Callable

import numpy as np

from cuvee.arrays import Floats, Ints, compute_offsets
from cuvee.data.csr import CSRPattern
from cuvee.data.ratings import Pairs, Ratings
from cuvee.ranking.batch import BatchRecommender
from cuvee.ranking.candidates import ScoredCandidates
from cuvee.ranking.ranker import RankingOptions
from cuvee.recommender.queries import PairQueries


def score_pairs(
    build_recommender: Callable[[Ratings | None], BatchRecommender],
    queries: PairQueries,
    repeats: bool,
) -> Floats:
    """Implement `Recommender.score`."""
    options = RankingOptions(repeats=repeats)
    return queries.map_groups(
        lambda histories, pairs: _score_group(build_recommender(histories), pairs, options)
    )


def _score_group(recommender: BatchRecommender, pairs: Pairs, options: RankingOptions) -> Floats:
    known_mask, item_count = pairs.item >= 0, len(recommender.data.items)
    keys = pairs.user[known_mask].astype(np.int64) * item_count + pairs.item[known_mask]
    keys, entry_indices = np.unique(keys, return_inverse=True)
    users, counts = np.unique(keys // item_count, return_counts=True)
    requested = CSRPattern(
        compute_offsets(counts), (keys % item_count).astype(np.int32), item_count
    )
    entry_scores = np.empty(len(keys), np.float32)

    def fill_batch(scored: ScoredCandidates, rows: Ints) -> None:
        pattern, entries = requested.select_rows(rows)
        entry_scores[entries] = _score_entries(scored, pattern)

    recommender.map_batches(users.astype(np.int32), options, fill_batch)
    scores = np.full(len(pairs), np.nan, np.float32)
    scores[known_mask] = entry_scores[entry_indices]
    return scores


def _score_entries(scored: ScoredCandidates, pattern: CSRPattern) -> Floats:
    """Return the score that `scored.select_top_k` gives each entry of `pattern`, for any k."""
    rows = pattern.row_index
    columns = np.arange(len(pattern)) - pattern.offsets[rows]
    items = np.zeros((pattern.row_count, pattern.counts.max()), np.int32)
    items[rows, columns] = pattern.indices
    scores = scored.first_stage.score_candidates(items)[rows, columns]
    if scored.reranked is None:
        return scores
    # After the reranked candidates, first-stage scores continue with a shift. One more item than
    # there are candidates reveals it.
    top_items, top_scores = scored.select_top_k(scored.reranked.items.shape[1] + 1)
    last = np.maximum((top_items >= 0).sum(axis=1, keepdims=True) - 1, 0)
    last_items = np.take_along_axis(top_items, last, 1)
    last_scores = scored.first_stage.score_candidates(np.maximum(last_items, 0))
    shifts = np.where(last_items >= 0, np.take_along_axis(top_scores, last, 1) - last_scores, 0)
    scores += shifts[rows, 0]
    top_rows = np.repeat(np.arange(len(top_items), dtype=np.int32), top_items.shape[1])
    entries = pattern.find_entries(top_rows, top_items.reshape(-1))
    scores[entries[entries >= 0]] = top_scores.reshape(-1)[entries >= 0]
    return scores
