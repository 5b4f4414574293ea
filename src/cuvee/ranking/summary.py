"""The ranking metrics of a fit, on held-out events that no base model or reranker saw."""

import polars as pl

from cuvee.metrics.ranking import RankingMetrics
from cuvee.ranking.baselines import POPULARITY, TRENDING
from cuvee.stored import Stored

WEIGHTED_SUM, BLEND = "weighted sum", "blend"


class RankingResult(Stored, tag="ranking_result"):
    name: str
    metrics: RankingMetrics
    seconds: float = 0.0


class RankingEvaluation(Stored, tag="ranking_evaluation"):
    """The baselines, each implicit-feedback model, their weighted sum, and the reranked blend."""

    k: int
    entries: tuple[RankingResult, ...]
    with_repeats: tuple[RankingResult, ...]
    """The same for rankings that allow repeats, if the held-out events have any."""
    notes: tuple[str, ...]
    candidate_recall: float | None = None
    """The share of the unseen relevant items that were among the reranker's candidates."""

    @property
    def baseline(self) -> RankingResult:
        """The stronger of all-time popularity and the recent best-sellers."""
        baselines = (entry for entry in self.entries if entry.name in (POPULARITY, TRENDING))
        return max(baselines, key=lambda entry: entry.metrics.ndcg)

    def table(self, repeats: bool = False) -> pl.DataFrame:
        """Return model, ndcg, precision, recall, hit_rate, average_rank, coverage and seconds."""
        return pl.DataFrame(
            {"model": entry.name, **vars(entry.metrics), "seconds": entry.seconds}
            for entry in (self.with_repeats if repeats else self.entries)
        )
