"""A scikit-learn regressor over any rating model or recipe. It requires scikit-learn."""

from typing import Any, Self

import numpy as np
import polars as pl

try:
    from sklearn.base import BaseEstimator, RegressorMixin
    from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d
except ModuleNotFoundError as error:
    error.add_note("cuvee.estimator requires the sklearn extra: pip install scikit-learn")
    raise

from cuvee import tables
from cuvee.arrays import Floats
from cuvee.config import Config
from cuvee.data.ratings import EPOCH
from cuvee.ensemble.recipe import Holdout
from cuvee.errors import CuveeError
from cuvee.recommender.fit import RecipeSource
from cuvee.recommender.rating_fit import fit_for_ratings


class RatingRegressor(RegressorMixin, BaseEstimator):
    """Predicts ratings `y` from a table `X` of users, items and optional times.

    It works in `clone`, `cross_val_score`, `GridSearchCV` and pipelines. A model's hyperparameters
    are nested parameters, such as `model__factors` or `model__stop__patience`.

    Args:
        model: A model or chain, which is fitted alone; or a `Recipe`, its name or its TOML file.
        holdout: The validation set of a recipe, as in `cuvee.fit`.
        seed: The same seed gives the same model.
        threads: By default, all cores.
        read_options: Options of `cuvee.read` for `X`, such as `{"user_col": "customer"}`.

    Attributes:
        recommender_: The fitted `Recommender`. Its top-K lists follow the predicted rating.
    """

    def __init__(
        self,
        model: RecipeSource = "fast",
        *,
        holdout: Holdout | None = None,
        seed: int = 0,
        threads: int | None = None,
        read_options: dict[str, Any] | None = None,
    ) -> None:
        self.model = model
        self.holdout = holdout
        self.seed = seed
        self.threads = threads
        self.read_options = read_options

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to a data frame or a 2-D array `X` and its ratings `y`, of shape (rows,).

        Raises:
            CuveeError: `X` has no user or item column, or `y` has a value that is not finite.
        """
        pairs, ratings = self._read_pairs(X), column_or_1d(y, dtype=np.float64)
        check_consistent_length(pairs.user, ratings)
        if invalid_count := np.count_nonzero(~np.isfinite(ratings)):
            raise CuveeError(f"y has {invalid_count:,} ratings that are missing or infinite")
        columns = {"user": pairs.user, "item": pairs.item, "rating": pl.Series(ratings)}
        if pairs.time is not None:
            seconds = pl.Series(pairs.time + EPOCH, nan_to_null=True).cast(pl.Int64)
            columns["time"] = pl.from_epoch(seconds, "s")
        data = tables.read(pl.DataFrame(columns), kind="ratings")
        self.recommender_ = fit_for_ratings(
            data, self.model, holdout=self.holdout, seed=self.seed, threads=self.threads
        )
        return self

    def predict(self, X: Any) -> Floats:
        """Return a rating within the training scale for each row of `X`."""
        check_is_fitted(self)
        return self.recommender_.predict(self._read_pairs(X), threads=self.threads)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        parameters: dict[str, Any] = super().get_params(deep=deep)
        return parameters | _flatten_config("model", self.model) if deep else parameters

    def set_params(self, **parameters: Any) -> Self:
        """Set parameters. A config is immutable, so nested ones replace `model` with a copy."""
        nested = {name: value for name, value in parameters.items() if name.startswith("model__")}
        super().set_params(**{name: parameters[name] for name in parameters.keys() - nested})
        if nested:
            paths = {name.removeprefix("model__"): value for name, value in nested.items()}
            self.model = _replace_nested("model", self.model, paths)
        return self

    def _read_pairs(self, table: Any) -> tables.PairTable:
        return tables.read_pairs(table, **self.read_options or {})


def _flatten_config(prefix: str, config: object) -> dict[str, Any]:
    parameters: dict[str, Any] = {}
    for name, value in config if isinstance(config, Config) else ():
        parameters |= {f"{prefix}__{name}": value, **_flatten_config(f"{prefix}__{name}", value)}
    return parameters


def _replace_nested(prefix: str, config: Any, paths: dict[str, Any]) -> Any:
    """Return `config` with the values of `paths`, such as "stop__patience", set all at once."""
    if not isinstance(config, Config):
        raise CuveeError(f"cannot set {prefix}__{next(iter(paths))}: {prefix} is {config!r}")
    values: dict[str, Any] = {}
    inner_paths: dict[str, dict[str, Any]] = {}
    for path, value in paths.items():
        name, _, inner_path = path.partition("__")
        if inner_path:
            inner_paths.setdefault(name, {})[inner_path] = value
        else:
            values[name] = value
    for name, inner in inner_paths.items():
        inner_config = values.get(name, getattr(config, name, None))
        values[name] = _replace_nested(f"{prefix}__{name}", inner_config, inner)
    return config.replace(**values)
