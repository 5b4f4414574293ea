import json
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest

from cuvee import CuveeError, read
from cuvee.blend import Ridge
from cuvee.cli.experiments import experiments
from cuvee.compute.simd import pad_matrix
from cuvee.compute.threads import limit_threads
from cuvee.experiments import EXPERIMENTS, ExperimentResult, Study, blending, qualifying
from cuvee.experiments.speed import run_sgd_on_triples
from cuvee.metrics.rating import rmse
from tests.synthetic import from_rows, make_ratings

THREAD_COUNT, NOISE_STD = 2, 0.4
EXPERIMENTS_WITHOUT_ERRORS = "weights", "gradient", "factors", "layout"
ROW_COUNTS = {
    "costs": 8,
    "predictors": 18,
    "weights": 20,
    "bins": 12,
    "networks": 7,
    "trees": 17,
    "ensemble": 7,
    "kernel": 20,
    "neighbours": 20,
    "qualifying": 6,
    "optimisers": 4 * THREAD_COUNT,
    "gradient": THREAD_COUNT,
    "factors": 7,
    "layout": 4,
    "biases": 4,
    "support": 6,
}


def to_table(ratings):
    return pl.DataFrame({"user": ratings.user, "item": ratings.item, "rating": ratings.value})


def get_column(result, key, name):
    return {row[key]: row[name] for row in result.rows}


@pytest.fixture(autouse=True)
def reduce_bag_count(monkeypatch):
    monkeypatch.setattr(blending, "_get_bag_count", lambda study, paper_count: 2)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    data, qualifying_set = qualifying.hold_out_qualifying_set(
        make_ratings(users=120, items=70, density=0.6), True, 0
    )
    return Study(data, qualifying_set, "latest", tmp_path_factory.mktemp("stages"))


def test_further_folds_add_rows_for_the_blenders_only(study):
    extended = Study(study.data, study.qualifying, "latest", study.workdir, fold_count=2)
    inputs, test_inputs = extended.split_inputs()
    assert len(inputs) == len(extended.blend_target) > 2 * len(study.validation)
    assert len(test_inputs) == len(study.test)
    # The rows are aligned with their targets.
    later = slice(len(study.validation), None)
    means = inputs.values[later, : inputs.members].mean(axis=1)
    assert np.corrcoef(means, extended.blend_target[later])[0, 1] > 0.5
    with pytest.raises(CuveeError, match="folds must be from 1 to 10"):
        Study(study.data, study.qualifying, "latest", study.workdir, fold_count=11)


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_each_experiment_writes_a_table_of_plausible_metrics(study, name, tmp_path):
    with limit_threads(THREAD_COUNT):
        result = EXPERIMENTS[name](study)
    result.write_files(tmp_path, name)
    assert len(result.rows) == ROW_COUNTS[name]
    values = [value for row in result.rows for value in row.values()]
    assert all(np.isfinite(value) for value in values if isinstance(value, float))
    if name not in EXPERIMENTS_WITHOUT_ERRORS:
        # A few models on subsets of a handful of rows may be worse than the global mean.
        rows = [row for row in result.rows if row.get("models", 16) == 16]
        errors = [row["out of bag" if name == "ensemble" else "test"] for row in rows]
        global_mean_rmse = rmse(study.training.mean, study.test.value)
        assert NOISE_STD < min(errors) < 0.7 * global_mean_rmse
        assert max(errors) < 0.85 * global_mean_rmse
    table = [
        line for line in (tmp_path / f"{name}.md").read_text("utf-8").split("\n") if "|" in line
    ]
    assert len(table) == len(result.rows) + 2
    if result.plot:
        assert result.plot.x in ElementTree.parse(tmp_path / f"{name}.svg").getroot().itertext()


def test_validation_and_test_sets_are_those_of_the_training_pipeline(study):
    table = study.fit_result.holdout_table
    np.testing.assert_array_equal(study.test.value, table.target[table.test_mask])
    np.testing.assert_array_equal(study.validation.value, table.target[~table.test_mask])
    assert len(study.training) + len(table.target) == len(study.data)


def test_predictors_before_the_refit_are_those_of_the_fold(study):
    queries = qualifying.QualifyingSet(study.test.to_pairs(), study.test.value)
    other_study = Study(study.data, queries, study.holdout, study.workdir)
    before, after = (other_study.compute_qualifying_inputs(refitted=flag) for flag in (False, True))
    np.testing.assert_allclose(before, study.split_inputs()[1].values, atol=1e-5)
    best_column = study.split_inputs()[1].get_column_index("SVD-4")
    assert (
        rmse(after[:, best_column], queries.value)
        < rmse(before[:, best_column], queries.value) - 0.05
    )


def test_the_weights_give_the_linear_blend(study):
    *weights, constant = (row["weight"] for row in EXPERIMENTS["weights"](study).rows)
    predictions = study.split_inputs()[1].values @ weights + constant
    np.testing.assert_allclose(predictions, study.train_blender(Ridge()).predictions, atol=1e-4)


def test_synthetic_factors_beat_biases_alone(study):
    errors = get_column(EXPERIMENTS["biases"](study), "biases", "test")
    assert errors["learnt jointly"] < errors["biases alone"] - 0.05


def test_sgd_on_triples_equals_the_reference():
    rng = np.random.default_rng(0)
    user, item = rng.integers(0, 5, (2, 60), dtype=np.int32)
    target = rng.normal(size=60).astype(np.float32)
    p, q = rng.normal(0, 0.3, (2, 5, 3))
    padded = pad_matrix(p), pad_matrix(q)
    run_sgd_on_triples(0, 60, user, item, target, *padded, 0.05, 0.1)
    for u, i, value in zip(user, item, target, strict=True):
        error = value - p[u] @ q[i]
        p[u], q[i] = (a + 0.05 * (error * b - 0.1 * a) for a, b in ((p[u], q[i]), (q[i], p[u])))
    np.testing.assert_allclose([matrix[:, :3] for matrix in padded], [p, q], atol=1e-5)


def test_qualifying_rows_leave_the_data():
    data = from_rows([(0, 0, 1), (0, 1, 2), (1, 0, 3), (1, 2, 4)])
    pairs = pl.DataFrame({"user": [0, 1, 1, 9], "item": [0, 1, 2, 0]})
    remaining, qualifying_set = qualifying.extract_qualifying_pairs(data, pairs)
    assert (remaining.value.tolist(), qualifying_set.value.tolist()) == ([2, 3], [1, 4])
    remaining, qualifying_set = qualifying.read_qualifying_ratings(
        data, pairs.with_columns(rating=pl.Series([5, 4, 3, 2]))
    )
    assert (remaining.value.tolist(), qualifying_set.value.tolist()) == ([2, 3], [5, 4, 3, 2])
    assert qualifying_set.pairs.user.tolist() == [0, 1, 1, -1]
    with pytest.raises(CuveeError, match="none of the qualifying pairs"):
        qualifying.extract_qualifying_pairs(data, pairs.tail(1))


def test_the_netflix_probe_file_names_the_qualifying_set(tmp_path):
    (directory := tmp_path / "training_set").mkdir()
    (directory / "mv_0000001.txt").write_text("1:\n30,3,2005-09-06\n82,5,2005-05-13\n")
    (directory / "mv_0000002.txt").write_text("2:\n30,4,2005-10-19\n82,1,2005-12-26\n")
    (probe := tmp_path / "probe.txt").write_text("1:\n82\n2:\n30\n")
    remaining, qualifying_set = qualifying.extract_qualifying_pairs(read(directory), probe)
    assert (remaining.value.tolist(), qualifying_set.value.tolist()) == ([3, 1], [4, 5])


def test_result_renders_as_markdown():
    rows = [{"by": "date", "bins": 1200, "test": 0.8765432, "seconds": 0.012345, "weight": None}]
    assert ExperimentResult("Bins", "A note.", rows).to_markdown()[2:] == [
        "A note.",
        "",
        "| by   |  bins |    test | seconds | weight |",
        "| ---- | ----: | ------: | ------: | -----: |",
        "| date | 1,200 | 0.87654 |  0.0123 |        |",
    ]


def test_the_command_runs_the_chosen_experiments_on_ratings_without_times(cuvee_command, tmp_path):
    table = to_table(make_ratings(users=80, times=False))
    table.write_csv(data := tmp_path / "ratings.csv")
    table.select("user", "item").gather_every(10).write_csv(pairs := tmp_path / "pairs.csv")
    options = "--only", "bins", "weights", "--qualifying-pairs", pairs, "--json"
    status, out, errors = cuvee_command("experiments", data, "--out", tmp_path / "found", *options)
    assert status == 0
    assert f"the qualifying set {len(table.gather_every(10))}." in errors
    assert {row["by"] for row in json.loads(out)["bins"]["rows"]} == {"support"}
    written = sorted(path.name for path in (tmp_path / "found").iterdir())
    assert written == ["bins.md", "bins.svg", "weights.md"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--only", "tres"], "did you mean 'trees'"),
        (["--qualifying", "a.csv", "--qualifying-pairs", "b.csv"], "not both"),
        (["--holdout", "latest"], "needs times"),
        ([], "too few"),
    ],
)
def test_invalid_arguments_are_rejected(cuvee_command, tmp_path, options, message):
    to_table(make_ratings(users=20, times=False)).write_csv(data := tmp_path / "ratings.csv")
    status, _, errors = cuvee_command("experiments", data, "--out", tmp_path / "found", *options)
    assert status == 2
    assert message in errors


def test_events_are_rejected(study):
    events = read(to_table(study.data).drop("rating"))
    with pytest.raises(CuveeError, match="need ratings"):
        Study(events, study.qualifying, "random", study.workdir)


def test_the_help_names_every_experiment():
    assert all(name in experiments.__doc__ for name in EXPERIMENTS)
