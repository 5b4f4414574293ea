"""Read options for the tables of a command other than its main one."""

from typing import Any


def omit_source_keywords(keywords: dict[str, Any]) -> dict[str, Any]:
    """Return `keywords` without --query and --table, which select only the main table."""
    return {name: value for name, value in keywords.items() if name not in ("query", "table")}
