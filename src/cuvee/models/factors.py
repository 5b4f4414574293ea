"""The fitted factor model that SGD, ALS, conjugate gradient and Gibbs sampling all produce."""

from dataclasses import replace
from typing import Annotated, Self

import numpy as np

from cuvee.arrays import Floats, Ints, rows_of
from cuvee.compute.kernel import kernel
from cuvee.compute.simd import LANES, dot
from cuvee.compute.threads import over, spans
from cuvee.data.csr import CSRPattern
from cuvee.data.ratings import Pairs, Ratings
from cuvee.models.base import DatasetDelta, Fitted
from cuvee.models.least_squares import Prior, solve_rows
from cuvee.stored import Precision, Shape, Sizes


class Factors(Fitted, tag="factors"):
    """mean + std * (b_u + b_i + p_u . q_i). The parameters of an unknown user or item are zero.

    The factor matrices are padded to the SIMD width (see `compute.simd`).
    """

    mean: float
    std: float
    user_bias: Annotated[Floats, Shape("users")]
    item_bias: Annotated[Floats, Shape("items")]
    user_factors: Annotated[Floats, Shape("users", "k"), Precision(7)]
    item_factors: Annotated[Floats, Shape("items", "k"), Precision(7)]
    user_prior: Annotated[Prior, Sizes(k="k", others="items")]
    item_prior: Annotated[Prior, Sizes(k="k", others="users")]

    def check_invariants(self) -> None:
        if self.user_factors.shape[1] % LANES:
            raise ValueError(f"the width of user_factors is not padded to a multiple of {LANES}")

    def predict(self, pairs: Pairs) -> Floats:
        out = np.empty(len(pairs), np.float32)
        weights = self.user_bias, self.item_bias, self.user_factors, self.item_factors
        over(spans(len(pairs)), _predict_pairs, pairs.user, pairs.item, *weights, out)
        out *= self.std
        out += self.mean
        return out

    def score_items(self, users: Ints, items: int, time: int) -> Floats:
        scores = (rows_of(self.user_factors, users) * self.std) @ self.item_factors.T
        scores += self.item_bias * self.std + self.mean
        scores += rows_of(self.user_bias, users)[:, None] * self.std
        return scores

    def for_users(self, data: Ratings) -> Factors:
        bias, factors = self._solve_users(data.rows, data.value, data.known)
        return replace(self, user_bias=bias, user_factors=factors)

    def transposed(self) -> Self:
        """Return the model with users and items swapped."""
        return replace(
            self,
            user_bias=self.item_bias,
            item_bias=self.user_bias,
            user_factors=self.item_factors,
            item_factors=self.user_factors,
            user_prior=self.item_prior,
            item_prior=self.user_prior,
        )

    def apply_update(self, data: Ratings, change: DatasetDelta) -> Factors:
        """Reindex to `data`, and solve again only for users and items whose ratings changed."""
        model = (
            self._reindex_users(change.old_user)
            .transposed()
            ._reindex_users(change.old_item)
            .transposed()
        )
        by_item = data.transposed()
        # Users are solved before and after items, because a new item needs its users' factors.
        model = model._refit_users(data, change.changed_users)
        model = model.transposed()._refit_users(by_item, change.changed_items).transposed()
        return model._refit_users(data, change.changed_users)

    def compute_user_targets(self, rows: CSRPattern, value: Floats) -> Floats:
        """Standardize the `value` of each entry of `rows`, and subtract its item's bias."""
        return (value - self.mean) / self.std - self.item_bias[rows.indices]

    def _solve_users(
        self, rows: CSRPattern, value: Floats, known: CSRPattern
    ) -> tuple[Floats, Floats]:
        target = self.compute_user_targets(rows, value)
        return solve_rows(rows, target, self.item_factors, self.user_prior, known)

    def _reindex_users(self, old_user: Ints) -> Factors:
        return replace(
            self,
            user_bias=rows_of(self.user_bias, old_user),
            user_factors=rows_of(self.user_factors, old_user),
            item_prior=self.item_prior.reindex(old_user),
        )

    def _refit_users(self, data: Ratings, users: Ints) -> Factors:
        """Return a copy in which `users` are solved again from their rows in `data`."""
        rows, positions = data.rows.select_rows(users)
        known = rows if data.hidden is None else data.known.select_rows(users)[0]
        bias, factors = self.user_bias.copy(), self.user_factors.copy()
        bias[users], factors[users] = self._solve_users(rows, data.value[positions], known)
        return replace(self, user_bias=bias, user_factors=factors)


@kernel
def _predict_pairs(
    start: int,
    stop: int,
    user: Ints,
    item: Ints,
    user_bias: Floats,
    item_bias: Floats,
    user_factors: Floats,
    item_factors: Floats,
    out: Floats,
) -> None:
    for n in range(start, stop):
        u, i = user[n], item[n]
        score = np.float32(0)
        if u >= 0:
            score += user_bias[u]
        if i >= 0:
            score += item_bias[i]
        if u >= 0 and i >= 0:
            score += dot(user_factors, u, item_factors, i)
        out[n] = score
