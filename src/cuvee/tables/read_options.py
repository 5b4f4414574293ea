"""The options of the reader."""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal, Self, get_args

from cuvee.errors import CuveeError
from cuvee.tables.messages import quote_value

Kind = Literal["ratings", "events"]
DateOrder = Literal["dmy", "mdy"]
DecimalMark = Literal["point", "comma"]

_CHOICES = {"kind": Kind, "decimal": DecimalMark, "date_order": DateOrder}
_BOOLEAN_OPTIONS = ("header", "grid", "adjacency")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read a table. An option that is not set is inferred from the table."""

    user_col: str | None = None
    """The column of users: its name, or its position from 1."""
    item_col: str | None = None
    """The column of items: its name, or its position from 1."""
    rating_col: str | None = None
    """The column of ratings, or `none`."""
    time_col: str | None = None
    """The column of times, or `none`."""
    order_col: str | None = None
    """The column of positions in a user's history, or `none`. Equal positions are one basket."""
    session_col: str | None = None
    """The column of session, basket or order ids, or `none`."""
    count_col: str | None = None
    """The column of event counts or quantities, or `none`."""
    event_col: str | None = None
    """The column of event types, such as view or purchase, or `none`."""
    status_col: str | None = None
    """The column that marks cancelled orders, or `none` to keep them."""
    event_weights: str | None = None
    """The weight of each event type, as in `view=1,cart=3,purchase=5`."""
    kind: Kind | None = None
    """Whether the values are ratings, or counts of events such as purchases and plays."""
    not_rated: str | None = None
    """The value that means "not rated", such as 0 or 99, or `none`."""
    guest_ids: str | None = None
    """The user ids that mean "not logged in", as in `0,guest`, or `none`."""
    query: str | None = None
    """An SQL query that produces the table. A database runs it, or DuckDB on files."""
    table: str | None = None
    """The table or view to read from a database."""
    encoding: str | None = None
    """The encoding of a text file, such as cp1252."""
    separator: str | None = None
    """The field separator of a text file: any characters, `tab` or `space`."""
    header: bool | None = None
    """Whether the first row names the columns."""
    decimal: DecimalMark | None = None
    """The decimal mark, which decides what 1,234 and 1.234 mean."""
    date_order: DateOrder | None = None
    """Whether 01/02/2024 has the day (dmy) or the month (mdy) first."""
    sheet: str | None = None
    """The sheet of a workbook: its name, or its position from 1."""
    grid: bool = False
    """The table has a row for each user and a column for each item."""
    adjacency: bool = False
    """Each line holds a user followed by that user's items."""

    def __post_init__(self) -> None:
        for name, literal in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *get_args(literal)):
                choices = " or ".join(get_args(literal))
                raise CuveeError(f"--{name.replace('_', '-')} must be {choices}, not {value!r}")
        if self.separator == "" or set(self.separator or "") & set('"\r\n'):
            raise CuveeError(f"--separator cannot be {self.separator!r}")
        if self.grid and self.adjacency:
            raise CuveeError("give --grid or --adjacency, not both")
        try:
            b"a".decode(self.encoding or "ascii", "ignore")
        except LookupError, ValueError:
            raise CuveeError(f"--encoding {self.encoding!r} is not a text encoding") from None

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        """Build the options from keyword arguments, converting numbers, lists and dicts to text.

        Raises:
            CuveeError: A keyword is unknown, or its value is invalid.
        """
        names = [field.name for field in fields(cls)]
        values: dict[str, Any] = {}
        for name, value in keywords.items():
            if name not in names:
                raise CuveeError(f"unknown read option {name!r}; expected {', '.join(names)}")
            if isinstance(value, dict):
                value = [f"{event}={weight}" for event, weight in value.items()]
            if isinstance(value, list | tuple | set):
                value = ",".join(map(str, value))
            if value is not None:
                values[name] = bool(value) if name in _BOOLEAN_OPTIONS else str(value)
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        """Return the options that are set, as keyword arguments."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if value != field.default}

    def to_flags(self) -> list[str]:
        """Return the options that are set, as command-line arguments."""
        flags: list[str] = []
        for name, value in self.to_dict().items():
            flag = f"--{'no-' if value is False else ''}{name.replace('_', '-')}"
            flags += [flag] if isinstance(value, bool) else [flag, value]
        return flags

    def get_given_columns(self) -> list[str]:
        """Return the column names and positions that the `*_col` options hold."""
        given = (value for name, value in vars(self).items() if name.endswith("_col"))
        return [name for name in given if name and name.lower() != "none"]


def parse_event_weights(text: str) -> dict[str, float]:
    """Parse `view=1,purchase=5` into weights by lower-case event type."""
    weights = {}
    for entry in text.split(","):
        event_type, _, number = entry.rpartition("=")
        try:
            weight = float(number)
        except ValueError:
            weight = math.nan
        if not event_type.strip() or not abs(weight) <= 1e6:
            raise CuveeError(
                "--event-weights must look like view=1,purchase=5,dislike=-3, with weights within "
                f"±1,000,000; got {quote_value(entry)}"
            )
        weights[event_type.strip().lower()] = weight
    return weights
