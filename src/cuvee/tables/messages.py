"""Formatting users' values and counts for messages."""

import re
from collections.abc import Sequence

# Control characters, line separators, bidirectional overrides, and a path's undecodable bytes.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_unprintable(text: object) -> str:
    """Escape control characters, so that a terminal displays them instead of interpreting them."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def quote_value(value: object) -> str:
    """Return `value` in quotes, escaped and truncated to 60 characters."""
    text = str(value)
    return f"'{escape_unprintable(text[:60])}{'...' if len(text) > 60 else ''}'"


def quote_values(values: Sequence[object]) -> str:
    """Return the first twelve values in quotes, and the number of the others."""
    suffix = f" and {len(values) - 12:,} more" if len(values) > 12 else ""
    return ", ".join(map(quote_value, values[:12])) + suffix


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
