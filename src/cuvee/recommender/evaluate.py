"""Scoring a model on a table of held-out rows."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from cuvee import progress, tables
from cuvee.arrays import Ints, Mask
from cuvee.compute.random import create_generator
from cuvee.data.assemble import assemble_ratings
from cuvee.data.catalogue import Catalogue
from cuvee.data.events import Events
from cuvee.data.ids import IdMap
from cuvee.data.metadata import Dataset, DatasetMetadata, require_histories
from cuvee.data.ratings import Pairs, Ratings
from cuvee.errors import CuveeError
from cuvee.metrics.ranking import RankingMetrics
from cuvee.metrics.rating import mae, rmse
from cuvee.models.base import Fitted
from cuvee.ranking.baselines import compute_baseline_scores
from cuvee.ranking.batch import BatchRecommender, rank_relevant_items
from cuvee.ranking.fixed_lists import (
    EXTERNAL,
    build_external_recommender,
    require_known_ids,
    select_latest_lists,
)
from cuvee.ranking.queries import select_relevant_rows
from cuvee.ranking.ranker import PopularityRanker, RankingOptions
from cuvee.recommender.update_inputs import read_new_rows

_MAX_USERS = 50_000
"""Rankings are scored on a fixed sample of so many users, which gives NDCG to about 0.002."""


def encode_pairs(data: Dataset, user: pl.Series, item: pl.Series, time: np.ndarray | None) -> Pairs:
    """Return external ids as indices of `data`. A missing time (NaN or None) is `data.now`."""
    return _fill_times(data, Pairs(data.users.encode(user), data.items.encode(item)), time)


def read_test_set(training: Dataset, source: Any, read_options: dict[str, Any]) -> Ratings:
    """Read held-out rows with `read_options`, and with those of the fit that apply to them."""
    if isinstance(training, DatasetMetadata):
        return tables.read(source, **{"kind": training.kind, **read_options})
    if not len(test := read_new_rows(training, source, read_options)):
        raise CuveeError("the test set has no rows")
    return test


def resolve_relevance_threshold(training: Dataset, liked: float | None, default: float) -> float:
    """Return the argument `liked`, or `default` for None. Raise CuveeError for one with events."""
    if liked is not None and training.kind == "events":
        raise CuveeError(f"liked={liked:g} is a rating, and the model was fitted on events")
    return default if liked is None else liked


def remove_training_rows(test: Ratings, training: Dataset) -> tuple[Ratings, int]:
    """Return `test` without the rows that `training` has too, and the number of those.

    A rating is the same if its pair and value are. An event is the same if its pair and its time,
    or else its position, are. Where nothing tells an event from a repeat of it, events are the same
    only if all those of known users are.
    """
    if isinstance(training, DatasetMetadata) or not len(test):
        return test, 0
    events = test.to_events()
    user = training.users.encode(test.users.external_ids)[events.user]
    item = training.items.encode(test.items.external_ids)[events.item]
    entries = training.rows.find_entries(user, item)
    is_duplicate = entries >= 0
    if is_duplicate.any() and test.kind == "ratings":
        is_duplicate &= training.value[entries] == events.value
    elif is_duplicate.any():
        users = np.unique(user[is_duplicate])
        known = training.select_users(users).to_events()
        known = replace(known, user=users[known.user])
        is_duplicate &= _mark_same_events(replace(events, user=user, item=item), entries, known)
    if count := int(np.count_nonzero(is_duplicate)):
        progress.log_message(f"Left out {count:,} test rows that the model was fitted on.")
        test = test.take(~is_duplicate) if test.events is None else test.take_events(~is_duplicate)
    return test, count


def evaluate_ratings(
    data: Dataset, users: IdMap, test: Ratings, predictor: Fitted
) -> dict[str, Any]:
    """Return RMSE and MAE over all rows of `test`, and over those with known and unknown ids."""
    user = users.encode(test.users.external_ids)[test.user]
    item = data.items.encode(test.items.external_ids)[test.item]
    pairs = _fill_times(data, Pairs(user, item), test.time)
    predictions = np.clip(predictor.predict(pairs), *data.scale)

    def compute_errors(rows: Mask | slice) -> dict[str, Any]:
        values = predictions[rows], test.value[rows]
        if not len(values[0]):
            return {"rows": 0, "rmse": None, "mae": None}
        return {"rows": len(values[0]), "rmse": rmse(*values), "mae": mae(*values)}

    is_known = (user >= 0) & (item >= 0)
    return {
        **compute_errors(slice(None)),
        "known": compute_errors(is_known),
        "unknown": compute_errors(~is_known),
        "global_mean_rmse": rmse(data.mean, test.value) if len(test) else None,
    }


def evaluate_rankings(
    recommender: BatchRecommender,
    training: Dataset,
    test: Ratings,
    options: RankingOptions,
    liked: float,
    external_lists: pl.DataFrame | None = None,
) -> dict[str, Any]:
    """Return the metrics of the model and the baselines, over the users with a relevant row.

    Unknown users get popular items, and unknown items are misses. Without repeats, a row whose
    item its user already has is left out, since no ranking may hold it. `external_lists`, from
    `read_ranked_lists`, are scored on the same users, and filled up with the stronger baseline.
    """
    data, rows = recommender.data, select_relevant_rows(test, liked).rows
    test_users = np.flatnonzero(rows.counts).astype(np.int32)
    if len(test_users) > _MAX_USERS:
        generator = create_generator(0, "evaluated")
        test_users = np.sort(generator.choice(test_users, _MAX_USERS, replace=False))
    rows, users = rows.select_rows(test_users)[0], data.users.encode(test.users.decode(test_users))
    item = data.items.encode(test.items.external_ids)[rows.indices]
    unknown_counts = np.bincount(rows.row_index[item < 0], minlength=len(users))
    pairs = Pairs(rows.row_index, item).take(item >= 0)
    ones = np.ones(len(pairs), np.float32)
    relevant = assemble_ratings(
        IdMap.from_count(len(users)), data.items, pairs, ones, "events"
    ).rows
    if not options.repeats:
        relevant = relevant.subtract_pattern(require_histories(data).known.select_rows(users)[0])
    queries = np.flatnonzero(relevant.counts + unknown_counts).astype(np.int32)
    relevant = relevant.select_rows(queries)[0]

    def compute_metrics(subject: BatchRecommender, users: Ints = users) -> dict[str, Any]:
        if not len(queries):
            return dict.fromkeys(RankingMetrics.__annotations__)
        ranks, order = rank_relevant_items(subject, users[queries], relevant, options)
        counts = unknown_counts[queries[order]]
        return vars(ranks.compute_metrics(options.k, len(data.items), counts))

    baselines, baseline_scores = {}, compute_baseline_scores(training)
    for name, scores in baseline_scores.items():
        ranker = PopularityRanker(scores, data)
        baselines[name] = compute_metrics(BatchRecommender(data, ranker, ranker))
    strongest = max(baselines, key=lambda name: baselines[name]["ndcg"] or 0)
    if external_lists is not None:
        require_known_ids(external_lists, test.users, Catalogue.from_ratings(training))
        external = build_external_recommender(
            require_histories(data),
            select_latest_lists(external_lists),
            test.users.decode(test_users),
            baseline_scores[strongest],
        )
        metrics = compute_metrics(external, np.arange(len(users), dtype=np.int32))
        baselines[EXTERNAL] = metrics | {"average_rank": None}  # It needs an order of all items.
    return {
        "k": options.k,
        "users": len(queries),
        "liked": liked if test.kind == "ratings" else None,
        **compute_metrics(recommender),
        "baseline": strongest,
        **baselines,
    }


def _mark_same_events(events: Events, entries: Ints, known: Events) -> Mask:
    for column in ("time", "position"):
        if getattr(events, column) is not None and getattr(known, column) is not None:
            first, second = (
                pl.DataFrame({"user": each.user, "item": each.item, "key": getattr(each, column)})
                for each in (events, known)
            )
            matches = first.with_row_index().join(second, second.columns, "semi")["index"]
            return np.isin(np.arange(len(events)), matches.to_numpy())
    return np.full(len(events), (entries[events.user >= 0] >= 0).all())


def _fill_times(data: Dataset, pairs: Pairs, time: np.ndarray | None) -> Pairs:
    if data.time is None:
        return pairs
    times = np.full(len(pairs), data.now) if time is None else np.nan_to_num(time, nan=data.now)
    return Pairs(pairs.user, pairs.item, times.astype(np.int32))
