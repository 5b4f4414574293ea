"""The predictive distribution of a rating: intervals and probabilities, fitted on held-out rows."""

from collections.abc import Callable
from typing import Annotated, Self

import numpy as np

from cuvee.arrays import Doubles, Floats, Longs, Mask
from cuvee.compute.random import create_generator
from cuvee.compute.threads import limit_threads, over, spans
from cuvee.data.fold import Fold
from cuvee.data.ratings import Pairs, Ratings
from cuvee.prediction.bin_model import (
    FEATURE_COUNT,
    BinInputs,
    fit_bin_coefficients,
    predict_bin_probabilities,
)
from cuvee.prediction.rating_bins import RatingBins
from cuvee.stored import Shape, Stored

MIN_CALIBRATION_ROWS = 100
_MAX_CALIBRATION_ROWS = 10_000
_MAX_TRAINING_CELLS = 160_000
"""Rows times bins, which the cost of Newton's method is proportional to."""
_COVERAGE_GRID = np.linspace(0, 1, 501)
_ANCHORS, _ANCHOR_MASS = np.linspace(0.1, 0.9, 5), 0.8
_MIN_GROUP_ROWS = 1000
"""With fewer rows in each, calibrating two groups adds more noise than it removes bias."""
_CHUNK_ROWS = 4096


class RatingDistribution(Stored, tag="rating_distribution"):
    """Turns point predictions into distributions. It holds nothing about any user or item."""

    bins: RatingBins
    coefficients: Annotated[Doubles, Shape(FEATURE_COUNT)]
    interval_masses: Annotated[Doubles, Shape(2, len(_COVERAGE_GRID))]
    """For each coverage of the grid, the predicted mass that reached it on the test set: among
    narrow intervals, and among wide ones. This is split conformal calibration, by group."""
    median_width: float
    """Of the intervals of `_ANCHOR_MASS`. It separates the two groups."""

    @classmethod
    def from_fold(cls, fold: Fold, predict_rows: Callable[[Longs], Floats]) -> Self | None:
        """Fit on the validation rows of `fold`, and calibrate on its test rows.

        Args:
            fold: A fold with a test set.
            predict_rows: Returns the blend's predictions for indices into `fold.holdout_set`.

        Returns:
            None if the test set is too small, or all ratings are equal.
        """
        data, holdout_set, test_mask = fold.data, fold.holdout_set, fold.test_mask
        assert holdout_set is not None and test_mask is not None
        if test_mask.sum() < MIN_CALIBRATION_ROWS or data.scale[0] == data.scale[1]:
            return None
        bins = RatingBins.from_ratings(data, holdout_set.value[~test_mask])
        training_count = min(_MAX_TRAINING_CELLS // len(bins), 2 * _MAX_CALIBRATION_ROWS)
        training_rows = _sample_rows(~test_mask, training_count)
        rows = np.append(training_rows, _sample_rows(test_mask, _MAX_CALIBRATION_ROWS))
        pairs, targets = holdout_set.to_pairs().take(rows), holdout_set.value[rows]
        items, item_positions = np.unique(pairs.item, return_inverse=True)
        user_histograms = [
            bins.count_user_ratings(data, pairs.user[start:stop], fold.excluded_mask)
            for start, stop in spans(len(rows), _CHUNK_ROWS)
        ]
        inputs = BinInputs(
            np.clip(predict_rows(rows), *data.scale),
            np.concatenate(user_histograms),
            bins.count_item_ratings(data, items, fold.excluded_mask)[item_positions],
        )
        split = len(training_rows)
        with limit_threads():
            training_inputs = BinInputs(*(column[:split] for column in inputs))
            coefficients = fit_bin_coefficients(bins, training_inputs, targets[:split])
            test_inputs = BinInputs(*(column[split:] for column in inputs))
            probabilities = predict_bin_probabilities(bins, coefficients, test_inputs)
        anchors, widths = _find_anchors(bins, probabilities)
        levels = _evaluate_cdf(bins, probabilities, targets[split:])
        masses = _compute_covering_masses(
            anchors, levels, targets[split:] < test_inputs.predictions
        )
        median_width = float(np.median(widths))
        groups = [masses[widths <= median_width], masses[widths > median_width]]
        if min(map(len, groups)) < _MIN_GROUP_ROWS:
            groups = [masses, masses]
        interval_masses = np.array([np.quantile(group, _COVERAGE_GRID) for group in groups])
        return cls(bins, coefficients, interval_masses, median_width)

    def map_probabilities(
        self,
        summarize: Callable[[Floats, Floats], np.ndarray],
        training_set: Ratings,
        histories: Ratings,
        pairs: Pairs,
        predictions: Floats,
    ) -> Floats:
        """Return `summarize(bin_probabilities, predictions)`, computed in chunks of `pairs`.

        Args:
            summarize: Returns a matrix with a row for each query.
            training_set: The source of the items' histograms.
            histories: The data that `pairs.user` indexes: `training_set`, or folded-in users.
            pairs: The queries.
            predictions: Their point predictions, within the scale.
        """
        items, item_positions = np.unique(pairs.item, return_inverse=True)
        item_histograms = self.bins.count_item_ratings(training_set, items)
        order = np.argsort(pairs.user)
        column_count = summarize(item_histograms[:0], predictions[:0]).shape[1]
        result = np.empty((len(pairs), column_count), np.float32)

        def fill_chunk(start: int, stop: int) -> None:
            rows = order[start:stop]
            user_histograms = self.bins.count_user_ratings(histories, pairs.user[rows])
            inputs = BinInputs(
                predictions[rows], user_histograms, item_histograms[item_positions[rows]]
            )
            probabilities = predict_bin_probabilities(self.bins, self.coefficients, inputs)
            result[rows] = summarize(probabilities, inputs.predictions)

        with limit_threads():
            over(spans(len(pairs), _CHUNK_ROWS), fill_chunk)
        return result

    def compute_interval(self, probabilities: Floats, coverage: float) -> tuple[Doubles, Doubles]:
        """Return the ends of intervals that have `coverage` once extended to their predictions."""
        narrow, wide = (np.interp(coverage, _COVERAGE_GRID, row) for row in self.interval_masses)
        anchors, widths = _find_anchors(self.bins, probabilities)
        masses = np.where(widths <= self.median_width, narrow, wide)[:, None]
        lower, upper = _compute_interval_ends(self.bins, probabilities, anchors[:, None], masses)
        return lower[:, 0], upper[:, 0]

    def compute_exceedance(self, probabilities: Floats, threshold: float) -> Doubles:
        """Return the probability of a rating of at least `threshold`."""
        bins, threshold = self.bins, float(np.float32(threshold))
        if bins.is_discrete:
            return probabilities[:, bins.centers >= threshold].sum(axis=1, dtype=np.float64)
        # The shift counts the whole narrow bin around an end of the scale as that rating.
        shifted = np.full(len(probabilities), threshold - (bins.centers[0] - bins.edges[0]))
        return 1 - _evaluate_cdf(bins, probabilities, shifted)


def _sample_rows(mask: Mask, max_count: int) -> Longs:
    rows = np.flatnonzero(mask)
    rng = create_generator(0, "calibration rows")
    return np.sort(rng.choice(rows, min(len(rows), max_count), replace=False))


def _evaluate_cdf(bins: RatingBins, probabilities: Floats, values: Floats | Doubles) -> Doubles:
    """Return each row's CDF at its value, with the mass of each bin spread evenly over it."""
    fractions = np.clip((values[:, None] - bins.edges[:-1]) / np.diff(bins.edges), 0, 1)
    return np.clip((probabilities * fractions).sum(axis=1), 0, 1)


def _evaluate_quantiles(bins: RatingBins, probabilities: Floats, levels: Doubles) -> Doubles:
    """Invert `_evaluate_cdf`, for `levels` of shape (rows, any)."""
    cumulative = np.cumsum(probabilities, axis=1, dtype=np.float64)
    indices = (cumulative[:, None, :-1] < levels[:, :, None]).sum(axis=2)
    bin_mass = np.maximum(np.take_along_axis(probabilities, indices, 1), 1e-12)
    fractions_above = (np.take_along_axis(cumulative, indices, 1) - levels) / bin_mass
    return bins.edges[indices + 1] - np.clip(fractions_above, 0, 1) * np.diff(bins.edges)[indices]


def _compute_interval_ends(
    bins: RatingBins, probabilities: Floats, anchors: Doubles, mass: Doubles | float
) -> tuple[Doubles, Doubles]:
    """An anchor is the share of the mass outside the interval that lies below it."""
    lower_levels = anchors * (1 - mass)
    return (
        _evaluate_quantiles(bins, probabilities, lower_levels),
        _evaluate_quantiles(bins, probabilities, lower_levels + mass),
    )


def _compute_covering_masses(anchors: Doubles, levels: Doubles, is_below: Mask) -> Doubles:
    """Return the least mass at which each interval, extended to its prediction, has its target.

    `levels` is the CDF at each target, and `is_below` whether it is below its prediction.
    """
    masses = np.where(is_below, (anchors - levels) / anchors, (levels - anchors) / (1 - anchors))
    return np.maximum(masses, 0)


def _find_anchors(bins: RatingBins, probabilities: Floats) -> tuple[Doubles, Doubles]:
    """Return the anchor and the width of each row's shortest interval of `_ANCHOR_MASS`.

    Near an end of the scale, distributions are skewed, and equal tails would waste width. One
    anchor for all masses keeps the intervals nested, which conformal calibration needs.
    """
    anchors = np.broadcast_to(_ANCHORS, (len(probabilities), len(_ANCHORS)))
    lower, upper = _compute_interval_ends(bins, probabilities, anchors, _ANCHOR_MASS)
    return _ANCHORS[np.argmin(upper - lower, axis=1)], np.min(upper - lower, axis=1)
