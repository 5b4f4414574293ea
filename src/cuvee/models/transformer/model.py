"""The `Transformer` model: its requirements, its training and its update."""

from dataclasses import replace

import numpy as np

from cuvee.arrays import rows_of
from cuvee.compute.memory import require_memory
from cuvee.compute.pytorch import require_neural_extra, select_device, use_one_torch_thread
from cuvee.data.ratings import Ratings
from cuvee.errors import CuveeError, DivergedError
from cuvee.models.base import DatasetDelta, Fitted, TrainingContext
from cuvee.models.sequential.base import get_event_log
from cuvee.models.transformer.fitted import FittedTransformer, build_item_factors
from cuvee.models.transformer.items import compute_content_features, estimate_new_embeddings
from cuvee.models.transformer.settings import TransformerSettings
from cuvee.models.transformer.training import Trainer


class Transformer(TransformerSettings):
    """Predicts each event by causal self-attention over the earlier ones, as SASRec does.

    Training requires the `neural` extra.
    """

    def check_requirements(self, data: Ratings) -> None:
        """Raise `CuveeError` without PyTorch, without the device, or if `data` has no order."""
        require_neural_extra("Transformer")
        select_device(self.device)
        if not data.has_order:
            raise CuveeError(
                "Transformer needs the order of each user's events, and the data has neither "
                "times nor positions; give --time-col or --order-col"
            )

    def train(self, data: Ratings, run: TrainingContext) -> FittedTransformer:
        self.check_requirements(data)
        require_memory(self._estimate_bytes(data), f"{self!r} on this data")
        log, content = (
            get_event_log(data),
            compute_content_features(data, self.content_factors, run.seed),
        )
        trained_mask = data.rows.column_counts > 0

        def train_epoch(epoch: int) -> float:
            if not np.isfinite(loss := trainer.train_epoch(epoch)):
                raise DivergedError(f"{self!r} diverged in epoch {epoch + 1}; lower learning_rate")
            return loss

        def get_model() -> FittedTransformer:
            weights, embeddings = trainer.export_weights()
            item_factors = build_item_factors(embeddings, log)
            return FittedTransformer(
                log, weights, self.heads, self.max_length, item_factors, trained_mask
            )

        with use_one_torch_thread():
            trainer = Trainer(self, data, content, run.seed)
            return self.run_epochs(data, run, train_epoch, get_model)

    def update(
        self, fitted: Fitted, data: Ratings, change: DatasetDelta, run: TrainingContext
    ) -> FittedTransformer:
        """Keep the network, and estimate the embeddings of the items that it was not trained on."""
        assert isinstance(fitted, FittedTransformer)
        log = get_event_log(data)
        trained_mask = rows_of(fitted.trained_mask, change.old_item)
        embeddings = rows_of(fitted.embeddings, change.old_item)
        if not trained_mask.all():
            embeddings = estimate_new_embeddings(
                data, embeddings, trained_mask, self.content_factors > 0
            )
        item_factors = build_item_factors(embeddings, log)
        return replace(fitted, log=log, item_factors=item_factors, trained_mask=trained_mask)

    def estimate_seconds(self, data: Ratings) -> float:
        return 1.2e-7 * len(data) * self.epochs * self.layers * self.factors

    def _estimate_bytes(self, data: Ratings) -> int:
        floats_per_item = 4 * self.factors + 4 * self.content_factors * bool(data.item_attributes)
        floats_per_layer = 24 * self.factors + 4 * self.heads * self.max_length
        floats_per_event = self.layers * floats_per_layer + 5 * min(self.negatives, len(data.items))
        batch_events = min(self.batch_size, len(data))
        return 4 * (len(data.items) * floats_per_item + batch_events * floats_per_event)
