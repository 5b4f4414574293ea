"""The report about a fitted model."""

import math
from os import PathLike
from typing import Any

import numpy as np
from markupsafe import Markup

from cuvee.compute.threads import limit_threads
from cuvee.data.metadata import Dataset, DatasetMetadata
from cuvee.data.profile import compute_profile, describe_ratings
from cuvee.data.ratings import EPOCH, Ratings
from cuvee.metrics.rating import rmse
from cuvee.prediction.results import RatingEvaluation
from cuvee.ranking.baselines import POPULARITY, TRENDING
from cuvee.ranking.summary import RankingResult
from cuvee.recommender.model import Recommender
from cuvee.report import accuracy, charts
from cuvee.report.rendering import Axis, render_template, write_html
from cuvee.report.samples import build_samples
from cuvee.tables import check_output

_HISTOGRAM_BIN_COUNT = 30
_BASELINE_NAMES = (POPULARITY, TRENDING)


def write_report(model: Recommender, path: str | PathLike[str]) -> None:
    """Write the result of `render_report` to `path`, which must end in .html."""
    check_output(path, suffixes=[".html"])
    write_html(render_report(model), path)


def render_report(model: Recommender) -> str:
    """Return one self-contained HTML page about `model`, which names no user."""
    blenders = model.predictor.blenders if model.predictor else ()
    with limit_threads():
        return _render_model_template(
            "page.html",
            model,
            profile=compute_profile(model.ratings),
            distributions=_plot_distributions(model.ratings),
            rating_accuracy=_analyze_rating_accuracy(model.summary) if model.summary else None,
            blender_scores=blenders[0].scores if blenders else (),
            served_result=_find_served_result(model),
            model_count=_count_base_models(model),
            baseline_names=_BASELINE_NAMES,
            samples=build_samples(model),
        )


def render_notebook_summary(model: Recommender) -> str:
    """Return the tables that `fit` prints, as an HTML fragment."""
    return _render_model_template("notebook.html", model)


def _render_model_template(name: str, model: Recommender, **variables: Any) -> str:
    # Errors get four decimals on a five-star scale, and as many significant digits on any other.
    digit_count = int(np.clip(4 - round(math.log10(model.ratings.std)), 0, 12))
    description = describe_ratings(model.ratings)
    return render_template(
        name, model=model, description=description, digit_count=digit_count, **variables
    )


def _count_base_models(model: Recommender) -> int:
    """Count those that predict ratings and those that rank."""
    rating_names = model.predictor.base_models.graph.outputs if model.predictor else ()
    return len(rating_names) + len(model.ranker.scorer.names if model.ranker else ())


def _find_served_result(model: Recommender) -> RankingResult | None:
    """Return the metrics of the blend, or of the base model that ranks in its place."""
    if model.list_summary is None or model.ranker is None:
        return None
    popularity, *others = model.list_summary.entries
    name = model.ranker.get_strategy_name()
    # A base model that equals the popularity baseline has no result of its own.
    return next((result for result in reversed(others) if result.name == name), popularity)


def _plot_distributions(data: Dataset) -> dict[str, Markup]:
    """Return the charts of the training data, by caption."""
    noun = "ratings" if data.kind == "ratings" else "pairs"
    plots = {}
    if data.kind == "ratings" and not isinstance(data, DatasetMetadata):
        plots["Ratings by value"] = charts.plot_histogram(*_bin_values(data.value, data.levels))
    plots[f"Users by their {noun}"] = charts.plot_log2_histogram(data.rows.counts)
    plots[f"Items by their {noun}"] = charts.plot_log2_histogram(data.rows.column_counts)
    # A pair has the time of its latest event, so the pairs' times would suggest growth.
    times = data.events.time if isinstance(data, Ratings) and data.events else data.time
    if times is not None and times.min() < times.max():
        seconds, counts = _bin_values(times)
        dates = (1000 * (seconds + EPOCH)).astype("M8[ms]")
        plots[f"{data.kind.capitalize()} over time"] = charts.plot_histogram(dates, counts)
    return plots


def _bin_values(
    values: np.ndarray, levels: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the bin centres and counts of a histogram, with a bin for each of any `levels`."""
    if levels is not None:
        return levels, np.histogram(values, np.append(levels, np.inf))[0]
    value_range = np.float64(values.min()), values.max()
    counts, edges = np.histogram(values, _HISTOGRAM_BIN_COUNT, value_range)
    return (edges[1:] + edges[:-1]) / 2, counts


def _analyze_rating_accuracy(evaluation: RatingEvaluation) -> dict[str, Any]:
    """Return the variables of ratings.html."""
    ranking, base_models = (
        accuracy.rank_by_rmse(evaluation),
        accuracy.select_best_models(evaluation),
    )
    ablations = accuracy.compute_ablations(evaluation)
    global_mean, *_, blend = evaluation.results
    estimate_by_result = {estimate.result: estimate for estimate in ranking}

    def plot_by_rating_count(rating_counts: np.ndarray, side: str) -> Markup:
        masks = accuracy.bin_rating_counts(rating_counts)
        errors = {
            name: [
                rmse(result.predictions[rows], evaluation.targets[rows]) for rows in masks.values()
            ]
            for name, result in (("best base model", base_models[0]), ("blend", blend))
        }
        return charts.plot_rmse_by_bin(list(masks), errors, f"the {side}'s ratings in training")

    return {
        "ranking": ranking,
        "rmse_axis": Axis.from_values(_list_bounds(ranking)),
        "blend": estimate_by_result[blend],
        "best": estimate_by_result[base_models[0]],
        "global_mean_rmse": rmse(global_mean.predictions, evaluation.targets),
        "base_models": base_models,
        "ablations": ablations,
        "ablation_axis": Axis.from_values([0, *_list_bounds(ablations)]),
        "correlations": accuracy.compute_error_correlations(evaluation),
        "learning_curves": {
            result.name: charts.plot_learning_curves(result.training_curve, result.validation_curve)
            for result in base_models
            if len(result.training_curve) > 1
        },
        "rating_count_charts": {
            "By the user's rating count": plot_by_rating_count(
                evaluation.user_rating_counts, "user"
            ),
            "By the item's rating count": plot_by_rating_count(
                evaluation.item_rating_counts, "item"
            ),
        },
    }


def _list_bounds(estimates: list[accuracy.Estimate]) -> list[float]:
    return [bound for estimate in estimates for bound in (estimate.lower, estimate.upper)]
