"""How each model scales on Netflix-shaped data: seconds to fit, and GiB in addition to the data.

Iterative models run two epochs, set-up included. The last rows fit all base models of a recipe for
one epoch and keep them in memory, as its refit does, at the ranks that it chooses for each size.
"""

import gc
import threading
from collections.abc import Callable, Iterator
from functools import partial

import psutil

import cuvee
from benchmarks.harness import Row, Split, time_call
from benchmarks.peers import copy_without_caches
from benchmarks.synthetic import make_netflix_split
from cuvee import models as m
from cuvee.compute.threads import limit_threads
from cuvee.data.fold import Fold
from cuvee.data.ratings import Ratings
from cuvee.ensemble.fold_training import StageCache, train_folds
from cuvee.ensemble.graph import ModelGraph
from cuvee.recipes.rating_presets import build_best_recipe, build_kdd2010_recipe

MODELS = [
    m.GlobalEffects(),
    m.SVD(epochs=2),
    m.ALS(epochs=2),
    m.BatchMF(epochs=2),
    m.AFM(epochs=2),
    m.SVDpp(epochs=2),
    m.SVDe(epochs=2),
    m.AUF(epochs=2),
    m.BayesianMF(factors=30, epochs=2),
    m.FactoredUserKNN(epochs=2),
    m.RBM(epochs=2),
    m.ImplicitALS(epochs=2),
    m.SampledSVD(epochs=2),
    m.ItemRidge(),
    m.EASE(),
    m.ItemKNN(),
    m.EventKNN(),
    m.UserKNN(),
    m.GlobalEffects(time_aware=True),
]
RECIPES = {"best": build_best_recipe, "kdd2010": build_kdd2010_recipe}
_POLL_INTERVAL_SECONDS = 0.02


def run(
    splits: list[Split], millions: tuple[float, ...] = (1, 10), only: str = ""
) -> Iterator[Row]:
    warm_up_data = cuvee.read(make_netflix_split(20_000, 200).train)
    datasets = {size: cuvee.read(make_netflix_split(round(size * 1e6)).train) for size in millions}
    cases = [(type(model).__name__, repr(model), model.fit) for model in MODELS]
    cases += [(name, name, partial(_fit_base_models, build)) for name, build in RECIPES.items()]
    for name, label, fit in cases:
        if not only or name in only.split():
            fit(warm_up_data)  # Loads the kernels.
            cells = {f"{size}M": _measure_fit(fit, data) for size, data in datasets.items()}
            yield {"Model": f"`{label}`", **cells}


def _fit_base_models(build_recipe: Callable[[Ratings], cuvee.Recipe], data: Ratings) -> object:
    graph = ModelGraph.from_members(build_recipe(data).members)
    models = [
        model.replace(epochs=1) if hasattr(model, "epochs") else model for model in graph.models
    ]
    with limit_threads():
        return train_folds(graph.replace_models(models), [Fold(data)], 0, StageCache())


def _measure_fit(fit: Callable[[Ratings], object], data: Ratings) -> str:
    gc.collect()
    process, finished = psutil.Process(), threading.Event()
    rss_samples = [process.memory_info().rss]

    def poll_memory() -> None:
        while not finished.wait(_POLL_INTERVAL_SECONDS):
            rss_samples.append(process.memory_info().rss)

    threading.Thread(target=poll_memory, daemon=True).start()
    try:
        _, seconds = time_call(lambda: fit(copy_without_caches(data)))
    finally:
        finished.set()
    return f"{seconds:.1f} s, {(max(rss_samples) - rss_samples[0]) / 2**30:.2f}"
