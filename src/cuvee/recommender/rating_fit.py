"""Fitting for rating prediction only, without the cost of the top-K models."""

from cuvee.data.ratings import Ratings
from cuvee.ensemble.recipe import Holdout, Recipe
from cuvee.errors import CuveeError
from cuvee.models.base import Model
from cuvee.ranking.config import Lists
from cuvee.recommender.fit import RecipeSource, find_recipe, fit
from cuvee.recommender.model import Recommender


def fit_for_ratings(
    data: Ratings,
    source: RecipeSource,
    *,
    holdout: Holdout | None = None,
    seed: int = 0,
    threads: int | None = None,
) -> Recommender:
    """Fit a model alone, as `Model.fit` does, or a recipe whose lists follow the predicted rating.

    Raises:
        CuveeError: `source` predicts no ratings, or `holdout` is given with a single model.
    """
    if isinstance(source, Model):
        if not source.stages[-1].predicts_ratings:
            raise CuveeError(f"{source!r} is an implicit-feedback model, and predicts no ratings")
        if holdout is not None:
            raise CuveeError(
                f"holdout={holdout!r} applies to a recipe, not to the model {source!r}"
            )
        return source.fit(data, seed=seed, threads=threads)
    recipe = find_recipe(source)
    recipe = Recipe(extends=recipe) if isinstance(recipe, str) else recipe
    recipe = recipe.replace(lists=Lists(by="rating"))
    return fit(data, recipe, holdout=holdout, seed=seed, threads=threads)
