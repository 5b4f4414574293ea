import json
import os

import numpy as np
import polars as pl
import psutil
import pytest
from polars.testing import assert_frame_equal

import cuvee
from benchmarks.cluster import WorkerKiller
from cuvee import CuveeError, Recipe, progress
from cuvee.cluster import als, fit_partitioned, recommend_partitioned, sgd, training
from cuvee.cluster.connection import connect_cluster
from cuvee.cluster.files import plan_chunks
from cuvee.cluster.loading import load_partitions
from cuvee.cluster.partitions import Partitions
from cuvee.data.ids import IdMap
from cuvee.data.metadata import DatasetMetadata, MarginalCounts
from cuvee.metrics.rating import rmse
from cuvee.models import ALS, SVD, Baseline, BatchMF, ImplicitALS, ItemKNN
from cuvee.models.base import TrainingContext
from cuvee.models.epochs import Stopping
from cuvee.store.file import compute_fingerprint
from tests.synthetic import make_ratings, split


def to_table(data):
    return pl.DataFrame({"user": data.user, "item": data.item, "rating": data.value})


TRAIN, TEST = map(to_table, split(make_ratings(500, 90, times=False)))
SMALL_ALS = ALS(factors=5, epochs=3)


def write_parts(directory, *tables):
    directory.mkdir(exist_ok=True)
    for number, table in enumerate(tables):
        table.write_parquet(directory / f"part[{number}].parquet")
    return directory


def write_shuffled_parts(directory, table):
    """Write three files, with each user's rows spread over all of them."""
    shuffled = table.sample(fraction=1, shuffle=True, seed=0)
    return write_parts(directory, *(shuffled.gather_every(3, n) for n in range(3)))


def collect_rows(data):
    return [
        (user, item, value)
        for partition in data.cluster.gather(data.futures)
        for user, item, value in zip(
            partition.users.decode(partition.user),
            partition.items.decode(partition.item),
            partition.value,
            strict=True,
        )
    ]


def collect_recommendations(*arguments, **options):
    chunks = recommend_partitioned(*arguments, partitions=2, **options)
    return pl.concat(chunks).sort("user", "rank")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_shuffled_parts(tmp_path_factory.mktemp("ratings"), TRAIN)


@pytest.fixture(scope="module")
def model(client, directory):
    return fit_partitioned(directory, SMALL_ALS, client=client, partitions=3)


def test_chunks_cover_each_row_once(tmp_path):
    sizes = 1000, 0, 3, 5, 260, 240
    write_parts(tmp_path, *(TRAIN.head(size) for size in sizes))
    write_parts(tmp_path / "_temporary", TRAIN)
    chunks = plan_chunks(tmp_path, 6).chunks
    rows = [
        (s.path, row)
        for chunk in chunks
        for s in chunk
        for row in range(s.start, s.start + s.row_count)
    ]
    assert len(rows) == len(set(rows)) == sum(sizes)
    assert [sum(entry.row_count for entry in chunk) for chunk in chunks] == [
        250,
        250,
        250,
        258,
        260,
        240,
    ]


@pytest.mark.parametrize("by_user", [False, True])
def test_each_user_is_in_one_partition(client, directory, tmp_path, by_user):
    if by_user:
        directory = write_parts(
            tmp_path, *(TRAIN.filter(pl.col("user") % 3 == n) for n in range(3))
        )
    with connect_cluster(client) as cluster:
        data = load_partitions(cluster, directory, {}, 3)
        assert sorted(collect_rows(data)) == TRAIN.rows()
    assert sorted(np.concatenate(data.user_indices)) == list(range(500))
    assert max(map(len, data.user_indices)) < 200 and len(set(data.placement.addresses)) == 2
    assert ("without a shuffle" if by_user else "with a shuffle") in " ".join(data.metadata.notes)
    local_data, metadata = cuvee.read(TRAIN), data.metadata
    assert (metadata.mean, metadata.std) == pytest.approx((local_data.mean, local_data.std))
    assert (metadata.scale, len(metadata)) == (local_data.scale, len(local_data))


@pytest.mark.parametrize(("column", "merged"), [("rating", 5), ("quantity", 6)])
def test_a_pair_in_two_files_is_merged(client, tmp_path, column, merged):
    new = {
        "user": ["7", "007"],
        "item": ["x", "y"],
        column: [5, 2],
        "timestamp": [1_600_000_000] * 2,
    }
    old = {"user": [7, 8], "item": ["x", "x"], column: [1, 1], "timestamp": [1_500_000_000] * 2}
    with connect_cluster(client) as cluster:
        data = load_partitions(
            cluster, write_parts(tmp_path, *map(pl.DataFrame, (new, old))), {}, 2
        )
        assert sorted(collect_rows(data)) == [("007", "y", 2), ("7", "x", merged), ("8", "x", 1)]


def test_a_return_cancels_a_purchase_in_another_file(client, tmp_path):
    columns = "order_id", "user", "item", "quantity", "date"
    # The second line of order 1 takes its user from the first.
    purchases = [(1, "7", "x", 3, "2024-01-01"), (1, None, "y", 1, None)]
    later = [(2, 7, "x", -2, "2024-02-01"), (3, 8, "y", 1, "2024-02-02")]
    parts = (pl.DataFrame(rows, columns, orient="row") for rows in (purchases, later))
    with connect_cluster(client) as cluster:
        data = load_partitions(cluster, write_parts(tmp_path, *parts), {}, 2)
        rows = sorted((str(user), *others) for user, *others in collect_rows(data))
    assert rows == [("7", "x", 1), ("7", "y", 1), ("8", "y", 1)]


def write_hive_partitions(directory, table, column):
    for (value,), rows in table.partition_by(column, as_dict=True, include_key=False).items():
        write_parts(
            directory / f"{column}={'__HIVE_DEFAULT_PARTITION__' if value is None else value}", rows
        )
    return directory


ROW_NUMBER = pl.int_range(pl.len())
HIVE_TABLES = {
    # Under rating=1/ all values are 1, and the null partition has no usable rows.
    "rating": TRAIN.with_columns(pl.when(ROW_NUMBER % 2 == 0).then(pl.col("rating").cast(int))),
    # The later date's rating counts, although its directory sorts first.
    "date": pl.concat(
        [
            TRAIN.with_columns(date=pl.lit("12%2F31%2F2023")),
            TRAIN.with_columns(rating=6 - pl.col("rating"), date=pl.lit("01%2F02%2F2024")),
        ]
    ),
    "item": TRAIN.filter(pl.col("item") < 4),
    "event": TRAIN.select(
        "user",
        "item",
        event=pl.when(ROW_NUMBER % 3 == 0).then(pl.lit("purchase")).otherwise(pl.lit("view")),
    ),
}


@pytest.mark.parametrize("column", HIVE_TABLES)
def test_hive_partitions_give_the_local_readers_table(client, tmp_path, column):
    directory = write_hive_partitions(tmp_path, HIVE_TABLES[column], column)
    read_options = {"event_weights": "view=1,purchase=5"} if column == "event" else {}
    expected = cuvee.read(directory, **read_options)
    with connect_cluster(client) as cluster:
        data = load_partitions(cluster, directory, read_options, 6 if column == "rating" else 2)
        actual_rows = collect_rows(data)
    users, items = expected.users.decode(expected.user), expected.items.decode(expected.item)
    assert sorted(actual_rows) == sorted(zip(users, items, expected.value, strict=True))
    assert data.metadata.kind == expected.kind == ("events" if column == "event" else "ratings")
    assert data.metadata.shape == expected.shape


def test_delta_table_is_rejected(client, tmp_path):
    partition = write_parts(tmp_path / "day=1", TRAIN, TRAIN)
    (tmp_path / "_delta_log").mkdir()
    (tmp_path / "_delta_log" / f"{0:020}.json").write_text("{}")
    for directory in tmp_path, partition:
        with pytest.raises(CuveeError, match="Delta Lake"):
            fit_partitioned(directory, ALS(), client=client)


def test_parts_without_a_suffix_are_read_and_other_formats_are_reported(client, tmp_path):
    TRAIN.write_parquet(tmp_path / "000000_0")
    TEST.write_csv(tmp_path / "extra.csv")
    with connect_cluster(client) as cluster:
        metadata = load_partitions(cluster, tmp_path, {}, 1).metadata
    assert len(metadata) == len(TRAIN) and "extra.csv" in metadata.notes[-1]


def test_als_matches_one_machine(client, directory, model, monkeypatch):
    np.testing.assert_allclose(model.predict(TEST), SMALL_ALS.fit(TRAIN).predict(TEST), atol=1e-3)
    monkeypatch.setattr(als, "_BLOCK_BYTES", 5000)
    in_blocks = fit_partitioned(directory, SMALL_ALS, client=client, partitions=5)
    np.testing.assert_allclose(in_blocks.predict(TEST), model.predict(TEST), atol=1e-3)


def test_als_training_error_from_the_equations_is_correct(client, directory):
    run = TrainingContext()
    with connect_cluster(client) as cluster:
        fitted = als.train_als(
            ALS(factors=7, epochs=1), load_partitions(cluster, directory, {}, 2), run
        )
    data = cuvee.read(TRAIN)
    assert run.training_curve == pytest.approx(
        [rmse(fitted.predict(data.to_pairs()), data.value)], 1e-4
    )


@pytest.mark.parametrize("config", [BatchMF(factors=3, epochs=4), Baseline(epochs=3)], ids=repr)
def test_the_summed_gradient_matches_one_machine(client, directory, config):
    remote = fit_partitioned(directory, config, client=client, partitions=2)
    np.testing.assert_allclose(remote.predict(TEST), config.fit(TRAIN).predict(TEST), atol=1e-3)


@pytest.mark.parametrize(
    ("partitions", "tolerance"), [(2, 1.02), (4, 1.04)], ids=["rotated", "merged"]
)
def test_sgd_is_as_good_as_on_one_machine(client, directory, monkeypatch, partitions, tolerance):
    monkeypatch.setattr(sgd, "MAX_BAND_COUNT", 2)
    config = SVD(factors=8, epochs=8, learning_rate=0.15)
    remote = fit_partitioned(directory, config, client=client, partitions=partitions)
    local_rmse, remote_rmse, baseline_rmse = (
        rmse(entry.predict(TEST), TEST["rating"].to_numpy())
        for entry in (config.fit(TRAIN), remote, Baseline().fit(TRAIN))
    )
    assert remote_rmse < tolerance * local_rmse < 0.9 * baseline_rmse


def test_updates_are_summed_for_a_rare_item_and_averaged_for_a_popular_one():
    steps = np.float32([0, 1e-4, 100])
    partition_update = np.column_stack([steps, sgd._estimate_convergence(steps), [0, 1, 1]])
    np.testing.assert_allclose(sgd._merge_updates(8 * partition_update)[:, 0], [0, 8, 1], 1e-3)


@pytest.mark.parametrize(("items", "expected"), [(20_000, ALS()), (2_000_000, SVD())])
def test_default_model_depends_on_the_item_count(items, expected):
    counts = np.array([100_000_000]), np.full(items, 100_000_000 // items)
    metadata = DatasetMetadata(
        IdMap.from_count(1), IdMap.from_count(items), MarginalCounts(*counts), "ratings"
    )
    assert training._select_default_model(Partitions(None, [None] * 50, [], metadata)) == expected


@pytest.mark.parametrize("config", [ALS, SVD, BatchMF, ImplicitALS])
def test_partitions_may_outnumber_the_users(client, tmp_path, config):
    two_users = TRAIN.filter(pl.col("user") < 2)
    directory = write_shuffled_parts(tmp_path, two_users)
    fitted = fit_partitioned(directory, config(factors=2, epochs=1), client=client, partitions=3)
    recommendations = pl.concat(
        recommend_partitioned(fitted, directory, k=1, client=client, partitions=3)
    )
    assert (
        sorted(recommendations["user"]) == [0, 1]
        and recommendations.join(two_users, on=["user", "item"]).is_empty()
    )


def test_rules_and_per_user_filters_apply_on_the_workers(client, directory, model):
    items = collect_recommendations(model, directory, [0], 4, client=client)["item"].to_list()
    options = {"rules": {"pins": [{"item": items[0], "position": 3}]}, "offset": 1}
    exclude = pl.DataFrame({"user": [0], "item": [items[1]]})
    page = collect_recommendations(
        model, directory, [0], 2, client=client, exclude=exclude, **options
    )
    assert page["item"].to_list() == [items[3], items[0]]


def test_implicit_als_matches_one_machine(client, tmp_path):
    events = TRAIN.rename({"rating": "quantity"})
    config, directory = (
        ImplicitALS(factors=6, epochs=2),
        write_shuffled_parts(tmp_path / "events", events),
    )
    fit_partitioned(directory, config, client=client, partitions=2).save(tmp_path / "m.cuvee")
    remote, local = cuvee.load(tmp_path / "m.cuvee"), config.fit(events)
    remote_factors, local_factors = (
        entry.ranker.scorer.members.stages[0] for entry in (remote, local)
    )
    np.testing.assert_allclose(remote_factors.item_factors, local_factors.item_factors, atol=1e-3)
    recommendations = collect_recommendations(remote, directory, k=3, client=client)
    np.testing.assert_allclose(recommendations["score"], local.recommend(k=3)["score"], atol=1e-3)
    assert recommendations.join(events, on=["user", "item"]).is_empty()
    with pytest.raises(CuveeError, match="holds no users' histories"):
        remote.recommend([0])


def test_implicit_als_does_not_train_on_dislikes(client, directory):
    config = ImplicitALS(factors=6, epochs=2)
    remote = fit_partitioned(directory, config, client=client, partitions=2)
    expected = config.fit(TRAIN).ranker.scorer.members
    actual = remote.ranker.scorer.members
    assert actual.graph.dislike_threshold == expected.graph.dislike_threshold == 1.8
    np.testing.assert_allclose(
        actual.stages[0].item_factors, expected.stages[0].item_factors, atol=1e-3
    )


def test_the_file_has_factors_only(model, tmp_path):
    model.save(tmp_path / "m.cuvee")
    loaded = cuvee.load(tmp_path / "m.cuvee")
    predictions = loaded.predict(TEST)
    assert isinstance(loaded.ratings, DatasetMetadata) and np.array_equal(
        predictions, model.predict(TEST)
    )
    assert (predictions.min(), predictions.max()) == (1, 5)
    assert loaded.evaluate(TEST)["rmse"] == pytest.approx(
        rmse(predictions, TEST["rating"].to_numpy())
    )
    assert len(loaded.similar(3, k=4)) == 4
    assert set(loaded.recommend(history={1: 5, 2: 1}, k=90)["item"]) == set(range(90)) - {1, 2}
    with_seen = loaded.recommend([0], k=90, repeats=True)
    assert len(with_seen) == 90 and "popular" not in with_seen.columns
    for call in (loaded.recommend, lambda: loaded.explain(0, 1), lambda: loaded.update(TEST)):
        with pytest.raises(CuveeError, match="holds no users' histories"):
            call()


def test_recommendations_exclude_items_seen_in_the_partitions(client, model, tmp_path):
    history = {1: 5.0, 2: 1.0, 3: 4.0}
    newer = {"user": [999] * 4, "item": [*history, 12345], "rating": [*history.values(), 3.0]}
    seen = write_parts(
        write_shuffled_parts(tmp_path / "seen", TRAIN) / "newer", pl.DataFrame(newer)
    ).parent
    recommendations = collect_recommendations(model, seen, k=3, exclude=[0], client=client)
    expected = (
        model.recommend(k=90, repeats=True, exclude=[0])
        .join(TRAIN, on=["user", "item"], how="anti", maintain_order="left")
        .group_by("user", maintain_order=True)
        .head(3)
    )
    columns = "user", "item", "score"
    assert_frame_equal(recommendations.head(-3).select(columns), expected.select(columns))
    folded_in = model.recommend(history=history, k=3, exclude=[0])
    assert_frame_equal(recommendations.tail(3).drop("user"), folded_in.drop("user"))


def test_commands(client, directory, cuvee_command, tmp_path):
    (tmp_path / "als.toml").write_text('[members.als]\ntype = "ALS"\nepochs = 1')
    path, scheduler = tmp_path / "m.cuvee", ("--scheduler", client.scheduler.address)
    fit = "fit", directory, "--partitioned", "--recipe", tmp_path / "als.toml", "--out", path
    assert cuvee_command(*fit)[::2] == (2, "cuvee: --partitioned needs --scheduler\n")
    assert "--holdout" in cuvee_command(*fit, *scheduler, "--holdout", "random")[2]
    status, _, stderr = cuvee_command(*fit, *scheduler, "--partitions", 2)
    assert status == 0 and "into 2 partitions" in stderr
    status, output, errors = cuvee_command("recommend", path)
    assert (status, output) == (2, "") and "--seen" in errors
    options = "--seen", directory, "--user", 3, "--k", 90, "--json"
    recommendations = json.loads(cuvee_command("recommend", path, *options, *scheduler)[1])[
        "recommendations"
    ]
    assert {row["item"] for row in recommendations} == set(range(90)) - set(
        TRAIN.filter(user=3)["item"]
    )
    TEST.write_csv(tmp_path / "test.csv")
    status, output, _ = cuvee_command("evaluate", path, tmp_path / "test.csv")
    assert status == 0 and "RMSE" in output


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("fast", "exactly one base model"),
        (ItemKNN(), "exactly one base model"),
        (Recipe([ALS(), SVD()]), "exactly one base model"),
        (Recipe([ALS()], extends="fast"), "exactly one base model"),
        (ALS(stop=Stopping()), "requires a validation set"),
    ],
)
def test_unsupported_recipes_are_rejected(client, directory, recipe, message):
    with pytest.raises(CuveeError, match=message):
        fit_partitioned(directory, recipe, client=client)


def test_invalid_directories_are_rejected(client, tmp_path):
    def assert_rejected(directory, message):
        with pytest.raises(CuveeError, match=message):
            fit_partitioned(directory, ALS(), client=client, partitions=1)

    assert_rejected(tmp_path / "missing", "does not exist on the workers")
    assert_rejected(tmp_path, "is empty")
    assert_rejected(write_parts(tmp_path, TRAIN.drop("rating")), "the data holds events")
    assert_rejected(write_parts(tmp_path, TRAIN.drop("user")), f"{tmp_path.name}.*--user-col")
    (tmp_path / "broken.parquet").write_text("user,item")
    assert_rejected(tmp_path, "cannot read .*broken.parquet")


def test_killed_worker_does_not_change_the_model(client, directory):
    config = SVD(factors=4, epochs=3)  # Its user parameters have the longest lineage.
    expected = fit_partitioned(directory, config, client=client, partitions=2)
    killer = WorkerKiller(client, "SVD", after=2)
    with progress.use_listener(killer):
        actual = fit_partitioned(directory, config, client=client, partitions=2)
    assert killer.killed
    assert compute_fingerprint(actual.predictor) == compute_fingerprint(expected.predictor)


def test_tasks_resume_after_all_workers_are_lost(client, directory):
    with connect_cluster(client) as cluster:
        data = load_partitions(cluster, directory, {}, 2)
        for process in client.run(os.getpid).values():
            psutil.Process(process).kill()
        assert sum(cluster.gather(data.placement.map(len, data.futures))) == len(TRAIN)
