"""Kernel ridge regression from the content of an item to its interactions.

The score of item j is the sum over its content neighbours i of weight[j, i] × affinity[i], where
the affinities are the user's history, expanded with the items of similar users. No item is
its own neighbour, so that warm and cold items are scored alike.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array

from cuvee.arrays import Floats, Ints, Longs, Mask
from cuvee.compute.memory import require_memory
from cuvee.data.csr import compute_kept_offsets
from cuvee.data.ratings import Ratings
from cuvee.errors import CuveeError
from cuvee.models.base import Search, TrainingContext
from cuvee.models.content.neighbours import regress_on_neighbours
from cuvee.models.content.user_graph import UserGraph, sample_interactions
from cuvee.models.content.vectors import build_item_vectors, get_csr_arrays
from cuvee.models.implicit.base import ImplicitModel, replace_users
from cuvee.models.sequential.base import FittedSequenceModel, get_event_log
from cuvee.retrieval.scores import Scores
from cuvee.retrieval.sparse_scores import CSRArrays, SparseScores, sum_item_rows
from cuvee.stored import Precision, Shape

_BYTES_PER_LINK = 48
_COLD_VIEW_NORM = 0.2
"""Stands for the length of a query's scores in the view of cold items. At that, the view's default
weight in the fused score makes up for the collaborative models, which score such items 0."""


class ContentRidge(ImplicitModel):
    """Scores an item by the user's affinity for the items with the most similar attributes."""

    uses_content: ClassVar[bool] = True

    neighbours: Annotated[int, Field(ge=1, le=1000), Search(16, 256)] = 64
    """How many of its most similar items with events each item is regressed on."""
    penalty: Annotated[float, Field(ge=1e-3, le=1e6), Search(0.1, 10)] = 1.0
    """The ridge penalty, relative to an item's similarity of 1 to itself."""
    views: tuple[Annotated[float, Field(ge=0, le=1)], ...] = ()
    """The blend also gets an item's similarity to the history, decayed by each of these factors
    with each step. 0 is the last item or basket alone."""

    def train(self, data: Ratings, run: TrainingContext) -> FittedContentRidge:
        if data.item_attributes is None:
            raise CuveeError("ContentRidge needs the items' titles or attributes: give --items")
        item_count, user_counts = len(data.items), data.rows.column_counts
        require_memory(_BYTES_PER_LINK * item_count * self.neighbours, f"{self!r} on this data")
        interactions = sample_interactions(data.rows, run.seed)
        vectors = build_item_vectors(data.item_attributes, interactions)
        all_items, is_cold = np.arange(item_count, dtype=np.int32), user_counts == 0
        found = regress_on_neighbours(
            vectors, user_counts, all_items, self.neighbours, self.penalty
        )

        # A cold item is no other's neighbour. In a history, it leads to its own neighbours.
        entries = np.flatnonzero(found.items >= 0)
        targets, sources = all_items[entries // self.neighbours], found.items.reshape(-1)[entries]
        mirrored = is_cold[targets]
        coordinates = np.append(sources, targets[mirrored]), np.append(targets, sources[mirrored])
        links = csr_array((np.append(entries, entries[mirrored]), coordinates), (item_count,) * 2)
        return FittedContentRidge(
            get_event_log(data),
            UserGraph.from_interactions(interactions),
            *get_csr_arrays(links)[:2],
            np.maximum(found.weights.reshape(-1)[links.data], 0),
            found.similarities.reshape(-1)[links.data],
            is_cold,
            self.views,
        )

    def estimate_seconds(self, data: Ratings) -> float:
        return 2e-6 * len(data.items) * self.neighbours


class FittedContentRidge(FittedSequenceModel, tag="fitted_content_ridge"):
    """A sparse item × item matrix, with a row for each source item."""

    graph: UserGraph
    offsets: Annotated[Longs, Shape("items+1", splits="links")]
    targets: Annotated[Ints, Shape("links", below="items")]
    weights: Annotated[Floats, Shape("links"), Precision(8)]
    similarities: Annotated[Floats, Shape("links"), Precision(8)]
    cold_mask: Annotated[Mask, Shape("items")]
    view_decays: tuple[float, ...]

    @property
    def item_count(self) -> int:
        return len(self.cold_mask)

    @property
    def view_names(self) -> tuple[str, ...]:
        return "new items", *(f"similarity at decay {decay}" for decay in self.view_decays)

    def score_query(self, users: Ints, item_count: int, time: int) -> SparseScores:
        affinities = self.graph.expand_histories(self.log, users)
        return sum_item_rows(affinities, self._weight_matrices[0], self.item_count)

    def score_views(self, users: Ints, item_count: int, time: int) -> list[Scores]:
        cold_matrix = self._weight_matrices[1]
        cold_users = users if len(cold_matrix[1]) else np.full_like(users, -1)  # Saves the work.
        affinities = self.graph.expand_histories(self.log, cold_users)
        cold_scores = sum_item_rows(affinities, cold_matrix, self.item_count)
        views: list[Scores] = [_ColdItemScores(*cold_scores.arrays, self.item_count)]
        matrix = self.offsets, self.targets, self.similarities
        for decay in self.view_decays:
            views.append(
                sum_item_rows(self.weight_histories(users, decay), matrix, self.item_count)
            )
        return views

    def for_users(self, data: Ratings) -> Self:
        return replace_users(self, "_weight_matrices", log=get_event_log(data))

    @cached_property
    def _weight_matrices(self) -> tuple[CSRArrays, CSRArrays]:
        """The links with a positive weight: all of them, and those to cold items."""

        def select_links(mask: Mask) -> CSRArrays:
            return compute_kept_offsets(self.offsets, mask), self.targets[mask], self.weights[mask]

        is_positive = self.weights > 0
        return select_links(is_positive), select_links(is_positive & self.cold_mask[self.targets])


@dataclass(frozen=True)
class _ColdItemScores(SparseScores):
    """Has a fixed scale, so that an item's normalized score is the same however many are cold."""

    def compute_rms(self) -> Floats:
        rms = _COLD_VIEW_NORM / np.sqrt(self.item_count)
        return np.full(len(self.offsets) - 1, rms, np.float32)
