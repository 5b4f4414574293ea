"""The standard metrics of top-K recommendations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cuvee.arrays import Doubles, Floats, Ints, Longs
from cuvee.compute.kernel import kernel
from cuvee.data.csr import CSRPattern
from cuvee.retrieval.filters import ItemFilter
from cuvee.retrieval.scores import DenseScores
from cuvee.stored import Stored


class RankingMetrics(Stored, tag="ranking_metrics"):
    """Means over the users who have a relevant item, for the top k."""

    ndcg: float
    precision: float
    recall: float
    hit_rate: float
    average_rank: float
    """The share of a user's eligible items that rank above a relevant one. Chance is 0.5."""
    coverage: float
    """The share of the catalogue that is in some user's top k."""


@dataclass(frozen=True)
class RelevantItemRanks:
    """The ranks of some users' relevant items among all their eligible items."""

    relevant_counts: Longs
    rank: Ints
    """Of each relevant item, user after user, from 0."""
    eligible_counts: Ints
    top_items: Ints
    """Shape (users, k)."""

    @classmethod
    def from_scores(cls, scores: Floats, relevant: CSRPattern, k: int) -> RelevantItemRanks:
        """Rank by a (users, items) matrix, in which -inf marks the items that are not eligible."""
        rank, eligible_counts = np.empty(len(relevant), np.int32), np.empty(len(scores), np.int32)
        _count_higher_scores(scores, relevant.offsets, relevant.indices, rank, eligible_counts)
        top_items = DenseScores(scores).search_items(k, ItemFilter(len(scores))).items
        return cls(relevant.counts, rank, eligible_counts, top_items)

    @classmethod
    def concatenate(cls, parts: Sequence[RelevantItemRanks]) -> RelevantItemRanks:
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    @property
    def user(self) -> Longs:
        """The user of each relevant item."""
        return np.repeat(np.arange(len(self.relevant_counts)), self.relevant_counts)

    def reorder_candidates(self, candidates: Ints, scores: Floats) -> RelevantItemRanks:
        """Return the ranks after each user's top items, `candidates`, are sorted by `scores`."""
        order = np.argsort(np.where(candidates >= 0, -scores, np.inf), axis=1, kind="stable")
        rank, is_candidate = self.rank.copy(), self.rank < candidates.shape[1]
        rank[is_candidate] = np.argsort(order, axis=1)[self.user[is_candidate], rank[is_candidate]]
        top_items = np.take_along_axis(candidates, order[:, : self.top_items.shape[1]], axis=1)
        return replace(self, rank=rank, top_items=top_items)

    def compute_ndcg(self, k: int, unknown_counts: Longs | int = 0) -> Doubles:
        """Return each user's NDCG@k. `unknown_counts` are relevant items outside the catalogue."""
        is_hit, counts = self.rank < k, self.relevant_counts + unknown_counts
        gains = np.bincount(self.user[is_hit], 1 / np.log2(self.rank[is_hit] + 2), len(counts))
        return gains / compute_ideal_dcg(counts, k)

    def compute_metrics(
        self, k: int, item_count: int, unknown_counts: Longs | int = 0
    ) -> RankingMetrics:
        """Return the means over users. `unknown_counts` is as in `compute_ndcg`."""
        counts = self.relevant_counts + unknown_counts
        hits = np.bincount(self.user[self.rank < k], minlength=len(counts))
        relative_rank = self.rank / np.maximum(self.eligible_counts[self.user] - 1, 1)
        return RankingMetrics(
            ndcg=float(self.compute_ndcg(k, unknown_counts).mean()),
            precision=float(hits.mean() / k),
            recall=float(np.mean(hits / counts)),
            hit_rate=float(np.mean(hits > 0)),
            average_rank=float(relative_rank.mean()) if len(relative_rank) else 0.5,
            coverage=len(np.unique(self.top_items[self.top_items >= 0])) / item_count,
        )


def compute_ideal_dcg(relevant_counts: Longs, k: int) -> Doubles:
    """Return the discounted gain of a top `k` that starts with all the relevant items."""
    return np.cumsum(1 / np.log2(np.arange(k) + 2))[np.clip(relevant_counts, 1, k) - 1]


@kernel
def _count_higher_scores(
    scores: Floats, offsets: Longs, relevant_items: Ints, rank: Ints, eligible_counts: Ints
) -> None:
    for user in range(len(scores)):
        row, count = scores[user], np.int32(0)
        for item in range(len(row)):
            count += np.int32(row[item] > -np.inf)
        eligible_counts[user] = count
        for entry in range(offsets[user], offsets[user + 1]):
            # Ties go to the lower index, as in top-K selection.
            relevant_item = relevant_items[entry]
            score, before, after = row[relevant_item], row[:relevant_item], row[relevant_item:]
            count = np.int32(0)
            for item in range(len(before)):
                count += np.int32(before[item] >= score)
            for item in range(len(after)):
                count += np.int32(after[item] > score)
            rank[entry] = count
