"""The blender interface: a config that trains on a table of predictions, and its fitted result."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from cuvee.arrays import Floats, Ints, Longs, Mask
from cuvee.compute.random import create_generator
from cuvee.config import Config, format_suggestion
from cuvee.errors import CuveeError
from cuvee.stored import Stored


@dataclass(frozen=True)
class Inputs:
    """The table that a blender learns from.

    Attributes:
        values: Finite float32 matrix of shape (row_count, len(names)).
        names: The name of each column.
        members: The number of leading columns that are base models' predictions. The others are
            meta-features, such as "log_support".
        groups: Optional group of each row, such as its user. A group is held out as a whole.
    """

    values: Floats
    names: tuple[str, ...]
    members: int
    groups: Ints | Longs | None = None

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Mask | Ints | Longs | slice) -> Inputs:
        """Return the table of the selected rows."""
        groups = None if self.groups is None else self.groups[rows]
        return replace(self, values=np.ascontiguousarray(self.values[rows]), groups=groups)

    def get_column_index(self, name: str) -> int:
        """Return the index of the column `name` or "log_" + `name`, or raise `CuveeError`."""
        for column_name in (name, f"log_{name}"):
            if column_name in self.names:
                return self.names.index(column_name)
        raise CuveeError(
            f"the blend has no input {name!r}{format_suggestion(name, list(self.names))}"
        )

    def get_group_indices(self, min_group_count: int) -> Longs:
        """Return each row's group from 0, or its row index if groups are too few."""
        if self.groups is not None:
            unique_groups, indices = np.unique(self.groups, return_inverse=True)
            if len(unique_groups) >= min_group_count:
                return indices
        return np.arange(len(self))

    def assign_folds(self, fold_count: int, seed: int) -> Longs:
        """Return each row's fold index. With fewer rows than `fold_count`, folds are fewer."""
        groups = self.get_group_indices(fold_count)
        return create_generator(seed, "folds").permutation(groups.max() + 1)[groups] % fold_count


class BlendScore(Stored, tag="blend_score"):
    """A blender's result on held-out rows: a row of the blending paper's Table 7."""

    blender: str
    validation: str
    """The validation scheme, such as "8 bags"."""
    chosen: str
    """The hyperparameters that validation selected, such as "120 trees"."""
    rmse: float
    stack_rmse: float | None = None
    """In a stack, the RMSE of the best linear combination of the blenders up to this one."""
    weight: float | None = None


class FittedBlender(Stored):
    """A trained blender. In `Shape` annotations, "inputs" is the number of input columns."""

    def predict(self, values: Floats) -> Floats:
        """Return unclipped float32 predictions, of shape (rows,), for `values` (rows, inputs)."""
        raise NotImplementedError

    @property
    def weights(self) -> Floats | None:
        """The weight of each raw input in the blend, or in its linear part, if it has one."""
        return None

    @property
    def scores(self) -> tuple[BlendScore, ...]:
        """The held-out results of all blenders tried. The last is that of this one."""
        return ()

    @property
    def stacked_blenders(self) -> dict[str, FittedBlender]:
        """The different blenders that this one combines, by name."""
        return {}

    @property
    def notes(self) -> tuple[str, ...]:
        """Messages for the user, such as that a simpler blender was selected."""
        return ()


class Candidate(NamedTuple):
    """One result of a training run, for one epoch, tree count or penalty."""

    label: str
    holdout_predictions: Floats
    """Its predictions for the held-out rows."""
    build: Callable[[], FittedBlender]
    """Called only for the selected candidate. It must be picklable, to return from a worker."""


class ValidationResult(NamedTuple):
    """A trained blender and its out-of-fold predictions."""

    fitted: FittedBlender
    """Its last score is the RMSE of `holdout_predictions`."""
    holdout_predictions: Floats
    """For each training row, the prediction of replicas that did not train on it."""


LossFunction = Callable[[Floats], float]
"""Maps a candidate's out-of-fold predictions for all rows to its loss."""


class Blender(Config):
    """A blender's hyperparameters. A subclass must implement `train`, and may add `candidates`."""

    @property
    def patience(self) -> int | None:
        """Training stops after this many candidates without improvement. None tries all."""
        return None

    @property
    def required_meta_features(self) -> tuple[str, ...]:
        """The optional meta-features that it needs, such as "date" or "log_frequency"."""
        return ()

    def train(self, inputs: Inputs, target: Floats, seed: int) -> FittedBlender:
        """Learn to predict `target` from `inputs`.

        Args:
            inputs: Base models' predictions and meta-features.
            target: The true values, float32, of shape (len(inputs),).
            seed: The source of all randomness.
        """
        raise NotImplementedError

    def candidates(
        self, inputs: Inputs, target: Floats, holdout_values: Floats, seed: int
    ) -> Iterator[Candidate]:
        """Train once, and yield the results among which validation selects one.

        The sequence must not depend on the rows, because validation compares replicas' candidates
        by index. Each has its predictions for `holdout_values`, of shape (rows, inputs).
        """
        yield make_candidate("", self.train(inputs, target, seed), holdout_values)


class SelfValidatingBlender(Blender):
    """A blender whose training produces out-of-fold predictions."""

    def train_and_validate(
        self, inputs: Inputs, target: Floats, seed: int, loss: LossFunction | None = None
    ) -> ValidationResult:
        """Train, selecting the hyperparameters that minimize `loss`: by default, the RMSE."""
        raise NotImplementedError

    def train(self, inputs: Inputs, target: Floats, seed: int) -> FittedBlender:
        return self.train_and_validate(inputs, target, seed).fitted


def make_candidate(label: str, fitted: FittedBlender, holdout_values: Floats) -> Candidate:
    """Return the candidate for a blender that is already built."""
    return Candidate(label, fitted.predict(holdout_values), partial(_get_fitted, fitted))


def _get_fitted(fitted: FittedBlender) -> FittedBlender:
    return fitted


def list_checkpoints(first: int, last: int) -> list[int]:
    """Return geometrically spaced tree or step counts at which to yield a candidate."""
    counts = [min(first, last)]
    while counts[-1] < last:
        counts.append(min(last, counts[-1] + max(first, counts[-1] // 4)))
    return counts


def to_input_matrix(values: Floats, column_count: int) -> Floats:
    """Return `values` as contiguous float32. Kernels check no bounds, so this checks the width."""
    if values.ndim != 2 or values.shape[1] != column_count:
        raise CuveeError(
            f"expected rows of {column_count} inputs, got an array of shape {values.shape}"
        )
    return np.require(values, np.float32, ["C", "W"])


def get_optional_meta_features(columns: Sequence[str]) -> tuple[str, ...]:
    """Return the meta-features among `columns` that a recipe computes only on request."""
    names_by_alias = {
        "date": "date",
        "frequency": "log_frequency",
        "log_frequency": "log_frequency",
    }
    return tuple(names_by_alias[name] for name in columns if name in names_by_alias)
