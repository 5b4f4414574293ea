"""Top-K recommendations for many users, in batches of bounded memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from cuvee.arrays import Ints, Mask, rows_of
from cuvee.compute.selection import TopK, allocate_top_k, get_user_batch_size
from cuvee.compute.threads import parallel_map, spans
from cuvee.data.csr import CSRPattern
from cuvee.data.metadata import Dataset
from cuvee.metrics.ranking import RelevantItemRanks
from cuvee.ranking.candidates import ScoredCandidates
from cuvee.ranking.ranker import PopularityRanker, RankingOptions, RankingStrategy


@dataclass(frozen=True)
class BatchRecommender:
    """Ranks for the users of `data`: personally for those with a history, else by popularity."""

    data: Dataset
    personal: RankingStrategy
    popular: PopularityRanker

    def is_cold_start(self, users: Ints) -> Mask:
        """Return which of `users` get popular items. The index -1 is an unknown user."""
        return ~rows_of(self.personal.usable_history_mask, users)

    def map_batches[Result](
        self, users: Ints, options: RankingOptions, use: Callable[[ScoredCandidates, Ints], Result]
    ) -> list[Result]:
        """Call `use(scored, rows)` in parallel, for batches `users[rows]` that cover `users`."""
        is_cold, batch_size = self.is_cold_start(users), get_user_batch_size(len(self.data.items))

        def rank_batch(task: tuple[RankingStrategy, Ints]) -> Result:
            strategy, rows = task
            scored = strategy.rank_candidates(users[rows], options.select_rows(rows))
            return use(replace(scored, fallback=self.popular.scores), rows)

        tasks = [
            (strategy, rows[start:stop].astype(np.int32))
            for strategy, mask in ((self.personal, ~is_cold), (self.popular, is_cold))
            for rows in [np.flatnonzero(mask)]
            for start, stop in spans(len(rows), batch_size)
        ]
        return parallel_map(rank_batch, tasks)


def recommend_top_k(recommender: BatchRecommender, users: Ints, options: RankingOptions) -> TopK:
    """Return the top `options.k` items of each of `users`."""
    best = allocate_top_k(len(users), min(options.k, len(recommender.data.items)))

    def store_batch(scored: ScoredCandidates, rows: Ints) -> None:
        best.items[rows], best.scores[rows] = scored.select_top_k(options.k)

    recommender.map_batches(users, options, store_batch)
    return best


def rank_relevant_items(
    recommender: BatchRecommender, users: Ints, relevant: CSRPattern, options: RankingOptions
) -> tuple[RelevantItemRanks, Ints]:
    """Return the ranks of row n of `relevant` for `users[n]`, and the n of each result row."""

    def rank_batch(scored: ScoredCandidates, rows: Ints) -> tuple[RelevantItemRanks, Ints]:
        return scored.rank_relevant_items(relevant.select_rows(rows)[0], options.k), rows

    ranks, rows = zip(*recommender.map_batches(users, options, rank_batch), strict=True)
    return RelevantItemRanks.concatenate(ranks), np.concatenate(rows)
