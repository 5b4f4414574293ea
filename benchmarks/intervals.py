"""Coverage and width of prediction intervals, and the log loss of rating probabilities.

The width is relative to the constant interval around the prediction that has the same coverage on
the test rows, with both clipped to the scale. The log loss is beside that of the training ratings'
frequencies and, if `sweeps` is given, that of myFM's ordered probit with `rank` factors. The
holdout is `latest` for a split whose name ends so, and otherwise `random`.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

import cuvee
from benchmarks import peers
from benchmarks.harness import Row, Split
from cuvee.recommender.rating_fit import fit_for_ratings


def run(
    splits: list[Split], recipe: str = "fast", rank: int = 10, sweeps: int = 0
) -> Iterator[Row]:
    log_loss_rows = []
    for split in splits:
        loaded = peers.LoadedSplit(split)
        data, test = loaded.train, loaded.test
        holdout = "latest" if split.name.endswith("latest") else "random"
        model = fit_for_ratings(data, recipe, holdout=holdout)
        for level in 0.8, 0.95:
            yield {
                "Split": split.name,
                "Level": f"{level:.0%}",
                **_score_interval(model, test, level),
            }
        if data.levels is not None:
            row = {"Split": split.name, **_score_probabilities(model, loaded)}
            if sweeps:
                row["Of myFM"] = f"{peers.run_myfm(loaded, rank, sweeps, True).log_loss:.4f}"
            log_loss_rows.append(row)
    yield from log_loss_rows


def _score_interval(model: cuvee.Recommender, test: pl.DataFrame, level: float) -> Row:
    data, targets = model.ratings, test["rating"].to_numpy().astype(np.float32)
    predictions, lower, upper = model.predict(test, interval=level).to_numpy().T
    is_covered, width = (lower <= targets) & (targets <= upper), upper - lower
    radius = np.quantile(np.abs(predictions - targets), is_covered.mean())
    constant_ends = np.clip([predictions - radius, predictions + radius], *data.scale)
    rating_counts = np.append(data.rows.counts, 0)[data.users.encode(test["user"])]

    def format_coverage(keys: np.ndarray, group_count: int) -> str:
        groups = np.array_split(is_covered[np.argsort(keys, kind="stable")], group_count)
        return ", ".join(f"{group.mean():.1%}" for group in groups)

    return {
        "Coverage": f"{is_covered.mean():.1%}",
        "Narrower and wider half": format_coverage(width, 2),
        "By thirds of the user's rating count": format_coverage(rating_counts, 3),
        "Width": f"{width.mean():.2f}",
        "Relative to constant": f"{width.mean() / np.ptp(constant_ends, axis=0).mean() - 1:+.1%}",
    }


def _score_probabilities(model: cuvee.Recommender, split: peers.LoadedSplit) -> Row:
    probabilities = model.predict(split.test, probabilities=True).drop("prediction").to_numpy()
    frequencies = np.unique(split.train.value, return_counts=True)[1] / len(split.train)
    constant_probabilities = np.broadcast_to(frequencies, probabilities.shape)
    return {
        "Log loss": f"{split.compute_log_loss(probabilities):.4f}",
        "Of the frequencies": f"{split.compute_log_loss(constant_probabilities):.4f}",
    }
