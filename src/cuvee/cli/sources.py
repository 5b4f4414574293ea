"""Arguments that name a table to read or to write: a path or a database URL."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, Token

from cuvee.databases.url import DatabaseURL, parse_database_url
from cuvee.errors import CuveeError
lazy from cuvee.databases.writing import DatabaseOutput
lazy from cuvee.tables.writing import resolve_destination


def _parse_table_source(annotation: object, tokens: Sequence[Token]) -> Path | DatabaseURL:
    """`Path` alone would collapse the two slashes of a URL."""
    text = tokens[0].value
    if url := parse_database_url(text):
        return url
    if match := re.match(r"([\w+]+)://", text):
        raise CuveeError(f"unsupported URL scheme {match[1]!r}; expected postgresql or sqlite")
    return Path(text)


TableSource = Annotated[
    Path | DatabaseURL, Parameter(converter=_parse_table_source, n_tokens=1, accepts_keys=False)
]
OutputTable = Annotated[
    str | None, Parameter(help="The table to write, if --out is a database URL or a SQLite file.")
]
OverwriteTable = Annotated[
    bool, Parameter(negative=(), help="Replace --out-table even if Cuvee did not create it.")
]


def resolve_output(
    out: Path | DatabaseURL | None,
    out_table: str | None,
    overwrite_table: bool,
    inputs: Iterable[object] = (),
) -> Path | DatabaseOutput | None:
    """Validate the output flags before any work, and return the destination for `write_table`."""
    if out is not None:
        return resolve_destination(out, out_table, overwrite_table, inputs)
    if out_table is not None or overwrite_table:
        raise CuveeError("--out-table and --overwrite-table require --out with a database URL")
    return None
