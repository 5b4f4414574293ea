"""The implementation of `Recommender.recommend`: top-K lists under filters and business rules."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl

from cuvee import progress
from cuvee.arrays import Ints, Mask
from cuvee.compute.jobs import run_jobs
from cuvee.compute.selection import TopK
from cuvee.compute.threads import limit_threads, spans
from cuvee.data.csr import CSRPattern
from cuvee.data.ids import IdMap
from cuvee.errors import CuveeError
from cuvee.ranking.batch import BatchRecommender
from cuvee.ranking.candidates import ScoredCandidates
from cuvee.ranking.ranker import RankingOptions
from cuvee.ranking.rules.subset_scores import SubsetScores
from cuvee.recommender.request import ItemsByUser, ListRequest, is_nameless, reject_file_name
from cuvee.recommender.results import flatten_lists

_ROWS_PER_JOB = 1 << 17
_CONCURRENT_JOB_COUNT = 8
_MAX_GATHERED_FRACTION = 0.1


def iter_recommendations(
    recommender: BatchRecommender, request: ListRequest, threads: int | None
) -> Iterator[pl.DataFrame]:
    """Yield the lists of `request.users`, in tables of bounded size that share their columns."""
    id_map = recommender.data.users
    user_ids, users = id_map.external_ids, np.arange(len(id_map), dtype=np.int32)
    if request.users is not None:
        users, user_ids = _encode_users(id_map, request.users)
    is_cold_start = recommender.is_cold_start(users)
    if cold_start_count := int(is_cold_start.sum()):
        progress.log_message(
            f"{cold_start_count:,} of {len(users):,} users have no history and get popular items."
        )
    allowed_rows = _find_filter_rows(request.allowed_by_user, user_ids, "only")
    excluded_rows = _find_filter_rows(request.excluded_by_user, user_ids, "exclude")

    job_size = _ROWS_PER_JOB // max(request.depth, 10)
    job_rows = [slice(*span) for span in spans(len(users), job_size) or [(0, 0)]]
    for first, stop in spans(len(job_rows), _CONCURRENT_JOB_COUNT):
        jobs = [
            (recommender, users[rows], request, allowed_rows[rows], excluded_rows[rows])
            for rows in job_rows[first:stop]
        ]
        with limit_threads(threads):
            results = run_jobs(recommend_items, jobs)
        for rows, lists in zip(job_rows[first:stop], results, strict=True):
            row, columns = flatten_lists(recommender.data, lists, request.offset)
            columns = {"user": user_ids[rows.start + row]} | columns
            if cold_start_count:
                columns["popular"] = is_cold_start[rows.start + row]
            yield pl.DataFrame(columns)


def recommend_items(
    recommender: BatchRecommender,
    users: Ints,
    request: ListRequest,
    allowed_rows: Ints | None = None,
    excluded_rows: Ints | None = None,
) -> TopK:
    """Return the first `request.depth` items for each of the user indices `users`.

    Args:
        recommender: The model, with the histories that `users` index.
        users: -1 is a user without a history.
        request: The list length, filters and rules. Its `users` are not used.
        allowed_rows: For each user, the row of `request.allowed_by_user`, or -1 for none.
        excluded_rows: The same for `request.excluded_by_user`.
    """
    shape = len(users), min(request.depth, len(recommender.data.items))
    lists = TopK(np.full(shape, -1, np.int32), np.full(shape, -np.inf, np.float32))

    def fill_rows(rows: np.ndarray, allowed: ItemsByUser | None) -> None:
        def select_lists(scored: ScoredCandidates, batch: Ints) -> None:
            selected = request.rules.select_top_k(partial(_rank_items, scored), request.depth)
            for target, source in zip(lists, selected, strict=True):
                target[rows[batch], : source.shape[1]] = source

        options = RankingOptions(
            request.depth,
            request.repeats,
            request.excluded_mask,
            excluded_items=_select_pattern(request.excluded_by_user, excluded_rows, rows),
            allowed_items=_select_pattern(allowed, allowed_rows, rows),
        )
        recommender.map_batches(users[rows], options, select_lists)

    if request.allowed_by_user is None or allowed_rows is None:
        fill_rows(np.arange(len(users)), None)
    else:
        fill_rows(np.flatnonzero(allowed_rows >= 0), request.allowed_by_user)
        fill_rows(np.flatnonzero(allowed_rows < 0), None)
    return lists


def _encode_users(id_map: IdMap, user_ids: pl.Series) -> tuple[Ints, pl.Series]:
    """Return the users' indices and the ids to show. A nameless history is the one user's."""
    if is_nameless(id_map):
        if len(user_ids) > 1:
            raise CuveeError("the history names no user, so `users` can name only one")
        return np.zeros(len(user_ids), np.int32), user_ids
    users = id_map.encode(user_ids)
    if len(users) == 1 and users[0] < 0:
        reject_file_name(user_ids[0], "users")
    return users, id_map.decode(users) if (users >= 0).all() else user_ids


def _rank_items(scored: ScoredCandidates, depth: int, allowed_mask: Mask | None) -> TopK:
    """Score the few pinned or new items directly: that is quicker than a scan, and misses none."""
    item_filter = scored.item_filter
    if allowed_mask is not None and item_filter.allowed_items is None:
        (items,) = allowed_mask.nonzero()
        if len(items) <= _MAX_GATHERED_FRACTION * scored.item_count:
            first_stage = SubsetScores(scored.first_stage, items.astype(np.int32))
            scored = ScoredCandidates(scored.item_count, item_filter, first_stage, scored.reranked)
    return scored.select_top_k(depth, allowed_mask)


def _find_filter_rows(item_filter: ItemsByUser | None, user_ids: pl.Series, name: str) -> Ints:
    if item_filter is None:
        return np.full(len(user_ids), -1, np.int32)
    rows = item_filter.users.encode(user_ids)
    if unnamed_count := int(np.count_nonzero(rows < 0)):
        progress.log_message(
            f"The table for `{name}` has a user column, and does not apply to the "
            f"{unnamed_count:,} of {len(rows):,} users that it does not name."
        )
    return rows


def _select_pattern(
    item_filter: ItemsByUser | None, filter_rows: Ints | None, rows: np.ndarray
) -> CSRPattern | None:
    if item_filter is None or filter_rows is None:
        return None
    return item_filter.items.select_rows(filter_rows[rows])[0]
