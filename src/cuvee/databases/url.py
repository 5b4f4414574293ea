"""Database URLs, whose passwords never reach a message."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import quote, unquote

from cuvee.errors import CuveeError

# A SQLAlchemy driver suffix, as in postgresql+psycopg://, is accepted and ignored.
_URL = re.compile(r"(?is)(postgres(?:ql)?|sqlite3?)(?:\+\w+)?://(.*?)(?:\?(\w+=.*))?")
# `Path` collapses the two slashes, and a password may contain an unencoded @ or slash.
_USERINFO_PASSWORD = re.compile(r"(?i)(\b[a-z][\w+]{1,30}:/{1,2}[^\s:/]*:)\S{1,1000}@")
_PARAMETER_PASSWORD = re.compile(r"(?i)([?&](?:ssl)?password=)[^&\s]+")
_SQLITE_HEADER = b"SQLite format 3\0"


@dataclass(frozen=True, repr=False)
class DatabaseURL:
    """A database, and optionally a table or query in it. `str` and `repr` hide the password."""

    dialect: Literal["sqlite", "postgresql"]
    target: str
    """The path of the SQLite file, or the libpq URL including its password."""
    table: str | None = None
    query: str | None = None

    def __repr__(self) -> str:
        return self.target if self.dialect == "sqlite" else redact_passwords(self.target)


def parse_database_url(source: object) -> DatabaseURL | None:
    """Parse a `sqlite://` or `postgresql://` URL. Return None if `source` is anything else.

    The parameters `table` and `query` select the rows, and libpq receives all others. As in
    SQLAlchemy, `sqlite:///shop.db` is a relative path and `sqlite:////srv/shop.db` an absolute one.

    Raises:
        CuveeError: The URL is malformed.
    """
    if isinstance(source, DatabaseURL):
        return source
    if not isinstance(source, str) or not (match := _URL.fullmatch(source)):
        return None
    scheme, location, parameter_text = match.groups("")
    parameters = {}
    for parameter in filter(None, parameter_text.split("&")):
        name, separator, value = parameter.partition("=")
        if not separator:
            raise CuveeError("database URL parameters must be name=value; write a literal & as %26")
        parameters[name] = _decode_component(value)
    table, query = parameters.pop("table", None), parameters.pop("query", None)

    if scheme.lower().startswith("sqlite"):
        if parameters:
            raise CuveeError(
                f"a SQLite URL takes the parameters table and query; got {', '.join(parameters)}"
            )
        if (path := location.removeprefix("/")) in ("", ":memory:"):
            raise CuveeError("a SQLite URL must name a file, as in sqlite:///shop.db")
        return DatabaseURL("sqlite", str(Path(_decode_component(path)).expanduser()), table, query)

    # libpq quotes the tokens that it cannot parse, so it must receive well-formed credentials.
    userinfo, at_sign, address = location.rpartition("@")
    userinfo = ":".join(quote(_decode_component(part), "") for part in userinfo.split(":", 1))
    suffix = "&".join(f"{name}={quote(value, '')}" for name, value in parameters.items())
    target = f"postgresql://{userinfo}{at_sign}{address}{'?' if suffix else ''}{suffix}"
    return DatabaseURL("postgresql", target, table, query)


def find_database(source: object) -> DatabaseURL | None:
    """Return the database at a URL or at the path of a SQLite file, and otherwise None."""
    if url := parse_database_url(source):
        return url
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.is_file() and os.access(path, os.R_OK):
            with path.open("rb") as file:
                if file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER:
                    return DatabaseURL("sqlite", str(path))
    return None


def redact_passwords(text: str) -> str:
    """Replace the password of every URL in `text` with asterisks."""
    return _USERINFO_PASSWORD.sub(r"\1***@", _PARAMETER_PASSWORD.sub(r"\1***", text))


def _decode_component(text: str) -> str:
    """Percent-decode `text`, unless it is evidently not encoded, as in LIKE '%de%'."""
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:
        return text
