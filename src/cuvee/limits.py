"""The documented limits. Input past one is rejected quickly, with the numbers."""

from cuvee.errors import CuveeError

MAX_ROWS = 2_000_000_000
"""Rows of a table on one machine. Their indices are int32."""

MAX_IDS = 200_000_000
"""Distinct users, and distinct items."""

MAX_EVENT_TYPES = 255
"""Distinct event types, such as view and purchase."""

MAX_LINE_BYTES = 1 << 22
"""One line of a text file."""

MAX_COLUMNS = 100_000
"""Columns of a table. A grid has one for each item."""

MAX_UNPACKED_BYTES = 1 << 37
"""The size that a compressed file or an archive may unpack to."""

MAX_VALUE = 1e15
"""The magnitude of a rating or a count. Its square must fit a float32."""

MAX_K = 10_000
"""Recommendations for one user."""

MAX_MEMBERS = 256
"""Base models of one recipe."""

MAX_PARTITIONS = 1024
"""Partitions of the ratings on a cluster. A shuffle has a task for each pair of them."""


def require_within(count: int, limit: int, description: str) -> None:
    """Raise CuveeError if `count` exceeds `limit`. `description` names what is counted."""
    if count > limit:
        raise CuveeError(f"too many {description}: {count:,}, and the limit is {limit:,}")
