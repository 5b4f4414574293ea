import json
import pickle

import numpy as np
import polars as pl
import pytest

import cuvee
from cuvee.compute.jobs import use_dispatcher
from cuvee.data.splits import random_rows
from cuvee.ensemble.folds import make_folds
from cuvee.models import EASE, SVD, Baseline, ImplicitALS, ItemKNN, SVDe, Term
from cuvee.recipes.toml import read_recipe
from cuvee.tuning.objective import compute_pruning_thresholds
from cuvee.tuning.rating_objective import RatingObjective
from cuvee.tuning.space import build_search_space, replace_hyperparameters
from tests.synthetic import from_rows, make_ratings

DATA = make_ratings()
POOR = SVD(factors=8, epochs=10, penalty=0.5)
ONE_FOLD = cuvee.Recipe(folds=1)


def make_events():
    rng = np.random.default_rng(0)
    affinity = rng.normal(size=(500, 3)) @ rng.normal(size=(3, 80))
    user, item = np.nonzero(affinity + rng.gumbel(size=affinity.shape) > 3)
    return from_rows(zip(user, item, np.ones(len(user)), strict=True), "events")


EVENTS = make_events()


def test_search_space_includes_nested_hyperparameters():
    space = build_search_space(SVDe())
    assert (space["factors"].low, space["factors"].high, space["factors"].step) == (8, 256, 1)
    assert "epochs" not in space and "period_implicit_penalty" not in space
    assert "period_implicit_penalty" in build_search_space(SVDe(period_implicit_penalty=9))
    assert list(build_search_space(SVDe(), ["drift"])) == ["drift.learning_rate", "drift.penalty"]
    assert replace_hyperparameters(SVDe(), {"drift.learning_rate": 0.012345}) == SVDe(
        drift=Term(learning_rate=0.0123)
    )


def test_hyperparameters_that_need_times_are_not_searched_without_any():
    data = make_ratings(users=60, times=False)
    assert "decay_days" not in cuvee.tune(data, ItemKNN(), ONE_FOLD, trials=1).trials.columns
    with pytest.raises(cuvee.CuveeError, match="cannot vary 'decay_days'"):
        cuvee.tune(data, ItemKNN(), vary=["decay_days"])
    with pytest.raises(cuvee.CuveeError, match="needs times"):
        cuvee.tune(EVENTS, EASE(trend=7))


def test_tuning_improves_a_poor_hyperparameter(tmp_path):
    result = cuvee.tune(DATA, POOR, vary=["penalty"], trials=16)
    assert result.rmse_after + result.margin < result.rmse_before
    assert result.model == POOR.replace(
        penalty=result.trials.drop_nulls().sort("rmse")[0, "penalty"]
    )
    assert len(result.trials) == 17
    result.save(tmp_path / "tuned.toml")
    assert read_recipe(tmp_path / "tuned.toml").members == {"SVD": result.model}


def test_only_a_trial_above_the_median_is_pruned():
    objective = RatingObjective.from_ratings(DATA, [], ONE_FOLD, seed=0)
    good = POOR.replace(penalty=0.05)
    good_curve, poor_curve = (objective.run_trial(model, None).curve for model in (good, POOR))
    pruned = objective.run_trial(POOR, compute_pruning_thresholds([good_curve] * 4))
    assert pruned.state == "pruned" and len(pruned.curve) < POOR.epochs
    assert (
        objective.run_trial(good, compute_pruning_thresholds([poor_curve] * 4)).state == "complete"
    )


def test_pruning_thresholds_are_medians_after_a_third_of_the_epochs():
    curves = [(9, 4, 3), (9, 5, 1), (9, 6), (9, 9)]
    assert compute_pruning_thresholds(curves) == (np.inf, 5.5, 2)
    assert compute_pruning_thresholds(curves[:3]) == compute_pruning_thresholds([()] * 4) == ()


def test_initial_hyperparameters_are_not_tried_again():
    result = cuvee.tune(DATA, POOR.replace(penalty=0.1), ONE_FOLD, vary=["penalty"], trials=1)
    initial, tried = result.trials["penalty"]
    assert initial == 0.1 != tried


def test_threads_and_workers_do_not_change_the_result():
    def dispatch_copies_in_reverse(job, arguments, done):
        payloads = [pickle.dumps((job, job_arguments)) for job_arguments in reversed(arguments)]
        return [job(*job_arguments) for job, job_arguments in map(pickle.loads, payloads)][::-1]

    def run_trials(threads):
        options = {"vary": ["penalty", "learning_rate"], "trials": 12, "threads": threads}
        return cuvee.tune(DATA, POOR, ONE_FOLD, **options).trials

    expected = run_trials(1)
    assert run_trials(3).equals(expected)
    with use_dispatcher(dispatch_copies_in_reverse):
        assert run_trials(1).equals(expected)


def test_the_test_rows_do_not_guide_the_search():
    (fold,) = make_folds(DATA, "latest", 1, seed=0)
    value = DATA.value.copy()
    test_rows = np.flatnonzero(fold.holdout_mask)[fold.test_mask]
    value[test_rows] = 6 - value[test_rows]
    original, flipped = (
        cuvee.tune(data, Baseline(), ONE_FOLD, trials=4)
        for data in (DATA, DATA.replace_values(value))
    )
    assert flipped.trials.equals(original.trials)
    assert flipped.rmse_after > original.rmse_after + 0.1


def test_a_base_model_is_tuned_for_what_it_adds_to_its_blend():
    recipe = cuvee.Recipe({"base": Baseline(), "chain": Baseline() >> POOR}, folds=1)
    result = cuvee.tune(DATA, "chain", recipe, vary=["penalty"], trials=8)
    assert result.goal == "blend" and result.rmse_after < 0.9 * result.rmse_before
    assert result.recipe.members == {"base": Baseline(), "chain": result.model}
    assert result.model.stages[0] == Baseline()

    strong = cuvee.Recipe([SVD(factors=8)], folds=1)
    joined, own = (
        cuvee.tune(DATA, "Baseline", strong, trials=1, goal=goal) for goal in (None, "own")
    )
    assert list(joined.recipe.members) == list(own.recipe.members) == ["SVD", "Baseline"]
    assert joined.rmse_after < 0.9 * own.rmse_after


def test_tuning_on_events_raises_the_ndcg_of_unseen_rows():
    test_mask = random_rows(EVENTS, 0.2, seed=1)
    training_set, test_set = EVENTS.take(~test_mask), EVENTS.take(test_mask)
    poor = ImplicitALS(factors=32, penalty=0.01)
    result = cuvee.tune(training_set, poor, vary=["penalty"], trials=4)
    assert result.metric == "ndcg" and result.rmse_after is None
    assert result.ndcg_after - result.margin > result.ndcg_before
    assert result.model.penalty == result.trials.sort("ndcg")[-1, "penalty"]
    before, after = (model.fit(training_set).evaluate(test_set) for model in (poor, result.model))
    assert after["ndcg"] > 1.2 * before["ndcg"]


def test_ranking_model_replaces_its_namesake_in_the_preset():
    options = {"vary": ["alpha"], "trials": 1}
    for_events = cuvee.tune(EVENTS, "ImplicitALS", "fast", **options)
    assert for_events.recipe.members["ImplicitALS"] == for_events.model
    assert len(for_events.recipe.members) > 1 and for_events.recipe.lists.trees == 0
    for_ratings = cuvee.tune(DATA, "ImplicitALS", "fast", metric="ndcg", k=5, **options)
    assert for_ratings.recipe.lists.members["ImplicitALS"] == for_ratings.model
    assert list(for_ratings.recipe.members) == ["BayesianMF", "ItemKNN"]


def test_a_trial_that_diverges_is_marked_as_failed(monkeypatch):
    divergent = POOR.replace(learning_rate=50)
    monkeypatch.setattr("cuvee.tuning.search.replace_hyperparameters", lambda *_: divergent)
    result = cuvee.tune(DATA, POOR, ONE_FOLD, trials=2)
    assert result.trials["state"].to_list() == ["complete", "failed", "failed"]
    assert result.model == POOR


@pytest.mark.parametrize(
    ("data", "model", "options", "message"),
    [
        (DATA, "SDV", {}, "did you mean 'SVD'"),
        (DATA, SVD, {}, "give a model"),
        (DATA, POOR, {"vary": ["penalti"]}, "did you mean 'penalty'"),
        (DATA, POOR, {"trials": 0}, "trials must be"),
        (DATA, POOR, {"goal": "blend"}, "other base models"),
        (DATA, POOR, {"k": 5}, "cutoff of the metric 'ndcg'"),
        (DATA, EASE(), {"metric": "rmse"}, "predicts no ratings"),
        (DATA, Baseline() >> POOR, {"metric": "ndcg"}, "is a chain"),
        (EVENTS, EASE(), {"metric": "rmse"}, "needs ratings"),
        (EVENTS, EASE(), {"goal": "blend"}, "needs the metric 'rmse'"),
        (from_rows([(0, 0, 1), (1, 1, 1)], "events"), EASE(), {}, "too few"),
        (DATA, POOR, {"goal": "best"}, "own or blend"),
        (DATA, SVD(learning_rate=50), {}, "diverged"),
        (from_rows([(0, 0, 3), (1, 1, 4)]), POOR, {}, "too few"),
        (from_rows([(0, 0, 1), (1, 1, 1)], "events"), POOR, {}, "events"),
    ],
)
def test_invalid_arguments_are_rejected(data, model, options, message):
    with pytest.raises(cuvee.CuveeError, match=message):
        cuvee.tune(data, model, **options)


def test_the_command_writes_a_recipe(cuvee_command, tmp_path):
    data, out = tmp_path / "ratings.csv", tmp_path / "tuned.toml"
    pl.DataFrame({"user": DATA.user, "item": DATA.item, "rating": DATA.value}).write_csv(data)
    arguments = "tune", data, "--model", "Baseline", "--trials", 3, "--out", out
    status, output, _ = cuvee_command(*arguments, "--json")
    result = json.loads(output)
    assert status == 0 and len(result["trials"]) == 4
    assert read_recipe(out).members["Baseline"].to_dict() == result["settings"]
    assert f"{result['rmse_after']:.4f} after" in cuvee_command(*arguments)[1]
    assert cuvee_command(*arguments[:-1], data)[0] == 2


def test_the_command_tunes_for_ndcg_on_events(cuvee_command, tmp_path):
    data, out = tmp_path / "events.csv", tmp_path / "tuned.toml"
    pl.DataFrame({"user": EVENTS.user, "item": EVENTS.item}).write_csv(data)
    arguments = "tune", data, "--model", "EASE", "--trials", 2, "--k", 5, "--out", out
    result = json.loads(cuvee_command(*arguments, "--json")[1])
    assert f"NDCG: {result['ndcg_before']:.4f} before" in cuvee_command(*arguments)[1]
    assert read_recipe(out).members["EASE"].to_dict() == result["settings"]
