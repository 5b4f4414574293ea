"""Predicted ratings, with optional prediction intervals and probabilities."""

import math
from numbers import Real

import numpy as np
import polars as pl

from cuvee.arrays import Floats
from cuvee.data.metadata import require_histories
from cuvee.data.ratings import Pairs, Ratings
from cuvee.errors import CuveeError
from cuvee.prediction.distribution import MIN_CALIBRATION_ROWS, RatingDistribution
from cuvee.prediction.predictor import RatingEnsemble
from cuvee.recommender.queries import PairQueries


def predict_ratings(
    predictor: RatingEnsemble,
    queries: PairQueries,
    interval: float | None = None,
    probabilities: bool = False,
    at_least: float | None = None,
) -> Floats | pl.DataFrame:
    """Implement `Recommender.predict`: an array, or a table if any optional column is requested."""
    scale = queries.data.scale

    def predict_points(histories: Ratings | None, pairs: Pairs) -> Floats:
        ensemble = predictor if histories is None else predictor.for_users(histories)
        return np.clip(ensemble.predict(pairs), *scale)

    if interval is None and not probabilities and at_least is None:
        return queries.map_groups(predict_points)
    distribution, training_set = _require_distribution(predictor), require_histories(queries.data)
    names = _list_columns(distribution, scale, interval, probabilities, at_least)

    def summarize_chunk(bin_probabilities: Floats, predictions: Floats) -> np.ndarray:
        columns: list[np.ndarray] = [predictions]
        if interval is not None:
            lower, upper = distribution.compute_interval(bin_probabilities, interval)
            columns += [
                np.clip(lower, scale[0], predictions),
                np.clip(upper, predictions, scale[1]),
            ]
        if probabilities:
            columns.append(bin_probabilities)
        if at_least is not None:
            columns.append(distribution.compute_exceedance(bin_probabilities, at_least))
        return np.column_stack(columns)

    def predict_columns(histories: Ratings | None, pairs: Pairs) -> Floats:
        users = training_set if histories is None else histories
        predictions = predict_points(histories, pairs)
        return distribution.map_probabilities(
            summarize_chunk, training_set, users, pairs, predictions
        )

    return pl.DataFrame(queries.map_groups(predict_columns), names, orient="row")


def _require_distribution(predictor: RatingEnsemble) -> RatingDistribution:
    if predictor.distribution is None:
        raise CuveeError(
            "this model has no calibration for intervals and probabilities. Fit it again with "
            "`cuvee fit` or cuvee.fit(data, recipe), on enough varied ratings to hold out "
            f"{2 * MIN_CALIBRATION_ROWS}"
        )
    return predictor.distribution


def _list_columns(
    distribution: RatingDistribution,
    scale: tuple[float, float],
    interval: float | None,
    probabilities: bool,
    at_least: float | None,
) -> list[str]:
    """Validate the options, and return the names of the result's columns."""
    names = ["prediction"]
    if interval is not None:
        if not isinstance(interval, Real) or not 0 < interval < 1:
            raise CuveeError(f"interval must be between 0 and 1, such as 0.8; got {interval!r}")
        names += ["lower", "upper"]
    if probabilities:
        if not distribution.bins.is_discrete:
            raise CuveeError(
                "probabilities need a scale with few distinct ratings, and this one is continuous; "
                "use at_least (--at-least) or interval (--interval)"
            )
        names += [f"probability_{_format_rating(level)}" for level in distribution.bins.centers]
    if at_least is not None:
        rounded = float(np.float32(at_least)) if isinstance(at_least, Real) else math.nan
        if not scale[0] <= rounded <= scale[1]:
            raise CuveeError(
                f"at_least must be on the rating scale, {scale[0]:g} to {scale[1]:g}; "
                f"got {at_least!r}"
            )
        names.append(f"probability_at_least_{_format_rating(at_least)}")
    return names


def _format_rating(rating: float) -> str:
    return np.format_float_positional(np.float32(rating), trim="-")
