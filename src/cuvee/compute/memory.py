"""Memory checks that run before a large allocation."""

import psutil

from cuvee.compute.cgroups import read_memory_limit
from cuvee.errors import CuveeError

_MIN_CHECKED_BYTES = 1 << 26


def get_available_memory() -> int:
    """Return the bytes that this process can still allocate, within its cgroup limit."""
    headroom = read_memory_limit() - psutil.Process().memory_info().rss
    return int(max(min(psutil.virtual_memory().available, headroom), 0))


def require_memory(byte_count: float, purpose: str) -> None:
    """Check that `byte_count` bytes are available.

    Raises:
        CuveeError: They are not. The message starts with `purpose` and gives both sizes.
    """
    if byte_count > _MIN_CHECKED_BYTES and byte_count > (available := get_available_memory()):
        raise CuveeError(
            f"{purpose} needs about {byte_count / 2**30:,.1f} GiB of memory, "
            f"and {available / 2**30:,.1f} GiB is free"
        )
