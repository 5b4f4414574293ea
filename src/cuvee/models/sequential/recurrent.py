"""Item embeddings under a linear recurrence, trained by sampled softmax.

The state after item x is h ← decays ⊙ h + sqrt(1 − decays²) ⊙ input[x], where each factor has a
decay of its own. The next item i scores h · output[i] + bias[i].
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import batched, pairwise
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import Field

from cuvee.arrays import Doubles, Floats, Ints, Longs, Mask
from cuvee.compute.kernel import kernel
from cuvee.compute.memory import require_memory
from cuvee.compute.random import create_generator
from cuvee.compute.simd import LANES, pad_matrix
from cuvee.compute.threads import parallel_map
from cuvee.data.csr import select_ranges
from cuvee.data.events import EventLog
from cuvee.data.ratings import Ratings
from cuvee.models.base import Search, TrainingContext
from cuvee.models.epochs import Epochs
from cuvee.models.implicit.base import ImplicitModel, replace_users
from cuvee.models.sequential.base import FittedSequenceModel, get_event_log
from cuvee.retrieval.factor_scores import FactorScores, ItemFactorIndex
from cuvee.stored import Precision, Shape

_BATCH_EVENTS = 512
_MAX_STEP_BATCHES = 8
_MIN_EPOCH_STEPS = 128
"""The batches of one step see the same weights, so small data gets fewer of them."""
_SEGMENT_EVENTS = 50
_SAMPLING_EXPONENT = 0.75
_SHORTEST_MEMORY, _LONGEST_MEMORY = 1.3, 15.0
"""The range of 1 / (1 - decay), in events."""


class RecurrentMF(ImplicitModel):
    """Predicts each event from a decayed sum of the embeddings of the events before it."""

    factors: Annotated[int, Field(ge=2, le=1024), Search(16, 256)] = 63
    """The length of an embedding."""
    epochs: Epochs = 4
    """Passes over the events."""
    negatives: Annotated[int, Field(ge=1, le=100_000), Search(32, 1024)] = 128
    """How many sampled items the true next item competes with."""
    learning_rate: Annotated[float, Field(gt=0, le=10), Search(0.02, 1)] = 0.06
    """Of AdaGrad, with one accumulator for each embedding."""
    penalty: Annotated[float, Field(ge=0, le=1), Search(1e-4, 0.1)] = 0.02
    """The weight decay of an embedding, each time that it takes part."""

    def train(self, data: Ratings, run: TrainingContext) -> FittedRecurrentMF:
        log, generator = get_event_log(data), create_generator(run.seed)
        counts = np.bincount(log.item, minlength=len(data.items))
        require_memory(16 * len(counts) * self.factors, f"{self!r} on this data")
        memories = np.geomspace(_SHORTEST_MEMORY, _LONGEST_MEMORY, self.factors, dtype=np.float32)
        inputs = generator.standard_normal((len(counts), self.factors), np.float32)
        inputs /= 10
        inputs[counts == 0] = 0
        weights = Weights((1 - 1 / memories).astype(np.float32), inputs, inputs.copy())
        squares = np.full((2, len(counts)), 0.1, np.float32)
        proposal = np.cumsum(counts**_SAMPLING_EXPONENT)
        batch_count = min(max(len(log) // (_BATCH_EVENTS * _MIN_EPOCH_STEPS), 1), _MAX_STEP_BATCHES)
        for _ in range(self.epochs):
            batches = _iter_batches(log, proposal, self.negatives, generator)
            for step_batches in batched(batches, batch_count, strict=False):
                self._take_step(weights, squares, step_batches)
        # A sampled softmax learns scores relative to the proposal, which the bias adds back.
        bias = _SAMPLING_EXPONENT * np.log(counts + 0.1, dtype=np.float32)
        outputs = pad_matrix(np.column_stack([weights.outputs, bias - bias.mean()]))
        return FittedRecurrentMF(log, weights.decays, weights.inputs, outputs)

    def _take_step(self, weights: Weights, squares: Floats, batches: tuple[Batch, ...]) -> None:
        """Compute the gradients of `batches` in parallel, and then apply them in order."""
        gradients = parallel_map(lambda batch: compute_gradients(weights, *batch), batches)
        input_updates, output_updates = [], []
        for batch, (inputs, positives, negatives) in zip(batches, gradients, strict=True):
            input_updates.append((batch.items, inputs))
            output_updates += [(batch.items, positives), (batch.negatives, negatives)]
        tables = (weights.inputs, input_updates), (weights.outputs, output_updates)

        def update_table(index: int) -> None:
            table, updates = tables[index]
            for update in updates:
                _apply_gradients(table, squares[index], *update, self.learning_rate, self.penalty)

        parallel_map(update_table, range(len(tables)))


class Batch(NamedTuple):
    """Segments of histories, and the sampled items that their events compete with."""

    items: Ints
    is_first: Mask
    """Whether an event starts its segment."""
    negatives: Ints


class Weights(NamedTuple):
    decays: Floats
    inputs: Floats
    outputs: Floats


def compute_gradients(
    weights: Weights, items: Ints, is_first: Mask, negatives: Ints
) -> tuple[Floats, Floats, Floats]:
    """Return the gradients for `inputs[items]`, `outputs[items]` and `outputs[negatives]`.

    The loss is the cross-entropy of each event that is not first in its segment.
    """
    states = _compute_states(items, is_first, weights.inputs, weights.decays)
    negative_outputs, positive_outputs = weights.outputs[negatives], weights.outputs[items]
    logits = states @ negative_outputs.T
    logits -= np.vecdot(states, positive_outputs)[:, None]
    probabilities = np.exp(np.clip(logits, -20, 20, out=logits), out=logits)
    totals = probabilities @ np.ones(len(negatives), np.float32)
    scale = ~is_first / (totals + 1)
    probabilities *= scale[:, None]
    misses = (totals * scale)[:, None]
    gradients = probabilities @ negative_outputs - misses * positive_outputs
    _backpropagate_states(gradients, is_first, weights.decays)
    return gradients, -misses * states, probabilities.T @ states


class FittedRecurrentMF(FittedSequenceModel, tag="fitted_recurrent_mf"):
    decays: Annotated[Floats, Shape("factors")]
    inputs: Annotated[Floats, Shape("items", "factors"), Precision(8)]
    outputs: Annotated[Floats, Shape("items", "k"), Precision(8)]
    """The output embeddings and then the bias, padded."""

    def check_invariants(self) -> None:
        if self.outputs.shape[1] % LANES or self.outputs.shape[1] <= len(self.decays):
            raise ValueError("FittedRecurrentMF.outputs is not padded")

    @property
    def item_count(self) -> int:
        return len(self.inputs)

    def score_query(self, users: Ints, item_count: int, time: int) -> FactorScores:
        queries = np.zeros((len(users), self.outputs.shape[1]), np.float32)
        _fill_last_states(self.log.offsets, self.log.item, users, self.inputs, self.decays, queries)
        return FactorScores(queries, self._index)

    def for_users(self, data: Ratings) -> Self:
        return replace_users(self, "_index", log=get_event_log(data))

    @cached_property
    def _index(self) -> ItemFactorIndex:
        return ItemFactorIndex(self.outputs)


def _iter_batches(
    log: EventLog, proposal: Doubles, negative_count: int, generator: np.random.Generator
) -> Iterator[Batch]:
    """Yield an epoch's shuffled segments. `proposal` holds the cumulative weights of negatives."""
    starts = np.flatnonzero((np.arange(len(log)) - log.offsets[log.user]) % _SEGMENT_EVENTS == 0)
    order = generator.permutation(len(starts)).astype(np.int32)
    offsets, events = select_ranges(np.append(starts, len(log)), order)
    is_first = np.zeros(len(log) + 1, np.bool_)
    is_first[offsets] = True
    cuts = offsets[np.searchsorted(offsets, np.arange(0, len(log), _BATCH_EVENTS))]
    for start, stop in pairwise(np.unique(np.append(cuts, len(log)))):
        draws = generator.random(negative_count) * proposal[-1]
        negatives = np.searchsorted(proposal, draws, "right").astype(np.int32)
        yield Batch(log.item[events[start:stop]], is_first[start:stop], negatives)


@kernel
def _compute_states(items: Ints, is_first: Mask, inputs: Floats, decays: Floats) -> Floats:
    """Return the state before each event."""
    states, gains = np.zeros((len(items), len(decays)), np.float32), np.sqrt(1 - decays * decays)
    for row in range(1, len(items)):
        if not is_first[row]:
            state, previous, embedding = states[row], states[row - 1], inputs[items[row - 1]]
            for factor in range(len(decays)):
                state[factor] = (
                    decays[factor] * previous[factor] + gains[factor] * embedding[factor]
                )
    return states


@kernel
def _backpropagate_states(gradients: Floats, is_first: Mask, decays: Floats) -> None:
    """Replace the gradient of each event's state with that of its input embedding."""
    carry, gains = np.zeros(len(decays), np.float32), np.sqrt(1 - decays * decays)
    for row in range(len(gradients) - 1, -1, -1):
        gradient, keep = gradients[row], np.float32(not is_first[row])
        for factor in range(len(decays)):
            own = gradient[factor]
            gradient[factor] = gains[factor] * carry[factor]
            carry[factor] = keep * (own + decays[factor] * carry[factor])


@kernel
def _apply_gradients(
    table: Floats, squares: Floats, items: Ints, gradients: Floats, rate: float, penalty: float
) -> None:
    for row, item in enumerate(items):
        weights, gradient, total = table[item], gradients[row], np.float32(0)
        for factor in range(len(weights)):
            gradient[factor] += np.float32(penalty) * weights[factor]
            total += gradient[factor] * gradient[factor]
        squares[item] += total / len(weights)
        step = np.float32(rate / np.sqrt(squares[item]))
        for factor in range(len(weights)):
            weights[factor] -= step * gradient[factor]


@kernel
def _fill_last_states(
    offsets: Longs, item: Ints, users: Ints, inputs: Floats, decays: Floats, queries: Floats
) -> None:
    gains = np.sqrt(1 - decays * decays)
    for row, user in enumerate(users):
        state = queries[row]
        if user >= 0:
            state[len(decays)], stop = 1, offsets[user + 1]
            for event in range(max(offsets[user], stop - _SEGMENT_EVENTS), stop):
                embedding = inputs[item[event]]
                for factor in range(len(decays)):
                    state[factor] = (
                        decays[factor] * state[factor] + gains[factor] * embedding[factor]
                    )
