"""Upgrades of a model file's document, which run between the checksum test and decoding.

A migration imports no stored class: it must keep working when those change.
"""

from collections.abc import Callable

from cuvee.store.codec import Document
from cuvee.store.migrations import format_1

_MIGRATIONS: tuple[Callable[[Document], Document], ...] = (format_1.migrate_document,)
"""Element n upgrades format n + 1."""

FORMAT = len(_MIGRATIONS) + 1
"""The format that this version writes."""


def migrate_document(document: Document, version: int) -> Document:
    """Upgrade a document of format `version` to `FORMAT`."""
    for migration in _MIGRATIONS[version - 1 :]:
        document = migration(document)
    return document
