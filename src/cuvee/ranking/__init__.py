"""Top-K recommendation: retrieve candidates, score them with all base models, and rerank them."""

from cuvee.ranking.config import Lists

__all__ = ["Lists"]
