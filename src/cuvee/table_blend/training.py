"""Training a blender on a table of predictions and true values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cuvee.arrays import Floats
from cuvee.blend import Blender, FittedBlender, Inputs, Ridge, Stack, train_with_ridge_fallback
from cuvee.blend.openmp import require_openmp
from cuvee.compute.random import create_generator
from cuvee.compute.threads import limit_threads
from cuvee.errors import CuveeError
from cuvee.metrics.rating import rmse
from cuvee.recommender.remote import on_cluster
from cuvee.table_blend.columns import apply_log_transform, format_input_name, read_training_table
from cuvee.table_blend.fitted import BlendInput, TableBlend
from cuvee.tables.read_options import ReadOptions
from cuvee.tables.sources import open_table

_MAX_SAMPLE_CELLS = 400_000
"""Rows times inputs in the sample on which contributions are measured."""


def blend_table(
    probe: Any,
    target: str,
    *,
    blender: Blender | None = None,
    ids: Sequence[str] = (),
    seed: int = 0,
    threads: int | None = None,
    client: Any = None,
    **read_options: Any,
) -> TableBlend:
    """Learn to predict the column `target` from the other numeric columns.

    Args:
        probe: The validation set: a table of predictions by models that did not train on its rows.
        target: The name of the column of true values.
        blender: By default, `Stack()`. Ridge regression is used instead if it is not beaten.
        ids: Numeric columns that are not inputs.
        seed: The same seed gives the same blend.
        threads: By default, all cores.
        client: A Dask client, or a scheduler's address, to distribute the work over.
        **read_options: The options of `cuvee.read`.

    Raises:
        CuveeError: No column is usable, or an input has a missing value or equals the target.
    """
    blender, ids = blender or Stack(), [ids] if isinstance(ids, str) else ids
    if not isinstance(blender, Blender):
        raise CuveeError(f"blender must be a blender, such as Ridge(), not {blender!r}")
    require_openmp(blender)
    options = ReadOptions.from_keywords(read_options)
    with open_table(probe, options) as table:
        target_values, columns, notes = read_training_table(table, target, ids, options.decimal)

    errors = {name: rmse(column, target_values) for name, column in columns.items()}
    # A column far from the target is not a prediction but a meta-feature, such as a count.
    prediction_names = [name for name in columns if errors[name] < 1.25 * target_values.std()]
    feature_names = [name for name in columns if name not in prediction_names]
    sources = [(name, False) for name in prediction_names + feature_names]
    if not isinstance(blender, Ridge):
        sources += [(name, True) for name in feature_names if _has_long_tail(columns[name])]
    values = np.column_stack(
        [
            apply_log_transform(columns[name]) if is_log else columns[name]
            for name, is_log in sources
        ]
    )
    inputs = Inputs(
        values, tuple(format_input_name(*source) for source in sources), len(prediction_names)
    )
    del columns

    with limit_threads(threads), on_cluster(client):
        fitted = train_with_ridge_fallback(blender, inputs, target_values, seed)
        contributions = _compute_contributions(fitted, values, target_values, seed)
    input_columns = tuple(
        BlendInput(name, is_log, errors[name] if name in prediction_names else None, contribution)
        for (name, is_log), contribution in zip(sources, contributions, strict=True)
    )
    # An extreme that recurs is the end of a scale. One that does not is no bound.
    ends = (target_values.min(), target_values.max())
    low, high = (float(end) if (target_values == end).sum() > 1 else None for end in ends)
    return TableBlend(
        target, len(sources), input_columns, fitted, low, high, (*notes, *fitted.notes)
    )


def _has_long_tail(column: Floats) -> bool:
    return bool(column.min() >= 0 and column.max() > 10 * (1 + np.median(column)))


def _compute_contributions(
    fitted: FittedBlender, values: Floats, target_values: Floats, seed: int
) -> list[float]:
    """Return each input's permutation importance, in RMSE, on a sample of the rows."""
    sample_size = _MAX_SAMPLE_CELLS // values.shape[1]
    rows = create_generator(seed, "sample").permutation(len(values))[:sample_size]
    sample, sample_target, contributions = values[rows], target_values[rows], []
    baseline_rmse = rmse(fitted.predict(sample), sample_target)
    for index in range(sample.shape[1]):
        shuffled = sample.copy()
        shuffled[:, index] = np.roll(sample[:, index], 1)  # The rows are in random order.
        contributions.append(rmse(fitted.predict(shuffled), sample_target) - baseline_rmse)
    return contributions
