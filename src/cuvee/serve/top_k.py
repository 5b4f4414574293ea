"""Scoring a batch of top-K requests with as few calls to the model as possible."""

from collections import defaultdict
from collections.abc import Hashable
from itertools import count
from typing import NamedTuple

import numpy as np

from cuvee.arrays import Ints, Mask, compute_offsets
from cuvee.compute.threads import limit_threads
from cuvee.data.catalogue import Catalogue
from cuvee.data.csr import CSRPattern
from cuvee.errors import CuveeError
from cuvee.ranking.candidates import ScoredCandidates
from cuvee.ranking.ranker import RankingOptions
from cuvee.serve.histories import QueryHistory, build_histories, resolve_request, resolve_users
from cuvee.serve.live_items import LiveItems
from cuvee.serve.live_state import LiveState
from cuvee.serve.schemas import Id, RecommendRequest, encode_json


class TopKQuery(NamedTuple):
    """A request, with the state that it was admitted under."""

    request: RecommendRequest
    state: LiveState
    items: LiveItems


def score_queries(queries: list[TopKQuery]) -> list[bytes | Exception]:
    """Return the encoded response to each query, or its error.

    Queries that differ only in their histories and `exclude` are scored together.
    """
    groups = defaultdict(list)
    for index, query in enumerate(queries):
        groups[query.items, get_options_key(query.request)].append(index)
    responses: dict[int, bytes | Exception] = {}
    with limit_threads(1):
        for indices in groups.values():
            _, state, items = queries[indices[0]]
            requests = {index: queries[index].request for index in indices}
            try:
                responses |= _score_group(state, items, requests)
            except Exception as error:  # It must not fail the requests of other groups.
                responses |= dict.fromkeys(indices, error)
    return [responses[index] for index in range(len(queries))]


def get_options_key(request: RecommendRequest) -> Hashable:
    """Return everything in `request` but its history and `exclude`."""
    only = None if request.only is None else tuple(request.only)
    return request.k, request.offset, request.repeats, request.by, only, request.rules


def build_excluded_mask(
    catalogue: Catalogue, only: list[Id] | None, exclude: list[Id] | None = None
) -> Mask | None:
    """Return which items `only` and `exclude` remove. Unknown items change nothing."""
    if only is None and not exclude:
        return None
    mask = np.full(len(catalogue) + 1, only is not None)  # The last entry takes the index -1.
    mask[catalogue.encode(only or [])] = False
    mask[catalogue.encode(exclude or [])] = True
    return mask[:-1]


class _Row(NamedTuple):
    """What differs among the queries of a group."""

    history: QueryHistory
    excluded_items: list[int]


def _score_group(
    state: LiveState, items: LiveItems, requests: dict[int, RecommendRequest]
) -> dict[int, bytes | Exception]:
    responses: dict[int, bytes | Exception] = {}
    stored: dict[int, _Row] = {}
    folded_in: dict[int, _Row] = {}
    users = resolve_users(state, [request.user for request in requests.values()])
    for (index, request), user in zip(requests.items(), users, strict=True):
        try:
            history = resolve_request(state, request, user)
            excluded = state.model.catalogue.encode(request.exclude) if request.exclude else ()
        except CuveeError as error:
            responses[index] = error
        else:
            row = _Row(history, sorted(set(excluded) - {-1}))
            (folded_in if history.events else stored)[index] = row
    for rows in filter(None, (stored, folded_in)):
        encoded = _score_rows(state, items, request, list(rows.values()))
        responses |= zip(rows, encoded, strict=True)
    return responses


def _score_rows(
    state: LiveState, items: LiveItems, request: RecommendRequest, rows: list[_Row]
) -> list[bytes]:
    """Either all `rows` have events to fold in, or none has."""
    model, histories = state.model, [row.history for row in rows]
    rules = items.compile_request(request.rules, build_excluded_mask(model.catalogue, request.only))
    if histories[0].events:
        recommender = model.build_batch_recommender(build_histories(state, histories), request.by)
        users = np.arange(len(rows), dtype=np.int32)
    else:
        recommender = model.build_batch_recommender(None, request.by)
        users = np.array([history.user_index for history in histories], np.int32)
    depth, excluded = request.offset + request.k, _build_pattern(rows, len(model.catalogue))
    is_popular, responses = recommender.is_cold_start(users).tolist(), [b""] * len(rows)

    def encode_batch(scored: ScoredCandidates, row_indices: Ints) -> None:
        best = rules.select_top_k(scored.select_top_k, depth)
        indices, scores = (array[:, request.offset :].tolist() for array in best)
        for row, *columns in zip(row_indices.tolist(), indices, scores, strict=True):
            entries = [
                items.describe_item(index) | {"rank": rank, "score": score}
                for rank, index, score in zip(count(request.offset + 1), *columns)
                if index >= 0
            ]
            response = {"items": entries, "popular": is_popular[row]}
            if unknown_items := histories[row].unknown_items:
                response["unknown"] = unknown_items
            responses[row] = encode_json(response)

    options = RankingOptions(depth, request.repeats, rules.excluded_mask, excluded)
    recommender.map_batches(users, options, encode_batch)
    return responses


def _build_pattern(rows: list[_Row], item_count: int) -> CSRPattern | None:
    if not (indices := [index for row in rows for index in row.excluded_items]):
        return None
    offsets = compute_offsets(np.array([len(row.excluded_items) for row in rows]))
    return CSRPattern(offsets, np.array(indices, np.int32), item_count)
