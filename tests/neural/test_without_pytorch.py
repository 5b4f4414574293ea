"""What the base install does with the neural models: scoring, updates and one error message."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

import cuvee
from cuvee.models import EASE, Transformer
from cuvee.models.base import DatasetDelta, TrainingContext
from cuvee.models.transformer.network import MASKED_LOGIT
from cuvee.models.transformer.windows import mask_known_items, sample_training_rows
from tests.neural.networks import ITEM_COUNT, make_log, make_random_transformer
from tests.synthetic import from_rows

with_and_without_baskets = pytest.mark.parametrize("has_baskets", [False, True])


def normalize(vector):
    return (vector - vector.mean()) / vector.std()


def compute_reference_query(fitted, user):
    """Follow the manual's formulas, one event at a time."""
    log, weights = fitted.log, fitted.weights
    history = np.arange(log.offsets[user], log.offsets[user + 1])
    events = history[-fitted.max_length :]
    steps, states = log.step_index[events], []
    for event in events:
        earlier = history[log.step_index[history] < log.step_index[event]]
        gap = int(log.time[event] - log.time[earlier[-1]]) if len(earlier) else None
        bucket = 0 if gap is None else 1 + sum(gap >= 4**power for power in range(16))
        states.append(
            normalize(fitted.embeddings[log.item[event]]) + weights.gap_embeddings[bucket]
        )
    for layer, shift in enumerate(weights.shift):
        inputs = np.array([normalize(state) for state in states])
        previous = [inputs[steps == step - 1] for step in steps]
        inputs = inputs + shift * [rows.sum(axis=0) / max(len(rows), 1) for rows in previous]
        projections = (inputs @ weights.attention_input[layer]).reshape(len(events), 3, 2, 4)
        for index, step in enumerate(steps):
            heads, visible = [], projections[steps <= step]
            for head, slope in enumerate([1 / 4, 1 / 64]):
                logits = visible[:, 1, head] @ projections[index, 0, head] / 2
                attention = softmax(logits - slope * (step - steps[steps <= step]))
                heads.append(attention @ visible[:, 2, head])
            state = states[index] + np.concatenate(heads) @ weights.attention_output[layer]
            hidden = np.maximum(normalize(state) @ weights.expansion[layer], 0)
            states[index] = state + hidden @ weights.contraction[layer]
    outputs = np.array([normalize(state) for state in states]) * weights.output_scale
    return outputs[steps == steps[-1]].mean(axis=0)


@with_and_without_baskets
@pytest.mark.parametrize("max_length", [1, 2, 8])
def test_scores_follow_the_formulas(has_baskets, max_length):
    fitted = make_random_transformer(make_log(has_baskets), max_length)
    users, prior = np.arange(7, dtype=np.int32), fitted.item_factors[:, 8]
    expected = [
        prior + fitted.embeddings @ compute_reference_query(fitted, user) if count else prior
        for user, count in enumerate(fitted.log.counts)
    ]
    np.testing.assert_allclose(fitted.score_items(users, ITEM_COUNT, 0), expected, atol=1e-3)


def test_the_order_within_a_basket_has_no_effect():
    log, users = make_log(has_baskets=True), np.arange(7, dtype=np.int32)
    reversed_log = replace(log, item=log.item[np.lexsort([-np.arange(len(log)), log.step_index])])
    first, second = (
        make_random_transformer(each, 20).score_items(users, ITEM_COUNT, 0)
        for each in (log, reversed_log)
    )
    assert (log.item != reversed_log.item).any()
    np.testing.assert_allclose(first, second, atol=1e-4)


@pytest.mark.parametrize("length", [1, 4, 13])
def test_training_rows_hold_every_transition(length):
    log = make_log()
    rows = sample_training_rows(log, length, np.random.default_rng(0))
    expected = np.setdiff1d(np.arange(len(log)), log.offsets)
    assert set(expected) <= set(rows[:, 1:][np.diff(rows) == 1])
    assert len(rows) * length < len(log) + length


@with_and_without_baskets
@pytest.mark.parametrize("group_name", ["user", "step_index"])
def test_known_items_are_no_negatives(has_baskets, group_name):
    log, generator = make_log(has_baskets), np.random.default_rng(0)
    events, group = sample_training_rows(log, 4, generator).ravel(), getattr(log, group_name)
    negatives = np.sort(generator.integers(ITEM_COUNT, size=40, dtype=np.int32))
    offsets = generator.random(40, np.float32)
    is_known = (group == group[events, None]) & (log.step_index <= log.step_index[events, None])
    expected = np.where(is_known @ (log.item[:, None] == negatives), MASKED_LOGIT, offsets)
    actual = mask_known_items(events, negatives, log.item, log.step_index, group, offsets)
    np.testing.assert_array_equal(actual, expected)


def test_update_estimates_a_new_item_from_its_neighbours_each_time():
    fitted, indices = make_random_transformer(make_log(), item_count=ITEM_COUNT), np.int32([0])
    for old_item, neighbours in ([7, 3, -1], [7, 3]), ([0, 1, 2], [7]):
        rows = [(0, item, 1, item) for item in range(len(neighbours))] + [(0, 2, 1, 9)]
        delta = DatasetDelta(indices, np.int32(old_item), indices, indices)
        fitted = Transformer().update(fitted, from_rows(rows, "events"), delta, TrainingContext())
        trained = make_random_transformer(make_log()).embeddings
        expected = [*trained[[7, 3]], trained[neighbours].sum(axis=0) / (len(neighbours) + 4)]
        np.testing.assert_allclose(fitted.embeddings, expected, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [{"recipe": cuvee.Recipe([EASE(), Transformer()])}, {"text_encoder": "any/model"}],
    ids=["Transformer", "text_encoder"],
)
def test_a_missing_extra_is_reported_before_any_training(options, monkeypatch):
    for package in "torch", "sentence_transformers":
        monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delattr("cuvee.ensemble.fold_training.TrainingContext")
    events = {"user": [1, 1, 2], "item": [1, 2, 1], "position": [0, 1, 0]}
    with pytest.raises(cuvee.CuveeError, match=r"requires the neural extra.*'\.\[neural\]'"):
        cuvee.fit(events, items={"item": [1, 2], "title": ["Red hat", "Blue hat"]}, **options)


def test_heads_must_divide_factors():
    with pytest.raises(cuvee.CuveeError, match="heads=3 must divide factors=64"):
        Transformer(heads=3)


@pytest.mark.neural
def test_a_neural_model_file_is_used_without_importing_pytorch(tmp_path):
    events = {"user": [1, 1, 2, 2], "item": [1, 2, 2, 3], "position": [0, 1, 0, 1]}
    model = cuvee.fit(
        events,
        cuvee.Recipe([Transformer(epochs=1)]),
        items={"item": [1, 2, 3], "title": ["Red hat", "Blue hat", "Red shoe"]},
        text_encoder="sentence-transformers/all-MiniLM-L6-v2",
    )
    model.save(tmp_path / "model.cuvee")
    program = """
import sys, cuvee
model = cuvee.load(sys.argv[1])
print(*model.recommend(history=[1], k=2)["item"])
model.update({"user": [1], "item": [4]}).recommend(1)
assert not {"torch", "transformers"} & sys.modules.keys()
"""
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path / "model.cuvee"])
    assert list(map(int, output.split())) == model.recommend(history=[1], k=2)["item"].to_list()
