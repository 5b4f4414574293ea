"""The lists of each compared system for one window, under the same filters and rules."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from cuvee.arrays import Ints
from cuvee.backtesting.windows import Window, convert_to_seconds
from cuvee.data.catalogue import Catalogue
from cuvee.data.ids import IdMap
from cuvee.data.ratings import Ratings
from cuvee.errors import CuveeError
from cuvee.ranking.baselines import POPULARITY, TRENDING, compute_baseline_scores
from cuvee.ranking.batch import BatchRecommender
from cuvee.ranking.fixed_lists import (
    EXTERNAL,
    build_external_recommender,
    build_list_recommender,
    select_latest_lists,
)
from cuvee.ranking.ranker import PopularityRanker
from cuvee.ranking.rules import BusinessRules, RuleCompiler
from cuvee.ranking.summary import BLEND
from cuvee.recommender.model import Recommender
from cuvee.recommender.recommend import iter_recommendations
from cuvee.recommender.request import ListRequest, build_request

BUY_AGAIN = "buy-again"


@dataclass(frozen=True)
class Constraints:
    """The arguments of `recommend` that apply to every system."""

    k: int
    only: Any
    exclude: Any
    rules: BusinessRules | None

    def build_request(self, data: Ratings) -> ListRequest:
        """Return the request for the items of `data`. Pins of items that it lacks are dropped."""
        catalogue, rules = Catalogue.from_ratings(data), self.rules
        if rules is not None:
            is_known = catalogue.encode([pin.item for pin in rules.pins]) >= 0
            rules = rules.replace(pins=[rules.pins[index] for index in np.flatnonzero(is_known)])
        compiled = RuleCompiler(data, catalogue).compile_rules(rules)
        return build_request(
            catalogue, self.k, only=self.only, exclude=self.exclude, rules=compiled
        )


@dataclass(frozen=True)
class System:
    """A recommender, with the request that its item indices need."""

    recommender: BatchRecommender
    request: ListRequest

    def recommend(self, user_ids: pl.Series, repeats: bool) -> pl.DataFrame:
        """Return the columns user, item and rank."""
        request = replace(self.request, users=user_ids, repeats=repeats)
        tables = iter_recommendations(self.recommender, request, None)
        return pl.concat(tables).filter(pl.col("score").is_finite()).select("user", "item", "rank")


def build_systems(
    window: Window,
    model: Recommender,
    request: ListRequest,
    constraints: Constraints,
    external_lists: pl.DataFrame | None,
) -> dict[str, System]:
    """Return the blend, the baselines and any external lists, by name."""
    data = window.training
    scores = compute_baseline_scores(data)
    systems = {BLEND: System(model.build_batch_recommender(None), request)}
    for name in TRENDING, POPULARITY:
        ranker = PopularityRanker(scores[name], data)
        systems[name] = System(BatchRecommender(data, ranker, ranker), request)
    if data.kind == "events":
        buy_again = build_list_recommender(data, *_order_own_items(data), scores[TRENDING])
        systems[BUY_AGAIN] = System(buy_again, request)
    if external_lists is not None:
        lists, user_ids = _select_current(external_lists, window), window.test.users.external_ids
        external = build_external_recommender(data, lists, user_ids, scores[TRENDING])
        extended = _extend_items(data, external.data.items)
        systems[EXTERNAL] = System(external, constraints.build_request(extended))
    return systems


def _order_own_items(data: Ratings) -> tuple[Ints, Ints]:
    """Return all users' own items by their number of events, and then by recency."""
    assert data.time is not None
    event_counts = np.bincount(data.event_pair_index, minlength=len(data))
    rows = np.lexsort((data.time, event_counts))[::-1]
    rows = rows[data.value[rows] > 0]
    return data.user[rows], data.item[rows]


def _select_current(lists: pl.DataFrame, window: Window) -> pl.DataFrame:
    """Return each user's latest list among those that existed at the cut-off."""
    if "time" not in lists.columns:
        return lists
    if (lists := lists.filter(pl.col("time") <= convert_to_seconds(window.cutoff))).is_empty():
        raise CuveeError(
            f"no list in compare is dated {window.cutoff} or earlier, when a window starts; "
            "lower --windows, or give --end"
        )
    return select_latest_lists(lists)


def _extend_items(data: Ratings, items: IdMap) -> Ratings:
    """Return `data` with `items`, which start with its own. The others have no attributes."""
    indices = np.arange(len(items), dtype=np.int32)
    indices[len(data.items) :] = -1
    return replace(
        data,
        items=items,
        rows=replace(data.rows, column_count=len(items)),
        item_attributes=data.item_attributes and data.item_attributes.select_rows(indices),
    )
