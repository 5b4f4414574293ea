"""API keys, with separate permissions for reading and for writing."""

import base64
import hashlib
import os
import re
import tomllib
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Literal, Self

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from cuvee.errors import CuveeError

type Permission = Literal["read", "write"]

_KEY_PATTERN = re.compile(r"[!-~]{16,}")
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="Cuvee"'}
"""It makes a browser prompt for the key of the preview page."""


class ApiKeys:
    """The keys that grant each permission. Without any key, every request is allowed.

    Args:
        read: Keys for recommendations, explanations, metrics and the preview page.
        write: Keys for events, erasures, items and rules. They do not grant `read`.

    Raises:
        CuveeError: A key has fewer than 16 characters, or one that a header cannot hold.
    """

    def __init__(self, read: Iterable[str] = (), write: Iterable[str] = ()) -> None:
        # The lookup time of a digest reveals nothing about the key.
        self._permissions: dict[bytes, set[str]] = {}
        for permission, keys in (("read", read), ("write", write)):
            for number, key in enumerate(keys, 1):
                if not isinstance(key, str) or not _KEY_PATTERN.fullmatch(key):
                    raise CuveeError(
                        f"{permission} key {number} must have at least 16 printable ASCII "
                        "characters and no spaces"
                    )
                self._permissions.setdefault(_hash_key(key), set()).add(permission)

    @classmethod
    def from_environment(cls, keys_file: str | PathLike[str] | None = None) -> Self:
        """Return the keys in CUVEE_READ_KEYS and CUVEE_WRITE_KEYS, and those in `keys_file`.

        The variables are comma-separated. The file is TOML, with the arrays `read` and `write`.
        """
        keys = _read_keys_file(Path(keys_file)) if keys_file else {}
        for permission in ("read", "write"):
            variable = os.environ.get(f"CUVEE_{permission.upper()}_KEYS", "")
            keys.setdefault(permission, []).extend(
                filter(None, map(str.strip, variable.split(",")))
            )
        return cls(**keys)

    def __bool__(self) -> bool:
        return bool(self._permissions)

    def has_permission(self, headers: Headers, permission: Permission) -> bool:
        """Return whether the key in `headers` grants `permission`."""
        return not self or permission in self._get_permissions(headers)

    def require_permission(self, headers: Headers, permission: Permission) -> None:
        """Raise HTTP 401 for a missing or unknown key, and 403 for one without `permission`."""
        if self.has_permission(headers, permission):
            return
        if self._get_permissions(headers):
            raise HTTPException(403, f"this route requires a {permission} key")
        detail = f"this route requires a {permission} key: send 'Authorization: Bearer KEY'"
        raise HTTPException(401, detail, _CHALLENGE)

    def _get_permissions(self, headers: Headers) -> set[str]:
        return self._permissions.get(_hash_key(_get_key(headers)), set())


def _get_key(headers: Headers) -> str:
    if key := headers.get("x-api-key"):
        return key
    match headers.get("authorization", "").split():
        case [scheme, key] if scheme.lower() == "bearer":
            return key
        case [scheme, credentials] if scheme.lower() == "basic":
            try:
                return base64.b64decode(credentials).decode().partition(":")[2]
            except ValueError:
                return ""
    return ""


def _hash_key(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _read_keys_file(path: Path) -> dict[str, list[str]]:
    try:
        keys = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise CuveeError(f"cannot read the keys file {path}: {error}") from None
    is_valid = all(name in ("read", "write") and isinstance(keys[name], list) for name in keys)
    if not is_valid or not any(keys.values()):
        raise CuveeError(f'{path} must hold only read = ["KEY", ...] and write = ["KEY", ...]')
    return keys
