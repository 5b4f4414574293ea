"""The options of top-K recommendation."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from pydantic import Field

from cuvee.config import Config
from cuvee.ensemble.recipe import NamedModels
from cuvee.limits import MAX_K
from cuvee.models.base import Model

Order = Literal["blend", "rating"]

MAX_EXACT_SCAN_ITEMS = 200_000


class Lists(Config):
    """The base models that retrieve candidates, and the reranker that orders them."""

    members: NamedModels = Field(default_factory=dict)
    """Implicit-feedback models retrieve, and rating models predict what will be liked. By
    default, sized from the data. For events, the recipe's own members serve."""
    by: Order = "blend"
    """With "rating", nothing is trained for ranking, and items are ordered by predicted rating."""
    shortlist: int = Field(default=100, ge=10, le=MAX_K)
    """How many candidates the reranker orders for each user."""
    folds: int = Field(default=1, ge=0, le=10)
    """Validation sets to train the reranker on. With 0, the first implicit model ranks alone."""
    sample: int = Field(default=4000, ge=10)
    """The most queries of each fold to train the reranker on."""
    trees: int = Field(default=60, ge=0, le=10_000)
    """Boosted trees on top of the linear reranker and the network."""
    hidden_units: int = Field(default=0, ge=0, le=1024)
    """The width of a neural network on top of the linear reranker."""
    exact_scan: bool | None = None
    """Whether all items are scored to select the candidates. By default, up to 200,000 items."""
    liked: float | None = None
    """The lowest rating that makes a held-out item relevant. By default, the mean rating."""

    def __init__(self, members: Iterable[Model] | Mapping[str, Model] = (), **options: Any) -> None:
        super().__init__(members=members, **options)
