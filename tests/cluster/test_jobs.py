import os
import socket
import sys
import time

import numpy as np
import polars as pl
import psutil
import pytest
from polars.testing import assert_frame_equal

import cuvee
from benchmarks.cluster import WorkerKiller, start_loopback_cluster
from cuvee import CuveeError, Recipe, on_cluster, progress
from cuvee.blend import Bagged, NeuralNet, Ridge
from cuvee.cluster import connection
from cuvee.cluster.serialization import TaskResult, deserialize, serialize
from cuvee.compute.jobs import run_jobs
from cuvee.errors import DivergedError
from cuvee.models import ALS, SVD, GlobalEffects, ImplicitALS, ItemKNN, Popularity
from cuvee.ranking.config import Lists
from cuvee.recipes.toml import to_toml
from cuvee.recommender import recommend
from cuvee.store.file import compute_fingerprint
from tests import shop
from tests.cluster import jobs
from tests.models.test_contract import CASES, RANKING_CASES
from tests.synthetic import make_ratings

DATA = make_ratings(600, 100)
TABLE = pl.DataFrame({"user": DATA.user, "item": DATA.item, "rating": DATA.value})
BASE_MODELS = [SVD(factors=8, epochs=5), ALS(factors=4, epochs=3), GlobalEffects() >> ItemKNN()]
RANKING_CONFIG = Lists(
    [Popularity(), ImplicitALS(factors=8, epochs=2)], trees=0, sample=100, shortlist=10
)
RECIPE = Recipe(
    BASE_MODELS, blend=Bagged(NeuralNet(epochs=3), bags=4), folds=2, lists=RANKING_CONFIG
)


class MessageRecorder(progress.Listener):
    def __init__(self):
        self.messages = []

    def log_message(self, message):
        self.messages.append(message)


def count_tasks(client, name):
    def count_on_scheduler(dask_scheduler):
        log = dask_scheduler.transition_log
        return len({entry.key for entry in log if entry.key.startswith(f"cuvee_{name}-")})

    return client.run_on_scheduler(count_on_scheduler)


def wait_until(condition):
    deadline = time.monotonic() + 15
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def local_model():
    return cuvee.fit(DATA, RECIPE)


def test_the_cluster_listens_on_loopback_only(client):
    workers = map(psutil.Process, client.run(os.getpid).values())
    sockets = [
        entry for process in (psutil.Process(), *workers) for entry in process.net_connections()
    ]
    assert {entry.laddr.ip for entry in sockets if entry.status == "LISTEN"} == {"127.0.0.1"}


def test_jobs_run_on_both_workers_and_share_large_arguments(client):
    assert DATA.mean and DATA.rows.transpose
    strided_read_only = np.arange(10.0)[::2]
    strided_read_only.flags.writeable = False
    recorder, shared_count = MessageRecorder(), count_tasks(client, "shared")
    with on_cluster(client), progress.use_listener(recorder):
        results = [
            entry
            for _ in "12"
            for entry in run_jobs(jobs.describe_environment, [(DATA, strided_read_only)] * 4)
        ]
    assert {entry["process"] for entry in results} == set(client.run(os.getpid).values())
    assert count_tasks(client, "shared") - shared_count == 3  # Items, values and times, once each.
    assert recorder.messages == ["Hello from a worker."] * 8
    for entry in results:
        assert entry["inner processes"] == [entry["process"]] * 2
        assert (entry["threads"], entry["cached"], entry["writable"]) == (1, set(), True)
        assert entry["references"][0] is DATA.rows and entry["references"][1] is DATA.value


def test_task_result_reports_the_size_of_its_arrays():
    arrays = DATA.item, DATA.value, DATA.time, DATA.rows.offsets
    assert sys.getsizeof(TaskResult(DATA)) == pytest.approx(sum(a.nbytes for a in arrays), rel=0.05)
    assert compute_fingerprint(
        deserialize(serialize(TaskResult(DATA))).value
    ) == compute_fingerprint(DATA)


def test_fit_is_bitwise_equal_to_local(client, local_model):
    before = count_tasks(client, "run_job")
    remote_model = cuvee.fit(DATA, RECIPE, client=client)
    assert count_tasks(client, "run_job") - before >= 3 * 3 + 2 * 4  # Base model fits, and bags.
    assert np.array_equal(remote_model.predict(TABLE), local_model.predict(TABLE))
    assert_frame_equal(remote_model.recommend(), local_model.recommend(), check_exact=True)


def test_every_ranking_model_is_bitwise_equal_to_local(client):
    items = {"item": range(130), "title": [f"brand{n % 7} aisle{n // 20}" for n in range(130)]}
    events = cuvee.read(shop.make_purchases(users=60), items=items)
    recipe = Recipe({name: CASES[name] for name in RANKING_CASES}, lists=Lists(trees=0))
    before = count_tasks(client, "run_job")
    local, remote = (cuvee.fit(events, recipe, holdout="next", client=at) for at in (None, client))
    assert count_tasks(client, "run_job") - before >= 2 * len(RANKING_CASES)
    assert compute_fingerprint(remote.ranker) == compute_fingerprint(local.ranker)
    assert_frame_equal(remote.recommend(client=client), local.recommend(), check_exact=True)


def test_recommendations_equal_local(client, local_model, monkeypatch):
    monkeypatch.setattr(recommend, "_ROWS_PER_JOB", 2000)
    before = count_tasks(client, "run_job")
    assert_frame_equal(
        local_model.recommend(client=client), local_model.recommend(), check_exact=True
    )
    assert count_tasks(client, "run_job") - before == 3


def test_tuning_equals_local(client):
    before = count_tasks(client, "run_job")
    local_result, remote_result = (
        cuvee.tune(DATA, BASE_MODELS[0], trials=4, client=entry) for entry in (None, client)
    )
    assert count_tasks(client, "run_job") - before >= 5
    assert_frame_equal(remote_result.trials, local_result.trials, check_exact=True)


def test_commands_take_a_scheduler(client, cuvee_command, tmp_path):
    data, model, toml = (tmp_path / name for name in ("data.parquet", "m.cuvee", "svd.toml"))
    TABLE.write_parquet(data)
    (tmp_path / "plain.toml").write_text(to_toml(Recipe(BASE_MODELS[:1], lists=Lists(by="rating"))))
    TABLE.select("rating", guess=pl.col("rating") + pl.col("item") % 3).write_csv(
        tmp_path / "p.csv"
    )
    (tmp_path / "bags.toml").write_text('type = "Bagged"\nbags = 2\n[blender]\ntype = "Ridge"')
    for command in (
        ("tune", data, "--model", "Baseline", "--trials", 1, "--out", toml),
        ("fit", data, "--recipe", tmp_path / "plain.toml", "--out", model),
        ("recommend", model, "--out", tmp_path / "lists.csv"),
        ("blend", tmp_path / "p.csv", "--target", "rating", "--blender", tmp_path / "bags.toml"),
    ):
        before = count_tasks(client, "run_job")
        status, _, errors = cuvee_command(*command, "--scheduler", client.scheduler.address)
        assert status == 0, errors
        assert count_tasks(client, "run_job") > before


def test_job_errors_propagate_unchanged(client):
    with on_cluster(client), pytest.raises(DivergedError, match=r"^too large a step$"):
        run_jobs(jobs.raise_diverged, [()])


def test_an_interrupt_stops_running_jobs(client, tmp_path, monkeypatch):
    markers = [tmp_path / name for name in "abc"]

    def raise_interrupt(*_):
        wait_until(lambda: markers[0].exists() and markers[1].exists())
        raise KeyboardInterrupt

    monkeypatch.setattr(connection.Cluster, "poll_completed", raise_interrupt)
    with pytest.raises(KeyboardInterrupt), on_cluster(client):
        run_jobs(jobs.run_until_cancelled, [(marker,) for marker in markers])
    wait_until(lambda: not any(marker.exists() for marker in markers))


def test_worker_with_another_version_is_rejected(client):
    address = min(client.nthreads())

    def set_version(version):
        sys.modules["cuvee"].__version__ = version

    client.run(set_version, "0.0.1", workers=[address])
    try:
        with pytest.raises(CuveeError, match=f"worker {address} has Cuvee 0.0.1"):
            cuvee.fit(DATA, RECIPE, client=client)
    finally:
        client.run(set_version, cuvee.__version__)


def test_killed_worker_does_not_change_the_model(client, local_model):
    killer = WorkerKiller(client, "Base models", after=2)
    with progress.use_listener(killer):
        remote_model = cuvee.fit(DATA, RECIPE, client=client)
    assert killer.killed and not psutil.pid_exists(killer.killed)
    assert np.array_equal(remote_model.predict(TABLE), local_model.predict(TABLE))


def test_an_unreachable_scheduler(monkeypatch):
    monkeypatch.setattr(connection, "CONNECT_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # Reserved, but not listening.
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(CuveeError, match=f"cannot reach a Dask scheduler at {address}"):
            cuvee.fit(DATA, RECIPE, client=address)


def test_a_cluster_without_workers_or_closed(monkeypatch):
    monkeypatch.setattr(connection, "FIRST_WORKER_TIMEOUT_SECONDS", 0.2)
    with start_loopback_cluster(0) as empty, pytest.raises(CuveeError, match="has no workers"):
        cuvee.fit(DATA, RECIPE, client=empty)
    with pytest.raises(CuveeError, match="scheduler is closed"):
        cuvee.fit(DATA, RECIPE, client=empty)


def test_missing_dask_and_invalid_client_raise(monkeypatch):
    with pytest.raises(CuveeError, match="client must be a Dask client or a scheduler address"):
        cuvee.fit(DATA, Recipe(BASE_MODELS, blend=Ridge()), client=8786)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(CuveeError, match=r"dask\[distributed\]"):
        cuvee.fit(DATA, RECIPE, client=object())
