"""What a model is: a config that trains, and a fitted result that predicts."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import Field, InstanceOf

from cuvee.arrays import Floats, Ints
from cuvee.config import Config
from cuvee.data.ratings import Pairs, Ratings
from cuvee.errors import CuveeError
from cuvee.models.validation import RMSE, ValidationMetric
from cuvee.retrieval.scores import DenseScores, Scores
from cuvee.stored import Stored

if TYPE_CHECKING:
    from cuvee.recommender.model import Recommender


@dataclass(frozen=True)
class Search:
    """Marks a hyperparameter for tuning, with its range: `Annotated[int, Search(8, 256)]`."""

    low: float
    high: float
    log: bool = True


@dataclass
class TrainingContext:
    """One training of one model: what it may use, and what it reports."""

    seed: int = 0
    probe: Ratings | None = None
    """The validation set, for early stopping and open hyperparameters."""
    epoch_callback: Callable[[int, float], None] | None = None
    """Called with the epoch and the validation loss after each epoch. It may raise, to prune."""
    settled: dict[str, Any] = field(default_factory=dict)
    """The open hyperparameters, as training chose them. A refit takes them as given."""
    training_curve: list[float] = field(default_factory=list)
    validation_curve: list[float] = field(default_factory=list)
    metric: ValidationMetric = field(default_factory=RMSE)

    def compute_validation_loss(self, fitted: Fitted, training_data: Ratings) -> float:
        """Return the loss of `fitted` on `probe` by `metric`. Lower is better."""
        assert self.probe is not None
        return self.metric.compute_loss(fitted, training_data, self.probe)


@dataclass(frozen=True)
class DatasetDelta:
    """How new data relates to the data that a model was fitted on."""

    old_user: Ints
    """The old index of each user; -1 for a new one. Removed users do not appear."""
    old_item: Ints
    changed_users: Ints
    """The new indices of the users whose rows differ."""
    changed_items: Ints


class Fitted(Stored):
    """A trained model. Predictions are unclipped, finite, and in the units of its targets.

    Users are indices into the data that it was trained on, or that `for_users` gave it.
    """

    def predict(self, pairs: Pairs) -> Floats:
        """Return a float32 value for each pair, also where the user or the item is -1."""
        raise NotImplementedError

    def predict_training(self, data: Ratings) -> Floats:
        """Return predictions for the training rows, from which the next stage gets its residuals.

        A model that would look up a row's own target must leave that row out.
        """
        return self.predict(data.to_pairs())

    def for_users(self, data: Ratings) -> Fitted:
        """Return this model for the users of `data`, over the same items, by fold-in.

        `data` holds targets of the kind that the model was fitted on.
        """
        raise CuveeError(
            f"{type(self).__name__} does not implement for_users, which histories, guests and "
            "live events require"
        )

    def score_items(self, users: Ints, items: int, time: int) -> Floats:
        """Return a new (len(users), items) matrix of scores at `time`."""
        user, item = np.repeat(users, items), np.tile(np.arange(items, dtype=np.int32), len(users))
        pairs = Pairs(user, item, np.full(len(user), time, np.int32))
        return self.predict(pairs).reshape(len(users), items)

    def score_query(self, users: Ints, item_count: int, time: int) -> Scores:
        """Return the scores of `score_items` in the cheapest form for retrieving candidates."""
        return DenseScores(self.score_items(users, item_count, time))

    @property
    def view_names(self) -> tuple[str, ...]:
        """The names of the results of `score_views`."""
        return ()

    def score_views(self, users: Ints, item_count: int, time: int) -> list[Scores]:
        """Return further scores for the blend, such as those from the last item alone."""
        return []


class Model(Config):
    """A model's hyperparameters. `first >> second` trains the second on the first's residuals."""

    predicts_ratings: ClassVar[bool] = True
    """False for an implicit-feedback model, whose scores only rank items."""
    fusion_weight: ClassVar[float] = 1.0
    """An implicit-feedback model's initial weight in the sum that selects the candidates."""
    uses_content: ClassVar[bool] = False
    """Whether it can score items that have no events, from their attributes."""

    @property
    def stages(self) -> tuple[Model, ...]:
        return (self,)

    @property
    def needs_probe(self) -> bool:
        """Whether it needs a validation set even when fitted alone. A blend always gives it one."""
        return False

    @abstractmethod
    def train(self, data: Ratings, run: TrainingContext) -> Fitted:
        """Fit to `data.value`, which may be ratings on any scale, residuals or event counts.

        Raises:
            CuveeError: Training diverged, or would not fit in memory.
        """

    def check_requirements(self, data: Ratings) -> None:
        """Raise `CuveeError` if it cannot train on `data`. A fit calls this before training."""

    def estimate_seconds(self, data: Ratings) -> float:
        """Return roughly the seconds that `train` takes on one core, for a progress message."""
        return 6e-7 * len(data)

    def update(
        self, fitted: Fitted, data: Ratings, change: DatasetDelta, run: TrainingContext
    ) -> Fitted:
        """Return `fitted` brought up to `data`. A model that is costly to train overrides this."""
        return self.train(data, run)

    def fit(self, data: Any, *, seed: int = 0, threads: int | None = None) -> Recommender:
        """Fit this model alone, as a recommender with the same methods as a blend.

        Args:
            data: What `cuvee.read` takes or returns.
            seed: The same seed gives the same model, on any number of threads.
            threads: By default, all cores.
        """
        from cuvee.recommender.fit import fit_single_model  # A listed exception to the layers.

        return fit_single_model(self, data, seed=seed, threads=threads)

    def __rshift__(self, other: Model) -> Chain:
        return Chain(models=self.stages + other.stages)


class Chain(Model):
    """Models whose predictions add up, each trained on the residuals of the earlier ones."""

    models: tuple[InstanceOf[Model], ...] = Field(min_length=2)

    @property
    def stages(self) -> tuple[Model, ...]:
        return tuple(stage for model in self.models for stage in model.stages)

    @property
    def needs_probe(self) -> bool:
        return any(stage.needs_probe for stage in self.stages)

    def train(self, data: Ratings, run: TrainingContext) -> Fitted:
        raise TypeError("a chain is trained stage by stage: call fit")

    def __repr__(self) -> str:
        return " >> ".join(map(repr, self.stages))
