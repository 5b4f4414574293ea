"""The workloads of `cuvee compile`: fits, updates and queries on small synthetic tables.

A kernel is compiled for the argument types of its first call, so the calls are made, not listed.
"""

import itertools
import operator
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import cuvee
from cuvee import models
from cuvee.compute.threads import limit_threads, parallel_map
from cuvee.data.ratings import DAY
from cuvee.ranking import Lists

_USER_COUNT, _ITEM_COUNT, _BASKET_COUNT, _BASKET_SIZE = 300, 120, 1200, 3
_RULES = {
    "caps": [{"attribute": "category", "max_items": 2}],
    "pins": [{"item": 1, "position": 1}],
    "diversity": {"weight": 0.2},
    "new_items": {"share": 0.1},
}


def run_workloads(threads: int | None = None) -> None:
    """Call the kernels that the presets use, whatever the kind and the size of the data."""
    with limit_threads(threads):
        parallel_map(operator.call, list_workloads().values())


def list_workloads() -> dict[str, Callable[[], None]]:
    """Return the workloads by name. They are independent, so they may run side by side."""
    log, items = _generate_log(), _generate_items()
    ratings = log.unique(["user", "item"], maintain_order=True).rename({"value": "rating"})
    events = log.rename({"value": "quantity"})
    pairs = events.select("user", "item")
    sessions = pairs.with_row_index("position").with_columns(session=log["timestamp"])
    many_users = pl.concat(pairs.with_columns(pl.col("user") * 8 + copy) for copy in range(8))
    # The presets choose these for large or sparse data, or with the recipe "best".
    rating_models = [
        models.SVD(),
        models.SVDe(),
        models.GlobalEffects(time_aware=True),
        models.GaussianProcess(epochs=3),
        models.DenoisingAutoencoder(hidden=8, epochs=1),
    ]
    large_catalogue_models = [models.GraphFilter(), models.SparseEASE(), models.ImplicitALS()]
    large_catalogue = Lists(large_catalogue_models, exact_scan=False, shortlist=10)
    return {
        "ratings": partial(_run_workload, ratings, items=items),
        "events": partial(_run_workload, events, items=items),
        "sessions": partial(_run_workload, sessions, items=items, holdout="next"),
        "pairs": partial(_run_workload, pairs),
        "continuous ratings": partial(
            _run_workload,
            pairs.unique(maintain_order=True).with_columns(rating=pl.col("item").sin()),
            "fast",
        ),
        "large ratings": partial(_run_workload, ratings, cuvee.Recipe(rating_models, folds=1)),
        "large catalogue": partial(_run_workload, events, cuvee.Recipe(lists=large_catalogue)),
        "many users": partial(_run_workload, many_users, "fast"),
        "reading": partial(_read_tables, events),
    }


def _run_workload(table: pl.DataFrame, recipe: Any = "default", **options: Any) -> None:
    training, test = table.head(-200), table.tail(200)
    model = cuvee.fit(training, recipe, **options)
    _run_queries(model, test)
    with tempfile.TemporaryDirectory() as directory:
        model.save(path := Path(directory) / "model.cuvee")
        model = cuvee.load(path)
    _run_queries(model, test)
    new_rows = pl.concat([test, test.with_columns(pl.col("user", "item") + _USER_COUNT)])
    _run_queries(model.update(new_rows, remove_users=[2], remove_items=[2]), test)


def _run_queries(model: cuvee.Recommender, test: pl.DataFrame) -> None:
    history, pairs = [3, 4, 5], test.select("user", "item")
    rules = _RULES if model.ratings.item_attributes else None
    model.recommend()
    model.recommend([1, -1], k=_ITEM_COUNT, repeats=True)
    model.recommend(1, rules=rules, only=range(_ITEM_COUNT // 2))
    model.recommend([1, 3], only=pairs, exclude=pairs.head(1))
    model.recommend(history=history)
    model.similar([1, 3], rules=rules)
    model.similar(user=1)
    model.explain(item=1, history=history)
    model.score(pairs)
    model.evaluate(test)
    if model.predictor is not None:
        model.predict(pairs)
        model.predict({"user": [-1], "item": [1]}, history=history)
        model.recommend(1, by="rating")


def _read_tables(events: pl.DataFrame) -> None:
    """Read each type of id, in and out of order."""
    id_types = pl.Int16, pl.Int32, pl.Int64, pl.UInt32, pl.String
    for id_type, order in itertools.product(id_types, (["user", "item"], ["timestamp"])):
        table = events.with_columns(pl.col("user", "item").cast(id_type)).sort(order)
        cuvee.read(table)
        cuvee.read(table.rename({"quantity": "rating"}))


def _generate_log() -> pl.DataFrame:
    """Return baskets in order of time. Users prefer the items near one of their own."""
    generator = np.random.default_rng(0)
    user = generator.integers(_USER_COUNT, size=_BASKET_COUNT).repeat(_BASKET_SIZE)
    item = (user + generator.geometric(0.1, len(user))) % _ITEM_COUNT
    time = np.sort(generator.integers(200 * DAY, size=_BASKET_COUNT)).repeat(_BASKET_SIZE)
    value = 1 + (user % 2 + item % 3 + generator.integers(2, size=len(user)))
    return pl.DataFrame({"user": user, "item": item, "value": value, "timestamp": time + 2**30})


def _generate_items() -> pl.DataFrame:
    """Return the attributes of the items, and of some that have no events."""
    item = pl.col("item")
    return pl.DataFrame({"item": range(_ITEM_COUNT + 10)}).with_columns(
        title=pl.format("series{} volume{}", item // 4, item % 7),
        category=pl.format("category {}", item // 20),
    )
