"""A neural network with two hidden layers, which corrects the linear reranker."""

from typing import Annotated

import numpy as np

from cuvee.arrays import Floats, Longs
from cuvee.compute.random import create_generator
from cuvee.compute.threads import raise_if_cancelled
from cuvee.ranking.listwise import ListwiseExamples, compute_expected_gains
from cuvee.stored import Shape, Stored

_BATCH_QUERIES = 64
_EPOCHS = 8
_MIN_STEPS = 100
_LEARNING_RATE = 4e-3
_WEIGHT_DECAY_QUERIES = 3000
"""The weight decay is this, divided by the number of training queries."""


class RerankerNetwork(Stored, tag="reranker_network"):
    """`relu(relu(x W1 + b1) W2 + b2) w3`, for features x clipped to their training range."""

    low: Annotated[Floats, Shape("inputs")]
    high: Annotated[Floats, Shape("inputs")]
    first_weights: Annotated[Floats, Shape("inputs", "first")]
    first_bias: Annotated[Floats, Shape("first")]
    second_weights: Annotated[Floats, Shape("first", "second")]
    second_bias: Annotated[Floats, Shape("second")]
    output_weights: Annotated[Floats, Shape("second")]

    def predict(self, features: Floats) -> Floats:
        """Return a score for each row of a (rows, inputs) matrix."""
        parameters = [self.first_weights, self.first_bias, self.second_weights, self.second_bias]
        inputs = np.minimum(np.maximum(features, self.low), self.high)
        return compute_hidden_layers(inputs, parameters)[1] @ self.output_weights


def compute_hidden_layers(inputs: Floats, parameters: list[Floats]) -> tuple[Floats, Floats]:
    first = inputs @ parameters[0]
    first += parameters[1]
    second = np.maximum(first, 0, out=first) @ parameters[2]
    second += parameters[3]
    return first, np.maximum(second, 0, out=second)


def compute_gradients(examples: ListwiseExamples, parameters: list[Floats]) -> list[Floats]:
    """Return the gradient of the listwise loss for each of the five parameter arrays."""
    inputs = examples.features.reshape(-1, examples.features.shape[-1])
    first, second = compute_hidden_layers(inputs, parameters)
    scores = (second @ parameters[4]).reshape(examples.gains.shape) + examples.offsets
    errors = (compute_expected_gains(scores, examples.gains) - examples.gains).reshape(-1)
    second_errors = (second > 0) * parameters[4] * errors[:, None]
    first_errors = second_errors @ parameters[2].T
    first_errors *= first > 0
    ones = np.ones_like(errors)
    return [
        inputs.T @ first_errors,
        ones @ first_errors,
        first.T @ second_errors,
        ones @ second_errors,
        errors @ second,
    ]


def train_network(
    examples: ListwiseExamples, queries: Longs, hidden_units: int, seed: int
) -> RerankerNetwork:
    """Train on `examples[queries]` by AdamW, with a linearly decaying learning rate."""
    generator = create_generator(seed)
    query_count, input_count = len(queries), examples.features.shape[-1]
    sample = examples.features[queries[:: 1 + query_count // 2000]].reshape(-1, input_count)
    mean, std = sample.mean(axis=0, dtype=np.float64).astype(np.float32), sample.std(axis=0)
    scale = (std > 1e-4) / np.maximum(std, 0.2)  # A rare feature must not become huge.
    second_units = max(hidden_units // 2, 1)
    parameters = [
        generator.standard_normal((input_count, hidden_units), np.float32) / input_count**0.5,
        np.zeros(hidden_units, np.float32),
        generator.standard_normal((hidden_units, second_units), np.float32) / hidden_units**0.5,
        np.zeros(second_units, np.float32),
        np.zeros(second_units, np.float32),
    ]
    moments = [np.zeros((2, *parameter.shape), np.float32) for parameter in parameters]
    step_count = max(_EPOCHS * query_count // _BATCH_QUERIES, _MIN_STEPS)
    order = np.concatenate(
        [
            generator.permutation(queries)
            for _ in range(1 + step_count * _BATCH_QUERIES // query_count)
        ]
    )
    for step in range(1, step_count + 1):
        raise_if_cancelled()
        batch = examples.take(order[(step - 1) * _BATCH_QUERIES : step * _BATCH_QUERIES])
        batch.features[...] = (batch.features - mean) * scale
        rate = _LEARNING_RATE * (1 - (step - 1) / step_count)
        decay = 1 - rate * min(_WEIGHT_DECAY_QUERIES / query_count, 20)
        for parameter, (first, second), gradient in zip(
            parameters, moments, compute_gradients(batch, parameters), strict=True
        ):
            first += 0.1 * (gradient - first)
            second += 0.01 * (gradient * gradient - second)
            parameter *= decay
            step_size = rate * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
            parameter -= step_size * first / (np.sqrt(second) + 1e-6)
    weights = parameters[0] * scale[:, None].astype(np.float32)
    low, high = (np.asarray(reduce(sample, axis=0)) for reduce in (np.min, np.max))
    return RerankerNetwork(low, high, weights, parameters[1] - mean @ weights, *parameters[2:])
