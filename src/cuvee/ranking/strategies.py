"""Comparing the base models, their weighted sum and the reranker on the test queries."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from cuvee.arrays import Doubles, Floats
from cuvee.compute.jobs import run_jobs
from cuvee.compute.random import derive_seed
from cuvee.ensemble.graph import ModelGraph
from cuvee.metrics.ranking import RelevantItemRanks
from cuvee.ranking.config import Lists
from cuvee.ranking.examples import EVALUATION_K, RerankerTrainingSet
from cuvee.ranking.queries import TUNING_GROUP
from cuvee.ranking.reranker import Reranker, train_reranker
from cuvee.ranking.summary import BLEND, WEIGHTED_SUM, RankingResult

_TEST_GROUP_COUNT = 2


@dataclass(frozen=True)
class StrategyComparison:
    """The outcome for rankings without repeats, or for those with them."""

    best_strategy: Reranker | int | None
    """As `Ranker.unseen_reranker`."""
    results: tuple[RankingResult, ...]
    """Of the baselines, and then of each strategy. Only the blend's has its `seconds`."""
    query_count: int
    candidate_recall: float

    @classmethod
    def from_training_set(
        cls,
        training_set: RerankerTrainingSet,
        graph: ModelGraph,
        baseline_names: Sequence[str],
        item_count: int,
        lists: Lists,
        seed: int,
    ) -> Self:
        """Train the reranker, unless `graph` has one model only, and select the best strategy."""
        first, model_names = graph.rating_model_count, list(graph.outputs)
        strategies: list[Reranker | int | None] = [*range(first, len(model_names))]
        *all_ranks, fused_ranks = training_set.ranks
        names, seconds = [*baseline_names, *model_names[first:]], {}
        if len(model_names) > 1:
            start = time.perf_counter()
            reranker, test_scores = _cross_fit_reranker(training_set, lists, seed)
            test_candidates = training_set.candidates[training_set.group != TUNING_GROUP]
            all_ranks += [fused_ranks, fused_ranks.reorder_candidates(test_candidates, test_scores)]
            names += [WEIGHTED_SUM, BLEND]
            strategies += [None, reranker]
            seconds[BLEND] = time.perf_counter() - start
            if graph.uses_content:  # Only a blend ranks both kinds of item.
                strategies = strategies[-2:]
        results = tuple(
            RankingResult(
                name, ranks.compute_metrics(EVALUATION_K, item_count), seconds.get(name, 0.0)
            )
            for name, ranks in zip(names, all_ranks, strict=True)
        )
        return cls(
            strategies[_select_best(all_ranks[-len(strategies) :])],
            results,
            len(fused_ranks.relevant_counts),
            float(np.mean(fused_ranks.rank < training_set.candidates.shape[1])),
        )


def _cross_fit_reranker(
    training_set: RerankerTrainingSet, lists: Lists, seed: int
) -> tuple[Reranker, Floats]:
    """Train two rerankers, each without one test group, which it then scores."""
    examples, group = training_set.examples, training_set.group
    has_hit = examples.gains.any(axis=1)
    jobs = [
        (
            examples,
            np.flatnonzero(has_hit & (group != index)),
            lists.trees,
            lists.hidden_units,
            derive_seed(seed, "lists", index),
        )
        for index in range(_TEST_GROUP_COUNT)
    ]
    rerankers = run_jobs(train_reranker, jobs)
    scores = examples.offsets.copy()
    for index, reranker in enumerate(rerankers):
        scores[group == index] += reranker.score(examples.features[group == index])
    return Reranker.from_average(rerankers), scores[group != TUNING_GROUP]


def _select_best(all_ranks: list[RelevantItemRanks]) -> int:
    """Return the index of the best strategy, or of the last if it is within a standard error.

    The last is the blend. The best of many others often leads it by chance alone.
    """
    ndcg: list[Doubles] = [ranks.compute_ndcg(EVALUATION_K) for ranks in all_ranks]
    best = int(np.argmax([values.mean() for values in ndcg]))
    gains = ndcg[best] - ndcg[-1]
    return best if gains.mean() > gains.std() / np.sqrt(len(gains)) else len(ndcg) - 1
