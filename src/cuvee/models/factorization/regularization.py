"""The regularization that the factor models share, and the search for its strength."""

import math
from abc import abstractmethod
from typing import Annotated, Literal

import numpy as np
from pydantic import Field
lazy from scipy.optimize import minimize_scalar

from cuvee.arrays import Floats, Longs
from cuvee.compute.random import create_generator
from cuvee.compute.simd import allocate_padded
from cuvee.data.metadata import Dataset
from cuvee.data.ratings import Ratings
from cuvee.models.base import DatasetDelta, Fitted, Search, TrainingContext
from cuvee.models.epochs import Iterative
from cuvee.models.factors import Factors
from cuvee.models.least_squares import Prior

Penalty = Annotated[float, Field(ge=0, le=1e6)]
Rank = Annotated[int, Field(ge=1, le=4096), Search(8, 256)]

REFERENCE_RATING_COUNT = 100
FACTOR_CURVATURE = 0.05
"""The approximate mean square of a trained factor."""

_SEARCH_RANGE_FACTOR = 10
"""The search covers the default penalty divided and multiplied by this."""
_INITIAL_STD = 0.06


class RegularizedModel(Iterative):
    """A model with one main `penalty`, which can be searched on a validation set."""

    penalty: Penalty | Literal["search"] | None = None

    @property
    def needs_probe(self) -> bool:
        return self.penalty == "search" or super().needs_probe

    def train(self, data: Ratings, run: TrainingContext) -> Factors:
        penalty = self.resolve_penalty(data)
        if self.penalty == "search" and run.probe:
            penalty = run.settled["penalty"] = self._search_penalty(data, run, penalty)
        return self._train_with_penalty(data, run, penalty)

    def resolve_penalty(self, data: Dataset) -> float:
        """Return `penalty` if it is a number, and otherwise the default for `data`."""
        return self.penalty if isinstance(self.penalty, float) else self._get_default_penalty(data)

    def update(
        self, fitted: Fitted, data: Ratings, change: DatasetDelta, run: TrainingContext
    ) -> Fitted:
        assert isinstance(fitted, Factors)
        return fitted.apply_update(data, change)

    @abstractmethod
    def _get_default_penalty(self, data: Dataset) -> float: ...

    @abstractmethod
    def _train_with_penalty(
        self, data: Ratings, run: TrainingContext, penalty: float
    ) -> Factors: ...

    def _search_penalty(self, data: Ratings, run: TrainingContext, default: float) -> float:
        """Minimize the validation loss over the log of the penalty, by Brent's bounded method."""

        def compute_loss(log_ratio: float) -> float:
            trial = TrainingContext(run.seed, run.probe, metric=run.metric)
            fitted = self._train_with_penalty(data, trial, default * math.exp(log_ratio))
            return run.compute_validation_loss(fitted, data)

        log_range = math.log(_SEARCH_RANGE_FACTOR)
        options = {"xatol": 0.1, "maxiter": 12}
        optimum = minimize_scalar(
            compute_loss, bounds=(-log_range, log_range), method="bounded", options=options
        )
        return default * math.exp(optimum.x)


class Factorization(RegularizedModel):
    """A model with a bias and a vector of latent factors for each user and each item."""

    factors: Rank = 32
    """The number of latent factors."""
    penalty: Annotated[Penalty | Literal["search"] | None, Search(0.005, 0.5)] = None
    """The L2 penalty on the factors, per rating.

    The default depends on the sparsity of the data; "search" selects it on a validation set.
    """
    support_penalty: Annotated[float, Field(ge=0, le=1), Search(0, 1, log=False)] = 0.4
    """The fraction of `penalty` that is independent of the rating count.

    It regularizes users and items with few ratings more strongly.
    """
    bias_penalty: Annotated[float, Field(gt=0, le=1e9), Search(0.5, 30)] = 2.5
    """The L2 penalty on each bias, independent of the rating count."""

    def _get_default_penalty(self, data: Dataset) -> float:
        return 0.4 * estimate_noise_level(data)

    def build_priors(self, data: Dataset, penalty: float) -> tuple[Prior, Prior]:
        """Return the user prior and the item prior."""
        return self._build_prior(penalty, data.rows.counts), self._build_prior(
            penalty, data.rows.column_counts
        )

    def initialize_factors(self, counts: Longs, seed: int, purpose: str = "factors") -> Floats:
        """Return small random factors, with zeros for rows whose rating count is zero."""
        factors = allocate_padded(len(counts), self.factors)
        create_generator(seed, purpose).standard_normal(dtype=np.float32, out=factors)
        factors[:, self.factors :] = 0
        factors *= (np.float32(_INITIAL_STD) * (counts > 0))[:, None]
        return factors

    def _build_prior(self, penalty: float, counts: Longs) -> Prior:
        mean_count = min(
            counts.sum() / max(int(np.count_nonzero(counts)), 1), REFERENCE_RATING_COUNT
        )
        constant = float(self.support_penalty * penalty * mean_count) + 1e-3
        return Prior.from_penalties(
            self.factors, constant, self.bias_penalty, (1 - self.support_penalty) * penalty
        )


def estimate_noise_level(data: Dataset) -> float:
    """Estimate the largest singular value of pure noise, as a penalty per rating.

    Normalized by the counts, a noise matrix has singular values up to
    sqrt(users / ratings) + sqrt(items / ratings), and a penalty suppresses those below it.
    """
    active_counts = (
        np.count_nonzero(counts) for counts in (data.rows.counts, data.rows.column_counts)
    )
    return sum(math.sqrt(active_count / max(len(data), 1)) for active_count in active_counts)


def compute_factor_penalties(prior: Prior, counts: Longs) -> Floats:
    """Return the total L2 penalty on the factors of each user or item, given its rating count."""
    constant = prior.penalty[0] if prior.rank else 1.0
    return (constant + prior.penalty_per_rating * counts).astype(np.float32)
