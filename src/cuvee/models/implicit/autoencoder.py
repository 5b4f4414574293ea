"""A denoising autoencoder with a multinomial likelihood, after Mult-DAE (Liang and others).

Each step hides a random half of some histories, and learns to predict it from the other half.
"""

import operator
from dataclasses import replace
from functools import reduce
from itertools import count
from typing import Annotated, Self

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array

from cuvee import progress
from cuvee.arrays import Floats, Ints, Mask
from cuvee.compute.adam import apply_adam_step
from cuvee.compute.memory import require_memory
from cuvee.compute.random import create_generator
from cuvee.compute.threads import over, parallel_map, spans
from cuvee.data.csr import CSRPattern
from cuvee.data.ratings import Pairs, Ratings
from cuvee.models.base import Fitted, Search, TrainingContext
from cuvee.models.epochs import Epochs
from cuvee.models.implicit.base import ImplicitModel
from cuvee.models.implicit.head import restrict_to_head, select_head_items, wrap_head_scores
from cuvee.retrieval.scores import Scores
from cuvee.stored import Precision, Shape, Sizes

_INPUT_FRACTION = 0.5
_BATCH_SIZE_RANGE = 16, 256
_CHUNK_USER_COUNT = 128
_MIN_STEPS_PER_EPOCH = 8
_INITIAL_STD = 0.05
_MIN_LOGIT = -30
"""Relative to a row's highest. It keeps probabilities clear of denormal numbers."""
_CHUNK_PAIR_COUNT = 1024


class Autoencoder(ImplicitModel):
    """Scores each unseen item by its probability of being one more item of the history."""

    hidden: Annotated[int, Field(ge=1, le=4096), Search(16, 256)] = 64
    """The width of the hidden layer."""
    epochs: Epochs = 30
    """Passes over the users."""
    learning_rate: Annotated[float, Field(gt=0, le=0.5), Search(0.002, 0.05)] = 0.01
    """Adam's first step size. It decays linearly toward zero."""
    penalty: Annotated[float, Field(ge=0, le=2), Search(0.02, 1)] = 0.1
    """The decoupled weight decay."""
    max_items: int = Field(default=3000, ge=1, le=50_000)
    """Only so many of the most popular items take part, and the rest score 0."""

    def train(self, data: Ratings, run: TrainingContext) -> FittedAutoencoder:
        head, head_index = select_head_items(data.rows, self.max_items)
        require_memory(32 * len(head) * self.hidden, repr(self))
        histories = restrict_to_head(data.rows, head_index, len(head))[0]
        generator, shape = create_generator(run.seed, "autoencoder"), (len(head), self.hidden)
        encoder, decoder = generator.standard_normal((2, *shape), np.float32) * _INITIAL_STD
        parameters = encoder, decoder, np.log1p(histories.column_counts, dtype=np.float32)
        moments = [np.zeros((2, *parameter.shape), np.float32) for parameter in parameters]
        users = np.flatnonzero(histories.counts > 1).astype(np.int32)
        batch_size = int(np.clip(len(users) // _MIN_STEPS_PER_EPOCH, *_BATCH_SIZE_RANGE))
        steps = count(1)
        with progress.track_task("Autoencoder", self.epochs) as advance:
            for epoch in range(self.epochs):
                learning_rate = self.learning_rate * (1 - epoch / self.epochs)
                generator.shuffle(users)
                for start, stop in spans(len(users), batch_size):
                    batch = histories.select_rows(users[start:stop])[0]
                    input_mask = generator.random(len(batch)) < _INPUT_FRACTION
                    self._take_step(
                        batch, input_mask, parameters, moments, next(steps), learning_rate
                    )
                advance()
        # A whole history is this much longer than those that the encoder was trained on.
        encoder = encoder * np.float32(_INPUT_FRACTION**0.5)
        return FittedAutoencoder(
            data.rows, head, head_index, encoder, decoder.copy(), parameters[2]
        )

    def _take_step(
        self,
        batch: CSRPattern,
        input_mask: Mask,
        parameters: tuple[Floats, Floats, Floats],
        moments: list[Floats],
        step: int,
        learning_rate: float,
    ) -> None:
        """Sum the gradients of chunks of the batch's users, and take one step of Adam."""

        def compute_chunk_gradients(start: int, stop: int) -> tuple[Floats, Floats, Floats]:
            rows, entries = batch.select_rows(np.arange(start, stop, dtype=np.int32))
            is_input = input_mask[entries]
            return compute_gradients(rows.take(is_input), rows.take(~is_input), *parameters)

        gradients = over(spans(batch.row_count, _CHUNK_USER_COUNT), compute_chunk_gradients)
        decays = self.penalty, self.penalty, 0.0

        def update_parameter(index: int) -> None:
            gradient = reduce(operator.iadd, (chunk[index] for chunk in gradients))
            apply_adam_step(
                parameters[index], gradient, moments[index], step, learning_rate, decays[index]
            )

        parallel_map(update_parameter, range(len(parameters)))


class FittedAutoencoder(Fitted, tag="fitted_autoencoder"):
    """softmax(tanh(x encoder / |x|) decoder' + bias), over the head items that x lacks."""

    history: Annotated[CSRPattern, Sizes(rows="users", column_count="items")]
    head_items: Annotated[Ints, Shape("head", below="items")]
    head_index: Annotated[Ints, Shape("items", below="head", or_unknown=True)]
    encoder: Annotated[Floats, Shape("head", "hidden"), Precision(8)]
    decoder: Annotated[Floats, Shape("head", "hidden"), Precision(8)]
    bias: Annotated[Floats, Shape("head")]

    def predict(self, pairs: Pairs) -> Floats:
        predictions, order = np.zeros(len(pairs), np.float32), pairs.sort_known_by_user()
        order = order[self.head_index[pairs.item[order]] >= 0]

        def predict_chunk(start: int, stop: int) -> None:
            chunk = order[start:stop]
            users, user_index = np.unique(pairs.user[chunk], return_inverse=True)
            columns = self.head_index[pairs.item[chunk]]
            predictions[chunk] = self._score_head(users)[user_index, columns]

        over(spans(len(order), _CHUNK_PAIR_COUNT), predict_chunk)
        return predictions

    def score_items(self, users: Ints, items: int, time: int) -> Floats:
        return self.score_query(users, items, time).to_dense()

    def score_query(self, users: Ints, item_count: int, time: int) -> Scores:
        return wrap_head_scores(self._score_head(users), self.head_items, item_count)

    def for_users(self, data: Ratings) -> Self:
        return replace(self, history=data.rows)

    def _score_head(self, users: Ints) -> Floats:
        histories = self.history.select_rows(users)[0]
        inputs = restrict_to_head(histories, self.head_index, len(self.head_items))[0]
        hidden = np.tanh(_normalize_rows(inputs) @ self.encoder)
        row_sums = (users >= 0).astype(np.float32)
        return _compute_softmax(hidden, self.decoder, self.bias, inputs, row_sums)


def compute_gradients(
    inputs: CSRPattern, targets: CSRPattern, encoder: Floats, decoder: Floats, bias: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return the flat gradients of the targets' negative log-likelihood, for each parameter."""
    normalized = _normalize_rows(inputs)
    hidden = np.tanh(normalized @ encoder)
    errors = _compute_softmax(hidden, decoder, bias, inputs, targets.counts.astype(np.float32))
    errors[targets.row_index, targets.indices] -= 1
    encoder_gradient = normalized.T @ ((errors @ decoder) * (1 - hidden * hidden))
    return encoder_gradient.ravel(), (errors.T @ hidden).ravel(), errors.sum(axis=0)


def _normalize_rows(rows: CSRPattern) -> csr_array:
    return rows.to_scipy(rows.counts.repeat(rows.counts).astype(np.float32) ** -0.5)


def _compute_softmax(
    hidden: Floats, decoder: Floats, bias: Floats, excluded: CSRPattern, row_sums: Floats
) -> Floats:
    """Return the softmax over the items outside `excluded`, scaled to add up to `row_sums`."""
    values = hidden @ decoder.T
    values += bias
    values -= values.max(axis=1, keepdims=True)
    np.exp(np.maximum(values, _MIN_LOGIT, out=values), out=values)
    values[excluded.row_index, excluded.indices] = 0
    values *= (row_sums / (values.sum(axis=1) + 1e-20))[:, None]
    return values
