"""The implementation of `Recommender.similar`: related items, and similar users."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from cuvee import progress
from cuvee.arrays import Ints, Mask
from cuvee.compute.selection import TopK, select_top_k
from cuvee.compute.threads import limit_threads, over, spans
from cuvee.data.catalogue import Catalogue
from cuvee.data.metadata import Dataset, DatasetMetadata, require_histories
from cuvee.ensemble.fitted_graph import FittedModelGraph
from cuvee.errors import CuveeError
from cuvee.ranking.rules import CompiledRules
from cuvee.ranking.similarity import compute_model_similarity
from cuvee.recommender.request import (
    ListRequest,
    build_request,
    get_known_index,
    is_id_table,
    read_external_ids,
)
from cuvee.recommender.results import flatten_lists
from cuvee.related import RelatedItems, Relation

_ROWS_PER_TABLE = 1 << 18
_ITEMS_PER_TASK = 256

type _FindNeighbours = Callable[[Ints, int, Mask | None], TopK]


@dataclass(frozen=True, eq=False)
class SimilaritySearch:
    """Neighbour queries on one model. It caches what they share, and threads may share it."""

    data: Dataset
    catalogue: Catalogue
    base_models: FittedModelGraph
    relevance_threshold: float

    def iter_tables(
        self,
        item: Any,
        k: int,
        *,
        user: Any,
        by: Relation,
        only: Any,
        exclude: Any,
        rules: CompiledRules,
        offset: int,
        threads: int | None,
        read_options: dict[str, Any],
    ) -> Iterator[pl.DataFrame]:
        """Validate the arguments of `Recommender.similar`, and return its table in batches."""
        has_filter_table = is_id_table(only) or is_id_table(exclude)
        request = build_request(
            self.catalogue,
            k,
            only=only,
            exclude=exclude,
            rules=rules,
            offset=offset,
            read_options={} if is_id_table(item) and not has_filter_table else read_options,
        )
        if request.allowed_by_user or request.excluded_by_user:
            raise CuveeError(
                "related items are the same for all users, so a filter cannot have a user column; "
                "give --user-col none to apply all of its rows"
            )
        with limit_threads(threads):
            if user is not None:
                has_item_options = request.excluded_mask is not None or rules.list_rules
                if item is not None or has_item_options or by != "blend":
                    raise CuveeError(
                        "user cannot be combined with item, by, only, exclude or rules"
                    )
                return iter([self._build_user_table(user, request)])
            if isinstance(item, str | Real):
                items = np.array([get_known_index(self.catalogue, item, "item")], np.int32)
                lists = self.find_related_items(items, request, by)
                return iter([pl.DataFrame(flatten_lists(self.data, lists, request.offset)[1])])
            items = self._encode_items(item, read_options)
            self._get_finder(by)  # An invalid `by` raises here, before any output is written.
        return self._iter_item_tables(items, request, by, threads)

    def find_related_items(self, items: Ints, request: ListRequest, by: Relation = "blend") -> TopK:
        """Return the first `request.depth` related items of each of the item indices `items`.

        Raises:
            CuveeError: `by` is unknown, or the model has no evidence of that kind.
        """
        find_neighbours, excluded_mask = self._get_finder(by), request.excluded_mask

        def rank_items(depth: int, allowed_mask: Mask | None) -> TopK:
            if allowed_mask is None:
                return find_neighbours(items, depth, excluded_mask)
            mask = ~allowed_mask if excluded_mask is None else ~allowed_mask | excluded_mask
            return find_neighbours(items, depth, mask)

        pinned = None
        if (rules := request.rules.list_rules) and len(pins := rules.pinned_items):
            # A pin is listed even where it is unrelated, with the score 0.
            is_pinned = np.zeros(len(self.catalogue), np.bool_)
            is_pinned[pins] = True
            related = rank_items(len(pins), is_pinned)
            scores = np.where(related.items[:, None] == pins[:, None], related.scores[:, None], 0)
            is_eligible = pins != items[:, None]
            if excluded_mask is not None:
                is_eligible &= ~excluded_mask[pins]
            pinned = TopK(np.where(is_eligible, pins, -1), scores.sum(axis=2))
        return request.rules.select_top_k(rank_items, request.depth, pinned)

    @cached_property
    def _related_items(self) -> RelatedItems:
        return RelatedItems(require_histories(self.data), self.relevance_threshold)

    def _get_finder(self, by: Relation) -> _FindNeighbours:
        if not isinstance(self.data, DatasetMetadata):
            return self._related_items.get_scorer(by).find_neighbours
        if by not in ("blend", "users"):
            raise CuveeError(f"a model fitted on partitions supports by=blend or users; got {by!r}")
        return self._find_by_factors

    def _find_by_factors(
        self, indices: Ints, k: int, excluded_mask: Mask | None, of_users: bool = False
    ) -> TopK:
        lists = []
        for index in indices:
            scores = compute_model_similarity(self.base_models, self.data, index, of_users=of_users)
            scores[index] = 0
            if excluded_mask is not None:
                scores[excluded_mask] = 0
            lists.append(select_top_k(np.where(scores > 0, scores, -np.inf)[None], k))
        return _concatenate_lists(lists)

    def _build_user_table(self, user: Any, request: ListRequest) -> pl.DataFrame:
        index = np.array([get_known_index(self.data.users, user, "user")], np.int32)
        (users,), (scores,) = self._find_by_factors(index, request.depth, None, of_users=True)
        columns = np.flatnonzero(users >= 0)[request.offset :]
        user_ids = self.data.users.decode(users[columns])
        return pl.DataFrame({"user": user_ids, "rank": columns + 1, "score": scores[columns]})

    def _encode_items(self, source: Any, read_options: dict[str, Any]) -> Ints:
        if source is None:
            return np.arange(len(self.catalogue), dtype=np.int32)
        keys = read_external_ids(source, **read_options)
        items = self.catalogue.encode(keys)
        if len(unknown := keys.filter(items < 0)):
            if len(unknown) == len(keys):
                raise CuveeError(f"the model does not know the item {unknown[0]!r}")
            progress.log_message(
                f"{len(unknown):,} of {len(keys):,} items are unknown and get no related items, "
                f"such as {unknown[0]!r}."
            )
        return items[items >= 0]

    def _iter_item_tables(
        self, items: Ints, request: ListRequest, by: Relation, threads: int | None
    ) -> Iterator[pl.DataFrame]:
        def find_span(start: int, stop: int, batch: Ints) -> TopK:
            return self.find_related_items(batch[start:stop], request, by)

        batch_size = _ROWS_PER_TABLE // max(request.depth, 10)
        for start, stop in spans(len(items), batch_size) or [(0, 0)]:
            batch = items[start:stop]
            with limit_threads(threads):
                lists = _concatenate_lists(
                    over(spans(len(batch), _ITEMS_PER_TASK), find_span, batch)
                )
            row, columns = flatten_lists(self.data, lists, request.offset)
            yield pl.DataFrame({"source_item": self.data.items.decode(batch[row])} | columns)


def _concatenate_lists(parts: list[TopK]) -> TopK:
    if not parts:
        return TopK(np.empty((0, 0), np.int32), np.empty((0, 0), np.float32))
    return TopK(*map(np.concatenate, zip(*parts, strict=True)))
