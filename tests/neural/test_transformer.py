"""What training the Transformer learns. Its contract is in tests/models/test_contract.py."""

import numpy as np
import polars as pl
import pytest
lazy import torch

import cuvee
from cuvee import progress
from cuvee.compute.threads import limit_threads
from cuvee.data.ratings import DAY
from cuvee.errors import DivergedError
from cuvee.models import Stopping, Transformer
from cuvee.models.base import TrainingContext
from cuvee.models.transformer import training
from cuvee.models.transformer.network import NumPyOperations, Windows, compute_states
from cuvee.models.transformer.optimizers import Adam, Muon
from cuvee.models.transformer.windows import build_windows, sample_training_rows
from tests.neural.networks import make_log, make_random_transformer

pytestmark = pytest.mark.neural

SMALL = Transformer(factors=16, max_length=8, dropout=0, epochs=8, stop=None, device="cpu")


def make_events(histories, **columns):
    rows = [
        (user, item, step)
        for user, items in enumerate(histories)
        for step, item in enumerate(items)
    ]
    return pl.DataFrame(rows, ["user", "item", "position"], orient="row").with_columns(**columns)


def make_histories():
    """Each history is an item below 8, a random one of the next 8, and the first plus 16."""
    pairs = np.random.default_rng(0).integers(8, size=(600, 2)).tolist()
    return [[first, 8 + second, 16 + first] for first, second in pairs]


def get_top_item(model, history):
    return model.recommend(history=history, k=1)["item"][0]


@pytest.mark.parametrize("negatives", [12, 256], ids=["sampled softmax", "full softmax"])
def test_learns_a_dependency_beyond_the_last_item(negatives):
    model = SMALL.replace(negatives=negatives, epochs=15, learning_rate=0.03).fit(
        make_events(make_histories())
    )
    assert [get_top_item(model, [first, 9]) for first in range(8)] == list(range(16, 24))


def test_time_gaps_change_the_next_item():
    histories = [[0, 1, 2 + user % 2] for user in range(400)]
    gap = pl.when(pl.col("user") % 2 == 0).then(60).otherwise(30 * DAY)
    events = make_events(histories, timestamp=1_600_000_000 + pl.col("position").clip(0, 1) * gap)
    model = SMALL.fit(events)
    for user in 0, 1:
        history = events.filter(pl.col("user") == user, pl.col("position") < 2).drop("user")
        assert get_top_item(model, history) == 2 + user


def test_predicts_the_next_basket():
    histories = [[(user % 6 * 2 + index) % 12 for index in range(6)] for user in range(300)]
    model = SMALL.fit(make_events(histories, position=pl.col("position") // 2))
    basket = {"item": [4, 5], "position": [0, 0]}
    assert set(model.recommend(history=basket, k=2)["item"]) == {6, 7}


def test_content_ranks_items_without_events():
    generator = np.random.default_rng(0)
    histories = [(generator.permutation(20)[:5] * 2 + user % 2).tolist() for user in range(200)]
    items = {"item": range(42), "genre": ["jazz", "punk"] * 21}
    model = SMALL.fit(cuvee.read(make_events(histories), items=items))
    for user in range(4):
        assert model.recommend(user, k=1, only=[40, 41])["item"][0] == 40 + user % 2


def test_early_stopping_settles_the_epochs_by_ndcg():
    stop = Stopping(patience=1, min_epochs=2, smoothing=1, tolerance=1)
    model = SMALL.replace(epochs=50, stop=stop).fit(make_events(make_histories()))
    (settled,) = model.ranker.scorer.members.graph.models
    assert settled.stop is None and settled.epochs <= 2


def test_shards_give_the_same_weights_at_any_thread_count(monkeypatch):
    monkeypatch.setattr(training, "_SHARD_EVENTS", 64)
    data, results = cuvee.read(make_events(make_histories())), []
    model, torch_threads = (
        SMALL.replace(epochs=2, negatives=12, dropout=0.2),
        torch.get_num_threads(),
    )
    for threads, seed in (1, 0), (3, 0), (1, 1):
        with limit_threads(threads):
            results.append(model.train(data, TrainingContext(seed)).item_factors)
    np.testing.assert_array_equal(results[0], results[1])
    assert not np.array_equal(results[0], results[2])
    assert torch.get_num_threads() == torch_threads


def test_reports_progress_and_can_be_interrupted():
    class InterruptingListener(progress.Listener):
        def start_task(self, title, steps):
            return title, steps

        def advance_task(self, handle, steps):
            if handle == ("Transformer", 10_000):
                raise KeyboardInterrupt

    with progress.use_listener(InterruptingListener()), pytest.raises(KeyboardInterrupt):
        SMALL.replace(epochs=10_000).fit(make_events(make_histories()))


def test_a_loss_that_is_not_finite_is_divergence(monkeypatch):
    monkeypatch.setattr(training, "_INITIAL_STD", np.inf)
    with pytest.raises(DivergedError, match="lower learning_rate"):
        SMALL.fit(make_events(make_histories()))


def test_rejects_a_missing_gpu_and_data_without_an_order():
    events = make_events(make_histories())
    with pytest.raises(cuvee.CuveeError, match="device='cuda:99' is unavailable"):
        SMALL.replace(device="cuda:99").fit(events)
    with pytest.raises(cuvee.CuveeError, match="needs the order"):
        SMALL.fit(events.drop("position"))


@pytest.mark.parametrize("output_count", [None, 2])
def test_numpy_and_pytorch_compute_the_same_states(output_count):
    log = make_log(has_baskets=True)
    fitted, events = (
        make_random_transformer(log),
        sample_training_rows(log, 6, np.random.default_rng(0)),
    )
    windows = build_windows(log, events, fitted.head_count, len(fitted.weights.gap_embeddings))
    embeddings = fitted.embeddings[log.item[events]]
    actual = compute_states(NumPyOperations(), fitted.weights, embeddings, windows, output_count)
    expected = compute_states(
        training.TorchOperations(),
        fitted.weights.map_arrays(torch.tensor),
        torch.tensor(embeddings),
        Windows(*map(torch.tensor, windows)),
    )
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected.numpy()[:, -(output_count or 7) :], atol=1e-4)


def test_adam_agrees_with_pytorchs():
    gradients = torch.tensor(np.random.default_rng(0).standard_normal((5, 7)))
    actual, expected = torch.zeros_like(gradients[0]), torch.zeros_like(gradients[0])
    optimizer, reference = Adam(actual), torch.optim.Adam([expected], 0.1, (0.9, 0.99), 1e-12)
    for expected.grad in gradients:
        optimizer.apply_gradient(expected.grad, 0.1)
        reference.step()
    np.testing.assert_allclose(actual.numpy(), expected.numpy(), atol=1e-9)


@pytest.mark.parametrize("shape", [(2, 8, 24), (2, 24, 8)])
def test_muon_steps_along_the_orthogonalized_gradient(shape):
    gradient, weights = np.random.default_rng(0).standard_normal(shape, "f4"), torch.zeros(shape)
    Muon(weights).apply_gradient(torch.tensor(gradient), 1)
    left, _, right = np.linalg.svd(gradient, full_matrices=False)
    scales = -left.mT @ weights.numpy() @ right.mT / (0.2 * 24**0.5)
    np.testing.assert_allclose(scales * (1 - np.eye(8)), 0, atol=1e-4)
    np.testing.assert_allclose(np.diagonal(scales, 0, 1, 2), 1, atol=0.35)
