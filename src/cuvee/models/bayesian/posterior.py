"""The fitted Bayesian model: a factor model, session biases, and optionally a probit link."""

from dataclasses import replace
from typing import Annotated

import numpy as np

from cuvee.arrays import Floats, Ints, Longs, rows_of
from cuvee.compute.simd import pad_matrix
from cuvee.data.csr import CSRPattern
from cuvee.data.ratings import Pairs, Ratings
from cuvee.models.base import DatasetDelta
from cuvee.models.bayesian.features import compute_implicit_weights
from cuvee.models.bayesian.probit import ProbitLink
from cuvee.models.bayesian.session_effects import SessionEffects
from cuvee.models.content.imputation import impute_item_parameters
from cuvee.models.factors import Factors
from cuvee.models.least_squares import solve_rows
from cuvee.stored import Precision, Shape

_FOLD_IN_ITERATIONS = 2
"""Alternations between the factors and the session biases. Probit's latent scores add one."""

_REFIT_GROWTH_RATIO = 1.2
"""An update refits an item once its rating count has grown by this ratio."""


class Posterior(Factors, tag="posterior"):
    """The posterior mean of the predictions, as a factor model."""

    user_features: Annotated[Floats, Shape("items+2", "k"), Precision(7)]
    """The terms of a user's prior mean: each rated item, log rating count, non-empty history."""
    user_feature_bias: Annotated[Floats, Shape("items+2")]
    item_features: Annotated[Floats, Shape("users+2", "k"), Precision(7)]
    item_feature_bias: Annotated[Floats, Shape("users+2")]
    noise_variance: float
    """On the standardised scale of the factors."""
    session_effects: tuple[SessionEffects, ...]
    link: ProbitLink | None
    item_rating_counts: Annotated[Longs, Shape("items")]
    """Each item's rating count when its weights were estimated."""

    def predict(self, pairs: Pairs) -> Floats:
        scores = super().predict(pairs)
        if self.session_effects:
            scores += self._sum_session_biases(pairs)
        return self.link.convert_to_ratings(scores, pairs.user, pairs.item) if self.link else scores

    def score_items(self, users: Ints, items: int, time: int) -> Floats:
        scores = super().score_items(users, items, time)
        queries = Pairs(users, users, np.full(len(users), time, np.int32))  # The item is unused.
        scores += self._sum_session_biases(queries)[:, None]
        if self.link:
            item_indices = np.tile(np.arange(items, dtype=np.int32), len(users))
            self.link.convert_to_ratings(scores.reshape(-1), np.repeat(users, items), item_indices)
        return scores

    def for_users(self, data: Ratings) -> Posterior:
        new_users = np.full(len(data.users), -1, np.int32)
        return self._reindex_users(new_users)._fold_in_users(data)

    def apply_update(self, data: Ratings, change: DatasetDelta) -> Posterior:
        model = self._reindex_users(change.old_user).transposed()
        model = model._reindex_users(change.old_item).transposed()
        sessions = tuple(effects.reindex(change.old_user) for effects in self.session_effects)
        model = replace(model, session_effects=sessions)._refit_users(data, change.changed_users)
        # The posterior mean is more accurate than a point estimate, unless much of the data is new.
        rating_counts = rows_of(self.item_rating_counts, change.old_item)
        has_grown = data.rows.column_counts > _REFIT_GROWTH_RATIO * rating_counts
        items = change.changed_items[has_grown[change.changed_items]]
        if len(items):
            item_data = replace(data, time=None).transposed()
            refitted = model.transposed()._refit_users(item_data, items).transposed()
            model = replace(refitted, session_effects=model.session_effects)
            model = model._refit_users(data, change.changed_users)
        rating_counts[items] = data.rows.column_counts[items]
        model = model._impute_new_items(data, change.old_item)
        if data.user_attributes is not None and (change.old_user < 0).any():
            imputed = model.transposed()._impute_new_items(data.transposed(), change.old_user)
            model = replace(imputed.transposed(), session_effects=model.session_effects)
        return replace(model, item_rating_counts=rating_counts)

    def reset_users(self, known: CSRPattern) -> Posterior:
        """Return the model with each user at the prior mean for the implicit feedback `known`."""
        history = known.to_scipy(compute_implicit_weights(known)[known.row_index])
        count_features = np.stack([np.log1p(known.counts), known.counts > 0], 1, dtype=np.float32)
        bias, factors = (
            history @ weights[:-2] + count_features @ weights[-2:]
            for weights in (self.user_feature_bias, self.user_features)
        )
        return replace(self, user_bias=bias, user_factors=pad_matrix(factors), session_effects=())

    def transposed(self) -> Posterior:
        """Swap users and items, and drop the session biases, which exist only for users."""
        link = self.link
        if link:
            link = replace(link, user_variance=link.item_variance, item_variance=link.user_variance)
        return replace(
            super().transposed(),
            user_features=self.item_features,
            user_feature_bias=self.item_feature_bias,
            item_features=self.user_features,
            item_feature_bias=self.user_feature_bias,
            session_effects=(),
            link=link,
        )

    def _impute_new_items(self, data: Ratings, old_item: Ints) -> Posterior:
        """Return the model with weights from their attributes for new items without ratings."""
        items = np.flatnonzero((old_item < 0) & (data.rows.column_counts == 0)).astype(np.int32)
        if data.item_attributes is None or not len(items):
            return self
        weights = np.column_stack([self.item_bias, self.item_factors])
        weights[items] = impute_item_parameters(data, items, weights)
        return replace(
            self, item_bias=weights[:, 0].copy(), item_factors=pad_matrix(weights[:, 1:])
        )

    def _sum_session_biases(self, pairs: Pairs) -> Floats:
        biases = np.zeros(len(pairs), np.float32)
        for effects in self.session_effects:
            effects.add_biases(biases, pairs)
        return biases * np.float32(self.std)

    def _reindex_users(self, old_user: Ints) -> Posterior:
        """Return the model whose user n is the current user `old_user[n]`; -1 is a new user."""
        features = np.append(old_user, len(self.user_bias) + np.arange(2, dtype=np.int32))
        link = self.link
        if link:
            link = replace(link, user_variance=rows_of(link.user_variance, old_user))
        return replace(
            self,
            user_bias=rows_of(self.user_bias, old_user),
            user_factors=rows_of(self.user_factors, old_user),
            item_features=rows_of(self.item_features, features),
            item_feature_bias=rows_of(self.item_feature_bias, features),
            session_effects=tuple(effects.reindex(old_user) for effects in self.session_effects),
            link=link,
        )

    def _refit_users(self, data: Ratings, users: Ints) -> Posterior:
        """Return the model with the weights of `users` estimated again from `data`."""
        refitted = self._reindex_users(users)._fold_in_users(data.select_users(users))
        bias, factors = self.user_bias.copy(), self.user_factors.copy()
        bias[users], factors[users] = refitted.user_bias, refitted.user_factors
        sessions = tuple(
            old.replace_users(new, users)
            for old, new in zip(self.session_effects, refitted.session_effects, strict=True)
        )
        return replace(self, user_bias=bias, user_factors=factors, session_effects=sessions)

    def _fold_in_users(self, data: Ratings) -> Posterior:
        """Return the model with each user's MAP estimate, given `data` and the item weights."""
        pairs, std = data.to_pairs(), np.float32(self.std)
        sessions = [effects.find_sessions(data) for effects in self.session_effects]
        model = self.reset_users(data.known)
        prior_bias, prior_factors = model.user_bias, model.user_factors
        prior_scores = Factors.predict(model, pairs)
        deviation, session_bias = np.zeros(len(data), np.float32), np.zeros(len(data), np.float32)
        iterations = _FOLD_IN_ITERATIONS + bool(self.link) if self.link or sessions else 1
        for _ in range(iterations):
            if self.link:
                scores = prior_scores + deviation + session_bias
                errors = self.link.compute_expected_errors(scores, data.value)
                target = deviation + session_bias + errors
            else:
                target = (data.value - prior_scores) / std
            bias, factors = solve_rows(
                data.rows, target - session_bias, self.item_factors, self.user_prior
            )
            model = replace(
                model, user_bias=prior_bias + bias, user_factors=prior_factors + factors
            )
            deviation = (Factors.predict(model, pairs) - prior_scores) / std
            for effects, session_index in sessions:
                session_bias -= effects.bias[session_index]
                residual = target - deviation - session_bias
                effects.estimate_biases(session_index, residual, self.noise_variance)
                session_bias += effects.bias[session_index]
        return replace(model, session_effects=tuple(effects for effects, _ in sessions))
