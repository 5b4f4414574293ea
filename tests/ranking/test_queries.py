"""Top-K, fold-in, similar items and explanations, through the API and the command line."""

import json

import numpy as np
import polars as pl
import pytest

import cuvee
from cuvee import CuveeError
from cuvee.models import EASE, SVD
from tests import shop
from tests.synthetic import make_ratings


def get_history(model, users):
    data = model.ratings
    rows = {"user": data.users.decode(data.user), "item": data.items.decode(data.item)}
    rows |= {"rating": data.value, "timestamp": data.time.astype(np.int64) + 1_577_836_800}
    return pl.DataFrame(rows).filter(pl.col("user").is_in(users))


def test_lists_are_ranked_unseen_and_titled(films, movielens_tables):
    lists = films.recommend()
    assert lists.columns == ["user", "item", "rank", "score", "title"]
    assert lists["rank"].to_list() == list(range(1, 11)) * 671
    assert (np.diff(lists["score"].to_numpy().reshape(-1, 10)) <= 0).all()
    assert lists.join(get_history(films, range(700)), ["user", "item"]).is_empty()
    assert len(lists.join(movielens_tables[1], ["item", "title"], nulls_equal=True)) == len(lists)


@pytest.mark.parametrize("user", [7, "7", 7.0, [7], np.array([7]), pl.Series(["7"])])
def test_every_form_of_a_user_id_is_accepted(films, user):
    assert films.recommend(user).equals(films.recommend([7]))


def test_chunks_concatenate_to_the_whole_table(store, monkeypatch):
    whole = store.recommend()
    monkeypatch.setattr("cuvee.recommender.recommend._ROWS_PER_JOB", 300)
    chunks = list(store.recommend_in_pieces())
    assert len(chunks) == 14
    assert pl.concat(chunks).drop("score").equals(whole.drop("score"))
    assert store.recommend([]).columns == whole.columns


def test_only_and_exclude_filter_items(films):
    first, second, third = films.recommend(7, 3)["item"]
    assert films.recommend(7, 2, exclude=[first, "new-sku"])["item"].to_list() == [second, third]
    seen = get_history(films, [7])["item"][0]
    allowed = [third, seen, first, "new-sku"]
    assert films.recommend(7, only=allowed)["item"].to_list() == [first, third]
    assert len(films.recommend(7, only=allowed, repeats=True)) == 3
    assert films.recommend(7, only=[]).is_empty()
    assert len(films.recommend(7, 500)) == 500


def test_ordering_by_rating_follows_the_predictions(films):
    lists = films.recommend(7, by="rating")
    np.testing.assert_allclose(
        lists["score"].clip(0.5, 5), films.predict(lists.select("user", "item")), atol=1e-4
    )


def test_cold_start_users_get_popular_items_marked_as_such(films):
    lists = films.recommend(["nobody", 7], 3)
    counts = get_history(films, range(700))["item"].value_counts(sort=True)
    assert lists["popular"].to_list() == [True] * 3 + [False] * 3
    assert lists["score"][:3].to_list() == counts["count"][:3].to_list()
    for empty in ({}, [], {"new-sku": 5}):
        cold_start = films.recommend(history=empty, k=3)
        assert cold_start.drop("user").equals(lists.head(3).drop("user"))


def test_a_folded_in_user_is_served_like_the_same_user_in_training(films, film_split):
    users = list(range(1, 101))
    history = get_history(films, users)
    folded_in = films.recommend(history=history.with_columns(pl.col("user") + 1000))
    folded_in = folded_in.with_columns(pl.col("user") - 1000)
    assert len(folded_in.join(films.recommend(users), ["user", "item"])) > 850
    pairs = folded_in.select("user", "item")
    renamed = pairs.with_columns(pl.col("user") + 1000)
    predictions = films.predict(renamed, history=history.with_columns(pl.col("user") + 1000))
    assert np.corrcoef(predictions, films.predict(pairs))[0, 1] > 0.95


def test_an_anonymous_history_applies_to_unknown_users_only(films):
    pairs = pl.DataFrame({"user": ["me", "7"], "item": [1, 1]})
    low_ratings = dict.fromkeys(get_history(films, [7])["item"], 0.5)
    before, after = films.predict(pairs), films.predict(pairs, history=low_ratings)
    assert after[0] < before[0] - 1
    assert after[1] == before[1]


def test_a_shopper_gets_the_aisle_of_their_basket(store):
    for basket in ([41, 42, 43], {41: 2, "42": 1, 43: 1}, pl.DataFrame({"item": [41, 42, 43]})):
        items = set(store.recommend(history=basket, k=5)["item"]) - {shop.NOVELTY}
        assert items < set(range(40, 60)) - {41, 42, 43}


@pytest.mark.parametrize("single_model", [False, True])
def test_similar_items_and_users_share_an_aisle(store, single_model):
    model = EASE().fit(store.ratings) if single_model else store
    items, users = model.similar(45, 5), model.similar(user=2, k=5)
    assert set(items["item"]) < set(range(40, 60)) - {45}
    assert set(users["user"] % shop.AISLES) == {2}
    assert 1 >= users["score"][0] >= users["score"][-1] > 0


def test_explanations_are_history_items_of_the_same_aisle(store):
    reasons = store.explain(item=45, history=[3, 41, 42, 100], k=2)
    assert set(reasons["item"]) == {41, 42}
    assert store.explain(item=45, history=[]).is_empty()
    user_items = set(shop.make_purchases().filter(user=2)["item"])
    target = next(item for item in range(40, 60) if item not in user_items)
    assert set(store.explain(2, target, 3)["item"]) < user_items & set(range(40, 60))


@pytest.mark.parametrize("model", [EASE(), SVD()])
def test_an_attribution_is_the_score_decrease_without_the_item(model):
    single_model = model.fit(make_ratings(times=False))
    history = {1: 5, 2: 1, 3: 4, 5: 5}
    target, score = single_model.recommend(history=history, k=1).select("item", "score").row(0)
    reason, decrease = (
        single_model.explain(item=target, history=history).select("item", "score").row(0)
    )
    del history[reason]
    assert single_model.recommend(history=history, only=[target])["score"][0] == pytest.approx(
        score - decrease, abs=1e-4
    )


def test_a_long_history_is_explained_too(films):
    heavy_user = films.ratings.users.external_ids[int(films.ratings.rows.counts.argmax())]
    reasons = films.explain(heavy_user, films.recommend(heavy_user, 1)["item"][0])
    assert len(reasons.join(get_history(films, [heavy_user]), "item")) == 5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.recommend(7, 0), "k must be"),
        (lambda m: m.recommend(7, 10**6), "10,000"),
        (lambda m: m.recommend([None]), "an id is text or a number"),
        (lambda m: m.recommend(7, by="price"), "by blend or by rating"),
        (lambda m: m.recommend(history={1: 85}), "85 is not on the model's scale"),
        (lambda m: m.recommend(history={1: float("nan")}), "nan is not on"),
        (lambda m: m.similar("new-sku"), "does not know the item 'new-sku'"),
        (lambda m: m.similar(1, user=7), "user cannot be combined with item"),
        (lambda m: m.recommend(7, offset=-1), "offset must be"),
        (lambda m: m.recommend(7, item_col="sku"), "unexpected option 'item_col'"),
        (lambda m: m.explain("nobody", 1), "does not know the user"),
    ],
)
def test_invalid_arguments_raise(films, call, message):
    with pytest.raises(CuveeError, match=message):
        call(films)


def test_a_model_of_events_predicts_no_ratings(store):
    with pytest.raises(CuveeError, match="predicts no ratings"):
        store.recommend(1, by="rating")


def test_commands_run_a_shop_workflow(cuvee_command, tmp_path, monkeypatch):
    def run_command(*arguments):
        status, out, errors = cuvee_command(*arguments)
        assert status == 0, errors
        return json.loads(out) if "--json" in arguments else out

    monkeypatch.chdir(tmp_path)
    shop.make_purchases().write_csv("log.csv")
    shop.make_purchases(seed=1).write_csv("later.csv")
    pl.DataFrame({"item": [41, 42, 43]}).write_csv("items.csv")
    assert "with repeats" in run_command("fit", "log.csv", "--out", "m", "--recipe", "fast")
    result = run_command("evaluate", "m", "later.csv", "--json")
    assert result["ndcg"] > 2 * result["popularity"]["ndcg"]
    assert "popularity" in run_command("evaluate", "m", "later.csv", "--repeats")

    run_command("recommend", "m", "--out", "all.parquet", "--k", 3)
    assert pl.read_parquet("all.parquet").equals(cuvee.load("m").recommend(k=3))
    listed = run_command("recommend", "m", "--user", 1, "--only", "items.csv", "--json")
    assert {row["item"] for row in listed["recommendations"]} <= {41, 42, 43, "41", "42", "43"}
    lines = run_command("recommend", "m", "--history", "items.csv").splitlines()
    assert (lines[0], len(lines)) == ("user,item,rank,score", 11)
    assert len(run_command("similar", "m", "--item", 41, "--json")["similar"]) == 10
    assert (
        len(
            run_command("explain", "m", "--item", 44, "--history", "items.csv", "--json")["reasons"]
        )
        == 3
    )
    assert "399 users (-1)" in run_command(
        "update", "m", "later.csv", "--remove-user", 5, "--out", "m"
    )
    assert cuvee_command("similar", "m", "--user", 5)[0] == 2


def test_files_of_users_and_empty_histories(store, tmp_path):
    path = tmp_path / "table.csv"
    for text in ("user\n1\n2\n", "item,user_id\n5,1\n6,2\n"):
        path.write_text(text)
        assert store.recommend(path).equals(store.recommend([1, 2]))
    path.write_text("name,age\nann,5\n")
    with pytest.raises(CuveeError, match=r"which column .* holds the users"):
        store.update(remove_users=path)
    assert 5 not in store.update(remove_users=path, user_col="age").ratings.users.external_ids
    path.write_text("item,quantity\n")
    assert store.recommend(history=path).equals(store.recommend(history=[]))


def test_a_title_stands_for_its_item_in_every_method(films, tmp_path):
    alien, amelie, aliens = 1214, 4973, 1200
    by_id = films.recommend(history={alien: 5, amelie: 2}, exclude=[aliens])
    assert films.recommend(history={"Alien": 5, "Amelie": 2}, exclude=["Aliens"]).equals(by_id)
    (tmp_path / "seen.csv").write_text("title,rating\nAlien,5\nAmelie,2\n")
    assert films.recommend(history=tmp_path / "seen.csv", exclude=aliens).equals(by_id)
    assert films.similar("alien").equals(films.similar(alien))
    assert films.explain(item="Aliens", history=["Alien"])["item"].to_list() == [alien]
    assert films.predict([("7", "Alien")]) == films.predict([(7, alien)])


def test_a_file_of_allowed_items_must_name_a_known_one(store, tmp_path):
    (tmp_path / "stock.csv").write_text("item\nA-1\nA-2\n")
    with pytest.raises(CuveeError, match=r"knows none of the items in .*'A-1'"):
        store.recommend(only=tmp_path / "stock.csv")


def test_what_is_out_of_stock_is_not_listed(store, tmp_path):
    (tmp_path / "stock.csv").write_text("SKU,Name,Qty on hand\n41,Mug,0\n42,Jug,7\n43,Rug,-1\n")
    assert set(store.recommend(only=tmp_path / "stock.csv")["item"]) == {42}
    assert store.recommend(exclude=tmp_path / "stock.csv").equals(
        store.recommend(exclude=[41, 42, 43])
    )


def test_a_filter_with_a_user_column_applies_to_the_named_users(store, cuvee_command, tmp_path):
    def list_items(table):
        return dict(table.group_by(pl.col("user").cast(str)).agg("item").rows())

    users = ["1", "7", "13", "nobody"]
    unfiltered = list_items(store.recommend(users, 4))
    rows = {"user": ["1", "nobody"], "item": [unfiltered["1"][0], unfiltered["nobody"][0]]}
    excluded = list_items(store.recommend(users, 3, exclude=rows))
    assert excluded == {
        user: items[1:] if user in rows["user"] else items[:3] for user, items in unfiltered.items()
    }

    store.save(tmp_path / "model.cuvee")
    (tmp_path / "only.csv").write_text("user,item,stock\n1,100,2\n1,101,0\n7,100,0\nnobody,3,1\n")
    arguments = [argument for user in users for argument in ("--user", user)]
    _, output, _ = cuvee_command(
        "recommend", tmp_path / "model.cuvee", *arguments, "--k", 4, "--only", tmp_path / "only.csv"
    )
    expected = {"1": [100], "13": unfiltered["13"], "nobody": [3]}
    assert list_items(pl.read_csv(output.encode())) == expected


def test_read_options_apply_to_the_history_or_else_to_the_filters(store, tmp_path):
    (path := tmp_path / "table.csv").write_text("first,second\n3,41\n4,42\n")
    by_ids = store.recommend(history=[41, 42])
    assert store.recommend(history=path, item_col="second", user_col="none", kind="events").equals(
        by_ids
    )
    assert set(store.recommend(1, only=path, item_col="second", repeats=True)["item"]) == {41, 42}


@pytest.mark.parametrize("rules", [None, {"boosts": [{"items": [5, 25], "factor": 3}]}])
def test_pages_concatenate_to_the_longer_list(store, rules):
    pages = [store.recommend(1, 45, offset=offset, rules=rules) for offset in (0, 45, 90)]
    assert pl.concat(pages).equals(store.recommend(1, 135, rules=rules))


def test_rules_act_before_the_list_is_cut(films, cuvee_command, tmp_path):
    (path := tmp_path / "rules.toml").write_text(
        """never = ["Blade Runner"]
        filters = [{ attribute = "year", max = 1990 }, { attribute = "genres", none_of = "Drama" }]
        caps = [{ attribute = "genres", max_items = 3 }]
        pins = [{ item = "Aliens", position = 2 }]
        diversity = { weight = 0.2 }
        """
    )
    users = [*range(1, 40), -1]
    lists = films.recommend(users, rules=path)
    attributes = films.ratings.item_attributes
    items = films.ratings.items.encode(lists["item"])
    genres = lists.with_columns(attributes.to_frame()["genres"].gather(items)).explode("genres")
    assert len(lists) == 10 * len(users)
    assert attributes.year[items].max() <= 1990 and "Drama" not in genres["genres"]
    assert genres.group_by("user", "genres").len()["len"].max() == 3
    assert "Blade Runner" not in lists["title"]
    pinned = lists.filter(item=1200)
    assert set(pinned["rank"]) == {2}
    assert set(users) - set(pinned["user"]) == set(
        get_history(films, users).filter(item=1200)["user"]
    )


def test_evaluate_scores_lists_made_elsewhere(store):
    test = shop.make_purchases(seed=1)
    own_lists = store.recommend().sample(fraction=1, shuffle=True, seed=0)
    result = store.evaluate(test, compare=own_lists)
    assert result["compare"]["ndcg"] == pytest.approx(result["ndcg"])
    unknown_items = own_lists.with_columns(
        item=pl.when(rank=1).then("item").otherwise(-pl.col("rank"))
    )
    assert store.evaluate(test, compare=unknown_items)["compare"]["precision"] == pytest.approx(
        store.evaluate(test, k=1)["precision"] / 10
    )
    with pytest.raises(CuveeError, match="none of the users in compare"):
        store.evaluate(test, compare=own_lists.with_columns(pl.col("user") + 1000))
