"""The queries whose results are pinned for the files of each released format."""

import numpy as np
import polars as pl

import cuvee
from cuvee.models.base import TrainingContext
from cuvee.table_blend import TableBlend

PAIRS = [(1, 2, 1_580_000_000), (3, 4, None), (5, "new", None), ("nobody", 1, None)]


def make_blend_table():
    random = np.random.default_rng(0)
    truth, support = random.normal(3.5, 0.7, 600), random.integers(1, 200, 600)
    error = random.normal(0, 1, 600)
    return pl.DataFrame(
        {
            "first": truth + error * (support < 50),
            "second": truth + error * (support >= 50),
            "support": support,
            "rating": truth + random.normal(0, 0.1, 600),
        }
    )


def query_recommender(path):
    model = cuvee.load(path)
    history = {1: 5, 2: 4} if model.ratings.kind == "ratings" else [1, 2]
    tables = {
        "fold_in": model.recommend(history=history, k=3),
        "repeats": model.recommend([0, 1], k=3, repeats=True),
    }
    if not path.name.startswith("partitioned"):
        tables["top_k"] = model.recommend([0, 1, "nobody"], k=3, exclude=[5])
        tables["explanation"] = model.explain(1, 7, k=2)
    results = {
        f"{name} {column}": table[column].to_list()
        for name, table in tables.items()
        for column in ("item", "score")
    }
    if model.ratings.kind == "ratings":
        results["predictions"] = model.predict(PAIRS).tolist()
        results["fold_in predictions"] = model.predict([("me", 3)], history=history).tolist()
    if model.list_summary:
        results["ndcg"] = model.list_summary.table()["ndcg"].to_list()
    if model.summary:
        results["rmse"] = model.table()["rmse"].to_list()
    return results


def query_table_blend(path):
    return {"predictions": TableBlend.load(path).predict(make_blend_table().head(5)).tolist()}


def query_compact_file(path):
    data = cuvee.read(path)
    repeats = cuvee.models.Repeats(half_life=1).train(data, TrainingContext())
    users = np.arange(len(data.users), dtype=np.int32)
    repeat_scores = repeats.score_items(users, len(data.items), data.now)
    return {
        "users": data.users.external_ids.to_list(),
        "items": data.items.external_ids.to_list(),
        "user": data.user.tolist(),
        "item": data.item.tolist(),
        "value": data.value.tolist(),
        "time": data.time.tolist(),
        "kind": [data.kind],
        "titles": data.item_attributes.titles.to_list(),
        "hidden": [len(data.hidden or ())],
        "repeat scores": np.sort(repeat_scores)[:, :-3:-1].ravel().tolist(),
    }


QUERIES = {".cuvee": query_recommender, ".blend": query_table_blend, ".ratings": query_compact_file}
"""The query function for each file extension."""
