"""Options that several commands share."""

from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter

from cuvee.cli.sources import TableSource
from cuvee.errors import CuveeError
from cuvee.tables import ReadOptions

Seed = Annotated[int, Parameter(help="The same seed gives the same result on any thread count.")]
Threads = Annotated[int | None, Parameter(help="The number of threads; by default, all cores.")]
Scheduler = Annotated[str | None, Parameter(help="The address of a Dask scheduler to train on.")]
Flag = Annotated[bool, Parameter(negative=())]
Json = Annotated[Flag, Parameter(help="Print the result as one JSON object.")]
K = Annotated[int, Parameter(name=["--k", "-k"])]
Repeats = Annotated[Flag, Parameter(help="Allow items that the user already has.")]
By = Annotated[
    Literal["blend", "rating"],
    Parameter(help="With rating, rank by the predicted rating alone."),
]
Holdout = Annotated[
    Literal["latest", "random", "next"] | None,
    Parameter(
        help="The validation set: the latest rows, random rows, or each user's next event or "
        "basket. By default latest with times, next with only an order, and otherwise random."
    ),
]
History = Annotated[
    TableSource | None,
    Parameter(help="A table of new users' interactions, with item ids or titles."),
]
Items = Annotated[
    TableSource | None, Parameter(help="A table of the items' titles and attributes.")
]
Users = Annotated[TableSource | None, Parameter(help="A table of the users' attributes.")]
Hidden = Annotated[
    TableSource | None,
    Parameter(help="Pairs known to exist whose ratings are hidden, as implicit feedback."),
]
Without = Annotated[
    TableSource | None,
    Parameter(help="Pairs to remove from the data, such as the Netflix Prize's probe.txt."),
]
Reading = Annotated[
    ReadOptions | None, Parameter(name="*", group=Group("Reading tables", sort_key=1))
]

TABLE_SUFFIXES = (".csv", ".parquet")


def get_read_keywords(options: ReadOptions | None) -> dict[str, Any]:
    """Return the read options that were given, as keyword arguments."""
    return options.to_dict() if options else {}


def select_id_source[Source](
    ids: list[str] | None, source: Source | None, flags: str
) -> list[str] | Source | None:
    """Return the ids of a repeated flag or the table that lists them, of which one may be given."""
    if ids and source:
        raise CuveeError(f"give {flags}, not both")
    return ids or source
