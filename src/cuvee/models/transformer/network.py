"""The network's weights and its forward pass, written once for NumPy arrays and PyTorch tensors."""

from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any, NamedTuple, Protocol

import numpy as np

from cuvee.arrays import Floats
from cuvee.stored import Shape, Stored

type Array = Any
"""A NumPy array or a PyTorch tensor. Both have the operators and methods that are used here."""

NORM_EPSILON = 1e-6
MASKED_LOGIT = -1e4

_FEED_FORWARD_RATIO = 2
_INITIAL_SHIFT = 0.3


class NetworkWeights(Stored, tag="transformer_weights"):
    """All weights but the item embeddings. During training, the fields are tensors."""

    gap_embeddings: Annotated[Floats, Shape("gap_buckets", "factors")]
    shift: Annotated[Floats, Shape("layers", "factors")]
    """How much of the previous step's state joins each event's input to attention."""
    attention_input: Annotated[Floats, Shape("layers", "factors", "projections")]
    """Projects to the queries, keys and values, side by side."""
    attention_output: Annotated[Floats, Shape("layers", "factors", "factors")]
    expansion: Annotated[Floats, Shape("layers", "factors", "hidden_units")]
    contraction: Annotated[Floats, Shape("layers", "hidden_units", "factors")]
    output_scale: Annotated[Floats, Shape("factors")]

    @classmethod
    def create_initial(
        cls, factors: int, layers: int, gap_bucket_count: int, generator: np.random.Generator
    ) -> NetworkWeights:
        """Return weights with which each layer starts as the identity."""
        hidden_units, scale = _FEED_FORWARD_RATIO * factors, factors**-0.5
        return cls(
            np.zeros((gap_bucket_count, factors), np.float32),
            np.full((layers, factors), _INITIAL_SHIFT, np.float32),
            scale * generator.standard_normal((layers, factors, 3 * factors), np.float32),
            np.zeros((layers, factors, factors), np.float32),
            scale * generator.standard_normal((layers, factors, hidden_units), np.float32),
            np.zeros((layers, hidden_units, factors), np.float32),
            np.ones(factors, np.float32),
        )

    def check_invariants(self) -> None:
        if not (self.gap_embeddings.size and self.shift.size):
            raise ValueError("NetworkWeights has an empty array")
        if self.attention_input.shape[2] != 3 * len(self.output_scale):
            raise ValueError("NetworkWeights.attention_input has the wrong width")

    def list_arrays(self) -> list[Array]:
        return [getattr(self, field.name) for field in fields(self)]

    def map_arrays(self, function: Callable[[Array], Array]) -> NetworkWeights:
        return NetworkWeights(*map(function, self.list_arrays()))


class Windows(NamedTuple):
    """The network's inputs besides the items, for rows of consecutive events."""

    gap_buckets: Array
    """(rows, length): the time since the previous step, as an index into `gap_embeddings`."""
    attention_bias: Array
    """(rows, heads, length, length): what event i adds to its attention logit for event j."""
    previous_step: Array
    """(rows, length, length): row i averages the events of the step before that of event i."""


class Operations(Protocol):
    """The operations that the two libraries spell differently."""

    def select_rows(self, matrix: Array, indices: Array) -> Array: ...

    def normalize_layer(self, values: Array) -> Array: ...

    def apply_softmax(self, logits: Array) -> Array: ...

    def apply_relu(self, values: Array) -> Array: ...

    def apply_dropout(self, values: Array) -> Array: ...

    def split_heads(self, projections: Array, head_count: int) -> Array:
        """Turn (rows, length, 3 × factors) into three of (rows, heads, length, factors / heads)."""


class NumPyOperations:
    """The operations for scoring, which has no dropout."""

    def select_rows(self, matrix: Floats, indices: np.ndarray) -> Floats:
        return matrix[indices]

    def normalize_layer(self, values: Floats) -> Floats:
        values = values - values.mean(axis=-1, keepdims=True)
        mean_square = np.vecdot(values, values) / values.shape[-1]
        return values * (mean_square[..., None] + NORM_EPSILON) ** -0.5

    def apply_softmax(self, logits: Floats) -> Floats:
        weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
        weights /= weights.sum(axis=-1, keepdims=True)
        return weights

    def apply_relu(self, values: Floats) -> Floats:
        return np.maximum(values, 0)

    def apply_dropout(self, values: Floats) -> Floats:
        return values

    def split_heads(self, projections: Floats, head_count: int) -> Floats:
        return projections.reshape(*projections.shape[:2], 3, head_count, -1).transpose(
            2, 0, 3, 1, 4
        )


def compute_states(
    operations: Operations,
    weights: NetworkWeights,
    embeddings: Array,
    windows: Windows,
    output_count: int | None = None,
) -> Array:
    """Return the state after each event, of shape (rows, length or `output_count`, factors).

    Args:
        embeddings: (rows, length, factors), of the events' items.
        output_count: Only so many last events need a state, which saves most of the last layer.
    """
    normalize, dropout = operations.normalize_layer, operations.apply_dropout
    gaps = operations.select_rows(weights.gap_embeddings, windows.gap_buckets)
    states, bias = dropout(normalize(embeddings) + gaps), windows.attention_bias
    for layer in range(len(weights.shift)):
        inputs = normalize(states)
        inputs = inputs + weights.shift[layer] * (windows.previous_step @ inputs)
        projections = inputs @ weights.attention_input[layer]
        queries, keys, values = operations.split_heads(projections, bias.shape[1])
        if output_count and layer == len(weights.shift) - 1:
            states, queries, bias = (x[..., -output_count:, :] for x in (states, queries, bias))
        logits = (queries * keys.shape[-1] ** -0.5) @ keys.mT + bias
        attended = (operations.apply_softmax(logits) @ values).swapaxes(1, 2).reshape(states.shape)
        states = states + dropout(attended @ weights.attention_output[layer])
        hidden = operations.apply_relu(normalize(states) @ weights.expansion[layer])
        states = states + dropout(hidden @ weights.contraction[layer])
    return normalize(states) * weights.output_scale
