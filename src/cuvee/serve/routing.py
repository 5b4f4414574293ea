"""What every route does around its endpoint: authorization, validation and errors."""

from collections.abc import Callable, Coroutine
from typing import Any, get_type_hints
from urllib.parse import parse_qsl

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from cuvee.errors import CuveeError
from cuvee.event_store import EventStoreError
from cuvee.serve.admission import ReadOnlyError, UnavailableError
from cuvee.serve.schemas import RequestBody, encode_json
from cuvee.tables import escape_unprintable

_MAX_LOCATION_PARTS = 4


class StrictRoute(APIRoute):
    """A route that uses or rejects every parameter, at a fraction of FastAPI's cost per request.

    FastAPI still derives the OpenAPI description from the endpoint's signature. The endpoint may
    take `query` (a `RequestBody`), `body`, path parameters, and `request`. It returns a
    `Response`, encoded JSON, or plain data. A route tagged "read" or "write" requires that
    permission from `app.state.keys`.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        hints = get_type_hints(self.endpoint)
        query_schema, body_schema = hints.get("query"), hints.get("body")
        takes_request = "request" in hints
        permissions = [tag for tag in self.tags if tag in ("read", "write")]

        async def handle_request(request: Request) -> Response:
            for permission in permissions:
                request.app.state.keys.require_permission(request.headers, permission)
            arguments = {name: request.path_params[name] for name in self.param_convertors}
            if takes_request:
                arguments["request"] = request
            try:
                if query_schema:
                    arguments["query"] = _parse_query(request, query_schema)
                elif request.scope["query_string"]:
                    _parse_query(request, RequestBody)  # It rejects every parameter.
                if body_schema:
                    arguments["body"] = await _parse_body(request, body_schema)
                result = await self.endpoint(**arguments)
            except (EventStoreError, UnavailableError) as error:
                raise HTTPException(503, escape_unprintable(error), {"Retry-After": "1"}) from None
            except ReadOnlyError as error:
                raise HTTPException(409, str(error)) from None
            except CuveeError as error:
                raise HTTPException(422, escape_unprintable(error)) from None
            if isinstance(result, Response):
                return result
            content = result if isinstance(result, bytes) else encode_json(result)
            return Response(content, media_type="application/json")

        return handle_request


def _parse_query(request: Request, schema: type[RequestBody]) -> RequestBody:
    values: dict[str, Any] = {}
    try:
        text = request.scope["query_string"].decode()
        parameters = parse_qsl(text, keep_blank_values=True, errors="strict")
    except UnicodeDecodeError:
        raise CuveeError("the query string is not valid UTF-8") from None
    for name, value in parameters:
        if name in schema.repeatable_fields:
            values.setdefault(name, []).append(value)
        elif name in values:
            raise CuveeError(f"{name[:50]}: the query parameter is given more than once")
        else:
            values[name] = value
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise CuveeError(_describe_error(error, "query")) from None


async def _parse_body(request: Request, schema: type[BaseModel]) -> BaseModel:
    # Any web page may send other content types to a loopback server without a CORS preflight.
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json" and not media_type.endswith("+json"):
        raise CuveeError("the Content-Type header must be application/json")
    try:
        return schema.model_validate_json((await request.body()).removeprefix(b"\xef\xbb\xbf"))
    except ClientDisconnect:
        raise HTTPException(400, "the connection closed before the body was complete") from None
    except ValidationError as error:
        raise CuveeError(_describe_error(error, "body")) from None


def _describe_error(error: ValidationError, source: str) -> str:
    """Return one sentence, without the input, which may be large."""
    # Of the errors of a union's members, the one that passed the type check is the most specific.
    detail = min(
        error.errors(include_input=False, include_url=False),
        key=lambda candidate: (candidate["type"].endswith("_type"), -len(candidate["loc"])),
    )
    parts = [str(part)[:50] for part in detail["loc"] if not _is_union_label(part)]
    location = ".".join(parts[:_MAX_LOCATION_PARTS]) or source
    if detail["type"] == "extra_forbidden":
        return f"{location}: unknown {'query parameter' if source == 'query' else 'field'}"
    return f"{location}: {detail['msg'].removeprefix('Value error, ')}"


def _is_union_label(part: int | str) -> bool:
    return "[" in str(part) or part in ("int", "str", "constrained-str", "HistoryEntry")
