"""The table that blenders train on: base predictions and meta-features of held-out rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from cuvee.arrays import Floats, Mask
from cuvee.blend.base import Inputs
from cuvee.data.fold import Fold
from cuvee.ensemble.fold_training import StageResult
from cuvee.ensemble.graph import ModelGraph
from cuvee.prediction.meta_features import MetaFeatures


@dataclass(frozen=True)
class HoldoutTable:
    """The held-out rows of all folds, in the order of the folds."""

    inputs: list[Inputs]
    """With the rows' times and, if they have any, without."""
    target: Floats
    test_mask: Mask

    @classmethod
    def from_folds(
        cls,
        graph: ModelGraph,
        feature_names: tuple[str, ...],
        folds: list[Fold],
        fold_results: list[list[StageResult]],
    ) -> Self:
        blocks = []
        for fold, stages in zip(folds, fold_results, strict=True):
            training_set = fold.get_training_set()
            features = MetaFeatures.from_ratings(training_set, feature_names, fold.data.now)
            outputs = [stages[stage].predictions for stage in graph.outputs.values()]
            columns = np.stack([features.compute_columns(pairs) for pairs in fold.get_queries()])
            blocks.append(np.concatenate([np.stack(outputs, axis=-1), columns], axis=-1))
            del training_set, features  # Two folds' copies of the data would double the memory.
        names = (*graph.outputs, *feature_names)
        users = np.concatenate([fold.holdout_set.user for fold in folds if fold.holdout_set])
        inputs = [
            Inputs(values, names, graph.rating_model_count, users)
            for values in np.concatenate(blocks, axis=1)
        ]
        return cls(
            inputs,
            np.concatenate([fold.data.value[fold.holdout_mask] for fold in folds]),
            np.concatenate([fold.test_mask for fold in folds]),
        )
