"""The preview page. It calls the read routes, so it shows what clients get, and stores nothing."""

import base64
import hashlib
import re
from importlib.resources import files
from typing import Annotated, Any

import numpy as np
import polars as pl
from fastapi import FastAPI, Query, Response
from fastapi.responses import HTMLResponse

from cuvee.serve.histories import build_histories, is_erased, resolve_users
from cuvee.serve.live_state import LiveState
from cuvee.serve.schemas import HistoryQuery, SearchQuery
from cuvee.serve.service import Service

_SEARCH_RESULT_COUNT, _HISTORY_EVENT_COUNT = 5, 10


def add_preview_routes(app: FastAPI, service: Service) -> None:
    page = files("cuvee.serve").joinpath("preview.html").read_text("utf-8")
    policy = (
        f"default-src 'none'; script-src {_hash_element(page, 'script')};"
        f" style-src {_hash_element(page, 'style')}; connect-src 'self'; img-src data:;"
        " base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )

    @app.get("/preview", tags=["read"], include_in_schema=False)
    async def get_preview_page() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": policy})

    @app.get("/preview/search", tags=["read"], include_in_schema=False)
    async def get_search_results(query: Annotated[SearchQuery, Query()]) -> Any:
        return await service.run_query(_search_items, query)

    @app.get("/preview/history", tags=["read"], include_in_schema=False)
    async def get_history(query: Annotated[HistoryQuery, Query()]) -> Any:
        return await service.run_query(_describe_history, query)


def _search_items(state: LiveState, query: SearchQuery) -> dict[str, Any]:
    """Return the most popular items whose title or id contains the text, and sample users."""
    data, titles = state.data, state.model.catalogue.titles
    texts = data.items.external_ids.cast(pl.String)
    if titles is not None:
        texts = texts + " " + titles.fill_null("")
    is_match = texts.str.to_lowercase().str.contains(query.text.strip().lower(), literal=True)
    matches = np.flatnonzero(is_match.to_numpy())
    best = matches[np.argsort(-data.rows.column_counts[matches], kind="stable")]
    users = data.users.external_ids.head(_SEARCH_RESULT_COUNT).to_list()
    return {
        "items": [state.items.describe_item(i) for i in best[:_SEARCH_RESULT_COUNT].tolist()],
        "users": [user for user in users if not is_erased(state, user)],
    }


def _describe_history(state: LiveState, query: HistoryQuery) -> dict[str, Any]:
    """Return the number of a user's events, live ones included, and the latest of them."""
    events = build_histories(state, resolve_users(state, [query.user or None])).to_events()
    latest = events.take(events.compute_order()[::-1][:_HISTORY_EVENT_COUNT])
    items = [state.items.describe_item(index) for index in latest.item.tolist()]
    if state.data.kind == "ratings":
        ratings = (f"{value:g}" for value in latest.value)
        items = [item | {"rating": rating} for item, rating in zip(items, ratings, strict=True)]
    return {"count": len(events), "items": items}


def _hash_element(page: str, tag: str) -> str:
    """Return the Content-Security-Policy source that allows the page's one `tag` element."""
    [content] = re.findall(f"<{tag}>(.*?)</{tag}>", page, re.DOTALL)
    return f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"
