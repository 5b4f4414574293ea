"""Summary statistics of a data set."""

from typing import Any

import numpy as np

from cuvee.data.metadata import Dataset
from cuvee.data.ratings import EPOCH


def compute_profile(data: Dataset) -> dict[str, Any]:
    """Return the counts, rating scale, density and date range as a JSON-serializable dict."""
    user_count, item_count = data.shape
    counts = {"user": data.rows.counts, "item": data.rows.column_counts}
    times = (
        None
        if data.time is None
        else [_format_date(data.time.min()), _format_date(data.time.max())]
    )
    return {
        "kind": data.kind,
        "ratings": len(data),
        "users": user_count,
        "items": item_count,
        "density": len(data) / (user_count * item_count),
        "scale": list(map(_round_float32, data.scale)),
        "levels": None if data.levels is None else list(map(_round_float32, data.levels)),
        "mean": data.mean,
        **{f"median_per_{side}": float(np.median(counts[side])) for side in counts},
        "times": times,
        "notes": list(data.notes),
    }


def describe_ratings(data: Dataset) -> list[str]:
    """Return the result of `compute_profile` as four sentences."""
    profile = compute_profile(data)
    row_noun = "ratings" if data.kind == "ratings" else "pairs with events"
    low, high = profile["scale"]
    steps = f" in {len(profile['levels'])} steps" if profile["levels"] else ""
    date_range = " to ".join(profile["times"]) if profile["times"] else None
    return [
        f"{len(data):,} {row_noun}, from {profile['users']:,} users on {profile['items']:,} items: "
        f"{100 * profile['density']:.3g}% of all pairs.",
        f"Values run from {low:g} to {high:g}{steps}, with mean {data.mean:.4g}."
        if low < high
        else f"Every value is {low:g}.",
        f"The median user has {profile['median_per_user']:,g}, "
        f"and the median item {profile['median_per_item']:,g}.",
        f"Times run from {date_range}." if date_range else "There are no times.",
    ]


def _round_float32(value: float) -> float:
    return float(f"{value:.7g}")


def _format_date(time: np.int32) -> str:
    return str(np.datetime64(int(time) + EPOCH, "s").astype("M8[D]"))
