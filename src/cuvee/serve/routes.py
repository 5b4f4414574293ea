"""The HTTP routes. A route's tag is the permission that it requires: see `StrictRoute`."""

from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from cuvee.errors import CuveeError
from cuvee.serve import queries, schemas
from cuvee.serve.admission import UnavailableError
from cuvee.serve.service import Service

_MAX_USER_LENGTH = 500


def add_read_routes(app: FastAPI, service: Service) -> None:
    # Routes are matched in order, so the most frequent comes first.
    @app.get("/recommend", tags=["read"], response_model=schemas.RecommendResponse)
    async def get_recommendations(query: Annotated[schemas.RecommendQuery, Query()]) -> Any:
        """The top-K items for a user or a history."""
        return await service.recommend(_split_item_lists(query, service))

    @app.post("/recommend", tags=["read"], response_model=schemas.RecommendResponse)
    async def post_recommendations(body: schemas.RecommendRequest) -> Any:
        """The top-K items for a user or a history."""
        return await service.recommend(body)

    @app.post("/recommend/batch", tags=["read"], response_model=schemas.BatchResponse)
    async def post_recommendation_batch(body: schemas.BatchRequest) -> Any:
        """The response of POST /recommend for each of several requests."""
        return await service.recommend_batch(body.requests)

    @app.get("/similar", tags=["read"], response_model=schemas.SimilarResponse)
    async def get_similar(query: Annotated[schemas.SimilarQuery, Query()]) -> Any:
        """The items related to an item, or the users similar to a user."""
        return await service.run_query(queries.find_similar, _split_item_lists(query, service))

    @app.post("/similar", tags=["read"], response_model=schemas.SimilarResponse)
    async def post_similar(body: schemas.SimilarRequest) -> Any:
        """The items related to an item, or the users similar to a user."""
        return await service.run_query(queries.find_similar, body)

    @app.get("/explain", tags=["read"], response_model=schemas.ExplainResponse)
    async def get_explanation(query: Annotated[schemas.ExplainQuery, Query()]) -> Any:
        """The items of a history that contribute most to an item's score."""
        return await service.run_query(queries.explain_item, _split_item_lists(query, service))

    @app.post("/explain", tags=["read"], response_model=schemas.ExplainResponse)
    async def post_explanation(body: schemas.ExplainRequest) -> Any:
        """The items of a history that contribute most to an item's score."""
        return await service.run_query(queries.explain_item, body)

    @app.post("/predict", tags=["read"], response_model=schemas.PredictResponse)
    async def post_predictions(body: schemas.PredictRequest) -> Any:
        """One predicted rating for each pair."""
        return await service.run_query(queries.predict_ratings, body)

    @app.get("/rules", tags=["read"], response_model=schemas.RulesResponse)
    async def get_rules() -> Any:
        """The server's business rules."""
        return await service.get_rules()


def add_write_routes(app: FastAPI, service: Service) -> None:
    @app.post("/events", tags=["write"], response_model=schemas.EventsResponse)
    async def post_events(body: schemas.EventsBody) -> Any:
        """Store one event or a batch. After the response, every worker's results reflect them."""
        return await service.append_events(body.events)

    @app.post("/items", tags=["write"], response_model=schemas.ItemsResponse)
    async def post_items(body: schemas.ItemsRequest) -> Any:
        """Set the stock, title or other attributes of items."""
        return await service.update_items(body.items)

    @app.put("/rules", tags=["write"], status_code=204)
    async def put_rules(body: schemas.RulesBody) -> Response:
        """Replace the stored business rules, which apply in addition to the rules file."""
        await service.replace_rules(body.root if body.root.get_overrides() else None)
        return Response(status_code=204)

    @app.delete("/users/{user:path}", tags=["write"], status_code=204)
    async def delete_user(user: str) -> Response:
        """Erase a user from every worker's results, the event store and the next model."""
        if not user.strip() or len(user) > _MAX_USER_LENGTH or "\0" in user:
            raise CuveeError(f"user must have 1 to {_MAX_USER_LENGTH} characters, and no NUL")
        await service.erase_user(user)
        return Response(status_code=204)


def add_operations_routes(app: FastAPI, service: Service) -> None:
    @app.get("/health", tags=["probes"], response_model=schemas.HealthResponse)
    async def get_health(request: Request) -> Any:
        """Liveness: always 200. With a read key, the state of the model and the event store."""
        health = service.get_health()
        is_allowed = app.state.keys.has_permission(request.headers, "read")
        return health if is_allowed else {"status": health["status"]}

    @app.get("/ready", tags=["probes"], response_model=schemas.ReadinessResponse)
    async def get_readiness(query: Annotated[schemas.ReadinessQuery, Query()]) -> Any:
        """Readiness: 503 while this worker would reject requests."""
        if service.queue.is_full:
            raise UnavailableError("the request queue is full")
        if not service.synchronizer.state.items.is_usable:
            raise UnavailableError("the stored rules are invalid for this model")
        if query.writes and not service.is_store_up:
            raise UnavailableError("the event store is unavailable")
        return {"status": "ready"}

    @app.get("/metrics", tags=["read"], response_class=PlainTextResponse)
    async def get_metrics() -> Response:
        """The metrics of all workers, in Prometheus's text format."""
        service.update_gauges()
        return Response(service.metrics.render_text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _split_item_lists[Schema: schemas.RequestBody](query: Schema, service: Service) -> Schema:
    """Split the values of list parameters at commas, unless they are an item's id or title."""
    for name in query.model_fields_set.intersection(query.repeatable_fields):
        values = getattr(query, name)
        indices = service.synchronizer.state.model.catalogue.encode(values)
        items = [
            item.strip() if index < 0 else item
            for value, index in zip(values, indices, strict=True)
            for item in (value.split(",") if index < 0 else [value])
        ]
        setattr(query, name, list(filter(None, items)))
    return query
