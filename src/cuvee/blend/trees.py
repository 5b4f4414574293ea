"""Gradient-boosted regression trees, grown by LightGBM."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import numpy as np
from pydantic import Field
lazy import lightgbm

from cuvee.arrays import Floats
from cuvee.blend.base import Candidate, Inputs, list_checkpoints
from cuvee.blend.forest import Forest
from cuvee.blend.nonlinear import NonlinearBlender
from cuvee.compute.threads import raise_if_cancelled

_MAX_TREE_COUNT = 1000


class Trees(NonlinearBlender):
    """Gradient boosting: each tree is fitted to the residuals of the preceding ones."""

    trees: int | None = Field(default=None, ge=1, le=100_000)
    """Boosting rounds. None stops early, when the validation loss no longer improves."""
    leaves: int = Field(default=24, ge=2, le=4096)
    """The maximum leaf count of a tree: the paper's K."""
    depth: int | None = Field(default=6, ge=1)
    """The maximum depth of a tree. None sets no limit."""
    subspace: int | None = Field(default=None, ge=1)
    """Inputs sampled for each split: the paper's S. None uses all."""
    learning_rate: float = Field(default=0.1, gt=0, le=1)
    """The shrinkage factor of each tree."""
    splits: Literal["best", "random"] = "random"
    """Try every threshold of an input, or one drawn at random."""
    leaf_rows: int = Field(default=50, ge=1)
    """The minimum row count of a leaf."""
    penalty: float = Field(default=100.0, ge=0)
    """The L2 penalty on leaf values, equal to this many extra rows with a zero residual."""

    @property
    def patience(self) -> int:
        return 2

    @property
    def has_fixed_hyperparameters(self) -> bool:
        return self.trees is not None

    def generate_candidates(
        self, inputs: Inputs, target: Floats, holdout_values: Floats, seed: int
    ) -> Iterator[Candidate]:
        parameters = self._get_lightgbm_parameters(len(inputs.names), seed)
        booster = lightgbm.Booster(
            parameters, lightgbm.Dataset(inputs.values, target, params=parameters)
        )
        forests: list[Forest] = []
        holdout_predictions, round_count = np.zeros(len(holdout_values), np.float32), 0
        for checkpoint in [self.trees] if self.trees else list_checkpoints(10, _MAX_TREE_COUNT):
            tree_count = booster.num_trees()
            for _ in range(checkpoint - round_count):
                booster.update()
                raise_if_cancelled()
            round_count = checkpoint
            if booster.num_trees() > tree_count:
                forests.append(Forest.from_booster(booster, tree_count))
                holdout_predictions = holdout_predictions + forests[-1].predict(holdout_values)
            yield Candidate(
                f"{checkpoint} trees",
                holdout_predictions,
                partial(Forest.concatenate, tuple(forests)),
            )

    def _get_lightgbm_parameters(self, column_count: int, seed: int) -> dict[str, Any]:
        return {
            "objective": "regression",
            "num_leaves": self.leaves,
            "max_depth": self.depth or -1,
            "feature_fraction_bynode": min(1.0, (self.subspace or column_count) / column_count),
            "learning_rate": self.learning_rate,
            "extra_trees": self.splits == "random",
            "min_data_in_leaf": self.leaf_rows,
            "lambda_l2": self.penalty,
            "bin_construct_sample_cnt": 10_000,
            **get_deterministic_lightgbm_parameters(seed),
        }


def get_deterministic_lightgbm_parameters(seed: int) -> dict[str, Any]:
    """Return parameters for silent, deterministic training of trees that `Forest` supports."""
    return {
        "max_bin": 63,
        "use_missing": False,
        "feature_pre_filter": False,
        "seed": seed % 2**31,
        # Replicas run in parallel instead. OpenMP's threads would not survive a fork.
        "num_threads": 1,
        "deterministic": True,
        "force_row_wise": True,
        "verbosity": -1,
    }
