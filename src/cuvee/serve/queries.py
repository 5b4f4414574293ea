"""The queries that are not batched: related items, explanations and predictions."""

from dataclasses import replace
from typing import Any

import polars as pl

from cuvee.data.ids import IdMap
from cuvee.errors import CuveeError
from cuvee.limits import MAX_K
from cuvee.serve.histories import (
    QueryHistory,
    build_histories,
    encode_history,
    is_erased,
    resolve_request,
    resolve_users,
)
from cuvee.serve.live_state import LiveState
from cuvee.serve.schemas import (
    ExplainRequest,
    Id,
    PredictRequest,
    SimilarRequest,
)
from cuvee.serve.top_k import build_excluded_mask


def find_similar(state: LiveState, request: SimilarRequest) -> dict[str, Any]:
    """Return related items under the server's rules and stock, or similar users."""
    if (request.item is None) == (request.user is None):
        raise CuveeError("give either an item or a user")
    if request.user is not None:
        return {"users": _find_similar_users(state, request.user, request)}
    model = state.model
    excluded = build_excluded_mask(model.catalogue, request.only, request.exclude)
    rules = state.items.compile_request(request.rules, excluded)
    by = request.by or "blend"
    table = model.similar(request.item, request.k, by=by, rules=rules, offset=request.offset)
    return {"items": _describe_items(state, table)}


def explain_item(state: LiveState, request: ExplainRequest) -> dict[str, Any]:
    """Return the items of the history that contribute most to the score of `request.item`."""
    [user] = resolve_users(state, [request.user])
    history = resolve_request(state, request, user)
    if request.user is not None and not history.events:
        _require_stored_user(history, request.user)
        table = state.model.explain(request.user, request.item, request.k)
    else:
        data = build_histories(state, [history])
        table = state.model.explain(item=request.item, k=request.k, history=data)
    return {"items": _describe_items(state, table)}


def predict_ratings(state: LiveState, request: PredictRequest) -> dict[str, Any]:
    """Return a rating for each pair, from its user's current history."""
    users = list(dict.fromkeys(pair.user for pair in request.pairs if pair.user is not None))
    resolved = dict(zip(users, resolve_users(state, users), strict=True))
    default = (
        QueryHistory(-1) if request.history is None else encode_history(state, request.history)
    )

    # A pair names a stored user, a folded-in history, or "", which is never a known id.
    names: dict[Id | None, str] = {}
    folded_in: dict[str, QueryHistory] = {}
    for user, history in [(None, default), *resolved.items()]:
        if history.events:
            folded_in[name := f"\0{len(folded_in)}"] = history
            names[user] = name
        else:
            names[user] = str(user) if history.user_index >= 0 else names.get(None, "")
    pairs = pl.DataFrame(
        {
            "user": [names[pair.user] for pair in request.pairs],
            "item": [str(pair.item) for pair in request.pairs],
        }
    )
    if any(pair.time for pair in request.pairs):
        seconds = [pair.time and int(pair.time.timestamp()) for pair in request.pairs]
        pairs = pairs.with_columns(timestamp=pl.from_epoch(pl.Series(seconds, dtype=pl.Int64)))
    data = None
    if folded_in:
        data = build_histories(state, list(folded_in.values()))
        data = replace(data, users=IdMap(pl.Series(list(folded_in))))
    return {"predictions": state.model.predict(pairs, history=data).tolist()}


def _find_similar_users(state: LiveState, user: Id, request: SimilarRequest) -> list[dict]:
    for name in ("only", "exclude", "rules", "by"):
        if getattr(request, name) is not None:
            raise CuveeError(f"{name} applies to similar items, not to similar users")
    _require_stored_user(resolve_users(state, [user])[0], user)
    depth = min(request.offset + request.k + len(state.users.erased_users), MAX_K)
    rows = state.model.similar(user=user, k=depth).to_dicts()
    kept = (row for row in rows if not is_erased(state, row["user"]))
    ranked = [row | {"rank": rank} for rank, row in enumerate(kept, 1)]
    return ranked[request.offset : request.offset + request.k]


def _require_stored_user(history: QueryHistory, user: Id) -> None:
    """An erased user gets the same message as an unknown one."""
    if history.user_index < 0:
        raise CuveeError(f"the model does not know the user {user!r}")


def _describe_items(state: LiveState, table: pl.DataFrame) -> list[dict[str, Any]]:
    """Return the rows of `table`, with the items' current titles."""
    indices = state.data.items.encode(table["item"]).tolist()
    rows = zip(table.to_dicts(), indices, strict=True)
    return [row | state.items.describe_item(index) for row, index in rows]
