"""Sequence models against plain NumPy forms."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from cuvee.compute.threads import limit_threads
from cuvee.data.assemble import assemble_events
from cuvee.data.events import Events
from cuvee.data.ids import IdMap
from cuvee.data.ratings import DAY
from cuvee.models import (
    LatePopularity,
    PrefixRidge,
    RecentItems,
    RecurrentMF,
    SessionKNN,
    Transitions,
    TrendForecast,
)
from cuvee.models.base import TrainingContext
from cuvee.models.sequential import recurrent
from cuvee.models.sequential.recurrent import Weights, compute_gradients

ITEM_COUNT = 30


def make_data(sequences, **columns):
    user = np.repeat(np.arange(len(sequences), dtype=np.int32), [len(each) for each in sequences])
    item = np.concatenate(sequences).astype(np.int32)
    columns = {name: np.asarray(column, np.int32) for name, column in columns.items()}
    columns = columns or {"position": np.arange(len(item), dtype=np.int32)}
    events = Events(user, item, np.ones(len(item), np.float32), **columns)
    ids = IdMap.from_count(len(sequences)), IdMap.from_count(ITEM_COUNT)
    return assemble_events(*ids, events, "events")


def make_walks(count=200, length=12):
    """Each walk steps 1 to 2 items ahead, so that it never meets an item twice."""
    random = np.random.default_rng(0)
    steps = random.integers(1, 3, (count, length)).cumsum(axis=1)
    return list((random.integers(0, ITEM_COUNT, (count, 1)) + steps) % ITEM_COUNT)


def score_histories(model, data, histories):
    fitted = model.train(data, TrainingContext()).for_users(make_data(histories))
    return fitted.score_items(np.arange(len(histories), dtype=np.int32), ITEM_COUNT, 0)


def compute_matrix(model, data):
    return score_histories(model, data, np.arange(ITEM_COUNT)[:, None])


def count_transitions(sequences, decay, window):
    counts = np.zeros((ITEM_COUNT, ITEM_COUNT))
    for sequence in sequences:
        for distance in range(1, window + 1):
            np.add.at(counts, (sequence[:-distance], sequence[distance:]), decay ** (distance - 1))
    return counts


@pytest.mark.parametrize("hops", [1, 2])
def test_transitions_equal_the_formula(hops):
    walks = make_walks()
    counts, support = count_transitions(walks, 0.5, 6), np.bincount(np.ravel(walks)) + 5
    expected = (counts + 0.4 * counts.T) / support[:, None] ** 0.5 / support**0.3
    matrix = compute_matrix(Transitions(decay=0.5, hops=hops), make_data(walks))
    np.testing.assert_allclose(matrix, np.linalg.matrix_power(expected, hops), rtol=1e-4)


def test_pruning_keeps_the_strongest_links():
    data = make_data(make_walks())
    full, pruned = (compute_matrix(Transitions(neighbours=count), data) for count in (200, 5))
    np.testing.assert_allclose(pruned, full * (full >= np.sort(full)[:, [-5]]), rtol=1e-5)


def test_history_is_weighted_by_recency():
    model, data = Transitions(decay=0.5), make_data(make_walks())
    expected = np.array([0.25, 0.5, 1]) @ compute_matrix(model, data)[[7, 20, 3]]
    np.testing.assert_allclose(score_histories(model, data, [[7, 20, 3]])[0], expected, rtol=1e-5)


def test_order_within_a_basket_is_ignored():
    first, second = (
        compute_matrix(Transitions(), make_data([items], position=[0, 0, 1, 1]))
        for items in ([1, 2, 3, 4], [2, 1, 4, 3])
    )
    np.testing.assert_array_equal(first, second)
    assert first[1, 3] > first[1, 2] > first[3, 1] > 0


def test_long_gaps_and_old_transitions_count_less():
    data = make_data([[1, 2], [1, 3], [1, 4]], time=np.array([0, 0, 0, 50, 50, 50]) * DAY)
    by_gap = compute_matrix(Transitions(gap_days=50), data)[1]
    assert by_gap[3] == pytest.approx(by_gap[2] / 2) == by_gap[4] / 2
    by_age = compute_matrix(Transitions(half_life=50), data)[1]
    assert by_age[2] == pytest.approx(by_age[4] * 0.55 / 1.05)


def test_views_read_the_last_item_and_one_event_type():
    model = Transitions(views=(0,), event_types=("buy",))
    data, history = make_data(make_walks()), make_data([[7, 20, 3]])
    types = {"event_type": np.array([1, 0, 0], np.uint8), "event_type_names": ("view", "buy")}
    history = replace(history, events=replace(history.events, **types))
    fitted = model.train(data, TrainingContext()).for_users(history)
    views = [view.to_dense()[0] for view in fitted.score_views(np.zeros(1, np.int32), 30, 0)]
    np.testing.assert_allclose(views, compute_matrix(model, data)[[3, 7]])


def test_prefix_ridge_solves_each_column_on_the_other_items():
    walks = make_walks()
    counts, variance = count_transitions(walks, 0.5, 6), np.sum(0.25 ** np.arange(6))
    gram = variance * (0.5 * (counts + counts.T) + np.diag(np.bincount(np.ravel(walks))))
    targets, expected = counts + 0.4 * counts.T, np.zeros_like(counts)
    for item in range(ITEM_COUNT):
        sources = np.flatnonzero(targets[:, item])
        system = gram[np.ix_(sources, sources)] + 100 * np.eye(len(sources))
        expected[sources, item] = np.linalg.solve(system, targets[sources, item])
    matrix = compute_matrix(PrefixRidge(decay=0.5), make_data(walks))
    np.testing.assert_allclose(matrix, expected, atol=1e-4)


def test_session_neighbours_equal_the_formula():
    walks = make_walks(40, 5)
    sessions = np.array([np.bincount(walk, minlength=ITEM_COUNT) for walk in walks])
    rarity = np.log1p(41 / (sessions.sum(axis=0) + 1))
    similarity = (sessions * rarity / 5**0.5)[:, [4, 6]] @ [0.8, 1]
    scores = score_histories(SessionKNN(sharpness=2), make_data(walks), [[4, 6]])
    np.testing.assert_allclose(scores[0], similarity**2 @ sessions, rtol=1e-5)


def test_recurrent_gradients_equal_finite_differences():
    random = np.random.default_rng(0)
    decays, tables = np.array([0.3, 0.9]), random.normal(size=(2, 8, 2))
    segments, negatives = [[0, 1, 2], [3, 4]], np.array([5, 6, 7], np.int32)

    def compute_loss():
        loss = 0
        for segment in segments:
            state = np.zeros(2)
            for previous, item in pairwise(segment):
                state = decays * state + np.sqrt(1 - decays**2) * tables[0, previous]
                logits = tables[1, [item, *negatives]] @ state
                loss += np.logaddexp.reduce(logits) - logits[0]
        return loss

    weights = Weights(*(array.astype(np.float32) for array in (decays, *tables)))
    is_first = np.array([True, False, False, True, False])
    gradients = compute_gradients(weights, np.arange(5, dtype=np.int32), is_first, negatives)
    gradients = [np.pad(gradients[0], [(0, 3), (0, 0)]), np.vstack(gradients[1:])]
    for index in np.ndindex(tables.shape):
        before = compute_loss()
        tables[index] += 1e-7
        expected = (compute_loss() - before) / 1e-7
        assert gradients[index[0]][index[1:]] == pytest.approx(expected, abs=1e-4)


def test_recurrent_model_learns_the_next_step():
    best = compute_matrix(RecurrentMF(epochs=20), make_data(make_walks())).argmax(axis=1)
    assert set((best - np.arange(ITEM_COUNT)) % ITEM_COUNT) <= {1, 2}


def test_recurrent_model_learns_with_parallel_batches_on_any_thread_count(monkeypatch):
    monkeypatch.setattr(recurrent, "_MIN_EPOCH_STEPS", 1)
    data, matrices = make_data(make_walks()), []
    for threads in (1, 3):
        with limit_threads(threads):
            matrices.append(compute_matrix(RecurrentMF(epochs=20), data))
    np.testing.assert_array_equal(*matrices)
    assert set((matrices[0].argmax(axis=1) - np.arange(ITEM_COUNT)) % ITEM_COUNT) <= {1, 2}


def test_recent_items_and_late_popularity_decay_by_steps():
    data, expected = make_data([[5, 2, 5, 1]]), [0, 1, 0.25, 0, 0, 0.625]
    for model in (RecentItems(decay=0.5), LatePopularity(decay=0.5)):
        np.testing.assert_allclose(score_histories(model, data, [[5, 2, 5, 1]])[0, :6], expected)


@pytest.mark.parametrize("is_trending", [True, False])
def test_forecast_learns_whether_recent_counts_matter(is_trending):
    """Item 0 leads of all time, and item 29 leads in the last days."""
    random = np.random.default_rng(0)
    day = np.sort(random.integers(0, 90, 6000))
    item = day // 3 if is_trending else random.integers(1, ITEM_COUNT, len(day))
    item = np.where(random.random(len(day)) < 0.15, 0, item)
    item[-60:] = 29
    data = make_data(item[:, None], time=day * DAY)
    scores = score_histories(TrendForecast(horizon=2), data, [[1]])[0]
    assert scores.argmax() == (29 if is_trending else 0)
