"""Fold-in and incremental updates for factor models with additional terms."""

from dataclasses import fields, replace
from typing import Any, Self

import numpy as np

from cuvee.arrays import Floats, Ints, Mask, rows_of
from cuvee.compute.simd import pad_matrix
from cuvee.data.ratings import Ratings
from cuvee.models.base import DatasetDelta
from cuvee.models.factors import Factors
from cuvee.models.least_squares import solve_rows


class ExtendedFactors(Factors):
    """`Factors` with additional terms. Subclasses define `for_users` and extend the rest."""

    @property
    def base_factors(self) -> Factors:
        """The model without its additional terms."""
        return Factors(**get_base_fields(self))

    def apply_update(self, data: Ratings, change: DatasetDelta) -> Self:
        model = self._reindex_items(change.old_item)
        changed_mask = _build_mask(change.changed_users, len(data.users))
        changed_data = data.take(changed_mask[data.user])
        model = model.for_users(changed_data)._restore_users(self, change.old_user, ~changed_mask)

        item_data = data.take(_build_mask(change.changed_items, len(data.items))[data.item])
        extra_terms = model.predict_rows(item_data) - model.base_factors.predict(
            item_data.to_pairs()
        )
        by_item = item_data.replace_values(item_data.value - extra_terms).transposed()
        base_model = (
            model.base_factors.transposed()._refit_users(by_item, change.changed_items).transposed()
        )
        model = replace(model, **get_base_fields(base_model))
        return model.for_users(changed_data)._restore_users(self, change.old_user, ~changed_mask)

    def for_users(self, data: Ratings) -> Self:
        raise NotImplementedError

    def predict_rows(self, rows: Ratings) -> Floats:
        """Predict a subset of the training rows as training did, without leaving any row out."""
        return self.predict(rows.to_pairs())

    def _reindex_items(self, old_item: Ints) -> Self:
        """Reorder the item parameters, given each item's old index, or -1 for zeros."""
        return replace(
            self,
            **get_base_fields(self.base_factors.transposed()._reindex_users(old_item).transposed()),
        )

    def _restore_users(self, old: Self, old_user: Ints, restore_mask: Mask) -> Self:
        """Return a copy with the parameters of `old` for the users in `restore_mask`."""
        return replace(
            self,
            user_bias=restore_rows(self.user_bias, old.user_bias, old_user, restore_mask),
            user_factors=restore_rows(self.user_factors, old.user_factors, old_user, restore_mask),
        )

    def _solve_around_means(self, data: Ratings, target: Floats, prior_means: Floats) -> Self:
        """Solve for each user's bias and factors, regularized towards `prior_means`.

        `target` holds the ratings minus the additional terms.
        """
        mean_model = replace(
            self.base_factors,
            user_bias=np.zeros(len(prior_means), np.float32),
            user_factors=pad_matrix(prior_means),
        )
        residuals = (target - mean_model.predict(data.to_pairs())) / np.float32(self.std)
        prior = replace(self.user_prior, implicit_factors=None)
        bias, factors = solve_rows(data.rows, residuals, self.item_factors, prior)
        factors += prior_means
        return replace(self, user_bias=bias, user_factors=factors)


def get_base_fields(model: Factors) -> dict[str, Any]:
    """Return the fields of `model` that `Factors` declares."""
    return {field.name: getattr(model, field.name) for field in fields(Factors)}


def restore_rows(
    current: np.ndarray, old: np.ndarray, old_user: Ints, restore_mask: Mask
) -> np.ndarray:
    """Return a copy of `current` with the rows of `old` for the users in `restore_mask`."""
    merged = current.copy()
    merged[restore_mask] = rows_of(old, old_user[restore_mask])
    return merged


def _build_mask(indices: Ints, size: int) -> Mask:
    mask = np.zeros(size, np.bool_)
    mask[indices] = True
    return mask
