"""The parameters and bodies of requests and responses, which also generate the OpenAPI schemas."""

from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    RootModel,
    StrictBool,
    StrictFloat,
    StrictInt,
    StringConstraints,
    Tag,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import to_json

from cuvee.data.ratings import EPOCH
from cuvee.limits import MAX_K
from cuvee.ranking.rules import BusinessRules

MAX_BODY_BYTES = 1 << 20
MAX_ROWS = 10_000
"""Of a history, a filter, a batch of events or items, or the pairs to predict."""
MAX_BATCH_REQUESTS = 1_000
MAX_BATCH_ITEMS = 100_000

_MIN_TIME, _MAX_TIME = datetime(1953, 1, 1, tzinfo=UTC), datetime(2087, 1, 1, tzinfo=UTC)


def encode_json(data: Any) -> bytes:
    return to_json(data, inf_nan_mode="null")


def to_model_time(time: datetime) -> int:
    """Return `time` in the int32 seconds that models use."""
    return int(time.timestamp()) - EPOCH


def _validate_time(time: datetime) -> datetime:
    time = time if time.tzinfo else time.replace(tzinfo=UTC)
    if not _MIN_TIME <= time < _MAX_TIME:
        raise ValueError(f"the year must be from 1953 to 2086; got {time.isoformat()}")
    return time


Text = Annotated[str, StringConstraints(max_length=1000)]
Id = StrictInt | Text
Count = Annotated[int, Field(ge=1, le=MAX_K)]
Offset = Annotated[int, Field(ge=0, lt=MAX_K)]
Items = Annotated[list[Id], Field(max_length=MAX_ROWS)]
QueryItems = Annotated[list[Text], Field(max_length=MAX_ROWS)]
Time = Annotated[
    datetime,
    AfterValidator(_validate_time),
    WithJsonSchema({"anyOf": [{"type": "string", "format": "date-time"}, {"type": "number"}]}),
]

# PostgreSQL rejects NUL in text, and limits the size of an indexed value.
StoredText = Annotated[str, StringConstraints(min_length=1, max_length=500, pattern=r"^[^\x00]*$")]
StoredId = Annotated[StrictInt, Field(gt=-(10**38), lt=10**38)] | StoredText
Name = Annotated[str, StringConstraints(min_length=1, max_length=100, pattern=r"^[^\x00]*$")]
AttributeValue = StrictBool | StrictFloat | Text | Annotated[list[Text], Field(max_length=100)]


class RequestBody(BaseModel):
    """A JSON body or the parameters of a query string. Unknown names are rejected."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    repeatable_fields: ClassVar[tuple[str, ...]] = ("only", "exclude", "history", "extra_history")
    """The query parameters that may occur more than once."""


class HistoryEntry(RequestBody):
    item: Id
    time: Time | None = None
    """ISO 8601 or Unix seconds; UTC without a zone. By default, after the model's last event."""
    value: float | None = None
    """A rating or a count."""
    type: Name | None = None
    """The event type, such as view or purchase."""


History = (
    Annotated[dict[Text, float], Field(max_length=MAX_ROWS)]
    | Annotated[list[Id | HistoryEntry], Field(max_length=MAX_ROWS)]
)


class UserRequest(RequestBody):
    user: Id | None = None
    """A user or a session, from the model or from live events."""
    history: History | None = None
    """Instead of `user`: ratings or counts by item, or a list of items or of entries."""
    extra_history: History | None = None
    """Appended to the history of `user`, for this request only."""

    @model_validator(mode="after")
    def _validate_subject(self) -> Self:
        if (self.user is None) == (self.history is None):
            raise ValueError("give either a user or a history")
        if self.extra_history is not None and self.user is None:
            raise ValueError("extra_history requires user")
        return self


class PageRequest(RequestBody):
    k: Count = 10
    offset: Offset = 0
    """The number of leading items to skip, for pagination."""
    only: Items | None = None
    """The only items allowed."""
    exclude: Items | None = None
    """Items never to list."""
    rules: BusinessRules | None = None
    """Business rules, in addition to the server's."""

    @model_validator(mode="after")
    def _validate_depth(self) -> Self:
        if self.offset + self.k > MAX_K:
            raise ValueError(f"offset + k must be at most {MAX_K}; got {self.offset + self.k}")
        return self


class RecommendRequest(UserRequest, PageRequest):
    repeats: bool = False
    """Allow items that the user already has."""
    by: Literal["blend", "rating"] = "blend"


class SimilarRequest(PageRequest):
    item: Id | None = None
    user: Id | None = None
    """Instead of `item`, for similar users."""
    by: Literal["blend", "baskets", "users", "content"] | None = None
    """Bought together, liked by the same users, or alike in content. By default, their blend."""


class ExplainRequest(UserRequest):
    item: Id
    k: Count = 5


class _ListQuery(RequestBody):
    only: QueryItems | None = None
    """The only items allowed: repeat the parameter, or separate ids with commas."""
    exclude: QueryItems | None = None
    """Items never to list: repeat the parameter, or separate ids with commas."""
    rules: None = Field(None, exclude=True)
    """Only by POST."""


class _UserQuery(RequestBody):
    user: Text | None = None
    """A user or a session, from the model or from live events."""
    history: QueryItems | None = None
    """Instead of `user`: repeat the parameter, or separate ids with commas."""
    extra_history: QueryItems | None = None
    """Appended to the history of `user`, for this request only."""


class RecommendQuery(_ListQuery, _UserQuery, RecommendRequest):  # type: ignore[misc]
    pass


class SimilarQuery(_ListQuery, SimilarRequest):  # type: ignore[misc]
    item: Text | None = None
    user: Text | None = None
    """Instead of `item`, for similar users."""


class ExplainQuery(_UserQuery, ExplainRequest):  # type: ignore[misc]
    item: Text


class BatchRequest(RequestBody):
    requests: Annotated[list[RecommendRequest], Field(min_length=1, max_length=MAX_BATCH_REQUESTS)]

    @model_validator(mode="after")
    def _validate_size(self) -> Self:
        if (
            total := sum(request.offset + request.k for request in self.requests)
        ) > MAX_BATCH_ITEMS:
            raise ValueError(
                f"the sum of offset + k must be at most {MAX_BATCH_ITEMS}; got {total}"
            )
        return self


class Pair(RequestBody):
    user: Id | None = None
    """Omit it for the user of `history`."""
    item: Id
    time: Time | None = None
    """ISO 8601 or Unix seconds; UTC without a zone."""


class PredictRequest(RequestBody):
    pairs: Annotated[list[Pair], Field(min_length=1, max_length=MAX_ROWS)]
    history: History | None = None
    """The history of every user that is omitted or unknown."""

    @model_validator(mode="after")
    def _validate_users(self) -> Self:
        if self.history is None and any(pair.user is None for pair in self.pairs):
            raise ValueError("give each pair a user, or give a history")
        return self


class LiveEvent(RequestBody):
    user: StoredId
    """A user, or the id of an anonymous session."""
    item: StoredId
    time: Time | None = None
    """ISO 8601 or Unix seconds; UTC without a zone. By default, the time of receipt."""
    type: Name | None = None
    """The event type, such as view or purchase, whose weight multiplies `value`."""
    value: float | None = None
    """A rating or a count."""
    event_id: StoredId | None = None
    """An event with the same `user`, `item` and `event_id` as a stored one is skipped."""


class EventsRequest(RequestBody):
    events: Annotated[list[LiveEvent], Field(max_length=MAX_ROWS)]


def _get_events_tag(body: Any) -> str:
    return "[batch]" if isinstance(body, dict) and "events" in body else "[single]"


class EventsBody(RootModel):
    """A batch of events, or one event."""

    # Error messages omit the tags, because of their brackets.
    root: Annotated[
        Annotated[EventsRequest, Tag("[batch]")] | Annotated[LiveEvent, Tag("[single]")],
        Discriminator(_get_events_tag),
    ]

    @property
    def events(self) -> list[LiveEvent]:
        return self.root.events if isinstance(self.root, EventsRequest) else [self.root]


class ItemUpdate(BaseModel):
    """The attributes to set on an item. Null restores the model's value."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False, use_attribute_docstrings=True)
    __pydantic_extra__: dict[Name, AttributeValue | None]

    item: StoredId
    stock: StrictFloat | StrictBool | None = None
    """An item whose stock is 0, negative or false is not recommended."""
    title: Text | None = None


class ItemsRequest(RequestBody):
    items: Annotated[list[ItemUpdate], Field(max_length=MAX_ROWS)]


class RulesBody(RootModel):
    root: BusinessRules


class ReadinessQuery(RequestBody):
    writes: bool = False
    """Also require that the event store works."""


class SearchQuery(RequestBody):
    text: Text = ""


class HistoryQuery(RequestBody):
    user: Text


class RankedEntry(BaseModel):
    item: int | str | None = None
    user: int | str | None = None
    rank: int
    score: float | None
    title: str | None = None
    value: float | None = None


class SimilarResponse(BaseModel):
    items: list[RankedEntry] | None = None
    users: list[RankedEntry] | None = None


class ExplainResponse(BaseModel):
    items: list[RankedEntry]


class _ResponseBody(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class RecommendResponse(_ResponseBody):
    items: list[RankedEntry]
    popular: bool
    """The user has no usable history, so these are popular items."""
    unknown: list[int | str] | None = None
    """The items of the history that the model does not know, if there are any."""


class BatchResponse(BaseModel):
    results: list[RecommendResponse]


class PredictResponse(BaseModel):
    predictions: list[float]


class EventsResponse(_ResponseBody):
    accepted: int
    """New events, which are now durable."""
    duplicates: int
    """Retries of stored events."""
    ignored: int
    """Events whose type has the weight 0."""
    unknown: list[str]
    """Items that the model does not know. Their events count from the next `update` or `fit`."""


class ItemsResponse(_ResponseBody):
    updated: int
    unknown: list[str]
    """Items that the model does not know. They are added by the next `update` or `fit`."""


class RulesResponse(_ResponseBody):
    stored: dict[str, Any] | None
    """The rules of the last PUT /rules."""
    effective: dict[str, Any] | None
    """Those of the rules file, merged with `stored`."""


class HealthResponse(_ResponseBody):
    """Without a read key, a server that has keys returns only `status`."""

    status: Literal["ok", "stale"]
    """It is stale if a changed model or changed rules could not be applied."""
    problem: str | None = None
    version: int | None = None
    loaded: datetime | None = None
    kind: str | None = None
    ratings: int | None = None
    users: int | None = None
    items: int | None = None
    live_events: int | None = None
    event_store: Literal["ok", "unavailable"] | None = None


class ReadinessResponse(BaseModel):
    status: Literal["ready"]


class ErrorResponse(BaseModel):
    detail: str
