"""Transition and co-occurrence models on partitions, against local training."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import cuvee
from cuvee import CuveeError
from cuvee.cluster import fit_partitioned, item_matrices, recommend_partitioned
from cuvee.models import EventKNN, ImplicitALS, PrefixRidge, Transitions
from tests.cluster.test_partitions import TRAIN, write_parts

ITEM_COUNT = 40


def make_log():
    """Sessions by date, with repeats, equal times, dislikes, and guests in every fifth session."""
    rng = np.random.default_rng(0)
    session = np.arange(600).repeat(rng.integers(2, 9, 600))
    item = (
        rng.integers(0, ITEM_COUNT, 600)[session] + rng.geometric(0.2, len(session))
    ) % ITEM_COUNT
    log = {
        "user": rng.integers(1, 150, 600)[session],
        "item": item,
        "session_id": session,
        "timestamp": 1_700_000_000 + 9_000 * session + np.arange(len(session)) // 2,
        "event": rng.choice(["view", "buy", "dislike"], len(session), p=[0.7, 0.25, 0.05]),
    }
    return pl.DataFrame(log).with_columns(user=pl.when(pl.col("session_id") % 5 > 0).then("user"))


LOG = make_log()
READ_OPTIONS = {"event_weights": "view=1,buy=3,dislike=-5"}


def write_by_date(directory, log):
    """Users are in several files, and so are some sessions."""
    return write_parts(directory, *log.iter_slices(len(log) // 3 + 1))


def compute_item_matrix(model):
    """Return the scores after each history of one item."""
    items = np.arange(ITEM_COUNT)
    pairs = {"user": items.repeat(ITEM_COUNT), "item": np.tile(items, ITEM_COUNT)}
    return model.score(pairs, history={"user": items, "item": items}, repeats=True)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_by_date(tmp_path_factory.mktemp("log"), LOG)


@pytest.mark.parametrize(
    "config",
    [
        Transitions(neighbours=10, half_life=20, gap_days=5, hops=2),
        PrefixRidge(neighbours=10, penalty=5, gap_days=5),
        EventKNN(neighbours=10, half_life=20, trend=10, baskets=True, weighted=True),
        ImplicitALS(factors=6, epochs=2),
    ],
    ids=repr,
)
def test_the_model_equals_a_local_fit(client, directory, config, monkeypatch):
    monkeypatch.setattr(item_matrices, "_BLOCK_ENTRY_COUNT", 900)
    remote = fit_partitioned(directory, config, client=client, partitions=3, **READ_OPTIONS)
    local = config.fit(cuvee.read(LOG, **READ_OPTIONS))
    expected = compute_item_matrix(local)
    assert np.count_nonzero(expected) > 5 * ITEM_COUNT
    np.testing.assert_allclose(compute_item_matrix(remote), expected, rtol=1e-3, atol=1e-4)
    if getattr(config, "half_life", None):  # These two read the order and the times of a history.
        # The lists are longer than the neighbours reach, so they end in popular items.
        chunks = recommend_partitioned(
            remote, directory, k=ITEM_COUNT, client=client, partitions=2, **READ_OPTIONS
        )
        actual = pl.concat(chunks).sort("user", "rank")
        assert_frame_equal(
            actual, local.recommend(k=ITEM_COUNT).select(actual.columns), rel_tol=1e-3
        )


@pytest.mark.parametrize(
    "log",
    [
        LOG.drop_nulls().select("user", "item", position="session_id"),
        LOG.drop("timestamp", "event"),
        TRAIN.filter(pl.col("item") < ITEM_COUNT, pl.col("user") < 100),
        LOG.drop_nulls().select("user", "item", position=pl.col("timestamp") * 1000),
        LOG.drop("event").with_columns(timestamp=pl.when(pl.col("item") % 9 > 0).then("timestamp")),
        LOG.with_columns(pl.col("event").replace("dislike", "return"), pl.col("item") % 10 * 4),
    ],
    ids=["baskets", "sessions", "unordered ratings", "large positions", "missing times", "returns"],
)
def test_histories_that_span_files_are_read_as_on_one_machine(client, tmp_path, log):
    config = Transitions(neighbours=ITEM_COUNT)
    remote = fit_partitioned(write_by_date(tmp_path, log), config, client=client, partitions=2)
    local = config.fit(log)
    np.testing.assert_allclose(compute_item_matrix(remote), compute_item_matrix(local), rtol=1e-4)
    assert_frame_equal(remote.recommend(history=[4, 8]), local.recommend(history=[4, 8]))


def test_the_file_serves_histories_and_related_items_only(client, directory, tmp_path):
    config = EventKNN(half_life=3)
    fit_partitioned(directory, config, client=client, partitions=2).save(tmp_path / "m.cuvee")
    remote, local = cuvee.load(tmp_path / "m.cuvee"), config.fit(LOG)
    history = LOG.filter(user=LOG["user"].drop_nulls()[0])
    assert_frame_equal(remote.recommend(history=history), local.recommend(history=history))
    related = remote.similar(3, k=5)
    assert related["item"].equals(local.recommend(history=[3], k=5)["item"])
    assert related["score"].is_between(0, 1).all()
    remote.report(tmp_path / "report.html")
    for call in (lambda: remote.recommend([1], repeats=True), lambda: remote.score([(1, 3)])):
        with pytest.raises(CuveeError, match="holds no users' histories"):
            call()


def test_partitions_may_outnumber_the_users(client, tmp_path):
    log = LOG.filter(user=LOG["user"].drop_nulls()[0])
    directory = write_by_date(tmp_path, log)
    for config in Transitions(half_life=9), EventKNN(trend=9, baskets=True, weighted=True):
        remote = fit_partitioned(directory, config, client=client, partitions=3)
        history = log["item"].head(1).to_list()
        expected = config.fit(log).recommend(history=history)
        assert_frame_equal(remote.recommend(history=history), expected)


def test_time_options_are_rejected_without_times(client, tmp_path):
    with pytest.raises(CuveeError, match=r"trend=9\.0 needs times"):
        fit_partitioned(
            write_parts(tmp_path, TRAIN), EventKNN(trend=9), client=client, partitions=1
        )
