"""Bayesian matrix factorization, which has no regularisation hyperparameter.

    score = b_u + b_i + p_u . q_i + the user's session biases at that time + noise

[p_u, b_u] is normal around a sum of feature vectors for the user's rated items, rating count and
side features; items likewise. Each user and item has its own noise variance. All variances are
sampled too, and a prediction is the posterior mean.
"""

from typing import Annotated, Literal

from pydantic import Field

from cuvee import progress
from cuvee.compute.memory import require_memory
from cuvee.compute.simd import get_padded_width
from cuvee.data.ratings import Ratings
from cuvee.models.base import DatasetDelta, Fitted, Model, Search, TrainingContext
from cuvee.models.bayesian.average import PosteriorAverager
from cuvee.models.bayesian.chain import GibbsChain
from cuvee.models.bayesian.posterior import Posterior
from cuvee.models.epochs import Epochs

Rank = Annotated[int, Field(ge=1, le=510)]


class BayesianMF(Model):
    """Gibbs sampling of a factor model with implicit feedback, side features and session biases."""

    factors: Annotated[Rank | None, Search(6, 62)] = None
    """The rank of each sample; by default, from the data's density. 6, 14, 22 ... are fastest."""
    epochs: Epochs | None = None
    """The number of Gibbs sweeps; by default, from the data's size. More sweeps do not overfit."""
    likelihood: Literal["gaussian", "probit"] = "gaussian"
    """Ordered probit learns the cutpoints between rating levels. Continuous targets always use the
    Gaussian likelihood."""

    def resolve_rank_and_sweeps(self, data: Ratings) -> tuple[int, int]:
        """Return `factors` and `epochs`, with the defaults for `data` where they are None."""
        return self.factors or estimate_rank(data), self.epochs or _choose_sweep_count(data)

    def estimate_seconds(self, data: Ratings) -> float:
        rank, sweep_count = self.resolve_rank_and_sweeps(data)
        return 1e-9 * sweep_count * (len(data) * (30 + 2.5 * rank) + sum(data.shape) * 110 * rank)

    def train(self, data: Ratings, run: TrainingContext) -> Posterior:
        rank, sweep_count = self.resolve_rank_and_sweeps(data)
        run.settled.update(factors=rank, epochs=sweep_count)
        max_rank = get_padded_width(rank + rank // 4)
        require_memory(32 * len(data) + 8 * sum(data.shape) * (4 * rank + 3 * max_rank), repr(self))
        is_ordinal = (
            self.likelihood == "probit" and data.levels is not None and len(data.levels) > 1
        )
        chain = GibbsChain(data, rank, is_ordinal, run.seed)
        burn_in = min(sweep_count // 3, 5 + sweep_count // 8)
        averager = PosteriorAverager(chain, sweep_count - burn_in, max_rank)
        with progress.track_task("BayesianMF", sweep_count) as advance:
            for sweep in range(sweep_count):
                error = chain.run_sweep(sweep)
                if not is_ordinal:  # The probit's errors are on the latent scale, not the ratings'.
                    run.training_curve.append(error * data.std)
                if sweep >= burn_in:
                    averager.add_sample()
                advance()
        return averager.build_posterior()

    def update(
        self, fitted: Fitted, data: Ratings, change: DatasetDelta, run: TrainingContext
    ) -> Fitted:
        assert isinstance(fitted, Posterior)
        return fitted.apply_update(data, change)


def estimate_rank(data: Ratings) -> int:
    """Return the rank that the mean rating count supports: a multiple of 8, minus 2, up to 46."""
    ratings_per_entity = len(data) / sum(data.shape)
    target_rank = min(3 * ratings_per_entity**0.5, min(data.shape) / 2)
    return min(max(round((target_rank + 2) / 8), 1), 6) * 8 - 2


def _choose_sweep_count(data: Ratings) -> int:
    """Larger data gets fewer sweeps: its posterior is narrower, and each sweep costs more."""
    sweep_cost = len(data) + 8 * sum(data.shape)
    return round(min(128, max(30, 180 * (sweep_cost / 100_000) ** -0.3)))
