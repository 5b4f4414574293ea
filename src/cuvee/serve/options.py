"""The options of an application, which each worker receives."""

from dataclasses import dataclass, field
from os import PathLike

from cuvee.errors import CuveeError
from cuvee.serve.access import ApiKeys
from cuvee.serve.watcher import RefreshSchedule


@dataclass(frozen=True, kw_only=True)
class AppOptions:
    """The keyword arguments of `create_app` and `serve`."""

    event_store: str | PathLike[str] | None = field(default=None, repr=False)
    """The path of a SQLite file or a PostgreSQL URL. Without one, the server is read-only."""
    rules: str | PathLike[str] | None = None
    """A TOML file of business rules, which is reloaded when it changes."""
    keys: ApiKeys = field(default_factory=ApiKeys.from_environment)
    """By default, those in CUVEE_READ_KEYS and CUVEE_WRITE_KEYS."""
    allowed_hosts: tuple[str, ...] = ()
    """The accepted names in the Host header, such as "*.example.com". By default, all."""
    max_queue: int = 1024
    """The most requests that wait or run in one worker; further ones get HTTP 503."""
    cache_mb: int = 64
    """The size of each worker's cache of top-K responses; 0 disables it."""
    refresh_interval: float = 60
    """The least seconds between updates of the served model from `event_store`; 0 disables them."""

    def __post_init__(self) -> None:
        if self.max_queue < 1:
            raise CuveeError(f"max_queue must be at least 1; got {self.max_queue}")
        if self.cache_mb < 0:
            raise CuveeError(f"cache_mb must be at least 0; got {self.cache_mb}")
        if not self.refresh_interval >= 0:
            raise CuveeError(f"refresh_interval must be at least 0; got {self.refresh_interval}")
        for host in self.allowed_hosts:
            has_port = ":" in host.rpartition("]")[2]
            if has_port or (host != "*" and "*" in host.removeprefix("*.")):
                raise CuveeError(
                    f"an allowed host is a name without a port, or like *.example.com; got {host!r}"
                )

    @property
    def refresh_schedule(self) -> RefreshSchedule | None:
        if self.event_store is None or not self.refresh_interval:
            return None
        return RefreshSchedule(self.event_store, self.refresh_interval)
