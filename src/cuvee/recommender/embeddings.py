"""The latent factors of a base model, with the ids of their users or items."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
import polars as pl

from cuvee.config import format_suggestion
from cuvee.data.metadata import Dataset
from cuvee.ensemble.fitted_graph import FittedModelGraph
from cuvee.errors import CuveeError
from cuvee.models.factors import Factors
from cuvee.models.implicit.als import FittedImplicitMF

type EmbeddingSide = Literal["items", "users"]


def export_embeddings(
    graphs: Iterable[FittedModelGraph], data: Dataset, side: EmbeddingSide, base_model: str | None
) -> pl.DataFrame:
    """Implement `Recommender.embeddings`. By default, use the first factor model of `graphs`."""
    if side not in ("items", "users"):
        raise CuveeError(f"embeddings are of 'items' or 'users', not {side!r}")
    models = _find_factor_models(graphs)
    if not models:
        raise CuveeError("the model has no factorization base model, such as SVD or ImplicitALS")
    if base_model is not None and base_model not in models:
        hint = format_suggestion(base_model, list(models))
        raise CuveeError(f"no factorization base model is named {base_model!r}{hint}")
    model = models[base_model or next(iter(models))]

    is_items = side == "items"
    ids = (data.items if is_items else data.users).external_ids
    # The other side decides too, so that both tables omit the same padding columns.
    used_columns = model.item_factors.any(axis=0) & model.user_factors.any(axis=0)
    factors = (model.item_factors if is_items else model.user_factors)[: len(ids), used_columns]
    columns = {"item" if is_items else "user": ids}
    if isinstance(model, Factors):  # It stores its weights for standardized ratings.
        factors = factors * np.float32(np.sqrt(model.std))
        bias = (model.item_bias if is_items else model.user_bias)[: len(ids)]
        columns["bias"] = pl.Series(bias * np.float32(model.std))
    names = [f"factor_{index}" for index in range(factors.shape[1])]
    return pl.DataFrame(columns).hstack(pl.DataFrame(factors, names, orient="row"))


def _find_factor_models(
    graphs: Iterable[FittedModelGraph],
) -> dict[str, Factors | FittedImplicitMF]:
    models: dict[str, Factors | FittedImplicitMF] = {}
    for graph in graphs:
        for name, stage_index in graph.graph.outputs.items():
            stage = graph.stages[stage_index]
            if isinstance(stage, Factors | FittedImplicitMF) and stage.item_factors.any():
                models.setdefault(name, stage)
    return models
