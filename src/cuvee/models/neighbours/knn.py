"""K nearest neighbours: a weighted mean of residuals over similar items or similar users."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from cuvee.arrays import Floats, Ints, Longs, rows_of
from cuvee.compute.kernel import kernel
from cuvee.compute.threads import over, spans
from cuvee.data.csr import CSRPattern
from cuvee.data.ratings import DAY, Pairs, Ratings
from cuvee.models.base import DatasetDelta, Fitted, Model, Search, TrainingContext
from cuvee.models.effects.model import FittedGlobalEffects, GlobalEffects
from cuvee.models.neighbours.correlations import (
    CORRELATION_SCALE,
    Correlation,
    NeighbourLists,
    NeighbourSearch,
    QuantisedCorrelations,
)
from cuvee.models.time_options import NeedsTimes
from cuvee.stored import Precision, Shape, Sizes, Stored

_DEFAULT_DAMPING = {"pearson": 0.03, "spearman": 0.03, "set": 0.6, "mse": 0.25}
"""Used without a validation set; the values are for `shrinkage=100`."""
_DAMPING_GRID = 2.0 ** np.arange(-12, 7)

_USER_PAIR_COUNT = 3.5e9
_USER_PAIRS_PER_RATING = 512, 2048
"""User KNN compares about so many pairs of ratings in all, within this range for each rating.

An item's raters grow in number with the data, unlike a user's items. So only the most active users
can be neighbours; shrinkage favours them anyway.
"""

_FOLD_COUNT = 3
"""Training ratings are predicted from correlations that exclude their fold of users."""

_STALE_FRACTION = 0.2
"""An update recomputes an item's neighbours if its rating count changed by this fraction."""


class ItemKNN(Model):
    """Predicts from the user's ratings of the items most correlated with the target item."""

    is_user_based: ClassVar[bool] = False

    neighbours: Annotated[int, Field(ge=1, le=100_000), Search(5, 200)] = 30
    """The maximum number of neighbours in one prediction."""
    correlation: Correlation = "pearson"
    """The similarity measure between two items, or two users."""
    shrinkage: Annotated[float, Field(ge=0), Search(5, 2000)] = 400
    """The number of common ratings at which a correlation is shrunk by half."""
    damping: Annotated[float | None, Field(gt=0), Search(1e-3, 10)] = None
    """The weight of a zero residual in the mean; by default, selected on the validation set."""
    decay_days: Annotated[float | None, Field(gt=0), Search(1, 5000), NeedsTimes()] = None
    """A rating this many days from the query has its correlation divided by e."""
    candidates: Annotated[int, Field(ge=1), Search(64, 2048)] = 512
    """The number of most correlated neighbours stored for each item or user."""

    @property
    def default_damping(self) -> float:
        """The damping without a validation set. It scales with the weights, as they shrink."""
        return _DEFAULT_DAMPING[self.correlation] * (150 / (self.shrinkage + 50)) ** 1.4

    def train(self, data: Ratings, run: TrainingContext) -> FittedItemKNN:
        baseline, residuals = self._fit_baseline(data, run)
        neighbours = self.build_neighbour_search(residuals).find_neighbours()
        fitted = self._build_model(baseline, residuals, neighbours, residuals.rows.column_counts)
        if self.damping is None and run.probe:
            run.settled["damping"] = damping = fitted.select_damping(run.probe)
            return replace(fitted, config=self.replace(damping=damping))
        return fitted

    def update(
        self, fitted: Fitted, data: Ratings, change: DatasetDelta, run: TrainingContext
    ) -> FittedItemKNN:
        assert isinstance(fitted, FittedItemKNN)
        baseline, residuals = self._fit_baseline(data, run)
        old_index = change.old_user if self.is_user_based else change.old_item
        current_counts = residuals.rows.column_counts
        rating_counts = rows_of(fitted.rating_counts, old_index)
        is_stale = abs(current_counts - rating_counts) > _STALE_FRACTION * rating_counts
        stale = np.flatnonzero(is_stale).astype(np.int32)
        recomputed = self.build_neighbour_search(residuals).find_neighbours(stale)
        source_rows = old_index.copy()
        source_rows[stale] = len(fitted.rating_counts) + np.arange(len(stale))
        rating_counts[stale] = current_counts[stale]
        neighbours = fitted.neighbours.reindex(old_index).concatenate(recomputed)
        neighbours = neighbours.select_rows(source_rows)
        return fitted.config._build_model(baseline, residuals, neighbours, rating_counts)

    def build_neighbour_search(self, residuals: ResidualMatrix) -> NeighbourSearch:
        max_pairs = None
        if self.is_user_based:
            max_pairs = _USER_PAIR_COUNT / max(len(residuals.rows), 1)
            max_pairs = float(np.clip(max_pairs, *_USER_PAIRS_PER_RATING))
        options = self.correlation, self.shrinkage, self.candidates, max_pairs
        return NeighbourSearch(residuals.rows, residuals.residual, *options)

    def _fit_baseline(
        self, data: Ratings, run: TrainingContext
    ) -> tuple[FittedGlobalEffects, ResidualMatrix]:
        baseline = GlobalEffects(effects=2).train(data, run)
        residuals = ResidualMatrix.from_ratings(data, baseline, self.decay_days is not None)
        return baseline, residuals.transposed() if self.is_user_based else residuals

    def _build_model(
        self,
        baseline: FittedGlobalEffects,
        residuals: ResidualMatrix,
        neighbours: NeighbourLists,
        rating_counts: Longs,
    ) -> FittedItemKNN:
        fitted_class = FittedUserKNN if self.is_user_based else FittedItemKNN
        return fitted_class(self, baseline, residuals, neighbours, rating_counts)


class UserKNN(ItemKNN):
    """Predicts from the item's ratings by the users most correlated with the target user."""

    is_user_based: ClassVar[bool] = True


class ResidualMatrix(Stored, tag="residual_matrix"):
    """The baseline's standardised residuals, as a sparse matrix."""

    rows: Annotated[CSRPattern, Sizes(rows="rows", column_count="columns", entries="entries")]
    residual: Annotated[Floats, Shape("entries"), Precision(6)]
    time: Annotated[Ints, Shape("entries")] | None

    @classmethod
    def from_ratings(
        cls, data: Ratings, baseline: FittedGlobalEffects, keep_times: bool
    ) -> ResidualMatrix:
        residual = baseline.compute_standardised_residuals(data)
        return cls(data.rows, residual, data.time if keep_times else None)

    def transposed(self) -> ResidualMatrix:
        rows, order = self.rows.transpose
        time = None if self.time is None else self.time[order]
        return ResidualMatrix(rows, self.residual[order], time)


class FittedItemKNN(Fitted, tag="fitted_item_knn"):
    """baseline + sum(w z) / (sum(w) + damping), where w is a neighbour's squared correlation."""

    config: ItemKNN
    baseline: FittedGlobalEffects
    residuals: Annotated[ResidualMatrix, Sizes(rows="users", columns="items")]
    neighbours: Annotated[NeighbourLists, Sizes(rows="items", column_count="items")]
    rating_counts: Annotated[Longs, Shape("items")]
    """Each item's rating count when its neighbours were computed."""
    is_folded_in: bool = False
    """Whether the users come from `for_users`, and so took no part in the correlations."""

    def predict(self, pairs: Pairs) -> Floats:
        return self._predict_with(pairs, self.neighbours)

    def predict_training(self, data: Ratings) -> Floats:
        # A rating is not its own neighbour, but it still leaks through its item's correlations.
        pairs, out = data.to_pairs(), np.empty(len(data), np.float32)
        if self.is_folded_in:
            return self.predict(pairs)
        user_fold = (np.arange(self.residuals.rows.row_count) % _FOLD_COUNT).astype(np.uint8)
        search = self.config.build_neighbour_search(self.residuals)
        for fold in range(_FOLD_COUNT):
            holdout_mask = user_fold[self._orient_pairs(pairs).user] == fold
            neighbours = search.find_neighbours(user_mask=user_fold != fold)
            out[holdout_mask] = self._predict_with(pairs.take(holdout_mask), neighbours)
            del neighbours  # Otherwise two folds' lists are in memory at once.
        return out

    def for_users(self, data: Ratings) -> FittedItemKNN:
        baseline = self.baseline.for_users(data)
        residuals = ResidualMatrix.from_ratings(data, baseline, self.residuals.time is not None)
        return replace(self, baseline=baseline, residuals=residuals, is_folded_in=True)

    def select_damping(self, validation_set: Ratings) -> float:
        """Return the damping with the lowest squared error on `validation_set`."""
        pairs = validation_set.to_pairs()
        target = (validation_set.value - self.baseline.predict(pairs)) / self.baseline.std
        weighted_sum, weight = self._sum_neighbours(pairs, self.neighbours)
        errors = [
            np.square(target - weighted_sum / (weight + damping)).sum() for damping in _DAMPING_GRID
        ]
        return float(_DAMPING_GRID[np.argmin(errors)])

    def _orient_pairs(self, pairs: Pairs) -> Pairs:
        """Return `pairs` with `user` indexing the rows of `residuals`."""
        return pairs

    def _predict_with(self, pairs: Pairs, neighbours: NeighbourLists) -> Floats:
        weighted_sum, weight = self._sum_neighbours(pairs, neighbours)
        weight += self.config.damping or self.config.default_damping
        return self.baseline.predict(pairs) + self.baseline.std * weighted_sum / weight

    def _sum_neighbours(self, pairs: Pairs, neighbours: NeighbourLists) -> tuple[Floats, Floats]:
        """Return sum(w z) and sum(w) for each pair."""
        pairs, matrix, config = self._orient_pairs(pairs), self.residuals, self.config
        query_time, rating_time, decay_rate = pairs.user, pairs.user, 0.0  # Unread placeholders.
        if config.decay_days and matrix.time is not None and pairs.time is not None:
            query_time, rating_time = pairs.time, matrix.time
            decay_rate = 2 / (config.decay_days * DAY)
        sums, order = np.zeros((2, len(pairs)), np.float32), pairs.sort_known_by_user()
        over(
            spans(len(order), max(1 << 13, matrix.rows.column_count // 16)),
            _sum_rated_neighbours,
            (order, pairs.user, pairs.item, query_time),
            (matrix.rows.offsets, matrix.rows.indices, matrix.residual, rating_time),
            (neighbours.offsets, neighbours.indices, neighbours.correlation),
            matrix.rows.column_count,
            config.neighbours,
            decay_rate,
            sums,
        )
        return sums[0], sums[1]


class FittedUserKNN(FittedItemKNN, tag="fitted_user_knn"):
    """Item KNN on the transpose. The neighbours are always training users, also after a fold-in."""

    residuals: Annotated[ResidualMatrix, Sizes(rows="items", columns="training_users")]
    neighbours: Annotated[NeighbourLists, Sizes(rows="users", column_count="training_users")]
    rating_counts: Annotated[Longs, Shape("training_users")]

    def for_users(self, data: Ratings) -> FittedUserKNN:
        baseline = self.baseline.for_users(data)
        residual = baseline.compute_standardised_residuals(data)
        neighbours = self._search.find_neighbours_of_new_items(data.rows, residual)
        return replace(self, baseline=baseline, neighbours=neighbours, is_folded_in=True)

    @cached_property
    def _search(self) -> NeighbourSearch:
        return self.config.build_neighbour_search(self.residuals)

    def _orient_pairs(self, pairs: Pairs) -> Pairs:
        return pairs.transposed()


@kernel
def _sum_rated_neighbours(
    start: int,
    stop: int,
    queries: tuple[Longs, Ints, Ints, Ints],
    matrix: tuple[Longs, Ints, Floats, Ints],
    neighbours: tuple[Longs, Ints, QuantisedCorrelations],
    item_count: int,
    max_neighbours: int,
    decay_rate: float,
    sums: Floats,
) -> None:
    """Scan each item's list for the first `max_neighbours` items that the user has rated."""
    order, user, item, query_time = queries
    offsets, rated_item, residual, rating_time = matrix
    list_offsets, neighbour, correlation = neighbours
    entry_by_item = np.zeros(item_count, np.uint32)  # 1 + the user's entry in `matrix`, or 0.
    matches, current_user = np.empty(min(max_neighbours, item_count) + 1, np.int64), -1
    for n in order[start:stop]:
        u, i = user[n], item[n]
        if u != current_user:
            if current_user >= 0:
                for j in rated_item[offsets[current_user] : offsets[current_user + 1]]:
                    entry_by_item[j] = 0
            for entry in range(offsets[u], offsets[u + 1]):
                entry_by_item[rated_item[entry]] = entry + 1
            current_user = u
        match_count = 0
        for index in range(np.uint64(list_offsets[i]), np.uint64(list_offsets[i + 1])):
            matches[match_count] = index
            match_count += entry_by_item[np.uint32(neighbour[index])] != 0
            if match_count == len(matches) - 1:
                break
        weighted_sum = weight_sum = np.float32(0)
        for index in matches[:match_count]:
            entry = entry_by_item[neighbour[index]] - 1
            weight = np.float32(correlation[index] / CORRELATION_SCALE) ** 2
            if decay_rate:
                seconds = abs(np.int64(query_time[n]) - rating_time[entry])
                weight *= math.exp(np.float32(-decay_rate * seconds))
            weighted_sum += weight * residual[entry]
            weight_sum += weight
        sums[0, n], sums[1, n] = weighted_sum, weight_sum
