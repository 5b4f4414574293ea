"""The fitted SVDe: a factor model and its time terms (see `time_terms`)."""

from dataclasses import replace
from typing import Annotated, Any, Self

import numpy as np

from cuvee.arrays import Floats, Ints, Mask, rows_of
from cuvee.compute.simd import allocate_padded
from cuvee.compute.threads import parallel_map, spans, split_rows_by_nnz
from cuvee.data.ratings import Pairs, Ratings
from cuvee.models.factorization.extended import ExtendedFactors, restore_rows
from cuvee.models.factorization.implicit_factors import sum_binned_factors
from cuvee.models.factorization.time_terms import USER_TERM_COUNT, TimeWeights, apply_time_terms
from cuvee.models.factorization.timeline import FREQUENCY_BIN_COUNT, TimeFeatures, Timeline
from cuvee.stored import Precision, Shape, Sizes

_FOLD_IN_EPOCHS = 8
"""SGD passes over a new user's ratings, to learn that user's time terms."""
_MAX_FOLD_IN_RATE = 0.3
_BATCH_ROWS = 1 << 22

_ITEM_FIELDS = (
    "item_terms",
    "period_factors",
    "frequency_factors",
    "period_implicit",
    "frequency_implicit",
)


class TimedFactors(ExtendedFactors, tag="timed_factors"):
    """A factor model with time terms. A disabled term is None."""

    timeline: Annotated[Timeline, Sizes(days="days", periods="periods")]
    user_hyperparameters: Annotated[Floats, Shape(USER_TERM_COUNT, 2)]
    """For each user term, its learning rate summed over all epochs, and its penalty."""
    user_terms: Annotated[Floats, Shape("users", 2)]
    day_terms: Annotated[Floats, Shape("days", 2)]
    item_terms: Annotated[Floats, Shape("items", "classes")]
    drift_factors: Annotated[Floats, Shape("users", "k"), Precision(8)] | None
    day_factors: Annotated[Floats, Shape("days", "k"), Precision(8)] | None
    period_factors: Annotated[Floats, Shape("items", "periods", "k"), Precision(8)] | None
    frequency_factors: (
        Annotated[Floats, Shape("items", FREQUENCY_BIN_COUNT, "k"), Precision(8)] | None
    )
    period_implicit: Annotated[Floats, Shape("items", "periods", "k"), Precision(8)] | None = None
    frequency_implicit: (
        Annotated[Floats, Shape("items", FREQUENCY_BIN_COUNT, "k"), Precision(8)] | None
    ) = None

    def check_invariants(self) -> None:
        super().check_invariants()
        period_count, day_count = self.timeline.periods, len(self.timeline.day_key)
        weights = [
            table for table in (self.period_factors, self.period_implicit) if table is not None
        ]
        period_counts = {
            self.item_terms.shape[1] - FREQUENCY_BIN_COUNT,
            *(table.shape[1] for table in weights),
        }
        if period_counts != {period_count} or len(self.day_terms) != day_count:
            raise ValueError(
                "the shapes of the time terms do not match the timeline's periods and days"
            )

    def predict(self, pairs: Pairs) -> Floats:
        return self._predict_in_batches(pairs, in_training=False)

    def predict_training(self, data: Ratings) -> Floats:
        return self._predict_in_batches(data.to_pairs(), in_training=True)

    def predict_rows(self, rows: Ratings) -> Floats:
        return self.predict_training(rows)

    def score_items(self, users: Ints, items: int, time: int) -> Floats:
        query = Pairs(users, users, np.full(len(users), time, np.int32))
        user_features = self.timeline.compute_features(query, in_training=False)
        columns: list[np.ndarray] = [np.repeat(column, items) for column in user_features]
        features = TimeFeatures(*columns)._replace(
            item=np.tile(np.arange(items, dtype=np.int32), len(users))
        )
        scores = super().score_items(users, items, time)
        return scores + self._predict_time_terms(features).reshape(scores.shape)

    def for_users(self, data: Ratings) -> Self:
        if data.time is None:  # Ratings without times are dated at the end of the training data.
            data = replace(data, time=np.full(len(data), self.timeline.end_time, np.int32))
        timeline = self.timeline.for_users(data)
        features = timeline.compute_features(data.to_pairs(), in_training=True)
        prior_means = self.user_prior.compute_means(data.known)
        if self.period_implicit is not None:
            prior_means += sum_binned_factors(data, features.period, self.period_implicit)
        if self.frequency_implicit is not None:
            prior_means += sum_binned_factors(data, features.frequency, self.frequency_implicit)

        users, day_count, width = len(data.users), len(timeline.day_key), prior_means.shape[1]
        model = replace(
            self,
            timeline=timeline,
            user_bias=np.zeros(users, np.float32),
            user_factors=prior_means,
            user_terms=np.zeros((users, 2), np.float32),
            day_terms=np.zeros((day_count, 2), np.float32),
            drift_factors=None if self.drift_factors is None else allocate_padded(users, width),
            day_factors=None if self.day_factors is None else allocate_padded(day_count, width),
        )
        model = model._solve_around_means(
            data, data.value - model._predict_time_terms(features), prior_means
        )
        model._train_user_terms(data, features)
        return model._solve_around_means(
            data, data.value - model._predict_time_terms(features), prior_means
        )

    def get_weights(self) -> TimeWeights:
        """Return views of the parameters in the layout of `apply_time_terms`."""
        width = self.user_factors.shape[1]
        vectors = self.drift_factors, self.day_factors, self.period_factors, self.frequency_factors
        return TimeWeights(
            self.user_bias[:, None],
            self.item_bias[:, None],
            self.user_factors,
            self.item_factors,
            self.user_terms,
            self.day_terms,
            self.item_terms,
            *(
                np.empty((0, width), np.float32) if matrix is None else matrix.reshape(-1, width)
                for matrix in vectors
            ),
        )

    def _predict_in_batches(self, pairs: Pairs, in_training: bool) -> Floats:
        out = super().predict(pairs)
        for start, stop in spans(len(pairs), _BATCH_ROWS):
            batch = pairs.take(slice(start, stop))
            out[start:stop] += self._predict_time_terms(
                self.timeline.compute_features(batch, in_training=in_training)
            )
        return out

    def _predict_time_terms(self, features: TimeFeatures) -> Floats:
        """Return the time terms' contribution, in the units of the targets."""
        out = np.empty(len(features.user), np.float32)
        arguments = features, self.get_weights(), self.user_hyperparameters, out[:0], out
        parallel_map(lambda span: apply_time_terms(np.array([span]), *arguments), spans(len(out)))
        return out * np.float32(self.std)

    def _train_user_terms(self, data: Ratings, features: TimeFeatures) -> None:
        """Train the user terms in place, with the same total learning rate as in training."""
        target = (data.value - np.float32(self.mean)) / np.float32(self.std)
        weights, scratch = self.get_weights(), np.empty_like(target)
        schedule = np.tile(self.user_hyperparameters, (_FOLD_IN_EPOCHS, 1, 1))
        schedule[:, :, 0] *= np.arange(2 * _FOLD_IN_EPOCHS - 1, 0, -2)[:, None] / _FOLD_IN_EPOCHS**2
        schedule[:, :, 0] = np.minimum(schedule[:, :, 0], _MAX_FOLD_IN_RATE)

        def train_user_range(users: tuple[int, int]) -> None:
            for hyperparameters in schedule:
                apply_time_terms(
                    data.rows.offsets[np.array([users])],
                    features,
                    weights,
                    hyperparameters,
                    target,
                    scratch,
                )

        parallel_map(train_user_range, split_rows_by_nnz(data.rows.offsets))

    def _reindex_items(self, old_item: Ints) -> Self:
        weights = {name: getattr(self, name) for name in _ITEM_FIELDS}
        reindexed: dict[str, Any] = {
            name: rows_of(matrix, old_item)
            for name, matrix in weights.items()
            if matrix is not None
        }
        return replace(super()._reindex_items(old_item), **reindexed)

    def _restore_users(self, old: Self, old_user: Ints, restore_mask: Mask) -> Self:
        day_key, source = self.timeline.merge_days(old.timeline, old_user, restore_mask)

        def restore_user_rows(current: np.ndarray | None, previous: np.ndarray | None) -> Any:
            return (
                None
                if current is None or previous is None
                else restore_rows(current, previous, old_user, restore_mask)
            )

        def restore_day_rows(current: np.ndarray | None, previous: np.ndarray | None) -> Any:
            return (
                None
                if current is None or previous is None
                else np.concatenate([current, previous])[source]
            )

        timeline = replace(
            self.timeline,
            user_time_range=restore_user_rows(
                self.timeline.user_time_range, old.timeline.user_time_range
            ),
            day_key=day_key,
            day_rating_count=restore_day_rows(
                self.timeline.day_rating_count, old.timeline.day_rating_count
            ),
        )
        return replace(
            super()._restore_users(old, old_user, restore_mask),
            timeline=timeline,
            user_terms=restore_user_rows(self.user_terms, old.user_terms),
            drift_factors=restore_user_rows(self.drift_factors, old.drift_factors),
            day_terms=restore_day_rows(self.day_terms, old.day_terms),
            day_factors=restore_day_rows(self.day_factors, old.day_factors),
        )
