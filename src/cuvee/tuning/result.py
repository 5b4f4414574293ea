"""The result of a hyperparameter search."""

from dataclasses import dataclass
from os import PathLike
from typing import Literal

import polars as pl

from cuvee.ensemble.recipe import Recipe
from cuvee.models.base import Model
from cuvee.recipes.toml import to_toml
from cuvee.tables.output import write_atomically

type Goal = Literal["own", "blend"]
type Metric = Literal["rmse", "ndcg"]


@dataclass(frozen=True)
class TuningResult:
    """The best hyperparameters, and their metric on a test set that the search did not see.

    Attributes:
        name: The name of the tuned base model in `recipe`.
        model: The model with the best hyperparameters.
        recipe: The given recipe, with `model` in it.
        goal: Whether the metric is the model's own or a blend's.
        metric: What the search optimized.
        trials: Each trial's state, validation metric and hyperparameters. Trial 0 is the given one.
        margin: The half-width of the 95% interval of the metric's change.
        rmse_before: The test RMSE of the given model, if `metric` is "rmse".
        rmse_after: That of the best model.
        ndcg_before: The test NDCG of the given model, if `metric` is "ndcg".
        ndcg_after: That of the best model.
    """

    name: str
    model: Model
    recipe: Recipe
    goal: Goal
    metric: Metric
    trials: pl.DataFrame
    margin: float
    rmse_before: float | None = None
    rmse_after: float | None = None
    ndcg_before: float | None = None
    ndcg_after: float | None = None

    def save(self, path: str | PathLike[str]) -> None:
        """Write the recipe as a TOML file for `fit`."""
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(to_toml(self.recipe), "utf-8")
