import numpy as np
import pytest

from cuvee.compute.simd import pad_matrix
from cuvee.errors import CuveeError
from cuvee.metrics.rating import rmse
from cuvee.models import DenoisingAutoencoder
from cuvee.models.base import TrainingContext
from cuvee.models.denoising.kernels import SUMMARY_COUNT, Histories, compute_gradient
from tests.synthetic import make_ratings

DATA = make_ratings(users=6, items=10, density=0.8, stars=False)
WIDTH = 8


def activate(x):
    return np.append((x * (0.5 + 0.5 * x / np.sqrt(4 + x * x)))[:-1], 1)


def compute_loss(weights, residual, masked):
    by_item = weights[: -WIDTH - SUMMARY_COUNT].reshape(-1, 3, WIDTH)
    loss = 0
    for user in range(len(DATA.users)):
        inputs, targets = (DATA.user == user) & ~masked, (DATA.user == user) & masked
        count = inputs.sum()
        mean, norm = residual[inputs].sum() / (count + 1), np.sqrt(60 / (count + 12))
        std = np.sqrt((np.square(residual[inputs] - mean).sum() + 1) / (count + 2))
        rating_rows, presence_rows, _ = by_item[DATA.item[inputs]].swapaxes(0, 1)
        first = norm * ((residual[inputs] - mean) / std @ rating_rows + 0.3 * presence_rows.sum(0))
        summary = [3 * mean, 3 * np.log(std), 4 * np.log(norm), 1]
        first += summary @ weights[-WIDTH - SUMMARY_COUNT : -WIDTH]
        outputs = by_item[DATA.item[targets], 2] @ activate(activate(first) @ weights[-WIDTH:])
        loss += np.square(mean + std * outputs - residual[targets]).sum() / 2
    return loss


def test_gradient_matches_finite_differences():
    generator = np.random.default_rng(0)
    weights = pad_matrix(generator.normal(0, 0.3, (30 + SUMMARY_COUNT + WIDTH, WIDTH)))
    residual, masked = generator.normal(0.4, 1, len(DATA)), generator.random(len(DATA)) < 0.4
    histories = Histories(DATA.rows.offsets, DATA.item, residual.astype(np.float32))
    gradient = np.zeros_like(weights)
    compute_gradient(np.arange(6, dtype=np.int32), histories, masked, weights, gradient)

    base = compute_loss(weights.astype(np.float64), residual, masked)
    steps = 1e-7 * np.eye(weights.size).reshape(-1, *weights.shape)
    expected = [(compute_loss(weights + step, residual, masked) - base) / 1e-7 for step in steps]
    np.testing.assert_allclose(gradient.ravel(), expected, atol=1e-3)


def test_training_prediction_does_not_depend_on_its_own_rating():
    data = make_ratings()
    fitted = DenoisingAutoencoder(hidden=16, epochs=5).train(data, TrainingContext())
    changed = data.replace_values(data.value + 3 * (np.arange(len(data)) == 7).astype(np.float32))
    before, after = (
        fitted.predict_training(data),
        fitted.for_users(changed).predict_training(changed),
    )
    assert before[7] == after[7] and rmse(before, after) > 0


def test_width_must_fill_whole_vectors():
    with pytest.raises(CuveeError, match="hidden"):
        DenoisingAutoencoder(hidden=20)
