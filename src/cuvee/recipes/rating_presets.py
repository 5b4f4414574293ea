"""The named recipes for ratings. Each depends on the data's shape, never on elapsed time.

The first base model is always a factor model, which similarity queries can use.
"""

from collections.abc import Callable

from cuvee.blend import Bagged, NeuralNet, Ridge, Stack, Trees
from cuvee.data.ratings import Ratings
from cuvee.ensemble.folds import get_default_fold_count
from cuvee.ensemble.recipe import Recipe
from cuvee.models import (
    EASE,
    SVD,
    BayesianMF,
    DenoisingAutoencoder,
    GaussianProcess,
    GlobalEffects,
    ItemKNN,
    ItemRidge,
    Model,
    SVDe,
    UserKNN,
)
from cuvee.recipes.kdd2010 import build_kdd2010_recipe

_LARGE_DATASET_ROWS = 5_000_000
"""From this many ratings on, only the base models with the best gain per second are used."""
_MAX_SPARSE_DENSITY = 10
"""Data is very sparse up to this many ratings for each user and item."""
_MIN_AUTOENCODER_ITEM_RATINGS = 2000
"""With a lower mean rating count of an item, `DenoisingAutoencoder` adds nothing to a blend."""
_MAX_THIRD_CHAIN_ROWS = 300_000
_MAX_USER_KNN_USERS = 50_000
_PROBIT_NAME = "BayesianMF, probit"
_SESSION_KNN: dict[str, Model] = {"ItemKNN, same sitting": ItemKNN(decay_days=0.02)}
_TIME_EFFECTS: dict[str, Model] = {"GlobalEffects in time": GlobalEffects(time_aware=True)}


def build_fast_recipe(data: Ratings) -> Recipe:
    """Return a short Markov chain and item KNN (SGD on large data), blended linearly."""
    if len(data) >= _LARGE_DATASET_ROWS:
        large_svd = SVD(factors=cap_factor_count(data, 48), epochs=12)
        return Recipe({"SVD": large_svd, "small SVD": SVD(factors=8, epochs=4)})
    rank, sweeps = BayesianMF().resolve_rank_and_sweeps(data)
    bayesian = BayesianMF(factors=min(rank, 22), epochs=sweeps * 2 // 5)
    return Recipe({"BayesianMF": bayesian, "ItemKNN": ItemKNN()}, context="full", folds=1)


def build_default_recipe(data: Ratings) -> Recipe:
    """Return BayesianMF with both likelihoods, complementary models, and a stack."""
    rank, sweeps = BayesianMF().resolve_rank_and_sweeps(data)
    if len(data) >= _LARGE_DATASET_ROWS:
        bayesian = BayesianMF(factors=min(rank, 30), epochs=sweeps)
        svd = SVD(factors=cap_factor_count(data, 64), epochs=12)
        members = {"BayesianMF": bayesian, "ItemKNN": ItemKNN(), "SVD": svd}
    else:
        is_sparse = len(data) <= _MAX_SPARSE_DENSITY * sum(data.shape)
        # On very sparse data, two short chains beat a long one, and ordered probit matters most.
        is_split = is_sparse and _has_levels(data)
        bayesian = BayesianMF(factors=rank, epochs=sweeps * 2 // 5 if is_split else sweeps)
        members = {"BayesianMF": bayesian, "ItemKNN": ItemKNN()}
        if _has_levels(data):
            members[_PROBIT_NAME] = bayesian.replace(likelihood="probit")
        if data.time is not None:
            members |= _TIME_EFFECTS if is_sparse else _SESSION_KNN
        members |= _build_residual_models(data, "BayesianMF", bayesian)
        if not is_sparse:
            members["ItemRidge"] = ItemRidge()
        members |= {"SVD": SVD(factors=cap_factor_count(data, 64)), "EASE": EASE(max_items=2000)}
    return Recipe(members, blend=Stack(), context="full")


def build_best_recipe(data: Ratings) -> Recipe:
    """Return longer chains, a Gaussian process, more folds, and a stack of bagged blenders."""
    default_rank, default_sweeps = BayesianMF().resolve_rank_and_sweeps(data)
    rank, sweeps = default_rank + 8 * (default_rank // 20), default_sweeps * 3 // 2
    bayesian = BayesianMF(factors=rank, epochs=sweeps)
    name, first = "BayesianMF", bayesian
    if _has_levels(data):
        name, first = _PROBIT_NAME, bayesian.replace(likelihood="probit")
    members: dict[str, Model] = {name: first, "ItemKNN": ItemKNN()}
    members |= _build_residual_models(data, name, first)
    is_dense = len(data) >= _MIN_AUTOENCODER_ITEM_RATINGS * len(data.items)
    if data.time is not None or not is_dense:
        members["GaussianProcess"] = GaussianProcess(factors=default_rank, epochs=sweeps)
    if _has_levels(data) and len(data) <= _MAX_THIRD_CHAIN_ROWS:
        # At the rank of the Gaussian process, it would repeat that chain, whose seed it shares.
        members["BayesianMF"] = bayesian.replace(factors=default_rank + 8)
    if is_dense:
        members["DenoisingAutoencoder"] = DenoisingAutoencoder(epochs=sweeps * 2 // 3)
        members["DenoisingAutoencoder, narrow"] = DenoisingAutoencoder(hidden=64, epochs=sweeps)
        members["ItemRidge"] = ItemRidge()
    if data.time is not None:
        members |= _TIME_EFFECTS | _SESSION_KNN | {"SVDe": SVDe()}
    members |= {"SVD": SVD(factors=cap_factor_count(data, 64)), "EASE": EASE(max_items=2000)}
    networks = Bagged(NeuralNet(), bags=8), Bagged(NeuralNet(hidden=(63, 63)), bags=8)
    blend = Stack([Ridge(), *networks, Bagged(Trees())])
    return Recipe(
        members, blend=blend, context="full", folds=get_default_fold_count(data, 180_000, 10)
    )


def cap_factor_count(data: Ratings, factors: int) -> int:
    """Return `factors`, reduced if users and items have too few rows each to estimate so many."""
    return min(factors, 16 * (1 + len(data) // sum(data.shape)))


def _has_levels(data: Ratings) -> bool:
    return data.levels is not None and len(data.levels) > 1


def _build_residual_models(data: Ratings, name: str, model: Model) -> dict[str, Model]:
    members: dict[str, Model] = {f"{name} >> ItemKNN": model >> ItemKNN()}
    # User correlations need many items, and their cost is quadratic in the user count.
    if len(data.users) <= min(_MAX_USER_KNN_USERS, 10 * len(data.items)):
        members[f"{name} >> UserKNN"] = model >> UserKNN()
    return members


PRESETS: dict[str, Callable[[Ratings], Recipe]] = {
    "fast": build_fast_recipe,
    "default": build_default_recipe,
    "best": build_best_recipe,
    "kdd2010": build_kdd2010_recipe,
}
