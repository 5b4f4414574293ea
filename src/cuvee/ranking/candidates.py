"""The ranking of a batch of queries: reranked candidates first, and the other items after them."""

from dataclasses import dataclass

import numpy as np

from cuvee.arrays import Floats, Ints, Mask
from cuvee.compute.kernel import kernel
from cuvee.compute.selection import TopK, allocate_top_k, select_from_candidates
from cuvee.data.csr import CSRPattern
from cuvee.metrics.ranking import RelevantItemRanks
from cuvee.retrieval.filters import ItemFilter
from cuvee.retrieval.scores import Scores
from cuvee.retrieval.sparse_scores import get_item_slots


@dataclass(frozen=True)
class ScoredCandidates:
    """One order of all items for each query, of which any prefix can be selected."""

    item_count: int
    item_filter: ItemFilter
    first_stage: Scores
    reranked: TopK | None = None
    """The top items of `first_stage`, in its order, with their final scores."""
    fallback: Scores | None = None
    """Orders the items that `first_stage` does not retrieve."""

    def select_top_k(self, k: int, allowed_mask: Mask | None = None) -> TopK:
        """Return each query's first `k` items, or the first `k` that are true in `allowed_mask`."""
        item_filter, best = self.item_filter, None
        if allowed_mask is not None:
            item_filter = item_filter.restrict_to(allowed_mask)
        if self.reranked is not None:
            items, scores = self.reranked
            items = items if allowed_mask is None else np.where(allowed_mask[items], items, -1)
            best = select_from_candidates(items, scores, k)
        width = max(min(k, self.item_count), 1)
        for source in (self.first_stage, self.fallback):
            is_full = best and best.items.shape[1] == width and best.items[:, -1].min() >= 0
            if source is None or is_full:
                break
            tail = source.retrieve_candidates(k, item_filter)
            best = tail if best is None else self._append_tail(best, tail, width)
        assert best is not None
        return best

    def rank_relevant_items(self, relevant: CSRPattern, k: int) -> RelevantItemRanks:
        """Return the ranks of the items in `relevant`, which has a row for each query."""
        scores = self.item_filter.mask_scores(self.first_stage.to_dense())
        ranks = RelevantItemRanks.from_scores(scores, relevant, k)
        if self.reranked is not None:
            ranks = ranks.reorder_candidates(*self.reranked)
        # The ranks up to k are those of the recommendations, which the fallback may have filled.
        top_items = self.select_top_k(k).items
        rows = np.repeat(np.arange(len(top_items), dtype=np.int32), top_items.shape[1])
        entries = relevant.find_entries(rows, top_items.reshape(-1))
        rank, hits = np.maximum(ranks.rank, top_items.shape[1]), np.flatnonzero(entries >= 0)
        rank[entries[hits]] = hits % top_items.shape[1]
        return RelevantItemRanks(relevant.counts, rank, ranks.eligible_counts, top_items)

    def _append_tail(self, head: TopK, tail: TopK, width: int) -> TopK:
        result = allocate_top_k(len(head.items), width)
        _concatenate_rankings(*head, *tail, get_item_slots(self.item_count), *result)
        return result


@kernel
def _concatenate_rankings(
    head_items: Ints,
    head_scores: Floats,
    tail_items: Ints,
    tail_scores: Floats,
    slots: Ints,
    items: Ints,
    scores: Floats,
) -> None:
    """Append the tail's new items, with their scores shifted to continue below the head's."""
    for row in range(len(items)):
        count = 0
        for column, item in enumerate(head_items[row]):
            if item >= 0:
                items[row, count], scores[row, count] = item, head_scores[row, column]
                slots[item] = 1
                count += 1
        head_count, shift = count, 0.0
        for column, item in enumerate(tail_items[row]):
            if item >= 0 and not slots[item] and count < items.shape[1]:
                if count == head_count > 0:
                    shift = float(scores[row, count - 1]) - 1 - tail_scores[row, column]
                items[row, count], scores[row, count] = item, tail_scores[row, column] + shift
                count += 1
        for column in range(head_count):
            slots[items[row, column]] = 0
        for column in range(count, items.shape[1]):
            items[row, column], scores[row, column] = -1, -np.inf
