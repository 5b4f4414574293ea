"""SVD++: r = mean + b_u + b_i + q_i . (p_u + s_u), where s_u sums a vector for each known item."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import Field

from cuvee.data.csr import CSRPattern
from cuvee.data.ratings import Ratings
from cuvee.models.base import Search, TrainingContext
from cuvee.models.factorization.implicit_factors import ImplicitFactorTrainer
from cuvee.models.factorization.regularization import FACTOR_CURVATURE, compute_factor_penalties
from cuvee.models.factorization.sgd import SGDFactorization, SGDTrainer
from cuvee.models.factors import Factors

ImplicitPenalty = Annotated[float, Field(ge=1e-6, le=1e9), Search(1, 300)]


class SVDpp(SGDFactorization):
    """SVD++: matrix factorization that also learns from which items a user has rated."""

    implicit_penalty: ImplicitPenalty = 50.0
    """The L2 penalty on each item's implicit factors y."""

    def _train_with_penalty(self, data: Ratings, run: TrainingContext, penalty: float) -> Factors:
        trainer = SVDppTrainer(self, data, run, penalty)
        return self.run_epochs(data, run, trainer.train_epoch, trainer.get_model)


class SVDppTrainer(SGDTrainer):
    """An SGD trainer whose `p` holds p_u + s_u. See `ImplicitFactorTrainer` for feature groups."""

    def __init__(
        self,
        model: SVDpp,
        data: Ratings,
        run: TrainingContext,
        penalty: float,
        extra_feature_groups: Sequence[tuple[CSRPattern, float]] = (),
        *,
        keep_order: bool = False,
    ) -> None:
        super().__init__(model, data, run, penalty, has_prior_means=True, keep_order=keep_order)
        feature_groups = [(data.known, model.implicit_penalty), *extra_feature_groups]
        self.implicit_trainer = ImplicitFactorTrainer(data, feature_groups, model.factors)
        prior_precision = compute_factor_penalties(self.user_prior, data.rows.counts)
        # When s_u changes, the optimal factors move by the prior's fraction of the total precision.
        self._tracking = (
            prior_precision / (prior_precision + FACTOR_CURVATURE * data.rows.counts)
        ).astype(np.float32)
        # A user with only hidden pairs carries no information about y.
        self.implicit_trainer.set_user_weights(
            np.where(data.rows.counts, prior_precision, np.float32(1e-6))
        )

    def train_epoch(self, epoch: int) -> float:
        error = super().train_epoch(epoch)
        assert self.prior_means is not None
        self.implicit_trainer.refit(self.p, self.prior_means, self._tracking, 0.0)
        return error

    def get_model(self) -> Factors:
        prior = replace(self.user_prior, implicit_factors=self.implicit_trainer.get_factors(0))
        return replace(super().get_model(), user_prior=prior)
