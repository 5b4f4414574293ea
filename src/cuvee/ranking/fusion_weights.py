"""Choosing the weights of the sum that selects the candidates."""

import numpy as np

from cuvee.arrays import Floats, Ints, Mask
from cuvee.compute.kernel import kernel
from cuvee.compute.selection import get_user_batch_size
from cuvee.compute.threads import over, spans
from cuvee.metrics.ranking import compute_ideal_dcg
from cuvee.ranking.queries import Queries
from cuvee.ranking.ranker import RankingOptions
from cuvee.ranking.scorer import CandidateScorer
from cuvee.retrieval.fusion import retrieve_pool

_MIN_QUERIES, _MAX_QUERIES = 200, 2500
_POOL_SIZE, _ITEMS_PER_MODEL = 384, 50
_SWEEP_FACTORS = (0.25, 4.0), (0.5, 2.0), (0.5, 2.0), (0.7, 1.4)
_MIN_RELATIVE_GAIN = 1e-3
_RANK_OFFSET = 10
"""Flattens the discount, since the candidates' recall matters as well as the first ranks."""


def tune_fusion_weights(scorer: CandidateScorer, queries: Queries, repeats: bool) -> Floats:
    """Return the weights that a coordinate search finds best for `queries`.

    The objective is a discounted gain of the relevant items, among each model's top items.
    """
    weights, all_relevant = scorer.default_fusion_weights.copy(), queries.get_relevant(repeats)
    rows = np.flatnonzero(all_relevant.counts).astype(np.int32)
    if len(rows) < _MIN_QUERIES or len(weights) == 1:
        return weights
    rows, first = rows[:: 1 + len(rows) // _MAX_QUERIES], scorer.rating_model_count
    scores = np.zeros((len(rows), len(weights), _POOL_SIZE), np.float32)
    gains = np.zeros((len(rows), _POOL_SIZE), np.float32)

    def fill_batch(start: int, stop: int) -> None:
        batch, users = rows[start:stop], queries.users[rows[start:stop]]
        model_scores = scorer.score_all_models(users)
        item_filter = RankingOptions(repeats=repeats).build_filter(scorer.data, users)
        pool = retrieve_pool(model_scores.scores[first:], _ITEMS_PER_MODEL, item_filter)
        relative = (
            model_scores.score_candidates(pool)[first:] / model_scores.levels[first:, :, None]
        )
        relative *= pool >= 0
        columns = np.argsort(-relative.max(axis=0), axis=1, kind="stable")[:, :_POOL_SIZE]
        pool, width = np.take_along_axis(pool, columns, 1), columns.shape[1]
        scores[start:stop, :, :width] = np.take_along_axis(relative, columns[None], 2).swapaxes(
            0, 1
        )
        entries = all_relevant.find_entries(batch.repeat(width), pool.reshape(-1))
        ideal = compute_ideal_dcg(all_relevant.counts[batch], 10)
        gains[start:stop, :width] = (entries.reshape(pool.shape) >= 0) / ideal[:, None]

    over(spans(len(rows), get_user_batch_size(scorer.item_count)), fill_batch)
    has_hit: Mask = gains.any(axis=1)
    scores, gains = scores[has_hit], gains[has_hit]
    hit_rows, hit_columns = (indices.astype(np.int32) for indices in np.nonzero(gains))
    total = weights @ scores
    best_gain = _compute_gain(total, scores, 0, 0.0, hit_rows, hit_columns, gains)
    for factors in _SWEEP_FACTORS:
        for index in range(len(weights)):
            for factor in factors:
                step = float(weights[index]) * (factor - 1)
                gain = _compute_gain(total, scores, index, step, hit_rows, hit_columns, gains)
                if gain > best_gain * (1 + _MIN_RELATIVE_GAIN):
                    total += np.float32(step) * scores[:, index]
                    weights[index], best_gain = weights[index] * factor, gain
                    break
    return weights


@kernel
def _compute_gain(
    total: Floats, scores: Floats, index: int, step: float, rows: Ints, columns: Ints, gains: Floats
) -> float:
    """Return the objective after adding `step` to the weight of model `index`."""
    gain, shift = 0.0, np.float32(step)
    for hit, row in enumerate(rows):
        row_total, row_scores = total[row], scores[row, index]
        score, rank = row_total[columns[hit]] + shift * row_scores[columns[hit]], np.int32(0)
        for column in range(len(row_total)):
            rank += np.int32(row_total[column] + shift * row_scores[column] >= score)
        gain += gains[row, columns[hit]] / np.sqrt(rank + _RANK_OFFSET)
    return gain
