"""Train base models without some events, train the reranker on those, and refit on all."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from cuvee import progress
from cuvee.arrays import Floats
from cuvee.compute.jobs import estimate_job_bytes, map_side_by_side, run_side_by_side
from cuvee.compute.threads import parallel_map
from cuvee.data.fold import Fold
from cuvee.data.guests import append_guests
from cuvee.data.ratings import Ratings
from cuvee.ensemble.fitted_graph import FittedModelGraph
from cuvee.ensemble.fold_training import StageCache, train_for_ranking
from cuvee.ensemble.graph import ModelGraph
from cuvee.ensemble.recipe import Holdout
from cuvee.models.implicit.popularity import Popularity, Repeats
from cuvee.ranking import splits
from cuvee.ranking.baselines import compute_baseline_scores
from cuvee.ranking.cold_start import hide_item_events
from cuvee.ranking.config import MAX_EXACT_SCAN_ITEMS, Lists
from cuvee.ranking.examples import EVALUATION_K, RerankerTrainingSet, build_training_sets
from cuvee.ranking.feedback import get_dislike_threshold, get_relevance_threshold
from cuvee.ranking.fold_queries import FoldQueries
from cuvee.ranking.fusion_weights import tune_fusion_weights
from cuvee.ranking.history_features import select_feature_event_types
from cuvee.ranking.queries import TUNING_GROUP, Queries, select_relevant_rows
from cuvee.ranking.ranker import Ranker
from cuvee.ranking.reranker import Reranker
from cuvee.ranking.scorer import CandidateScorer
from cuvee.ranking.strategies import StrategyComparison
from cuvee.ranking.summary import RankingEvaluation, RankingResult
from cuvee.retrieval.scores import ConstantScores

type _ByRepeats[Value] = dict[bool, Value]
"""By whether the rankings allow repeats."""


def fit_ranker(
    data: Ratings, lists: Lists, holdout: Holdout, seed: int, stage_cache: StageCache
) -> tuple[Ranker | None, RankingEvaluation | None]:
    """Return the ranker and its held-out metrics, or None for both if `lists` are by rating.

    Without enough held-out users, there are no metrics, and the first implicit model ranks alone.
    """
    if lists.by == "rating":
        return None, None
    combined = append_guests(data)
    trainer = _RankerTrainer(combined, lists, holdout, seed, stage_cache)
    trainer.select_hyperparameters()
    comparisons, scorer = run_side_by_side(
        trainer.compare_strategies,
        partial(trainer.train_scorer, combined, "all", None),
        trainer.job_bytes,
    )
    return trainer.build_ranker(scorer if combined is data else scorer.for_users(data), comparisons)


class _RankerTrainer:
    """The first fold selects the hyperparameters. All later training is independent."""

    def __init__(
        self, data: Ratings, lists: Lists, holdout: Holdout, seed: int, stage_cache: StageCache
    ) -> None:
        self.data, self.lists, self.holdout = data, lists, holdout
        self.seed, self.stage_cache = seed, stage_cache
        self.liked = get_relevance_threshold(data, lists)
        self.graph = ModelGraph.from_members(lists.members, get_dislike_threshold(data, self.liked))
        self.strategy = splits.select_strategy(data, holdout)
        self.job_bytes = estimate_job_bytes(len(data))
        is_small = len(data.items) <= MAX_EXACT_SCAN_ITEMS
        self.exact_scan = is_small if lists.exact_scan is None else lists.exact_scan
        self.feature_event_types = None
        if self.strategy != splits.RANDOM_ROWS and (log := data.events) is not None:
            self.feature_event_types = select_feature_event_types(log)
        self.unused_folds = self._iter_folds(lists.folds)
        self.first_fold: tuple[FoldQueries, CandidateScorer] | None = None
        self.fusion_weights: _ByRepeats[Floats] = {}
        self.baseline_names: list[str] = []
        self.seconds_by_pass: list[list[float]] = []

    def select_hyperparameters(self) -> None:
        """Train the base models on the first fold that has enough queries."""
        if not self.lists.folds and any(each.needs_probe for each in self.lists.members.values()):
            for fold in self._iter_folds(1):
                assert fold.holdout_set is not None
                validation_set = select_relevant_rows(fold.holdout_set, self.liked) or None
                scorer = self.train_scorer(fold.get_training_set(), fold.name, validation_set)
                self.graph = scorer.members.graph
        for queries in map(self._build_queries, self.unused_folds):
            if queries.repeat_modes:
                scorer = self._train_fold(queries)
                self.graph, self.first_fold = scorer.members.graph, (queries, scorer)
                return

    def train_scorer(
        self, training_set: Ratings, name: str, validation_set: Ratings | None
    ) -> CandidateScorer:
        results = train_for_ranking(
            self.graph, training_set, name, validation_set, self.seed, self.stage_cache
        )
        graph = self.graph.replace_models([result.model for result in results])
        self.seconds_by_pass.append([results[stage].seconds for stage in graph.outputs.values()])
        stages = tuple(result.fitted for result in results if result.fitted is not None)
        return CandidateScorer.from_members(
            FittedModelGraph(graph, stages), training_set, self.liked, self.feature_event_types
        )

    def compare_strategies(self) -> _ByRepeats[StrategyComparison]:
        """Collect the examples of all folds, and train the rerankers on them."""
        batches = self._collect_batches()

        def compare_mode(repeats: bool) -> StrategyComparison | None:
            training_set = RerankerTrainingSet.concatenate(batches.pop(repeats))
            if not training_set.ranks:
                return None
            context = self.graph, self.baseline_names, len(self.data.items), self.lists, self.seed
            return StrategyComparison.from_training_set(training_set, *context)

        modes = list(batches)
        feature_bytes = sum(
            each.examples.features.nbytes for mode in modes for each in batches[mode]
        )
        with progress.track_task("Reranker"):
            comparisons = map_side_by_side(compare_mode, modes, feature_bytes)
        return {mode: each for mode, each in zip(modes, comparisons, strict=True) if each}

    def build_ranker(
        self, scorer: CandidateScorer, comparisons: _ByRepeats[StrategyComparison]
    ) -> tuple[Ranker, RankingEvaluation | None]:
        # A collaborative model alone would never recommend a new item.
        is_fused = self.graph.uses_content and self.lists.folds and len(scorer.names) > 1
        first = None if is_fused else scorer.rating_model_count
        ranker = Ranker(scorer, self.lists.shortlist, first, first, exact_scan=self.exact_scan)
        if not comparisons:
            return ranker, None
        modes = min(comparisons), max(comparisons)  # One mode stands in for a missing other.
        unseen, repeating = (comparisons[repeats] for repeats in modes)
        ranker = replace(
            ranker,
            unseen_reranker=None if modes[0] else unseen.best_strategy,
            repeat_reranker=repeating.best_strategy,
            fusion_weights=np.stack([self.fusion_weights[repeats] for repeats in modes]),
            has_repeat_features=modes[1],
        )
        unseen_results = tuple(  # Such a model scores no unseen item.
            result
            for result in self._get_shown_results(unseen)
            if not isinstance(self.lists.members.get(result.name), Repeats)
        )
        repeat_results = self._get_shown_results(repeating) if modes[1] else ()
        notes = self._describe_comparisons(ranker, comparisons)
        return ranker, RankingEvaluation(
            EVALUATION_K, unseen_results, repeat_results, notes, unseen.candidate_recall
        )

    def _iter_folds(self, count: int) -> Iterator[Fold]:
        return splits.make_ranking_folds(
            self.data, self.holdout, count, self.seed, self.lists.sample
        )

    def _build_queries(self, fold: Fold) -> FoldQueries:
        fold = hide_item_events(fold, self.seed) if self.graph.uses_content else fold
        return FoldQueries.from_fold(fold, self.lists, self.strategy, self.liked, self.seed)

    def _train_fold(self, fold: FoldQueries) -> CandidateScorer:
        return self.train_scorer(fold.training_set, fold.name, fold.validation_set)

    def _collect_batches(self) -> _ByRepeats[list[RerankerTrainingSet]]:
        if self.first_fold is None:
            return {}
        # Only this call holds the fold's models, so they are freed before the reranker trains.
        (fold, scorer), self.first_fold = self.first_fold, None
        tuning = fold.cuts[0].select_rows(np.flatnonzero(fold.cuts[0].group == TUNING_GROUP))
        weights = parallel_map(partial(tune_fusion_weights, scorer, tuning), fold.repeat_modes)
        self.fusion_weights = dict(zip(fold.repeat_modes, weights, strict=True))
        batches = self._build_batches(fold, scorer)
        del fold, scorer, tuning

        def process_fold(fold: Fold) -> list[_ByRepeats[RerankerTrainingSet]]:
            queries = self._build_queries(fold)
            return self._build_batches(queries, self._train_fold(queries)) if queries.cuts else []

        for fold_batches in map_side_by_side(process_fold, self.unused_folds, self.job_bytes):
            batches += fold_batches
        return {repeats: [batch[repeats] for batch in batches] for repeats in self.fusion_weights}

    def _build_batches(
        self, fold: FoldQueries, scorer: CandidateScorer
    ) -> list[_ByRepeats[RerankerTrainingSet]]:
        baselines = compute_baseline_scores(fold.training_set)
        self.baseline_names = list(baselines)
        baseline_scores = [ConstantScores(vector) for vector in baselines.values()]
        options = self.fusion_weights, baseline_scores, self.lists.shortlist, self.exact_scan

        def build_cut(queries: Queries) -> list[_ByRepeats[RerankerTrainingSet]]:
            bound = scorer if queries.histories is None else scorer.for_users(queries.histories)
            return build_training_sets(bound, queries, *options)

        with progress.track_task("Candidates"):
            by_cut = parallel_map(build_cut, fold.cuts, self.job_bytes)
        return [batch for batches in by_cut for batch in batches]

    def _get_shown_results(self, comparison: StrategyComparison) -> tuple[RankingResult, ...]:
        seconds = dict(
            zip(self.graph.outputs, np.sum(self.seconds_by_pass, 0).tolist(), strict=True)
        )
        return tuple(
            replace(result, seconds=seconds.get(result.name, result.seconds))
            for result in comparison.results
            if self.lists.members.get(result.name) != Popularity()  # It repeats the first row.
        )

    def _describe_comparisons(
        self, ranker: Ranker, comparisons: _ByRepeats[StrategyComparison]
    ) -> tuple[str, ...]:
        first = comparisons[min(comparisons)]
        relevance = f", rated {self.liked:.3g} or more," if self.data.kind == "ratings" else ""
        notes = [
            f"Measured on {self.strategy}{relevance} in {first.query_count:,} queries, which no "
            f"base model or reranker saw. The candidates held {first.candidate_recall:.0%} of the "
            "relevant items."
        ]
        for repeats, comparison in comparisons.items():
            if not isinstance(comparison.best_strategy, Reranker) and len(self.graph.outputs) > 1:
                subject = "Recommendations with repeats" if repeats else "Recommendations"
                name = ranker.get_strategy_name(repeats)
                notes.append(f"{subject} come from {name} alone, which beat the reranker.")
        return tuple(notes)
