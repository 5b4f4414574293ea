"""Metrics on the test set: rows that no base model, blender or stopping rule saw."""

from typing import Annotated

import polars as pl

from cuvee.arrays import Floats, Ints
from cuvee.metrics.rating import mae, rmse
from cuvee.stored import Shape, Stored

GLOBAL_MEAN, LINEAR_BLEND, BLEND = "global mean", "linear blend", "blend"


class ModelResult(Stored, tag="model_result"):
    """One model's predictions for the test set."""

    name: str
    predictions: Annotated[Floats, Shape("rows")]
    """Clipped to the rating scale."""
    seconds: float = 0.0
    """The training time of its last stage over all folds; for the blend, that of the blender."""
    weight: float | None = None
    """A base model's weight in the linear blend. None for other results."""
    training_curve: tuple[float, ...] = ()
    validation_curve: tuple[float, ...] = ()


class RatingEvaluation(Stored, tag="rating_evaluation"):
    """The test set without its ids, and each model's predictions for it."""

    targets: Annotated[Floats, Shape("rows")]
    user_rating_counts: Annotated[Ints, Shape("rows")]
    item_rating_counts: Annotated[Ints, Shape("rows")]
    results: tuple[ModelResult, ...]
    notes: tuple[str, ...]

    @property
    def base_model_results(self) -> list[ModelResult]:
        return [result for result in self.results if result.weight is not None]

    def table(self) -> pl.DataFrame:
        """Return the RMSE, MAE, seconds and weight of the global mean, base models and blend."""
        rows = [
            (
                result.name,
                rmse(result.predictions, self.targets),
                mae(result.predictions, self.targets),
                result.seconds or None,
                result.weight,
            )
            for result in self.results
        ]
        metric_types = dict.fromkeys(("rmse", "mae", "seconds", "weight"), pl.Float64)
        return pl.DataFrame(rows, {"model": pl.String, **metric_types}, orient="row")
