"""The ranking options and base models of each preset, sized from the data's shape."""

import numpy as np

from cuvee.data.ratings import DAY, Ratings
from cuvee.ensemble.recipe import Holdout
from cuvee.models import SVD, BayesianMF, ImplicitALS, Popularity, Repeats, TrendForecast
from cuvee.models.base import Model
from cuvee.models.implicit.base import get_reference_time
from cuvee.ranking import splits
from cuvee.ranking.config import MAX_EXACT_SCAN_ITEMS, Lists
from cuvee.recipes.content_presets import select_content_models
from cuvee.recipes.implicit_presets import (
    LARGE_ROW_COUNT,
    SMALL_ROW_COUNT,
    Effort,
    round_to_two_digits,
    select_implicit_models,
)
from cuvee.recipes.rating_presets import cap_factor_count
from cuvee.recipes.sequence_presets import select_long_history_models, select_sequence_models

_TREND_PERIOD_SHARES = {"recent Popularity": 0.5, "latest Popularity": 0.06}
"""The half-lives of popularity, as shares of the validation period."""
_HIDDEN_UNITS = {"fast": 0, "default": 48, "best": 96}
_MAX_BAYESIAN_ROWS = {"default": 5_000_000, "best": LARGE_ROW_COUNT}
_QUERY_COUNTS = {"fast": 2000, "default": 20_000, "best": 40_000}
_NEXT_QUERY_COUNTS = {"fast": 6000, "default": 30_000, "best": 60_000}
"""The most queries for the reranker. A next-event query has fewer relevant items."""
_SCORE_COUNTS = {"fast": 4e8, "default": 2e9, "best": 2e10}
"""An exact scan gets at most so many scores of all items."""
_FOLD_QUERY_COUNTS = {"fast": 0, "default": 6000, "best": 20_000}
"""Folds are added until they have about so many queries."""


def build_ranking_config(data: Ratings, preset: str, holdout: Holdout) -> Lists:
    """Return the ranking options of `preset`. Any but "fast" and "best" gets the default's."""
    effort: Effort = "fast" if preset == "fast" else "best" if preset == "best" else "default"
    if effort == "fast" and len(data) > LARGE_ROW_COUNT:
        model = ImplicitALS(factors=cap_factor_count(data, 32), epochs=5, alpha=2)
        return Lists([model], folds=0, trees=0)
    strategy = splits.select_strategy(data, holdout)
    is_next = strategy == splits.NEXT_EVENTS
    sample = (_NEXT_QUERY_COUNTS if is_next else _QUERY_COUNTS)[effort]
    sample = min(sample, int(_SCORE_COUNTS[effort] / min(len(data.items), MAX_EXACT_SCAN_ITEMS)))
    if is_next:
        assert data.event_log is not None
        folds = 3 if data.event_log.has_baskets and effort != "fast" else 1
    else:
        # A period has queries only for the users who were active in it.
        active_share = 0.25 if strategy == splits.LATEST_PERIOD else 1
        query_count = max(np.count_nonzero(data.rows.counts) * active_share, 1)
        max_folds = 1 if len(data) >= 2_000_000 else 5 if effort == "best" else 3
        folds = int(np.clip(round(_FOLD_QUERY_COUNTS[effort] / query_count), 1, max_folds))
    return Lists(
        _select_models(data, effort, strategy),
        folds=folds,
        sample=sample // folds,
        trees=0,
        hidden_units=_HIDDEN_UNITS[effort],
    )


def _select_models(data: Ratings, effort: Effort, strategy: str) -> dict[str, Model]:
    """Return the base models by name. The first ranks alone where there is too little data."""
    period_days, is_ordered = None, strategy != splits.RANDOM_ROWS
    is_large = len(data.items) > MAX_EXACT_SCAN_ITEMS  # Each model then adds to the latency.
    if strategy == splits.LATEST_PERIOD:
        seconds = get_reference_time(data) - splits.find_last_period_start(data)
        period_days = round_to_two_digits(seconds / DAY)
    if strategy == splits.NEXT_EVENTS:
        models = select_sequence_models(data, effort, True, None) | select_long_history_models(data)
    else:
        models = select_implicit_models(data, effort, is_ordered, period_days)
        if is_ordered and data.events is not None:
            models |= select_sequence_models(
                data, "fast" if is_large else effort, False, period_days
            )
    models |= select_content_models(data, effort, is_ordered)
    if period_days:
        models["TrendForecast"] = TrendForecast(horizon=period_days)
    if period_days and not is_large:
        for name, share in _TREND_PERIOD_SHARES.items():
            models[name] = Popularity(half_life=round_to_two_digits(share * period_days))
    if not (period_days and is_large):
        models["Popularity"] = Popularity()
    if data.has_repeats:
        models["Repeats"] = Repeats()
    if data.has_repeats and data.time is not None:
        half_life = round_to_two_digits(2 * period_days) if period_days else 30
        models["recent Repeats"] = Repeats(half_life=half_life)
    if data.kind == "ratings":
        models["will like"] = _select_rating_model(data, effort)
    return models


def _select_rating_model(data: Ratings, effort: Effort) -> Model:
    """Ranking has a rating model of its own, which must not see the ranking's held-out rows."""
    if effort == "fast":
        return SVD(factors=16, epochs=10)
    if len(data) > _MAX_BAYESIAN_ROWS[effort]:
        return SVD(factors=cap_factor_count(data, 32))
    factors = 10 if len(data) < SMALL_ROW_COUNT else 24
    return BayesianMF(factors=factors, epochs=80 if effort == "best" else 25)
