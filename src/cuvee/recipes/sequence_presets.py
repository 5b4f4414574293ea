"""The base models for data with an order, sized from its shape."""

import numpy as np

from cuvee.data.ratings import Ratings
from cuvee.models import (
    EASE,
    EventKNN,
    ImplicitALS,
    LatePopularity,
    PrefixRidge,
    RecentItems,
    RecurrentMF,
    SessionKNN,
    Transitions,
)
from cuvee.models.base import Model
from cuvee.ranking.config import MAX_EXACT_SCAN_ITEMS
from cuvee.ranking.history_features import select_feature_event_types
from cuvee.recipes.implicit_presets import Effort, round_to_two_digits

_MAX_EASE_ITEMS = 4000
_MAX_EASE_PAIRS, _MAX_KNN_PAIRS = 5e9, 1e8
_MIN_HISTORY_FOR_FACTORS = 6
_MIN_EVENTS_PER_ITEM = 50
_SHORT_HISTORY_EVENTS = 10


def select_sequence_models(
    data: Ratings, effort: Effort, predicts_next: bool, period_days: float | None
) -> dict[str, Model]:
    """Return the sequence models by name.

    Args:
        predicts_next: The validation targets are next events, so that the exact order matters.
        period_days: The length of the validation period, if it is split off by date.
    """
    log = data.event_log
    assert log is not None
    event_types = select_feature_event_types(log)
    half_life = period_days and round_to_two_digits(2 * period_days)
    views = (0.0, 0.9) if predicts_next or effort != "fast" else ()
    models: dict[str, Model] = {
        "Transitions": Transitions(half_life=half_life, views=views, event_types=event_types)
    }
    if predicts_next or effort != "fast":
        is_short = len(log) < _SHORT_HISTORY_EVENTS * len(data.users)
        short_sessions = SessionKNN(neighbours=250, decay=0.6, max_length=10)
        models["SessionKNN"] = short_sessions if is_short else SessionKNN()
    if predicts_next and not log.has_baskets:
        models["forward Transitions"] = Transitions(decay=0.4, backward=0, views=(0.0,))
    if predicts_next and effort != "fast" and not log.has_baskets:
        models["backward Transitions"] = Transitions(decay=0.5, forward=0, backward=1)
        models["two-hop Transitions"] = Transitions(hops=2, damping=0.45, views=(0.0,))
        # These two add to plain counts only where items have many events.
        if effort == "best" or len(log) >= _MIN_EVENTS_PER_ITEM * len(data.items):
            models["PrefixRidge"] = PrefixRidge(penalty=300, neighbours=128, views=(0.0,))
            if len(data.items) <= MAX_EXACT_SCAN_ITEMS:
                factors, epochs = (127, 8) if effort == "best" else (63, 4)
                models["RecurrentMF"] = RecurrentMF(factors=factors, epochs=epochs)
    if data.has_repeats:
        models["RecentItems"] = RecentItems()
    if data.time is None:
        models["LatePopularity"] = LatePopularity()
    return models


def select_long_history_models(data: Ratings) -> dict[str, Model]:
    """Return the few models of whole histories that add to sequence models for the next event."""
    pair_count = float(np.square(data.rows.counts, dtype=np.float64).sum())
    models: dict[str, Model] = {}
    if len(data.items) <= _MAX_EASE_ITEMS and pair_count <= _MAX_EASE_PAIRS:
        models["EASE"] = EASE()
    elif pair_count <= _MAX_KNN_PAIRS:
        models["EventKNN"] = EventKNN()
    if len(data) >= _MIN_HISTORY_FOR_FACTORS * len(data.users):
        models["ImplicitALS"] = ImplicitALS(factors=32, epochs=4)
    return models
