"""Scoring lists against what users went on to do in a window."""

from functools import cached_property

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from cuvee.arrays import Doubles, Ints, Mask
from cuvee.backtesting.windows import Window, convert_to_seconds
from cuvee.compute.random import create_generator
from cuvee.data.content_vectors import normalize_rows
from cuvee.data.guests import append_guests
from cuvee.data.ratings import DAY
from cuvee.metrics.ranking import compute_ideal_dcg

ALL = "all"
USER_SEGMENTS = ("returning customers", "new customers")
ITEM_SEGMENTS = ("head items", "tail items", "new items")

_HEAD_FRACTION = 0.2
_NEW_ITEM_DAYS = 30
_MAX_USERS = 50_000
_DIVERSITY_LIST_COUNT = 500


class WindowScorer:
    """The relevant pairs of one window, for lists with or without repeats.

    Args:
        window: The training and test data.
        k: The list length.
        relevance_threshold: The lowest rating that is a hit.
        repeats: Whether a user's earlier items can be hits.
    """

    def __init__(self, window: Window, k: int, relevance_threshold: float, repeats: bool) -> None:
        self._window, self._k = window, k
        training, test = window.training, window.test
        known_users = training.users.encode(test.users.external_ids)
        known_items = training.items.encode(test.items.external_ids)
        is_relevant = (
            test.value >= relevance_threshold if test.kind == "ratings" else test.value > 0
        )
        if not repeats:
            entries = training.known.find_entries(known_users[test.user], known_items[test.item])
            is_relevant &= entries < 0
        users = np.unique(test.user[is_relevant])
        if len(users) > _MAX_USERS:
            users = np.sort(
                create_generator(0, "backtest").choice(users, _MAX_USERS, replace=False)
            )
            is_relevant &= np.isin(test.user, users)
        self.user_ids = test.users.decode(users)
        """The users who have a relevant pair."""
        self._users, self._is_relevant = users, is_relevant
        self._is_new_user = known_users[test.user] < 0
        self._known_item = known_items[test.item]

    def score_users(self, lists: pl.DataFrame) -> pl.DataFrame:
        """Return segment, user, ndcg, recall, hit_rate and any revenue of `lists` for `user_ids`.

        A user has a row for each segment in which they have a relevant pair. In a segment of
        items, the lists are the same, and only those items are relevant.
        """
        test = self._window.test
        entries = self._find_pairs(lists)
        rank = np.full(len(test), np.inf)
        rank[entries[entries >= 0]] = lists["rank"].to_numpy()[entries >= 0]
        pair_values = {"hits": np.isfinite(rank), "dcg": 1 / np.log2(rank + 1)}
        if self._revenue is not None:
            pair_values["revenue"] = self._revenue * np.isfinite(rank)

        tables = []
        for segment, mask in self._segment_masks.items():
            users, row = np.unique(test.user[mask], return_inverse=True)
            sums = {name: np.bincount(row, values[mask]) for name, values in pair_values.items()}
            counts, hits = np.bincount(row), sums.pop("hits")
            columns = {
                "user": test.users.decode(users).cast(pl.String),
                "ndcg": sums.pop("dcg") / compute_ideal_dcg(counts, self._k),
                "recall": hits / counts,
                "hit_rate": np.minimum(hits, 1),
            }
            tables.append(pl.DataFrame(columns | sums).with_columns(segment=pl.lit(segment)))
        return pl.concat(tables)

    def score_catalogue(self, lists: pl.DataFrame) -> dict[str, float | None]:
        """Return coverage, novelty, diversity and each item segment's share of the exposure."""
        training = self._window.training
        items = training.items.encode(lists["item"])
        metrics = {"coverage": len(np.unique(items[items >= 0])) / len(training.items)}
        if lists.is_empty():
            return metrics | dict.fromkeys(("novelty", "diversity", *ITEM_SEGMENTS))
        user_counts = np.append(training.rows.column_counts, 0)[items]
        shares = np.bincount(self._item_segment[items], minlength=len(ITEM_SEGMENTS)) / len(items)
        return {
            **metrics,
            "novelty": float(np.log2((len(training.users) + 1) / (user_counts + 1)).mean()),
            "diversity": self._compute_diversity(
                self._window.test.users.encode(lists["user"]), items
            ),
            **dict(zip(ITEM_SEGMENTS, shares.tolist(), strict=True)),
        }

    def _compute_diversity(self, users: Ints, items: Ints) -> float | None:
        """Return 1 minus the mean cosine, by shared users, of two items of one list."""
        sample = self._users[:: -(-len(self._users) // _DIVERSITY_LIST_COUNT)]
        is_sampled = np.isin(users, sample)
        row, items = np.searchsorted(sample, users[is_sampled]), items[is_sampled]
        lengths = np.bincount(row)
        if not (pair_count := lengths @ (lengths - 1)):
            return None
        row, items = row[items >= 0], items[items >= 0]
        shape = len(sample), len(self._window.training.items)
        membership = csr_array((np.ones(len(row), np.float32), (row, items)), shape)
        # The squared norm of a sum of unit vectors counts every pair's cosine, and 1 for each.
        total = np.square((membership @ self._item_vectors).data).sum(dtype=np.float64)
        unit_count = np.count_nonzero(self._window.training.rows.column_counts[items])
        return float(1 - (total - unit_count) / pair_count)

    def _find_pairs(self, table: pl.DataFrame) -> Ints:
        test = self._window.test
        users, items = test.users.encode(table["user"]), test.items.encode(table["item"])
        return test.rows.find_entries(users, items)

    @cached_property
    def _revenue(self) -> Doubles | None:
        """The net revenue of each test pair."""
        if (sales := self._window.sales) is None:
            return None
        entries, revenue = self._find_pairs(sales), sales["revenue"].fill_null(0).to_numpy()
        totals = np.bincount(entries[entries >= 0], revenue[entries >= 0], len(self._window.test))
        return np.maximum(totals, 0.0)

    @cached_property
    def _segment_masks(self) -> dict[str, Mask]:
        """The relevant test pairs of each segment that has any."""
        masks = {ALL: self._is_relevant}
        for names, segment in (
            (USER_SEGMENTS, self._is_new_user),
            (ITEM_SEGMENTS, self._item_segment[self._known_item]),
        ):
            masks |= {
                name: self._is_relevant & (segment == code) for code, name in enumerate(names)
            }
        return {name: mask for name, mask in masks.items() if mask.any()}

    @cached_property
    def _item_segment(self) -> np.ndarray:
        """The index in `ITEM_SEGMENTS` of each training item, and last that of an unknown item."""
        training, cutoff = self._window.training, convert_to_seconds(self._window.cutoff)
        events = append_guests(training).to_events()
        assert events.time is not None
        old_items = np.unique(events.item[events.time < cutoff - _NEW_ITEM_DAYS * DAY])
        by_popularity = old_items[
            np.argsort(-training.rows.column_counts[old_items], kind="stable")
        ]
        segment = np.full(len(training.items) + 1, 2)
        segment[by_popularity] = np.arange(len(old_items)) >= _HEAD_FRACTION * len(old_items)
        return segment

    @cached_property
    def _item_vectors(self) -> csr_array:
        return normalize_rows(self._window.training.rows.to_scipy().T.tocsr())
