"""`recommend_partitioned`: top-K recommendations on the workers that hold the histories."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat
from os import PathLike
from typing import Any

import numpy as np
import polars as pl

from cuvee import progress
from cuvee.arrays import Floats, Ints, Mask, rows_of
from cuvee.cluster.connection import connect_cluster
from cuvee.cluster.loading import load_partitions
from cuvee.cluster.training import build_ranker, requires_order
from cuvee.data.metadata import DatasetMetadata
from cuvee.data.ratings import Ratings
from cuvee.ensemble.fitted_graph import FittedModelGraph
from cuvee.errors import CuveeError
from cuvee.models.unbound import UnboundModel
from cuvee.prediction.predictor import RatingEnsemble
from cuvee.ranking.baselines import compute_cold_start_scores
from cuvee.ranking.batch import BatchRecommender
from cuvee.ranking.ranker import PopularityRanker, RatingRanker
from cuvee.ranking.rules import RulesSource
from cuvee.recommender.model import Recommender
from cuvee.recommender.recommend import iter_recommendations
from cuvee.recommender.request import ListRequest, build_request, read_external_ids

_USER_FIELDS = ("user_bias", "user_factors")


def recommend_partitioned(
    model: Recommender,
    seen: str | PathLike[str],
    users: Any = None,
    k: int = 10,
    *,
    client: Any,
    only: Any = None,
    exclude: Any = None,
    repeats: bool = False,
    rules: RulesSource = None,
    offset: int = 0,
    partitions: int | None = None,
    **read_options: Any,
) -> Iterator[pl.DataFrame]:
    """Yield the table of `Recommender.recommend` for the users in `seen`, one partition at a time.

    `k`, `only`, `exclude`, `repeats`, `rules` and `offset` are as for `Recommender.recommend`;
    `partitions` and `read_options` are as for `fit_partitioned`.

    Args:
        model: A result of `fit_partitioned`.
        seen: A directory of Parquet files with the users' histories. It may be newer than the
            model: new users are folded in, and new items are ignored.
        users: External ids to restrict the output to. By default, all users in `seen`.
        client: A Dask client, or a scheduler address.

    Raises:
        CuveeError: `model` stores histories, `seen` has none of its items, or the cluster fails.
    """
    metadata = model.ratings
    if not isinstance(metadata, DatasetMetadata):
        raise CuveeError(
            "seen applies only to a model from fit_partitioned; this one stores user histories"
        )
    request = build_request(
        model.catalogue,
        k,
        only=only,
        exclude=exclude,
        repeats=repeats,
        rules=model.rule_compiler.compile_rules(rules),
        offset=offset,
    )
    base_models = model.ranker.scorer.members if model.ranker else model.predictor.base_models  # type: ignore[union-attr]
    read_options = {"kind": metadata.kind, **read_options}
    keep_order = requires_order(base_models.graph.models[0])
    with connect_cluster(client) as cluster:
        data = load_partitions(cluster, seen, read_options, partitions, metadata.items, keep_order)
        if not len(data.metadata):
            raise CuveeError(f"none of the items in {seen} is in the model")
        model_indices = metadata.users.encode(data.metadata.users.external_ids)
        requested_mask = _build_user_mask(data.metadata, users)
        partition_inputs = (
            (
                _select_users(base_models, model_indices[indices]),
                model_indices[indices] < 0,
                requested_mask[indices],
            )
            for indices in data.user_indices
        )
        shared_input = repeat((compute_cold_start_scores(metadata, base_models), request))
        yield from cluster.gather(
            data.placement.map(_recommend_partition, data.futures, partition_inputs, shared_input)
        )


def _build_user_mask(data: DatasetMetadata, users: Any) -> Mask:
    if users is None:
        return np.ones(len(data.users), np.bool_)
    indices = data.users.encode(read_external_ids(users, of="user"))
    if missing_count := int(np.count_nonzero(indices < 0)):
        progress.log_message(
            f"{missing_count:,} of {len(indices):,} users have no rows in `seen` and are skipped."
        )
    return np.isin(np.arange(len(data.users)), indices)


def _select_users(base_models: FittedModelGraph, indices: Ints) -> FittedModelGraph:
    (fitted,) = base_models.stages
    user_fields = {
        name: rows_of(vars(fitted)[name], indices) for name in _USER_FIELDS if name in vars(fitted)
    }
    return replace(base_models, stages=(replace(fitted, **user_fields),))


def _fold_in_new_users(
    base_models: FittedModelGraph, partition: Ratings, is_new: Mask
) -> FittedModelGraph:
    (fitted,) = base_models.stages
    new_users = partition.select_users(np.flatnonzero(is_new).astype(np.int32))
    (folded_in,) = base_models.for_users(new_users).stages
    user_fields = {name: vars(fitted)[name].copy() for name in _USER_FIELDS if name in vars(fitted)}
    for name, weights in user_fields.items():
        weights[is_new] = vars(folded_in)[name]
    return replace(base_models, stages=(replace(fitted, **user_fields),))


def _recommend_partition(
    partition: Ratings,
    partition_input: tuple[FittedModelGraph, Mask, Mask],
    shared_input: tuple[Floats, ListRequest],
) -> pl.DataFrame:
    (base_models, is_new, requested_mask), (popularity_scores, request) = (
        partition_input,
        shared_input,
    )
    if isinstance(base_models.stages[0], UnboundModel):
        base_models = base_models.for_users(partition)
    elif is_new.any():
        base_models = _fold_in_new_users(base_models, partition, is_new)
    ranker = (
        RatingRanker(RatingEnsemble(base_models), partition, 0)
        if base_models.graph.rating_model_count
        else build_ranker(base_models, partition)
    )
    recommender = BatchRecommender(
        partition, ranker, PopularityRanker(popularity_scores, partition)
    )
    user_ids = partition.users.external_ids.filter(requested_mask)
    tables = iter_recommendations(recommender, replace(request, users=user_ids), None)
    return pl.concat(tables).drop("popular", strict=False)  # The same columns in every partition.
