"""Matrix factorization by alternating least squares."""

import numpy as np

from cuvee.compute.memory import require_memory
from cuvee.compute.simd import allocate_padded
from cuvee.data.metadata import Dataset
from cuvee.data.ratings import Ratings
from cuvee.metrics.rating import rmse
from cuvee.models.base import TrainingContext
from cuvee.models.epochs import Epochs
from cuvee.models.factorization.regularization import Factorization
from cuvee.models.factors import Factors


class ALS(Factorization):
    """Biased matrix factorization that alternates exact solves for the users and for the items."""

    epochs: Epochs = 10
    """Alternations of the two solves; with `stop`, the maximum."""

    def _get_default_penalty(self, data: Dataset) -> float:
        return 1.25 * super()._get_default_penalty(data)  # A converged fit overfits more than SGD.

    def _train_with_penalty(self, data: Ratings, run: TrainingContext, penalty: float) -> Factors:
        require_memory(36 * len(data) + 12 * sum(data.shape) * self.factors, repr(self))
        by_item = data.transposed()
        model = self.initialize_model(data, run.seed, penalty)

        def train_epoch(epoch: int) -> float:
            nonlocal model
            model = model.for_users(data).transposed().for_users(by_item).transposed()
            return rmse(model.predict(data.to_pairs()), data.value)

        return self.run_epochs(data, run, train_epoch, lambda: model)

    def initialize_model(self, data: Dataset, seed: int, penalty: float) -> Factors:
        """Return the initial model: random item factors, and zeros for all other parameters."""
        user_bias, item_bias = (np.zeros(size, np.float32) for size in data.shape)
        user_factors = allocate_padded(len(data.users), self.factors)
        item_factors = self.initialize_factors(data.rows.column_counts, seed)
        priors = self.build_priors(data, penalty)
        return Factors(
            data.mean, data.std, user_bias, item_bias, user_factors, item_factors, *priors
        )
