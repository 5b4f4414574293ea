"""Training with PyTorch: the loss, and gradient steps whose shards run on Cuvee's threads."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
lazy import torch
lazy from torch.nn import functional

from cuvee.arrays import Floats, Ints, Longs
from cuvee.compute.pytorch import select_device, use_one_torch_thread
from cuvee.compute.random import create_generator
from cuvee.compute.threads import parallel_map
from cuvee.data.ratings import Ratings
from cuvee.models.sequential.base import get_event_log
from cuvee.models.transformer.fitted import compute_log_prior
from cuvee.models.transformer.network import (
    NORM_EPSILON,
    Array,
    NetworkWeights,
    Windows,
    compute_states,
)
from cuvee.models.transformer.optimizers import Adam, Muon, RowwiseAdaGrad
from cuvee.models.transformer.settings import TransformerSettings
from cuvee.models.transformer.windows import (
    GAP_BUCKET_COUNT,
    build_windows,
    mask_known_items,
    sample_training_rows,
)

_SHARD_EVENTS = 1024
"""On a CPU, a batch is cut into shards of about this size, whatever the thread count."""
_MIN_BATCH_EVENTS, _MIN_BATCH_COUNT = 256, 32
_WARM_UP_STEPS = 20
_INITIAL_STD = 0.05
_EMBEDDING_RATE_RATIO = 8
_MAX_REPEAT_SHARE = 0.01
"""With fewer repeated events than this, a user's earlier items do not count as negatives."""
_DROPOUT_OFFSET_COUNT = 1 << 18


class TorchOperations:
    """The operations of `network.Operations`, with gradients.

    Args:
        draw_mask: Returns the dropout mask for a number of elements. None is no dropout.
    """

    def __init__(self, draw_mask: Callable[[int], torch.Tensor] | None = None) -> None:
        self._draw_mask = draw_mask

    def select_rows(self, matrix: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        return matrix.index_select(0, indices.flatten()).unflatten(0, indices.shape)

    def normalize_layer(self, values: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(values, values.shape[-1:], eps=NORM_EPSILON)

    def apply_softmax(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.softmax(-1)

    def apply_relu(self, values: torch.Tensor) -> torch.Tensor:
        return values.relu()

    def apply_dropout(self, values: torch.Tensor) -> torch.Tensor:
        if self._draw_mask is None:
            return values
        return values * self._draw_mask(values.numel()).view_as(values)

    def split_heads(self, projections: torch.Tensor, head_count: int) -> torch.Tensor:
        heads = projections.unflatten(2, (3, head_count, -1)).permute(2, 0, 3, 1, 4)
        return heads.contiguous().unbind()


class _ShardResult(NamedTuple):
    loss_sum: Array  # Not `torch.Tensor`: these annotations are evaluated on import.
    target_count: int
    items: Array
    item_gradients: Array
    dense_gradients: list[Array]


class Trainer:
    """The weights and the optimizers' state of one training.

    Args:
        content: A row of features for each item, or no columns. A learnt projection of it is added
            to the item's own embedding.
    """

    def __init__(
        self, settings: TransformerSettings, data: Ratings, content: Floats, seed: int
    ) -> None:
        self._settings, self._seed, self._step_count = settings, seed, 0
        self._device, generator = select_device(settings.device), create_generator(seed)
        log = self._log = get_event_log(data)
        counts = np.bincount(log.item, minlength=len(data.items))
        self._log_prior = compute_log_prior(counts)
        self._warm_items = np.flatnonzero(counts).astype(np.int32)
        self._proposal = np.cumsum(np.exp(self._log_prior[self._warm_items], dtype=np.float64))
        has_repeats = len(log) - len(data) > _MAX_REPEAT_SHARE * len(log)
        self._mask_groups = log.step_index if has_repeats else log.user

        event_count = int(log.counts[log.counts > 1].sum())
        self._length = int(np.clip(log.counts.max(initial=0) - 1, 1, settings.max_length))
        batch_events = max(event_count // _MIN_BATCH_COUNT, _MIN_BATCH_EVENTS)
        self._batch_events = min(batch_events, settings.batch_size)
        self._batch_count = math.ceil(
            max(event_count - 1, 0) / max(self._batch_events, self._length)
        )
        self._shard_count = max(round(self._batch_events / _SHARD_EVENTS), 1)

        def draw_embeddings(count: int) -> Floats:
            return _INITIAL_STD * generator.standard_normal((count, settings.factors), np.float32)

        gap_bucket_count = 1 if log.time is None else GAP_BUCKET_COUNT
        self._weights = NetworkWeights.create_initial(
            settings.factors, settings.layers, gap_bucket_count, generator
        ).map_arrays(self._to_tensor)
        self._embeddings = self._to_tensor(draw_embeddings(len(counts)) * (counts > 0)[:, None])
        self._content = self._to_tensor(content)
        self._projection = self._to_tensor(draw_embeddings(content.shape[1]))
        self._dense_weights = [self._projection, *self._weights.list_arrays()]
        self._optimizers = [(Muon if w.ndim == 3 else Adam)(w) for w in self._dense_weights]
        self._item_optimizer = RowwiseAdaGrad(self._embeddings, settings.penalty)
        # Masks are slices of one pool, since drawing them would cost more than the layers do.
        pool_size = 2 * (self._batch_events + self._length) * settings.factors
        is_kept = generator.random(pool_size + _DROPOUT_OFFSET_COUNT) >= settings.dropout
        self._dropout_pool = self._to_tensor(is_kept / np.float32(1 - settings.dropout))

    def train_epoch(self, epoch: int) -> float:
        """Take one pass over the events, and return their mean cross-entropy."""
        if not self._batch_count:  # No event follows another.
            return 0.0
        generator = create_generator(self._seed, "epoch", epoch)
        rows = sample_training_rows(self._log, self._length, generator)
        loss_sum, target_count = 0.0, 0
        for batch in np.array_split(rows, self._batch_count):
            shard_count = min(self._shard_count, len(batch)) if self._device.type == "cpu" else 1
            shards = zip(
                np.array_split(batch, shard_count), generator.spawn(shard_count), strict=True
            )
            results = _run_tasks([partial(self._compute_gradients, *shard) for shard in shards])
            self._step_count += 1
            remaining = 1 - (self._step_count - 1) / (self._batch_count * self._settings.epochs)
            rate = (
                self._settings.learning_rate * remaining * min(self._step_count / _WARM_UP_STEPS, 1)
            )
            updates = self._update_dense_weights, self._update_embeddings
            _run_tasks([partial(update, results, rate) for update in updates])
            loss_sum += sum(result.loss_sum for result in results)
            target_count += sum(result.target_count for result in results)
        return float(loss_sum) / max(target_count, 1)

    def export_weights(self) -> tuple[NetworkWeights, Floats]:
        """Return copies of the network's weights and the item embeddings, as NumPy arrays."""
        embeddings = self._embeddings.addmm(self._content, self._projection)
        weights = self._weights.map_arrays(lambda tensor: tensor.cpu().numpy().copy())
        return weights, embeddings.cpu().numpy()

    def _compute_gradients(self, events: Longs, generator: np.random.Generator) -> _ShardResult:
        log, settings, to_tensor = self._log, self._settings, self._to_tensor
        negatives, negative_offsets, target_offsets = self._sample_negatives(events, generator)
        windows = build_windows(log, events, settings.heads, len(self._weights.gap_embeddings))
        is_target = windows.previous_step.any(axis=2).reshape(-1)
        windows = Windows(*map(to_tensor, windows))
        log_columns = log.item, log.step_index, self._mask_groups
        offsets = mask_known_items(events.reshape(-1), negatives, *log_columns, negative_offsets)
        items = to_tensor(np.append(log.item[events], negatives).astype(np.int64))

        def draw_mask(size: int) -> torch.Tensor:
            return self._dropout_pool.narrow(
                0, int(generator.integers(_DROPOUT_OFFSET_COUNT)), size
            )

        with torch.enable_grad():
            own_embeddings = self._embeddings.index_select(0, items).requires_grad_()
            projection, *arrays = (w.detach().requires_grad_() for w in self._dense_weights)
            embeddings = own_embeddings.addmm(self._content.index_select(0, items), projection)
            inputs, negative_embeddings = embeddings.split([events.size, len(negatives)])
            operations = TorchOperations(draw_mask if settings.dropout else None)
            states = compute_states(
                operations, NetworkWeights(*arrays), inputs.unflatten(0, events.shape), windows
            )
            queries = (windows.previous_step @ states).flatten(0, 1)
            target_logits = (queries * inputs).sum(1) + to_tensor(target_offsets)
            negative_logits = to_tensor(offsets).addmm_(queries, negative_embeddings.T)
            logits = torch.cat([target_logits[:, None], negative_logits], 1)
            labels = to_tensor(np.where(is_target, 0, -1))
            loss_sum = functional.cross_entropy(logits, labels, ignore_index=-1, reduction="sum")
            item_gradients, *dense_gradients = torch.autograd.grad(
                loss_sum, [own_embeddings, projection, *arrays]
            )
        target_count = int(is_target.sum())
        return _ShardResult(loss_sum.detach(), target_count, items, item_gradients, dense_gradients)

    def _sample_negatives(
        self, events: Longs, generator: np.random.Generator
    ) -> tuple[Ints, Floats, Floats]:
        """Return sorted items, the offsets of their logits, and those of the logits of `events`.

        A logit includes the log prior. Sampling by the prior cancels it out.
        """
        count = self._settings.negatives * (1 if self._device.type == "cpu" else self._shard_count)
        if len(self._warm_items) <= count:
            items = self._log.item[events.reshape(-1)]
            return self._warm_items, self._log_prior[self._warm_items], self._log_prior[items]
        # One draw from each of `count` equal strata has less variance than independent draws.
        draws = (np.arange(count) + generator.random(count)) * (self._proposal[-1] / count)
        negatives = self._warm_items.take(np.searchsorted(self._proposal, draws), mode="clip")
        return negatives, np.zeros(count, np.float32), np.zeros(events.size, np.float32)

    def _update_dense_weights(self, results: list[_ShardResult], rate: float) -> None:
        for index, optimizer in enumerate(self._optimizers):
            first, *others = (result.dense_gradients[index] for result in results)
            optimizer.apply_gradient(sum(others, first), rate)

    def _update_embeddings(self, results: list[_ShardResult], rate: float) -> None:
        items = torch.cat([result.items for result in results])
        gradients = torch.cat([result.item_gradients for result in results])
        self._item_optimizer.apply_gradient(items, gradients, _EMBEDDING_RATE_RATIO * rate)

    def _to_tensor(self, array: np.ndarray) -> torch.Tensor:
        # A copy is aligned alike in every run, and BLAS rounds by the alignment.
        return torch.tensor(array, device=self._device)


def _run_tasks[Result](tasks: list[Callable[[], Result]]) -> list[Result]:
    def run_task(task: Callable[[], Result]) -> Result:
        with use_one_torch_thread():
            return task()

    return parallel_map(run_task, tasks)
