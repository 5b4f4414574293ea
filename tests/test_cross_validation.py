import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import cuvee
from cuvee.cross_validation.scoring import summarize_samples
from cuvee.cross_validation.splits import iter_splits
from cuvee.models import SVD, Baseline, ImplicitALS, Popularity
from tests.synthetic import from_rows, make_ratings

DATA = make_ratings()


def make_events():
    rng = np.random.default_rng(0)
    affinity = rng.normal(size=(300, 3)) @ rng.normal(size=(3, 60))
    user, item = np.nonzero(affinity + rng.gumbel(size=affinity.shape) > 3)
    time = rng.permutation(len(user)) * 60
    return from_rows(zip(user, item, np.ones(len(user)), time, strict=True), "events")


EVENTS = make_events()


def list_events(data):
    events = data.to_events()
    return set(zip(events.user.tolist(), events.time.tolist(), strict=True))


def test_random_folds_test_every_row_once():
    splits = [tuple(map(list_events, sets)) for sets in iter_splits(EVENTS, "random", 3, seed=0)]
    assert sum(len(test) for _, test in splits) == len(EVENTS)
    assert set.union(*(test for _, test in splits)) == list_events(EVENTS)
    assert all(training == list_events(EVENTS) - test for training, test in splits)


def test_date_folds_train_on_everything_before_their_period():
    times = np.sort(EVENTS.time)
    for index, (training_set, test_set) in enumerate(iter_splits(EVENTS, "date", 2, seed=0)):
        count = len(training_set)
        assert count / len(times) == pytest.approx(0.8 + 0.1 * index, abs=0.001)
        np.testing.assert_array_equal(np.sort(training_set.time), times[:count])
        np.testing.assert_array_equal(np.sort(test_set.time), times[count:][: len(test_set)])
    assert test_set.time.max() == times[-1]


def test_last_folds_step_back_through_each_history_and_keep_its_first_event():
    rows = [(0, 0, 1, 10), (0, 1, 1, 20), (0, 0, 1, 30), (1, 2, 1, 15), (1, 1, 1, 5), (2, 0, 1, 1)]
    splits = iter_splits(from_rows(rows, "events"), "last", 2, seed=0)
    assert [tuple(map(list_events, sets)) for sets in splits] == [
        ({(0, 10), (0, 20), (1, 5), (2, 1)}, {(0, 30), (1, 15)}),
        ({(0, 10), (1, 5), (2, 1)}, {(0, 20)}),
    ]


@pytest.mark.parametrize(
    ("data", "models", "metric", "other_metric"),
    [
        (DATA, [Baseline(), SVD(factors=4)], "rmse", "mae"),
        (EVENTS, [Popularity(), ImplicitALS(factors=3)], "ndcg", "recall"),
    ],
)
def test_metrics_equal_those_of_evaluate(data, models, metric, other_metric):
    baseline, better = cuvee.cross_validate(data, models, split="last").to_dicts()
    ((training_set, test_set),) = iter_splits(data, "last", 1, seed=0)
    for model, row in zip(models, (baseline, better), strict=True):
        expected = model.fit(training_set).evaluate(test_set)
        assert row["model"] == repr(model)
        assert row[metric] == pytest.approx(expected[metric])
        assert row[other_metric] == pytest.approx(expected[other_metric])
    assert better["gain"] == pytest.approx(abs(better[metric] - baseline[metric]))
    assert baseline["gain"] == 0 < better["gain_lower"] < better["gain"] < better["gain_upper"]


def test_intervals_cover_the_true_rmse_and_gain_when_a_users_errors_are_correlated():
    rng, user, covered = np.random.default_rng(0), np.repeat(np.arange(100), 10), []
    for _ in range(300):
        errors = rng.normal(size=100)[user]
        noisier = pl.DataFrame({"user": user, "error": errors + rng.normal(0, 0.75, len(user))})
        row = summarize_samples(pl.DataFrame({"user": user, "error": errors}), noisier)
        truths = {"rmse": 1, "gain": 0.25}
        covered.append([row[f"{n}_lower"] < x < row[f"{n}_upper"] for n, x in truths.items()])
    np.testing.assert_allclose(np.mean(covered, axis=0), 0.95, atol=0.04)


def test_recipes_and_implicit_models_are_compared_on_ratings():
    recipe = cuvee.Recipe([SVD(factors=4), Baseline()], folds=1)
    table = cuvee.cross_validate(DATA, {"biases": Baseline(), "blend": recipe}, folds=3)
    assert table["model"].to_list() == ["biases", "blend"] and table["gain_lower"][1] > 0.05
    table = cuvee.cross_validate(DATA, [Popularity(), SVD(factors=4)], split="random", folds=2, k=5)
    assert table["ndcg"][1] > table["ndcg"][0]


@pytest.mark.parametrize(
    ("data", "model", "split"),
    [
        (DATA, Baseline(), "random"),
        (EVENTS, Popularity(), "date"),
        (
            replace(EVENTS, time=None, events=replace(EVENTS.events, time=None)),
            Popularity(),
            "last",
        ),
        (replace(EVENTS, time=None, events=None), Popularity(), "random"),
    ],
)
def test_the_default_split_of_a_ranking_keeps_the_order(data, model, split):
    actual, expected = (cuvee.cross_validate(data, model, split=s, folds=2) for s in (None, split))
    assert actual.drop("seconds").equals(expected.drop("seconds"))


@pytest.mark.parametrize(
    ("data", "models", "options", "message"),
    [
        (DATA, SVD(), {"split": "time"}, "random, date or last"),
        (DATA, SVD(), {"folds": 1}, "from 2 to 100"),
        (DATA, SVD(), {"k": 5}, "apply to the metric 'ndcg'"),
        (DATA, [], {}, "empty"),
        (DATA, [SVD(), "fats"], {}, "did you mean 'fast'"),
        (DATA, Popularity(), {"metric": "rmse"}, "predicts no ratings"),
        (EVENTS, Popularity(), {"metric": "rmse"}, "needs ratings"),
        (make_ratings(times=False), SVD(), {"split": "date"}, "needs times"),
        (make_ratings(times=False), SVD(), {"split": "last"}, "needs times or positions"),
        (from_rows([(0, 0, 3, 0), (1, 1, 4, 0)]), SVD(), {"split": "date"}, "no training rows"),
    ],
)
def test_invalid_arguments_are_rejected(data, models, options, message):
    with pytest.raises(cuvee.CuveeError, match=message):
        cuvee.cross_validate(data, models, **options)


def test_command_compares_models_and_recipe_files(cuvee_command, tmp_path):
    table = pl.DataFrame({"user": DATA.user, "item": DATA.item, "rating": DATA.value})
    table.write_csv(data_path := tmp_path / "ratings.csv")
    (recipe_path := tmp_path / "svd.toml").write_text('folds = 1\n[members.svd]\ntype = "SVD"')
    arguments = "cross-validate", data_path, "--folds", 2, "--model", "Baseline"
    status, output, _ = cuvee_command(*arguments, "--recipe", recipe_path, "--json")
    baseline, recipe = json.loads(output)["results"]
    assert status == 0 and (baseline["model"], recipe["model"]) == ("Baseline", str(recipe_path))
    assert baseline["rmse"] == cuvee.cross_validate(table, Baseline(), folds=2)["rmse"].item()
    assert f"{baseline['rmse']:.4f}" in cuvee_command(*arguments)[1]
    status, _, errors = cuvee_command(*arguments, "SDV")
    assert status == 2 and "did you mean 'SVD'" in errors
