"""The restricted Boltzmann machine: one machine for each user, with tied weights."""

from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from cuvee.arrays import Floats, Ints, Mask, compute_offsets, rows_of
from cuvee.compute.memory import require_memory
from cuvee.compute.random import create_generator, derive_seed
from cuvee.compute.simd import LANES, allocate_padded, get_padded_width, pad_matrix
from cuvee.compute.threads import over, spans, split_rows_by_nnz
from cuvee.data.ratings import Pairs, Ratings
from cuvee.errors import CuveeError
from cuvee.models.base import DatasetDelta, Fitted, Search, TrainingContext
from cuvee.models.boltzmann import kernels
from cuvee.models.effects.model import FittedGlobalEffects, GlobalEffects
from cuvee.models.epochs import Epochs, Iterative
from cuvee.stored import Precision, Shape

_MAX_BATCH_RATINGS = 1 << 15
"""The approximate upper limit on the number of ratings in a minibatch."""
_TASK_RATINGS = 1 << 10
"""The approximate number of ratings in one thread's task."""

_PSEUDO_COUNT = 10
"""Added to an item's rating count, to bound the learning rate of rare items."""
_BIAS_DECAY_RATIO = 10
"""The decay rate of the visible biases towards their prior, relative to that of the weights."""

_INITIAL_WEIGHT_STD = 0.005

# Unlike a softmax unit's, a Gaussian unit's gradient is unbounded, so it needs smaller steps.
_GAUSSIAN_RATE_SCALE, _GAUSSIAN_PENALTY_SCALE = 0.15, 2.5


class RBM(Iterative):
    """Binary hidden units over a user's ratings, trained by contrastive divergence."""

    hidden: Annotated[int, Field(ge=1, le=4096), Search(8, 256)] = 96
    """The number of hidden units."""
    visible: Literal["auto", "softmax", "gaussian"] = "auto"
    """By default, softmax units for discrete rating levels, and Gaussian units otherwise."""
    conditional: bool = True
    """Condition the hidden units on implicit feedback: which items the user has rated."""
    epochs: Epochs = 30
    """The number of passes over the data; with `stop`, the maximum."""
    learning_rate: Annotated[float, Field(gt=0), Search(0.05, 2)] = 0.3
    """The initial learning rate. An item with n ratings uses learning_rate / sqrt(n + 10)."""
    decay: Annotated[float, Field(gt=0, le=1), Search(0.8, 1, log=False)] = 0.92
    """The factor applied to the learning rate after each epoch."""
    penalty: Annotated[float, Field(ge=0), Search(0.3, 30)] = 8
    """The precision of the normal prior on each weight."""
    level_penalty: Annotated[float, Field(ge=0), Search(3, 1000)] = 300
    """The additional precision for the part of an item's weights not linear in the rating."""
    steps: int = Field(default=1, ge=1, le=100)
    """The number of Gibbs steps in a reconstruction."""

    def train(self, data: Ratings, run: TrainingContext) -> FittedRBM:
        levels = None if self.visible == "gaussian" else data.levels
        if levels is None and self.visible == "softmax":
            raise CuveeError(
                "RBM: visible='softmax' requires discrete rating levels, but the targets are "
                "continuous; use visible='auto'"
            )
        level_values = np.zeros(1, np.float32)
        if levels is not None and len(levels) > 1:
            level_values = ((levels - data.mean) / data.std).astype(np.float32)
        (user_count, item_count), level_count = data.shape, len(level_values)
        width = get_padded_width(self.hidden)
        row_count = item_count * (level_count + 1) + user_count
        require_memory(12 * width * row_count + 16 * len(data), "RBM")
        weights = allocate_padded(item_count * level_count, width)
        rng = create_generator(run.seed, "weights")
        noise = rng.standard_normal((len(weights), self.hidden), np.float32)
        is_rated = np.repeat(data.rows.column_counts > 0, level_count)
        weights[:, : self.hidden] = _INITIAL_WEIGHT_STD * noise * is_rated[:, None]
        baseline = GlobalEffects(effects=2).train(data, run)
        residual_variance = float(baseline.compute_standardised_residuals(data).var())
        model = FittedRBM(
            baseline=baseline,
            residual_precision=1 / max(residual_variance, 0.1),
            hidden_count=self.hidden,
            level_values=level_values,
            weights=weights,
            visible_bias=np.zeros((item_count, level_count), np.float32),
            implicit_weights=allocate_padded(item_count, width) if self.conditional else None,
            hidden_bias=allocate_padded(1, width),
            hidden_means=allocate_padded(0, width),
        )
        return self._train_items(model, data, np.ones(item_count, np.bool_), run)

    def update(
        self, fitted: Fitted, data: Ratings, change: DatasetDelta, run: TrainingContext
    ) -> FittedRBM:
        """Train only the new items' weights, for as many epochs as cost a tenth of a full fit."""
        assert isinstance(fitted, FittedRBM)
        levels = fitted.baseline.mean + fitted.baseline.std * fitted.level_values
        model = replace(
            fitted.reindex(change.old_item),
            baseline=GlobalEffects(effects=2).train(data, run),
            level_values=((levels - data.mean) / data.std).astype(np.float32),
        )
        is_new = change.old_item < 0
        if not (rating_count := data.rows.counts[_find_raters(data, is_new)].sum()):
            return model.infer_hidden_means(model.encode_ratings(data))
        epochs = int(np.clip(0.1 * self.epochs * len(data) / rating_count, 2, max(self.epochs, 2)))
        config = self.replace(epochs=epochs, decay=self.decay ** (self.epochs / epochs), stop=None)
        return config._train_items(model, data, is_new, TrainingContext(run.seed))

    def _train_items(
        self, model: FittedRBM, data: Ratings, is_trainable: Mask, run: TrainingContext
    ) -> FittedRBM:
        """Train the weights of the items in `is_trainable` in place, on minibatches of users."""
        visible, parameters = model.encode_ratings(data), model.get_parameters()
        user_counts, item_counts = data.rows.counts, data.rows.column_counts
        model.visible_bias[is_trainable] = prior_biases = model.compute_prior_biases(visible[2])
        users, reconstruction = _find_raters(data, is_trainable), np.empty(len(data), np.float32)
        rating_count = int(user_counts[users].sum())
        # An item's gradients within a batch are summed, and too many of them overshoot.
        batch_count = 1 + int(3 * np.sqrt((item_counts * is_trainable).max(initial=0)))
        batch_size = max(1, min(_MAX_BATCH_RATINGS, rating_count // batch_count))
        is_gaussian = len(model.level_values) == 1
        base_rate = self.learning_rate * (_GAUSSIAN_RATE_SCALE if is_gaussian else 1)
        initial_rates = base_rate * is_trainable / np.sqrt(item_counts + _PSEUDO_COUNT)
        item_spans = split_rows_by_nnz(
            compute_offsets(item_counts), len(data) // 4 + _MAX_BATCH_RATINGS * 8
        )

        def train_epoch(epoch: int) -> float:
            order = create_generator(run.seed, "order", epoch).permutation(users)
            rates = (initial_rates * self.decay**epoch).astype(np.float32)
            chain = parameters, visible, self.steps, derive_seed(run.seed, "gibbs", epoch)
            hidden_rate = is_trainable.all() * base_rate * self.decay**epoch / np.sqrt(len(users))
            squared_error = 0.0
            for start, stop in split_rows_by_nnz(compute_offsets(user_counts[order]), batch_size):
                batch = order[start:stop]
                positive, negative = (allocate_padded(len(batch), self.hidden) for _ in range(2))
                tasks = split_rows_by_nnz(compute_offsets(user_counts[batch]), _TASK_RATINGS)
                phases = positive, negative, reconstruction
                squared_error += sum(over(tasks, kernels.run_gibbs_chains, batch, *chain, *phases))
                over(item_spans, kernels.update_weights, batch, parameters, visible, rates, *phases)
                model.hidden_bias[0] += hidden_rate * (positive - negative).sum(axis=0)
            penalty_scale = _GAUSSIAN_PENALTY_SCALE if is_gaussian else 1
            self._apply_weight_decay(model, prior_biases, rates * penalty_scale)
            if not np.isfinite(model.weights).all():
                return np.inf
            return data.std * np.sqrt(squared_error / max(rating_count, 1))

        return self.run_epochs(data, run, train_epoch, lambda: model.infer_hidden_means(visible))

    def _apply_weight_decay(self, model: FittedRBM, prior_biases: Floats, rates: Floats) -> None:
        """Apply one epoch's weight decay in place. `rates` holds each item's learning rate."""
        decay = np.exp(-self.penalty * rates)[:, None]
        weights = model.weights.reshape(*model.visible_bias.shape, model.weights.shape[1])
        if len(model.level_values) > 1:
            # A rare item has too few ratings for each level, so the levels share a linear trend.
            centred = model.level_values - model.level_values.mean()
            trend = centred[:, None] * (centred @ weights)[:, None] / (centred @ centred)
            weights -= trend
            weights *= np.exp(-self.level_penalty * rates)[:, None, None]
            weights += trend
        weights *= decay[:, None]
        bias_deviation = model.visible_bias - prior_biases
        model.visible_bias[:] = prior_biases + bias_deviation * decay**_BIAS_DECAY_RATIO
        if model.implicit_weights is not None:
            model.implicit_weights[:] *= decay


class FittedRBM(Fitted, tag="fitted_rbm"):
    """Predicts an item's expected rating, given the means of the user's hidden units."""

    baseline: FittedGlobalEffects
    residual_precision: float
    """1 / the variance of the baseline's standardised residuals."""
    hidden_count: int
    level_values: Annotated[Floats, Shape("levels")]
    """The standardised rating levels. Gaussian units have a single level."""
    weights: Annotated[Floats, Shape("visible", "k"), Precision(8)]
    visible_bias: Annotated[Floats, Shape("items", "levels")]
    implicit_weights: Annotated[Floats | None, Shape("items", "k"), Precision(8)]
    hidden_bias: Annotated[Floats, Shape(1, "k")]
    hidden_means: Annotated[Floats, Shape("users", "k"), Precision(8)]

    def check_invariants(self) -> None:
        visible_count, width = self.weights.shape
        if width % LANES or not 0 < self.hidden_count <= width:
            raise ValueError(
                f"FittedRBM.weights has {width} columns, expected a multiple of {LANES} "
                f"that holds hidden_count={self.hidden_count}"
            )
        if not len(self.level_values) or visible_count != self.visible_bias.size:
            raise ValueError(
                f"FittedRBM.weights has {visible_count} rows, "
                f"but visible_bias has shape {self.visible_bias.shape}"
            )

    def predict(self, pairs: Pairs) -> Floats:
        out = self._standardize_ratings(self.baseline.predict(pairs))
        arguments = self.get_parameters(), self.hidden_means, self.residual_precision, out
        over(
            spans(len(pairs), 1 << 14), kernels.predict_ratings, pairs.user, pairs.item, *arguments
        )
        out *= self.baseline.std
        out += self.baseline.mean
        return out

    def for_users(self, data: Ratings) -> FittedRBM:
        model = replace(self, baseline=self.baseline.for_users(data))
        return model.infer_hidden_means(model.encode_ratings(data))

    def infer_hidden_means(self, visible: kernels.VisibleStates) -> FittedRBM:
        """Return the model with the `hidden_means` of the users of `visible`."""
        offsets, parameters = visible[0], self.get_parameters()
        means = allocate_padded(len(offsets) - 1, self.weights.shape[1])
        over(split_rows_by_nnz(offsets), kernels.infer_hidden_units, parameters, visible, means)
        return replace(self, hidden_means=means)

    def get_parameters(self) -> kernels.Parameters:
        """Return the weights in the form that the kernels take, without copying them."""
        # An unconditional machine passes a placeholder of the right type, which is never read.
        implicit = self.hidden_bias if self.implicit_weights is None else self.implicit_weights
        weights = self.weights, self.visible_bias, implicit, self.hidden_bias
        return *weights, self.level_values, self.hidden_count

    def encode_ratings(self, data: Ratings) -> kernels.VisibleStates:
        """Return the ratings as visible states. Softmax units round to the nearest level."""
        state = self._standardize_ratings(data.value)
        baseline = self._standardize_ratings(self.baseline.predict_training(data))
        if len(self.level_values) == 1:
            state -= baseline
        else:
            midpoints = (self.level_values[1:] + self.level_values[:-1]) / 2
            state = np.searchsorted(midpoints, state).astype(np.float32)
        rows, known, baseline_logit = data.rows, data.known, self.residual_precision * baseline
        is_conditional = self.implicit_weights is not None
        known_offsets = known.offsets if is_conditional else np.zeros_like(rows.offsets)
        return rows.offsets, rows.indices, state, baseline_logit, known_offsets, known.indices

    def compute_prior_biases(self, state: Floats) -> Floats:
        """Return the levels' log frequencies, corrected to the baseline's residual variance."""
        if len(self.level_values) == 1:
            return np.zeros(1, np.float32)
        counts = np.bincount(state.astype(np.uint8), minlength=len(self.level_values)) + 1
        correction = (self.residual_precision - 1) * self.level_values**2 / 2
        return (np.log(counts / counts.sum()) - correction).astype(np.float32)

    def reindex(self, old_item: Ints) -> FittedRBM:
        """Return a copy whose item n has the weights of `old_item[n]`; zeros for -1."""
        width, implicit = self.weights.shape[1], self.implicit_weights
        item_weights = self.weights.reshape(*self.visible_bias.shape, width)
        return replace(
            self,
            weights=pad_matrix(rows_of(item_weights, old_item).reshape(-1, width)),
            visible_bias=rows_of(self.visible_bias, old_item),
            implicit_weights=None if implicit is None else pad_matrix(rows_of(implicit, old_item)),
            hidden_bias=self.hidden_bias.copy(),
        )

    def _standardize_ratings(self, ratings: Floats) -> Floats:
        return (ratings - self.baseline.mean) / self.baseline.std


def _find_raters(data: Ratings, item_mask: Mask) -> Ints:
    """Return the users who rated any item in `item_mask`."""
    return np.flatnonzero(data.rows.take(item_mask[data.item]).counts).astype(np.int32)
