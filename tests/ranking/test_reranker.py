"""The reranker's linear model, network and trees."""

import numpy as np
import pytest

from cuvee.ranking.listwise import ListwiseExamples, compute_log_softmax
from cuvee.ranking.network import compute_gradients, compute_hidden_layers
from cuvee.ranking.reranker import train_reranker


def make_examples(query_count):
    """The true score is x0 - x1 / 2 + 0.8 |x2|."""
    random = np.random.default_rng(0)
    features = random.normal(size=(query_count, 12, 3)).astype(np.float32)
    scores = features @ np.array([1.0, -0.5, 0]) + 0.8 * np.abs(features[..., 2])
    gains = np.eye(12, dtype=np.float32)[(scores + random.gumbel(size=scores.shape)).argmax(axis=1)]
    return ListwiseExamples(features, np.zeros_like(gains), gains)


@pytest.mark.parametrize(("tree_count", "hidden_units"), [(30, 0), (0, 16)])
def test_linear_part_recovers_weights_and_the_rest_adds_the_nonlinearity(tree_count, hidden_units):
    examples = make_examples(3000)
    reranker, features = (
        train_reranker(examples, np.arange(3000), tree_count, hidden_units, 0),
        examples.features,
    )
    np.testing.assert_allclose(reranker.weights, [1, -0.5, 0], atol=0.1)
    correction = reranker.score(features) - reranker.score_linear(features)
    assert np.corrcoef(correction.ravel(), np.abs(features[..., 2]).ravel())[0, 1] > 0.8


def test_network_gradients_equal_finite_differences():
    examples, random = make_examples(5), np.random.default_rng(1)
    parameters = [random.normal(size=shape) for shape in [(3, 4), 4, (4, 2), 2, 2]]

    def compute_loss():
        hidden = compute_hidden_layers(examples.features.reshape(-1, 3), parameters)[1]
        return -np.sum(
            examples.gains * compute_log_softmax((hidden @ parameters[4]).reshape(5, 12))
        )

    for parameter, gradient in zip(
        parameters, compute_gradients(examples, parameters), strict=True
    ):
        for index in np.ndindex(parameter.shape):
            before = compute_loss()
            parameter[index] += 1e-7
            assert gradient[index] == pytest.approx((compute_loss() - before) / 1e-7, abs=1e-4)
