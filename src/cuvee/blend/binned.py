"""A separate blender for each range of one input, such as the rating count or the date."""

from typing import Annotated

import numpy as np
from pydantic import Field, InstanceOf

from cuvee.arrays import Floats
from cuvee.blend.base import (
    Blender,
    BlendScore,
    FittedBlender,
    Inputs,
    LossFunction,
    SelfValidatingBlender,
    ValidationResult,
    get_optional_meta_features,
    to_input_matrix,
)
from cuvee.blend.ridge import Ridge
from cuvee.blend.validation import MetaBlender, validate_blender
from cuvee.metrics.rating import rmse
from cuvee.stored import Shape, Sizes

_MIN_BIN_ROWS = 10


class FittedBinned(FittedBlender, tag="fitted_binned"):
    inputs: int
    column_index: int
    edges: Annotated[Floats, Shape("edges")]
    """The highest value in each bin but the last."""
    blenders: Annotated[tuple[FittedBlender, ...], Sizes(inputs="inputs")]
    score: BlendScore

    def check_invariants(self) -> None:
        if not 0 <= self.column_index < self.inputs or len(self.blenders) != len(self.edges) + 1:
            raise ValueError(
                "FittedBinned needs a valid column_index, and one blender for each bin"
            )

    def predict(self, values: Floats) -> Floats:
        bin_indices = np.searchsorted(
            self.edges, to_input_matrix(values, self.inputs)[:, self.column_index]
        )
        out = np.empty(len(values), np.float32)
        for bin_index, blender in enumerate(self.blenders):
            out[bin_indices == bin_index] = blender.predict(values[bin_indices == bin_index])
        return out

    @property
    def scores(self) -> tuple[BlendScore, ...]:
        return (self.score,)


class Binned(MetaBlender, SelfValidatingBlender):
    """Splits the rows into equal-frequency bins of one column, and trains a blender for each."""

    blender: InstanceOf[Blender] = Field(default_factory=Ridge, kw_only=False)
    """The blender of each bin."""
    by: str = "support"
    """The column: "support", "item_support", "date", "frequency", or any input's name."""
    bins: int = Field(default=5, ge=1, le=1000)
    """Equal values stay together, and no bin has under ten rows, so there may be fewer."""

    @property
    def required_meta_features(self) -> tuple[str, ...]:
        return (*get_optional_meta_features([self.by]), *self.blender.required_meta_features)

    def train_and_validate(
        self, inputs: Inputs, target: Floats, seed: int, loss: LossFunction | None = None
    ) -> ValidationResult:
        column_index = inputs.get_column_index(self.by)
        edges = _find_bin_edges(inputs.values[:, column_index], self.bins)
        bin_indices = np.searchsorted(edges, inputs.values[:, column_index])
        blenders, holdout_predictions = [], np.empty(len(inputs), np.float32)
        for bin_index in range(len(edges) + 1):
            bin_mask = bin_indices == bin_index
            fitted, holdout_predictions[bin_mask] = validate_blender(
                self.blender, inputs.take(bin_mask), target[bin_mask], seed
            )
            blenders.append(fitted)
        score = BlendScore(
            repr(self), "in each bin", f"{len(blenders)} bins", rmse(holdout_predictions, target)
        )
        return ValidationResult(
            FittedBinned(len(inputs.names), column_index, edges, tuple(blenders), score),
            holdout_predictions,
        )


def _find_bin_edges(column: Floats, bin_count: int) -> Floats:
    """Return the upper edges that give the most nearly equal row counts."""
    unique_values, counts = np.unique(column, return_counts=True)
    cumulative_counts, bin_count = counts.cumsum(), min(bin_count, len(column) // _MIN_BIN_ROWS)
    edges, binned_count = [], 0
    for bin_index in range(1, bin_count):
        nearest = np.abs(cumulative_counts - bin_index * len(column) / bin_count).argmin()
        if (
            min(cumulative_counts[nearest] - binned_count, len(column) - cumulative_counts[nearest])
            >= _MIN_BIN_ROWS
        ):
            edges.append(unique_values[nearest])
            binned_count = cumulative_counts[nearest]
    return np.array(edges, np.float32)
