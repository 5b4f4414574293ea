"""The base models that ignore the order of a history, sized from the data's shape."""

from typing import Literal

import numpy as np

from cuvee.data.ratings import DAY, Ratings
from cuvee.models import (
    EASE,
    Autoencoder,
    EventKNN,
    GraphFilter,
    ImplicitALS,
    LowPassFilter,
    SampledSVD,
    SparseEASE,
)
from cuvee.models.base import Model
from cuvee.models.implicit.base import get_last_event_times
from cuvee.recipes.rating_presets import cap_factor_count

type Effort = Literal["fast", "default", "best"]

SMALL_ROW_COUNT, LARGE_ROW_COUNT = 300_000, 20_000_000

_MAX_EASE_PAIRS = {"fast": 2e9, "default": 1e11, "best": 1e12}
_MAX_KNN_PAIRS = {"fast": 2e8, "default": 5e9, "best": 1e11}
"""Item-to-item models visit every pair of items in every history."""
_MAX_LOW_PASS_ROWS = {"default": 3_000_000, "best": LARGE_ROW_COUNT}
_MAX_NEURAL_USERS = {"default": 3000, "best": 20_000}
_MIN_HEAD_SHARE, _COMPLETE_HEAD_SHARE = 0.5, 0.9
"""From these shares of the interactions, a dense model of the head helps, and then suffices."""
_LARGE_ITEM_COUNT = 200_000


def select_implicit_models(
    data: Ratings, effort: Effort, is_ordered: bool, period_days: float | None
) -> dict[str, Model]:
    """Return the models by name. The first ranks alone where there is too little data to blend.

    Args:
        is_ordered: The validation set follows the histories, so sequence models join these.
        period_days: The length of the validation period, if it is split off by date.
    """
    pair_count = float(np.square(data.rows.counts, dtype=np.float64).sum())
    can_count_pairs = pair_count <= _MAX_KNN_PAIRS[effort]
    if len(data.items) > _LARGE_ITEM_COUNT and can_count_pairs:
        return _select_large_catalogue_models(data, effort, _choose_trend(period_days))
    max_items = _choose_ease_size(data, effort) if pair_count <= _MAX_EASE_PAIRS[effort] else 0
    if is_ordered:
        models = _select_ordered_models(data, effort, max_items, can_count_pairs, period_days)
    else:
        models = _select_unordered_models(data, effort, max_items, can_count_pairs)
    step_count = len(data) + 0.01 * len(data.users) * len(data.items)
    max_step_count = {"fast": 0, "default": 6e5 * (data.kind == "events"), "best": 2e7}[effort]
    if step_count <= max_step_count and not period_days:
        models["SampledSVD"] = SampledSVD()
    return models


def _select_ordered_models(
    data: Ratings, effort: Effort, max_items: int, can_count_pairs: bool, period_days: float | None
) -> dict[str, Model]:
    models: dict[str, Model] = {}
    trend, has_baskets = _choose_trend(period_days), _has_baskets(data)
    half_life = _choose_history_half_life(data, period_days) if has_baskets else None
    if max_items and period_days:
        # The future resembles the past less than a gap in the past does.
        penalty = round_to_two_digits(25 * len(data) / len(data.users))
        models["EASE"] = EASE(max_items=max_items, trend=trend, penalty=penalty, activity=0.5)
    elif max_items:
        models["EASE"] = EASE(max_items=max_items)
    if max_items and has_baskets and effort != "fast":
        models["EASE of baskets"] = EASE(max_items=max_items, baskets=True, half_life=half_life)
    has_long_tail = _compute_head_share(data, max_items) < _COMPLETE_HEAD_SHARE
    if has_long_tail and can_count_pairs and effort != "fast":
        models["SparseEASE"] = SparseEASE(trend=trend, activity=0.5)
    models["ImplicitALS"] = _build_als(data, effort)
    if can_count_pairs:
        models["EventKNN"] = EventKNN(baskets=has_baskets, half_life=half_life, trend=trend)
    return models


def _select_unordered_models(
    data: Ratings, effort: Effort, max_items: int, can_count_pairs: bool
) -> dict[str, Model]:
    models: dict[str, Model] = {}
    # Ratings and play counts show a preference; quantities in orders mostly reflect the product.
    weighted = data.kind == "ratings" or data.time is None
    has_large_head = _compute_head_share(data, max_items) >= _MIN_HEAD_SHARE
    if max_items and (has_large_head or not can_count_pairs):
        models["EASE"] = EASE(
            max_items=max_items,
            penalty=round_to_two_digits(20 + 8 * len(data) / len(data.users)),
            activity=1,
            penalty_exponent=0.5,
            damping=None,
            weighted=weighted,
        )
    if can_count_pairs:
        models["SparseEASE"] = SparseEASE(weighted=weighted)
    models["ImplicitALS"] = _build_als(data, effort)
    if effort == "fast":
        return models
    if can_count_pairs:
        models["GraphFilter"] = GraphFilter(weighted=weighted)
        if _has_baskets(data):
            models["SparseEASE of baskets"] = SparseEASE(baskets=True)
    if len(data) <= _MAX_LOW_PASS_ROWS[effort]:
        models["LowPassFilter"] = LowPassFilter(weighted=weighted)
    if has_large_head and data.kind == "events" and len(data.users) <= _MAX_NEURAL_USERS[effort]:
        models["Autoencoder"] = Autoencoder()
    return models


def _select_large_catalogue_models(
    data: Ratings, effort: Effort, trend: float | None
) -> dict[str, Model]:
    """Return models whose size is linear in the item count, and whose query time is constant."""
    neighbours = 64 if effort == "best" else 32
    models: dict[str, Model] = {"GraphFilter": GraphFilter(neighbours=neighbours, trend=trend)}
    if effort != "fast":
        models["SparseEASE"] = SparseEASE(neighbours=neighbours * 3 // 4, trend=trend)
    return models | {"ImplicitALS": _build_als(data, effort)}


def _has_baskets(data: Ratings) -> bool:
    return data.time is not None and len(data) <= LARGE_ROW_COUNT


def _compute_head_share(data: Ratings, max_items: int) -> float:
    """Return the share of the interactions that the `max_items` most popular items have."""
    return float(np.sort(data.rows.column_counts)[::-1][:max_items].sum()) / max(len(data), 1)


def _choose_trend(period_days: float | None) -> float | None:
    return round_to_two_digits(period_days / 2) if period_days else None


def _choose_ease_size(data: Ratings, effort: Effort) -> int:
    is_brief = effort == "fast" or (data.kind == "ratings" and len(data) < SMALL_ROW_COUNT)
    return 8000 if effort == "best" else 2000 if is_brief else 3500


def _build_als(data: Ratings, effort: Effort) -> ImplicitALS:
    factors = {"fast": 32, "default": 64, "best": 128}[effort]
    factors = cap_factor_count(data, min(factors, 8 * (1 + min(data.shape) // 80)))
    alpha = 2 if len(data) > 0.02 * len(data.users) * len(data.items) else 4
    return ImplicitALS(factors=factors, epochs=5 if effort == "fast" else 7, alpha=alpha)


def round_to_two_digits(value: float) -> float:
    """Two digits keep a recipe readable. The result is at least a minute, in days."""
    return float(f"{max(value, 60 / DAY):.2g}")


def _choose_history_half_life(data: Ratings, period_days: float | None) -> float:
    """Return two periods, or the age of the latest sixth of a user's rows."""
    if period_days:
        return round_to_two_digits(2 * period_days)
    assert data.time is not None
    age = np.repeat(get_last_event_times(data), data.rows.counts) - data.time
    return round_to_two_digits(float(np.quantile(age, 1 / 6)) / DAY)
