"""Matrix factorization by stochastic gradient descent: r = mean + b_u + b_i + p_u . q_i."""

from cuvee.data.ratings import Ratings
from cuvee.models.base import TrainingContext
from cuvee.models.factorization.sgd import SGDFactorization, SGDTrainer
from cuvee.models.factors import Factors


class SVD(SGDFactorization):
    """Biased matrix factorization, trained by SGD on standardized ratings."""

    def _train_with_penalty(self, data: Ratings, run: TrainingContext, penalty: float) -> Factors:
        trainer = SGDTrainer(self, data, run, penalty)
        return self.run_epochs(data, run, trainer.train_epoch, trainer.get_model)
