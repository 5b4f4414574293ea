"""Ranking by lists that are given for each user: another system's, or a user's own purchases."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from cuvee.arrays import Floats, Ints, Longs, Mask, compute_offsets
from cuvee.compute.selection import TopK
from cuvee.data.catalogue import Catalogue
from cuvee.data.csr import select_ranges
from cuvee.data.ids import IdMap
from cuvee.data.ratings import Ratings
from cuvee.errors import CuveeError
from cuvee.ranking.batch import BatchRecommender
from cuvee.ranking.candidates import ScoredCandidates
from cuvee.ranking.ranker import PopularityRanker, RankingOptions

EXTERNAL = "compare"
"""The name, in results, of the lists that another system made."""


@dataclass(frozen=True)
class FixedListRanker:
    """Puts each user's list first, and fills up with the order of `fallback`."""

    offsets: Longs
    items: Ints
    """User n's list is `items[offsets[n] : offsets[n + 1]]`, best first and without duplicates."""
    fallback: PopularityRanker

    @property
    def usable_history_mask(self) -> Mask:
        return np.diff(self.offsets) > 0

    def rank_candidates(self, users: Ints, options: RankingOptions) -> ScoredCandidates:
        scored = self.fallback.rank_candidates(users, options)
        offsets, entries = select_ranges(self.offsets, users)
        lengths = np.diff(offsets)
        items = np.full((len(users), lengths.max(initial=1)), -1, np.int32)
        items[np.arange(items.shape[1]) < lengths[:, None]] = self.items[entries]
        items[~scored.item_filter.mark_allowed(items)] = -1
        scores = np.tile(-np.arange(items.shape[1], dtype=np.float32), (len(users), 1))
        return replace(scored, reranked=TopK(items, scores))


def build_list_recommender(
    data: Ratings, users: Ints, items: Ints, fallback_scores: Floats
) -> BatchRecommender:
    """Return a recommender for the users of `data`, from pairs that are each user's best first."""
    pairs = pl.DataFrame({"user": users, "item": items}).unique(maintain_order=True)
    pairs = pairs.sort("user", maintain_order=True)
    offsets = compute_offsets(np.bincount(pairs["user"], minlength=len(data.users)))
    fallback = PopularityRanker(fallback_scores, data)
    ranker = FixedListRanker(offsets, pairs["item"].to_numpy(), fallback)
    return BatchRecommender(data, ranker, fallback)  # type: ignore[arg-type]


def build_external_recommender(
    data: Ratings, lists: pl.DataFrame, user_ids: pl.Series, fallback_scores: Floats
) -> BatchRecommender:
    """Return a recommender that serves a table from `read_ranked_lists`.

    Its `data` has `user_ids`, which are distinct, as its users, with their histories in `data`. Its
    items are those of `data` followed by the unknown ones in `lists`, which keep their positions.
    Where the fallback runs out of known items, it lists those with scores that are not finite.
    """
    users, known_users = IdMap(user_ids), data.users.encode(user_ids)
    if "user" not in lists.columns:
        lists = pl.DataFrame({"user": user_ids}).join(
            lists, how="cross", maintain_order="left_right"
        )
    lists = lists.filter(users.encode(lists["user"]) >= 0)
    item = Catalogue.from_ratings(data).encode(lists["item"])
    items = data.items.append_ids(lists["item"].filter(item < 0))
    item = np.where(item < 0, items.encode(lists["item"]), item)

    rows = replace(data.known.select_rows(known_users)[0], column_count=len(items))
    histories = Ratings(users, items, rows, np.ones(len(rows), np.float32), kind="events")
    scores = np.pad(fallback_scores, (0, len(items) - len(data.items)), constant_values=-np.inf)
    return build_list_recommender(histories, users.encode(lists["user"]), item, scores)


def select_latest_lists(lists: pl.DataFrame) -> pl.DataFrame:
    """Return each user's latest list of a table from `read_ranked_lists`."""
    if "time" not in lists.columns:
        return lists
    latest_time = pl.max("time").over("user") if "user" in lists.columns else pl.max("time")
    return lists.filter(pl.col("time") == latest_time)


def require_known_ids(lists: pl.DataFrame, users: IdMap, items: Catalogue) -> None:
    """Raise CuveeError if `lists` share no user, or no item, with the data that scores them."""
    for role, ids in ("user", users), ("item", items):
        if role in lists.columns and ids.encode(lists[role]).max() < 0:
            raise CuveeError(
                f"the data has none of the {role}s in compare, such as {lists[role][0]!r}"
            )
