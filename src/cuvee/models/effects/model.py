"""Global effects: a sequence of univariate regressions, each on the previous one's residuals."""

from dataclasses import replace
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from cuvee import progress
from cuvee.arrays import Floats
from cuvee.compute.memory import require_memory
from cuvee.compute.threads import over, spans
from cuvee.data.ratings import Pairs, Ratings
from cuvee.models.base import Fitted, Model, Search, TrainingContext
from cuvee.models.effects.covariates import (
    ATTRIBUTE_COVARIATES,
    TIME_COVARIATES,
    Covariate,
    GroupStatistics,
    Side,
    extract_attribute_covariates,
    get_group_indices,
)
from cuvee.models.effects.slopes import StaticSlopes, TimeVaryingSlopes
from cuvee.models.time_options import NeedsTimes
from cuvee.stored import Shape, Stored


class Regression(NamedTuple):
    """A slope for each `group_by` on a covariate of the pair's `covariate_side`, or on 1."""

    group_by: Side
    covariate_side: Side = "all"
    covariate_name: str = ""


TERMS = (
    Regression("item"),
    Regression("user"),
    Regression("user", "user", "age"),
    Regression("user", "item", "age"),
    Regression("item", "item", "age"),
    Regression("item", "user", "age"),
    Regression("user", "item", "net_mean"),
    Regression("user", "item", "count"),
    Regression("item", "user", "net_mean"),
    Regression("item", "user", "count"),
    Regression("item", "user", "year"),
    Regression("user", "item", "year"),
    Regression("user", "item", "spread"),
    Regression("item", "user", "spread"),
    Regression("user", "item", "mean"),
    Regression("item", "user", "mean"),
)
TIME_AWARE_TERMS = (
    *TERMS,
    Regression("item", "user", "lone_days"),
    Regression("item", "user", "title_length"),
    Regression("item", "user", "days_apart"),
    Regression("item", "user", "title_digits"),
    Regression("user", "item", "title_length"),
    Regression("user", "item", "days_apart"),
)
_GLOBAL_MEAN = Regression("all")


class GlobalEffects(Model):
    """Biases, and per-user and per-item slopes on time, popularity, age and other covariates."""

    effects: Annotated[int, Field(ge=1, le=len(TIME_AWARE_TERMS))] | None = None
    """The number of effects to use, from the first; by default all 16, or 22 if `time_aware`."""
    time_aware: Annotated[bool, NeedsTimes()] = False
    """Add a time-varying term to every effect."""
    shrinkage: Annotated[float | None, Field(ge=1e-3), Search(1, 1000)] = None
    """The rating count at which an effect is shrunk by half; by default, estimated per effect."""

    def train(self, data: Ratings, run: TrainingContext) -> FittedGlobalEffects:
        is_time_varying = self.time_aware and data.time is not None
        attribute_covariates = extract_attribute_covariates(data)
        unavailable = ATTRIBUTE_COVARIATES - set(attribute_covariates)
        if data.time is None:
            unavailable |= TIME_COVARIATES
        terms = (TIME_AWARE_TERMS if is_time_varying else TERMS)[: self.effects]
        terms = tuple(term for term in terms if term.covariate_name not in unavailable)
        steps: list[tuple[Regression, type[StaticSlopes | TimeVaryingSlopes]]] = [
            (term, StaticSlopes) for term in terms
        ]
        if is_time_varying:
            # These fit the static slopes' residuals, and decay to zero far from any rating.
            steps += [(term, TimeVaryingSlopes) for term in (_GLOBAL_MEAN, *terms)]
        require_memory(len(data) * (80 if is_time_varying else 16), "GlobalEffects")

        residual = _standardize_ratings(data.value, data.mean, data.std)
        statistics, effects = _build_statistics(data, residual), []
        item_values = attribute_covariates | {"net_mean": statistics["item"].means}
        with progress.track_task("GlobalEffects", len(steps)) as advance:
            for term, slopes_class in steps:
                covariate, x = _compute_covariate(term, statistics, item_values)
                slopes = slopes_class.fit(statistics[term.group_by], x, residual, self.shrinkage)
                if slopes:
                    effects.append(Effect(*term, covariate, slopes))
                advance()
        return FittedGlobalEffects(
            data.mean,
            data.std,
            tuple(effects),
            statistics["user"].means,
            statistics["item"].means,
            attribute_covariates,
            data.now,
            data.value - data.std * residual if is_time_varying else None,
        )


class Effect(Stored, tag="effect"):
    """A fitted `Regression`."""

    group_by: Side
    covariate_side: Side
    covariate_name: str
    covariate: Covariate | None
    slopes: StaticSlopes | TimeVaryingSlopes

    @property
    def term(self) -> Regression:
        return Regression(self.group_by, self.covariate_side, self.covariate_name)

    def compute_regressor(self, pairs: Pairs) -> Floats | None:
        """Return the covariate's value for each pair; None stands for the constant 1."""
        if not self.covariate:
            return None
        group = get_group_indices(self.covariate_side, pairs)
        return self.covariate.compute_values(group, pairs.time)


class FittedGlobalEffects(Fitted, tag="fitted_global_effects"):
    """mean + std * (the sum of the effects)."""

    mean: float
    std: float
    effects: tuple[Effect, ...]
    user_means: Annotated[Floats, Shape("users")]
    item_means: Annotated[Floats, Shape("items")]
    attribute_covariates: Annotated[dict[str, Floats], Shape("items")]
    """The items' covariates that came from side features, by name."""
    reference_time: int
    """The time assigned to folded-in ratings that have none."""
    leave_one_out_predictions: Annotated[Floats, Shape("rows")] | None = None
    """With time-varying effects, the prediction of each training rating from the others."""

    def check_invariants(self) -> None:
        sizes = {"user": len(self.user_means), "item": len(self.item_means), "all": 1}
        for effect in self.effects:
            if effect.term not in (_GLOBAL_MEAN, *TIME_AWARE_TERMS):
                raise ValueError(f"unknown global effect {effect.term}")
            arrays = [(effect.slopes.regressor_mean, effect.group_by)]
            if effect.covariate:
                arrays.append((effect.covariate.value, effect.covariate_side))
            for array, side in arrays:
                if len(array) != sizes[side]:
                    raise ValueError(
                        f"an array of {effect.term} has size {len(array)}, expected {sizes[side]}"
                    )

    def predict(self, pairs: Pairs) -> Floats:
        out = np.zeros(len(pairs), np.float32)

        def subtract_effects(start: int, stop: int) -> None:
            batch = pairs.take(slice(start, stop))
            for effect in self.effects:
                group, x = (
                    get_group_indices(effect.group_by, batch),
                    effect.compute_regressor(batch),
                )
                effect.slopes.subtract_effect(group, x, batch.time, out[start:stop])

        over(spans(len(pairs)), subtract_effects)
        out *= -self.std
        out += self.mean
        return out

    def predict_training(self, data: Ratings) -> Floats:
        if self.leave_one_out_predictions is None:
            return self.predict(data.to_pairs())
        return self.leave_one_out_predictions.copy()

    def compute_standardised_residuals(self, data: Ratings) -> Floats:
        """Return the residuals of the training ratings `data`, divided by `std`."""
        residual = data.value - self.predict_training(data)
        residual /= self.std
        return residual

    def for_users(self, data: Ratings) -> FittedGlobalEffects:
        if data.time is None:
            data = replace(data, time=np.full(len(data), self.reference_time, np.int32))
        residual, pairs = _standardize_ratings(data.value, self.mean, self.std), data.to_pairs()
        statistics, effects = _build_statistics(data, residual), []
        item_values = self.attribute_covariates | {"net_mean": self.item_means}
        for effect in self.effects:
            term, slopes = effect.term, effect.slopes
            if term.covariate_side == "user":
                covariate, x = _compute_covariate(term, statistics, item_values)
            else:
                covariate, x = effect.covariate, effect.compute_regressor(pairs)
            if term.group_by == "user":
                slopes = slopes.refit(statistics["user"], x, residual)
            else:
                group = get_group_indices(term.group_by, pairs)
                slopes.subtract_effect(group, x, pairs.time, residual)
            effects.append(Effect(*term, covariate, slopes))
        is_time_varying = self.leave_one_out_predictions is not None
        return replace(
            self,
            effects=tuple(effects),
            user_means=statistics["user"].means,
            leave_one_out_predictions=data.value - self.std * residual if is_time_varying else None,
        )


def _standardize_ratings(ratings: Floats, mean: float, std: float) -> Floats:
    target = ratings - np.float32(mean)
    target /= std
    return target


def _build_statistics(data: Ratings, target: Floats) -> dict[Side, GroupStatistics]:
    target = target.copy()  # The caller turns its array into residuals in place.
    sides: tuple[Side, ...] = "user", "item", "all"
    return {side: GroupStatistics(side, data, target) for side in sides}


def _compute_covariate(
    term: Regression, statistics: dict[Side, GroupStatistics], item_values: dict[str, Floats]
) -> tuple[Covariate | None, Floats | None]:
    """Return a term's covariate and its value for each rating; (None, None) for the constant."""
    side, name = term.covariate_side, term.covariate_name
    if not name:
        return None, None
    if (side, name) == ("item", "net_mean"):
        return statistics["item"].compute_covariate(name, statistics["user"].means)
    return statistics[side].compute_covariate(name, item_values.get(name))
