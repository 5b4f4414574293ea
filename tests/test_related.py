"""Related items: the kernel against dense NumPy, and the lists on synthetic and real data."""

import json
import pickle
import weakref
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy.sparse import random_array

import cuvee
from cuvee import CuveeError
from cuvee.models import Popularity
from cuvee.related.scoring import EXPONENTS, MIN_EXCESS, NeighbourScorer
from cuvee.related.signals import Signal

DAY = 86_400
TITLES = {
    "torch": "Steel torch",
    "torch2": "Steel torch, large",
    "battery": "Battery pack",
    "old battery": "Mercury cell",
    "tent": "Dome tent",
    "new torch": "Blue steel torch",
}


def make_orders():
    """A torch is bought with a battery, of a type that changed on day 100, and later a tent."""
    random, rows = np.random.default_rng(0), []
    for user in range(600):
        day, basket = (
            int(random.integers(200)),
            [f"filler {n}" for n in random.integers(60, size=2)],
        )
        if user % 3 == 0:
            basket += ["torch", "battery" if day >= 100 else "old battery"]
            rows.append((user, "tent", min(day + 1, 199) * DAY + 7200))
        basket += ["torch2"] * (user % 15 == 1)
        rows += [(user, item, day * DAY) for item in basket]
    rows += [(user, item, 199 * DAY) for user in (600, 601) for item in ("rare", "rare partner")]
    frame = pl.DataFrame(rows, ["user", "item", "timestamp"], orient="row")
    return frame.with_columns(pl.col("timestamp") + 1_600_000_000)


@pytest.fixture(scope="module")
def model():
    items = pl.DataFrame({"item": list(TITLES), "title": list(TITLES.values())})
    return Popularity().fit(cuvee.read(make_orders(), items=items))


def test_kernel_equals_the_dense_formula():
    random, item_count = np.random.default_rng(0), 40
    factors = [
        [
            random_array(shape, density=0.1, format="csr", rng=random)
            for shape in ((40, 25), (25, 40))
        ]
        for _ in EXPONENTS
    ]
    source, target = random.random((2, item_count, len(EXPONENTS)), np.float32)
    signals = tuple(Signal.from_scipy(left, right, 0.1, 0.2) for left, right in factors)
    excluded_mask = random.random(item_count) < 0.2
    items = np.arange(item_count)
    lists = NeighbourScorer(signals, source, target, 1.0).find_neighbours(items, 30, excluded_mask)

    values = np.stack([(left @ right).toarray() for left, right in factors], axis=-1)
    values = np.maximum(values - 0.2, MIN_EXCESS * values) * values / (values + 0.1)
    rates = (source[:, None] * target * values**EXPONENTS).sum(axis=-1)
    rates[:, excluded_mask] = rates[items, items] = 0
    expected = np.argsort(-rates, axis=1, kind="stable")[:, :30]
    best_rates = np.take_along_axis(rates, expected, axis=1)
    np.testing.assert_array_equal(lists.items, np.where(best_rates > 0, expected, -1))
    np.testing.assert_allclose(lists.scores.clip(0), best_rates / (1 + best_rates), rtol=1e-4)


def test_each_relation_finds_its_own_kind_of_neighbour(model):
    def find_items(by, k):
        return model.similar("torch", k, by=by)["item"].to_list()

    assert find_items("baskets", 1) == find_items("blend", 1) == ["battery"]
    assert "tent" not in find_items("baskets", 100)
    assert set(find_items("users", 2)) == {"tent", "battery"}
    assert set(find_items("content", 10)) == {"torch2", "new torch"}


def test_scores_reflect_evidence_and_recency(model):
    scores = dict(model.similar("torch", 100, by="baskets").select("item", "score").rows())
    assert scores["battery"] > 3 * scores["old battery"]
    rare = model.similar("rare", by="baskets")
    assert rare["item"].to_list() == ["rare partner"]
    assert rare["score"][0] < 0.7 * model.similar("battery", by="baskets")["score"][0]


def test_content_fills_in_for_an_item_without_events(model):
    assert set(model.similar("Blue steel torch")["item"]) == {"torch", "torch2"}
    updated = model.update(items=pl.DataFrame({"item": ["tent2"], "title": ["Tunnel tent"]}))
    assert updated.similar("tent2")["item"].to_list() == ["tent"]


def test_many_items_get_the_lists_of_single_items_on_any_thread_count(model, monkeypatch):
    monkeypatch.setattr("cuvee.recommender.similar._ROWS_PER_TABLE", 200)
    monkeypatch.setattr("cuvee.recommender.similar._ITEMS_PER_TASK", 7)
    table = model.similar(threads=2)
    assert table.columns == ["source_item", "item", "rank", "score", "title"]
    assert table["source_item"].n_unique() == len(model.ratings.items)
    fresh_model = Popularity().fit(model.ratings)
    for item in "torch", "filler 59":
        expected = fresh_model.similar(item, threads=1)
        assert table.filter(source_item=item).drop("source_item").equals(expected)
    assert model.similar(["unknown", "torch"]).equals(table.filter(source_item="torch"))
    assert model.similar([]).columns == table.columns


def test_filters_rules_and_pagination_apply(model):
    unfiltered = model.similar("torch", 12)["item"].to_list()
    filtered = model.similar("torch", exclude=unfiltered[0], rules={"never": [unfiltered[1]]})
    assert filtered["item"].to_list() == unfiltered[2:]
    assert model.similar("torch", only=unfiltered[-2:])["item"].to_list() == unfiltered[-2:]
    assert model.similar("torch", 2, offset=10)["item"].to_list() == unfiltered[10:]
    pinned = model.similar(["torch", "rare"], 2, rules={"pins": [{"item": "rare", "position": 1}]})
    assert pinned["item"].to_list() == ["rare", unfiltered[0], "rare partner"]


def test_dislikes_relate_nothing():
    rows = [(user, item, 1 + 4 * (item != "c")) for user in range(20) for item in "abc"]
    fitted = Popularity().fit(pl.DataFrame(rows, ["user", "item", "rating"], orient="row"))
    assert fitted.similar("a")["item"].to_list() == ["b"]


def test_invalid_queries_raise(model):
    unordered = Popularity().fit(make_orders().drop("timestamp"))
    assert unordered.similar("torch", 1)["item"].to_list() == ["tent"]
    for fitted, options, message in (
        (unordered, {"by": "baskets"}, "needs data with sessions"),
        (unordered, {"by": "content"}, "needs titles or attributes"),
        (model, {"by": "price"}, "by must be one of"),
        (model, {"item": ["a", "b"]}, "does not know the item 'a'"),
        (model, {"exclude": {"user": [1], "item": ["tent"]}}, "cannot have a user column"),
    ):
        with pytest.raises(CuveeError, match=message):
            fitted.similar_in_pieces(**options)


def test_command_streams_every_item(model, cuvee_command, tmp_path):
    model.save(model_path := tmp_path / "model.cuvee")
    (rules_path := tmp_path / "rules.toml").write_text('never = ["Battery pack"]')
    arguments = "similar", model_path, "--by", "baskets", "--rules", rules_path
    assert cuvee_command(*arguments, "--out", tmp_path / "related.parquet")[0] == 0
    expected = model.similar(by="baskets", exclude="battery")
    assert pl.read_parquet(tmp_path / "related.parquet").equals(expected)
    output = cuvee_command(*arguments, "--item", "torch", "--item", "rare", "--json")[1]
    assert {row["source_item"] for row in json.loads(output)["similar"]} == {"torch", "rare"}


@pytest.mark.parametrize(
    "path",
    sorted((Path(__file__).parent / "store" / "format_1").glob("*.cuvee")),
    ids=lambda p: p.name,
)
def test_released_models_give_related_items(path):
    table = cuvee.load(path).similar(1, 3, exclude=[2])
    assert len(table) == 3 and not {"1", "2"} & set(table["item"].cast(str))
    assert 0 < table["score"][-1] <= table["score"][0] <= 1


def test_real_films_are_related_to_their_sequels(movielens):
    fitted = Popularity().fit(movielens)
    assert "Toy Story 2" in fitted.similar("Toy Story", 3)["title"]
    assert "Aliens" in fitted.similar("Alien", 3)["title"]
    best_scores = fitted.similar(k=1)
    counts = movielens.rows.column_counts[movielens.items.encode(best_scores["source_item"])]
    rare, popular = (best_scores["score"].filter(mask) for mask in (counts <= 2, counts >= 100))
    assert rare.quantile(0.95) < popular.median()


def test_a_discarded_model_is_freed_without_the_garbage_collector():
    fitted = Popularity().fit(make_orders())
    fitted.similar("torch", rules={"diversity": {"weight": 0.2}})
    references = weakref.ref(fitted.rule_compiler), weakref.ref(fitted.similarity_search)
    del fitted
    assert [reference() for reference in references] == [None, None]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"user": [1], "item": [1]}, []),
        ({"user": [1, 2], "item": [1, 2], "timestamp": [1.6e9, 1.7e9]}, []),
        ({"user": [1, 1], "item": [1, 2], "timestamp": [1.6e9, 1.6e9]}, [2, 1]),
        ({"user": [1, 1], "item": [1, 2], "position": [1, 2]}, [2, 1]),
        ({"user": [1, 1], "item": [1, 2], "rating": [1, 5]}, []),
    ],
)
def test_degenerate_data_gives_finite_scores(columns, expected):
    fitted = Popularity().fit(cuvee.read(columns, items={"item": [1, 2], "title": [None, "?"]}))
    table = fitted.similar(rules={"new_items": {"share": 0.5}, "diversity": {"weight": 0.1}})
    assert table["item"].to_list() == expected
    assert table["score"].is_between(0, 1).all()


def test_a_pickled_model_keeps_its_index(model, monkeypatch):
    expected = model.similar("torch")
    monkeypatch.delattr("cuvee.related.index.build_signal")
    assert pickle.loads(pickle.dumps(model)).similar("torch").equals(expected)
