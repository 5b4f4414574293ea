"""What the experiments share: the split, the 18 predictors, and the trained blenders."""

import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from cuvee.arrays import Floats, rows_of
from cuvee.blend import Blender, FittedBlender, Inputs, Ridge, validate_blender
from cuvee.data.fold import Fold
from cuvee.data.ratings import Pairs, Ratings
from cuvee.ensemble.fitted_graph import FittedModelGraph
from cuvee.ensemble.fold_training import train_folds
from cuvee.ensemble.folds import make_folds
from cuvee.ensemble.graph import ModelGraph
from cuvee.ensemble.recipe import Holdout, Recipe
from cuvee.errors import CuveeError
from cuvee.experiments.qualifying import QualifyingSet
from cuvee.experiments.result import Row
from cuvee.metrics.rating import compute_paired_gain, rmse
from cuvee.prediction.holdout_table import HoldoutTable
from cuvee.prediction.training import FitResult, fit_blend
from cuvee.recipes.kdd2010 import build_kdd2010_recipe
from cuvee.store.stage_cache import DiskStageCache

PAPER_ROW_COUNT = 704_197
"""The size of the training set of the paper's blenders."""

_MIN_TEST_ROWS = 100
MAX_FOLD_COUNT = 10


@dataclass(frozen=True)
class BlenderResult:
    """A blender trained on the validation set, and its predictions for the test set."""

    fitted: FittedBlender
    predictions: Floats
    seconds: float


@dataclass
class Study:
    """Both papers halve their held-out rows into a validation set and a test set."""

    data: Ratings
    qualifying: QualifyingSet
    holdout: Holdout
    workdir: Path
    seed: int = 0
    paper_counts: bool = False
    fold_count: int = 1
    """Further folds give the blenders more rows. The validation and test sets are of the first."""
    _blender_results: dict[Blender, BlenderResult] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if self.data.kind != "ratings":
            raise CuveeError("the experiments need ratings, and the data holds events")
        if not 1 <= self.fold_count <= MAX_FOLD_COUNT:
            raise CuveeError(f"folds must be from 1 to {MAX_FOLD_COUNT}, not {self.fold_count}")
        folds = make_folds(self.data, self.holdout, self.fold_count, self.seed)
        if not folds or len(folds[0].holdout_set or ()) < 2 * _MIN_TEST_ROWS:
            raise CuveeError(
                f"{len(self.data):,} ratings are too few for the experiments, "
                f"which hold out at least {2 * _MIN_TEST_ROWS}"
            )
        self._fold = fold = folds[0]
        assert fold.holdout_set is not None and fold.test_mask is not None
        self.training = fold.get_training_set()
        self.validation = fold.holdout_set.take(~fold.test_mask)
        self.test = fold.holdout_set.take(fold.test_mask)
        later_targets = [self.data.value[later.holdout_mask] for later in folds[1:]]
        self.blend_target = np.concatenate([self.validation.value, *later_targets])
        """The ratings that blenders train on: the validation set's, then the further folds'."""

    def describe_split(self) -> str:
        return (
            f"The training set has {len(self.training):,} ratings, the validation set "
            f"{len(self.validation):,}, the test set {len(self.test):,}, and the qualifying set "
            f"{len(self.qualifying.value):,}. Blenders train on {len(self.blend_target):,}."
        )

    def compute_rmse(self, predictions: Floats, target: Floats | None = None) -> float:
        """Return the RMSE of clipped `predictions`: by default, on the test set."""
        return rmse(self._clip_to_scale(predictions), self.test.value if target is None else target)

    def compute_gain(
        self, predictions: Floats, baseline: Floats, target: Floats | None = None
    ) -> Row:
        """Return the decrease in RMSE from `baseline`, with its paired 95% interval."""
        target = self.test.value if target is None else target
        gain, margin = compute_paired_gain(
            self._clip_to_scale(predictions), self._clip_to_scale(baseline), target
        )
        return {"gain": gain, "±": margin}

    def split_inputs(self, *extra_names: str) -> tuple[Inputs, Inputs]:
        """Return the paper's 19 inputs and `extra_names`, for `blend_target` and the test set."""
        all_inputs, test_mask = self._holdout_table.inputs[0], self._holdout_table.test_mask
        names = (*all_inputs.names[: all_inputs.members], "log_support", *extra_names)
        inputs = Inputs(
            all_inputs.values[:, list(map(all_inputs.get_column_index, names))],
            names,
            all_inputs.members,
        )
        return inputs.take(~test_mask), inputs.take(test_mask)

    def train_blender(self, blender: Blender) -> BlenderResult:
        """Train `blender` once, however many experiments use it."""
        if blender not in self._blender_results:
            validation_inputs, test_inputs = self.split_inputs(*blender.required_meta_features)
            start = time.perf_counter()
            fitted = validate_blender(
                blender, validation_inputs, self.blend_target, self.seed
            ).fitted
            seconds = time.perf_counter() - start
            self._blender_results[blender] = BlenderResult(
                fitted, fitted.predict(test_inputs.values), seconds
            )
        return self._blender_results[blender]

    def evaluate_blender(self, blender: Blender) -> Row:
        """Return the validation and test RMSE, and the gain over the linear blend."""
        result = self.train_blender(blender)
        return {
            "validation": result.fitted.scores[-1].rmse,
            "test": self.compute_rmse(result.predictions),
            **self.compute_gain(result.predictions, self.train_blender(Ridge()).predictions),
            "seconds": result.seconds,
        }

    def compute_qualifying_inputs(self, *, refitted: bool) -> Floats:
        """Return the 19 inputs, from predictors trained with or without the held-out rows."""
        members = self.fit_result.ensemble.base_models
        if refitted:
            return _compute_inputs(members, self.data, self.qualifying.pairs)
        # Under the fold's name, the cache returns the stages that were trained on that fold.
        graph = ModelGraph.from_members(self._recipe.members)
        fold = Fold(self.training, self._fold.name)
        (stages,) = train_folds(graph, [fold], self.seed, self._stage_cache)
        members = FittedModelGraph(
            graph, tuple(stage.fitted for stage in stages if stage.fitted is not None)
        )
        return _compute_inputs(members, self.training, self.qualifying.pairs)

    @cached_property
    def fit_result(self) -> FitResult:
        return fit_blend(self.data, self._recipe, self.seed, self._stage_cache)

    @cached_property
    def _recipe(self) -> Recipe:
        # The full context has the date and the frequency, which Table 4 needs.
        return Recipe(
            build_kdd2010_recipe(self.data).members,
            context="full",
            holdout=self.holdout,
            folds=self.fold_count,
        )

    @cached_property
    def _stage_cache(self) -> DiskStageCache:
        return DiskStageCache.from_directory(self.workdir, self.data)

    @property
    def _holdout_table(self) -> HoldoutTable:
        assert self.fit_result.holdout_table is not None
        return self.fit_result.holdout_table

    def _clip_to_scale(self, predictions: Floats) -> Floats:
        return np.clip(predictions, *self.data.scale)


def _compute_inputs(members: FittedModelGraph, training_set: Ratings, pairs: Pairs) -> Floats:
    log_rating_counts = np.log1p(rows_of(training_set.rows.counts, pairs.user), dtype=np.float32)
    return np.column_stack([*members.predict(pairs), log_rating_counts])
