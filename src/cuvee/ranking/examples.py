"""The reranker's training examples, and the ranks by which all strategies are compared."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cuvee.arrays import Floats, Ints
from cuvee.compute.selection import get_user_batch_size
from cuvee.compute.threads import parallel_map, spans
from cuvee.metrics.ranking import RelevantItemRanks, compute_ideal_dcg
from cuvee.ranking.listwise import PADDING_SCORE, ListwiseExamples
from cuvee.ranking.queries import TUNING_GROUP, Queries
from cuvee.ranking.ranker import RankingOptions
from cuvee.ranking.scorer import CandidateScorer
from cuvee.retrieval.scores import Scores

EVALUATION_K = 10


@dataclass(frozen=True)
class RerankerTrainingSet:
    """The queries with a relevant candidate, and all queries of the test groups."""

    examples: ListwiseExamples
    candidates: Ints
    group: Ints
    ranks: list[RelevantItemRanks]
    """For the test groups' queries: of each baseline, each implicit model, and the weighted sum."""

    @classmethod
    def concatenate(cls, parts: list[RerankerTrainingSet]) -> RerankerTrainingSet:
        """Join `parts` and empty the list, so that the features are never in memory twice."""
        columns = [(*part.examples[1:], part.candidates, part.group) for part in parts]
        offsets, gains, candidates, group = map(np.concatenate, zip(*columns, strict=True))
        by_strategy = zip(*(part.ranks for part in parts if part.ranks), strict=True)
        ranks = [RelevantItemRanks.concatenate(each) for each in by_strategy]
        features, stop = (
            np.empty((*gains.shape, parts[0].examples.features.shape[2]), "f4"),
            len(gains),
        )
        while parts:
            part_features = parts.pop().examples.features
            features[stop - len(part_features) : stop] = part_features
            stop -= len(part_features)
        return cls(ListwiseExamples(features, offsets, gains), candidates, group, ranks)


def build_training_sets(
    scorer: CandidateScorer,
    queries: Queries,
    fusion_weights: dict[bool, Floats],
    baselines: Sequence[Scores],
    candidate_count: int,
    exact_scan: bool,
) -> list[dict[bool, RerankerTrainingSet]]:
    """Return batches of examples, each without and with repeats, as `fusion_weights` has them."""
    width = min(candidate_count, scorer.item_count)

    def build_batch(query_rows: Ints) -> dict[bool, RerankerTrainingSet]:
        batch = queries.select_rows(query_rows)
        model_scores, results = scorer.score_all_models(batch.users), {}
        for repeats, weights in fusion_weights.items():
            relevant = batch.get_relevant(repeats)
            item_filter = RankingOptions(repeats=repeats).build_filter(scorer.data, batch.users)
            retrieval_count = None if exact_scan else candidate_count
            fused = scorer.fuse_scores(model_scores, weights, item_filter, retrieval_count)
            candidates = fused.retrieve_candidates(width, item_filter).items
            rows = np.arange(len(candidates), dtype=np.int32).repeat(width)
            is_hit = relevant.find_entries(rows, candidates.reshape(-1)).reshape(-1, width) >= 0
            gains = is_hit / compute_ideal_dcg(relevant.counts, EVALUATION_K)[:, None]
            is_test = batch.group[0] != TUNING_GROUP
            kept = np.flatnonzero(relevant.counts if is_test else is_hit.any(axis=1))
            ranks = []
            if is_test and len(kept):
                implicit = model_scores.scores[scorer.rating_model_count : len(scorer.names)]
                kept_relevant = relevant.select_rows(kept.astype(np.int32))[0]
                for scores in (*baselines, *implicit, fused):
                    matrix = item_filter.mask_scores(scores.to_dense())
                    matrix = matrix if len(kept) == len(matrix) else matrix[kept]
                    ranks.append(RelevantItemRanks.from_scores(matrix, kept_relevant, EVALUATION_K))
            features = scorer.compute_features(
                model_scores.score_candidates(candidates)[:, kept],
                model_scores.levels[:, kept],
                batch.users[kept],
                candidates[kept],
                repeats,
            )
            offsets = np.where(
                candidates >= 0, model_scores.compute_dislike_penalty(candidates), PADDING_SCORE
            )
            examples = ListwiseExamples(
                features, offsets[kept].astype(np.float32), gains[kept].astype(np.float32)
            )
            results[repeats] = RerankerTrainingSet(
                examples, candidates[kept], batch.group[kept], ranks
            )
        return results

    batch_rows = []
    for mask in (queries.group == TUNING_GROUP, queries.group != TUNING_GROUP):
        rows = np.flatnonzero(mask).astype(np.int32)
        batch_rows += [
            rows[slice(*span)] for span in spans(len(rows), get_user_batch_size(scorer.item_count))
        ]
    return parallel_map(build_batch, batch_rows)
