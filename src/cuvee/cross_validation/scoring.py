"""Scoring fitted models on a test set, and summarizing the folds with confidence intervals."""

from collections.abc import Callable

import numpy as np
import polars as pl

from cuvee.compute.random import create_generator
from cuvee.data.ratings import Ratings
from cuvee.metrics.confidence import estimate_mean
from cuvee.ranking.batch import rank_relevant_items
from cuvee.ranking.feedback import get_relevance_threshold
from cuvee.ranking.queries import select_relevant_rows
from cuvee.ranking.ranker import RankingOptions
from cuvee.recommender.model import Recommender

type Scorer = Callable[[Recommender], pl.DataFrame]
"""Returns samples: the column `user`, and metric columns. Rows are the same for every model."""

_MAX_USERS = 20_000


def build_rating_scorer(test_set: Ratings) -> Scorer | None:
    """Return a scorer with a sample for each test rating, or None if there is none."""

    def score_model(model: Recommender) -> pl.DataFrame:
        assert model.predictor is not None
        predictions = np.clip(model.predictor.predict(test_set.to_pairs()), *model.ratings.scale)
        return pl.DataFrame({"user": test_set.user, "error": predictions - test_set.value})

    return score_model if len(test_set) else None


def build_ranking_scorer(
    training_set: Ratings, test_set: Ratings, options: RankingOptions
) -> Scorer | None:
    """Return a scorer with a sample for each user with a relevant item, or None if none has one."""
    relevant = select_relevant_rows(test_set, get_relevance_threshold(training_set, None)).rows
    if not options.repeats:
        relevant = relevant.subtract_pattern(training_set.known)
    users = np.flatnonzero(relevant.counts).astype(np.int32)
    users = np.sort(create_generator(0, "cross-validated users").permutation(users)[:_MAX_USERS])
    relevant = relevant.select_rows(users)[0]

    def score_model(model: Recommender) -> pl.DataFrame:
        recommender = model.build_batch_recommender(None, "blend" if model.ranker else "rating")
        ranks, rows = rank_relevant_items(recommender, users, relevant, options)
        hit_counts = np.bincount(ranks.user[ranks.rank < options.k], minlength=len(users))
        columns = {
            "user": users[rows],
            "ndcg": ranks.compute_ndcg(options.k),
            "recall": hit_counts / ranks.relevant_counts,
            "hit_rate": hit_counts > 0,
        }
        return pl.DataFrame(columns).sort("user")

    return score_model if len(users) else None


def summarize_samples(samples: pl.DataFrame, reference: pl.DataFrame) -> dict[str, float | None]:
    """Return the metrics of one model, and its gain over `reference`, with 95% intervals."""
    clusters = np.unique(samples["user"].to_numpy(), return_inverse=True)[1]

    def estimate_interval(name: str, values: np.ndarray) -> dict[str, float | None]:
        mean, margin = estimate_mean(values, clusters)
        lower, upper = (None, None) if margin is None else (mean - margin, mean + margin)
        return {name: mean, f"{name}_lower": lower, f"{name}_upper": upper}

    if "ndcg" in samples.columns:
        ndcg = samples["ndcg"].to_numpy()
        return {
            **estimate_interval("ndcg", ndcg),
            **samples.select(pl.mean("recall", "hit_rate")).row(0, named=True),
            **estimate_interval("gain", ndcg - reference["ndcg"].to_numpy()),
        }
    errors = samples["error"].to_numpy()
    terms, reference_terms = _linearize_rmse(errors), _linearize_rmse(reference["error"].to_numpy())
    return {
        **estimate_interval("rmse", terms),
        "mae": float(np.abs(errors).mean(dtype=np.float64)),
        **estimate_interval("gain", reference_terms - terms),
    }


def _linearize_rmse(errors: np.ndarray) -> np.ndarray:
    """Return terms whose mean is the RMSE, and has its variance by the delta method."""
    squared_errors = np.square(errors, dtype=np.float64)
    rmse = np.sqrt(squared_errors.mean())
    return rmse / 2 + squared_errors / (2 * rmse or 1.0)
