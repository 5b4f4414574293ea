"""A trained blend of a table's columns."""

from os import PathLike
from typing import Annotated, Any

import numpy as np
import polars as pl

from cuvee import store
from cuvee.arrays import Floats
from cuvee.blend import FittedBlender
from cuvee.compute.threads import limit_threads, spans
from cuvee.metrics.rating import rmse
from cuvee.stored import Sizes, Stored
from cuvee.table_blend.columns import (
    apply_log_transform,
    format_input_name,
    parse_columns,
    select_complete_rows,
)
from cuvee.tables.read_options import ReadOptions
from cuvee.tables.sources import open_table

_CHUNK_ROWS = 1 << 18


class BlendInput(Stored, tag="blend_input"):
    """One input of the blender, and what it contributes."""

    column: str
    is_log_transformed: bool
    """Whether this is log(1 + column), as for counts with a long tail."""
    rmse: float | None
    """The RMSE of the column as a prediction. None for a meta-feature."""
    contribution: float
    """The increase in the blend's RMSE when this input is permuted."""


class TableBlend(Stored, tag="table_blend"):
    """What `cuvee.blend_table` returns."""

    target: str
    inputs: int
    input_columns: tuple[BlendInput, ...]
    blender: Annotated[FittedBlender, Sizes(inputs="inputs")]
    min_target: float | None
    max_target: float | None
    """The ends of the target's scale, if it has any."""
    notes: tuple[str, ...]

    def check_invariants(self) -> None:
        if len(self.input_columns) != self.inputs:
            raise ValueError(f"TableBlend.input_columns does not have {self.inputs} elements")

    def predict(self, table: Any, *, threads: int | None = None, **read_options: Any) -> Floats:
        """Return a float32 prediction for each row of `table`.

        Columns are found by name, and others are ignored. `read_options` are those of `cuvee.read`.

        Raises:
            CuveeError: An input column is absent, or has a missing or non-numeric value.
        """
        options = ReadOptions.from_keywords(read_options)
        names = list(dict.fromkeys(source.column for source in self.input_columns))
        with open_table(table, options) as opened:
            columns = {
                name: select_complete_rows(opened, name, column)
                for name, column in parse_columns(opened, names, options.decimal).items()
            }
        inputs = [
            apply_log_transform(columns[source.column])
            if source.is_log_transformed
            else columns[source.column]
            for source in self.input_columns
        ]
        predictions = np.empty(len(inputs[0]), np.float32)
        with limit_threads(threads):
            for start, stop in spans(len(predictions), _CHUNK_ROWS):
                values = np.column_stack([column[start:stop] for column in inputs])
                predictions[start:stop] = self.blender.predict(values)
        return np.clip(predictions, self.min_target, self.max_target)

    def compute_rmse(self, table: Any, predictions: Floats, **read_options: Any) -> float | None:
        """Return the RMSE of `predictions` on the rows that have a target, or None if none has."""
        options = ReadOptions.from_keywords(read_options)
        with open_table(table, options) as opened:
            names = [self.target] if self.target in opened.columns else []
            columns = parse_columns(opened, names, options.decimal, optional_names=names)
        if (target := columns.get(self.target)) is None:
            return None
        has_target = np.isfinite(target)
        return rmse(predictions[has_target], target[has_target]) if has_target.any() else None

    def scores(self) -> pl.DataFrame:
        """Return each blender's held-out RMSE. The last row is the blender in use."""
        return pl.DataFrame([vars(score) for score in self.blender.scores])

    def contributions(self) -> pl.DataFrame:
        """Return each input's own RMSE, its weight in the linear part, and its contribution."""
        weights = self.blender.weights
        return pl.DataFrame(
            {
                "input": [
                    format_input_name(source.column, source.is_log_transformed)
                    for source in self.input_columns
                ],
                "rmse": [source.rmse for source in self.input_columns],
                "weight": [None] * self.inputs if weights is None else weights.tolist(),
                "contribution": [source.contribution for source in self.input_columns],
            }
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write the blend to one file, atomically."""
        store.save(self, path)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> TableBlend:
        """Read a file that `save` wrote, or raise `CuveeError`."""
        return store.load(path, cls)
