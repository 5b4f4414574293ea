import numpy as np
import pytest

import cuvee
from cuvee import CuveeError
from cuvee.models import EASE, EventKNN
from tests.shop import NOVELTY, make_purchases


@pytest.fixture(scope="module")
def model():
    return EASE().fit(make_purchases(users=60))


@pytest.mark.parametrize("argument", ["users", "only", "exclude"])
def test_file_name_in_place_of_an_id_is_rejected(model, argument):
    with pytest.raises(CuveeError, match=rf"{argument}='ids.csv'.*Path\('ids.csv'\)"):
        model.recommend(**{argument: "ids.csv"})


def test_known_id_may_look_like_a_file_name():
    rows = {"user": ["a.csv", "b", "b", "b"], "item": ["x", "x", "y.txt", "z"]}
    assert EASE().fit(rows).recommend("a.csv", exclude="y.txt")["item"].to_list() == ["z"]


def test_nameless_history_belongs_to_the_given_user(model):
    named, nameless = model.recommend(7, history=[1, 2]), model.recommend(history=[1, 2])
    assert named["user"].unique().to_list() == [7]
    assert named.drop("user").equals(nameless.drop("user"))
    with pytest.raises(CuveeError, match="names no user"):
        model.recommend([7, 8], history=[1, 2])


def test_missing_id_is_rejected(model):
    with pytest.raises(CuveeError, match="NaN"):
        model.recommend(np.array([1, np.nan]))


def test_misspelled_option_gets_a_suggestion(model):
    with pytest.raises(CuveeError, match=r"did you mean .*users"):
        model.recommend(user=1)


def test_nameless_history_is_explained_for_the_given_user(model):
    assert model.explain(7, 3, history=[1, 2]).equals(model.explain(item=3, history=[1, 2]))


def test_evaluation_inherits_the_read_options_of_the_fit():
    events = make_purchases(users=60).drop("quantity")
    events = events.with_columns(event=np.where(events["item"] % 2, "view", "buy"))
    options = {"event_weights": "view=0,buy=1"}
    model = EASE().fit(cuvee.read(events.head(800), **options))
    assert model.evaluate(events.tail(300)) == model.evaluate(events.tail(300), **options)


def test_relevance_threshold_is_rejected_for_events(model):
    with pytest.raises(CuveeError, match="liked"):
        model.evaluate(make_purchases(users=5, seed=1), liked=5)


def test_new_item_quota_may_exceed_the_new_items(model):
    rules = {"new_items": {"share": 0.5, "max_age_days": 60}}
    assert model.rule_compiler.compile_rules(rules).list_rules.is_new.sum() in range(1, 10)
    items = model.recommend(1, k=40, rules=rules, repeats=True)["item"]
    assert items.n_unique() == 40
    assert NOVELTY in items


def test_explanation_cost_is_bounded_by_the_event_count_of_the_history():
    rng = np.random.default_rng(0)
    users = np.append(np.zeros(60_000, int), rng.integers(1, 50, 2000))
    events = {"user": users, "item": rng.integers(0, 100, len(users))}
    model = EventKNN().fit(
        cuvee.read(events | {"position": np.arange(len(users))}, guest_ids="none")
    )
    # Twenty items are attributed, of which the target itself adds nothing.
    items = model.explain(0, 1, k=100)["item"]
    assert (len(items), 1 in items) == (19, False)
