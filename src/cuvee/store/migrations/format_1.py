"""The migration from format 1 to format 2."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cuvee.store.codec import Document
from cuvee.store.migrations.format_1_names import CLASSES

type _Fields = dict[str, Any]


def migrate_document(document: Document) -> Document:
    """Replace class names with tags, and upgrade fields. Plug-ins' objects stay as they are."""
    for entry in document.objects:
        entry["class"], keys = CLASSES.get(entry["class"], (entry["class"], {}))
        entry["fields"] = {keys.get(key, key): value for key, value in entry["fields"].items()}
    for entry in document.objects:
        if upgrade := _UPGRADES.get(entry["class"]):
            upgrade(document, entry["fields"])
    return document


def _upgrade_ratings(document: Document, ratings: _Fields) -> None:
    """Regroup the events of repeated pairs by user and time, as an event log."""
    ratings["events"] = ratings.pop("occurrences")
    if ratings["events"] is None:
        return
    log, rows = _get_fields(document, ratings["events"]), _get_fields(document, ratings["rows"])
    if "item" in log:  # Another object shares it.
        return
    pair_offsets, time, value = (_get_array(document, log[key]) for key in log)
    user_offsets = pair_offsets[_get_array(document, rows["offsets"])]
    if pair_offsets[-1] - pair_offsets[0] != len(time) or (np.diff(user_offsets) < 0).any():
        raise ValueError("the offsets of Occurrences do not match its events")
    item = np.repeat(_get_array(document, rows["indices"]), np.diff(pair_offsets))
    order = np.lexsort((time, np.repeat(np.arange(len(user_offsets) - 1), np.diff(user_offsets))))
    arrays = {"offsets": user_offsets, "item": item[order], "time": time[order]}
    for key, array in (arrays | {"value": value[order]}).items():
        log[key] = {"array": document.add_array(array)}


def _upgrade_metadata(document: Document, metadata: _Fields) -> None:
    """Drop the empty fields that were inherited from `Ratings`."""
    for key in "value", "time", "occurrences", "hidden", "user_attributes", "item_attributes":
        del metadata[key]
    metadata["mean"], metadata["std"] = metadata.pop("moments")


def _upgrade_marginal_counts(document: Document, counts: _Fields) -> None:
    """Drop the empty fields that were inherited from `CSRPattern`."""
    for key in "offsets", "column", "width":
        del counts[key]


def _get_fields(document: Document, reference: Any) -> _Fields:
    return document.objects[reference["object"]]["fields"]


def _get_array(document: Document, reference: Any) -> np.ndarray:
    return document.arrays[reference["array"]]


_UPGRADES: dict[str, Callable[[Document, _Fields], None]] = {
    "ratings": _upgrade_ratings,
    "dataset_metadata": _upgrade_metadata,
    "marginal_counts": _upgrade_marginal_counts,
}
"""By tag, for the classes whose fields changed in more than name."""
