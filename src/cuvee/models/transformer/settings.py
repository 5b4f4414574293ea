"""The Transformer's hyperparameters."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from cuvee.models.base import Search
from cuvee.models.epochs import Epochs, Iterative
from cuvee.models.implicit.base import ImplicitModel
from cuvee.models.transformer.fitted import MAX_LENGTH


class TransformerSettings(Iterative, ImplicitModel):
    """The settings that `Transformer` passes to its trainer."""

    factors: Annotated[int, Field(ge=2, le=1024), Search(32, 256)] = 64
    """The length of an embedding. `heads` must divide it."""
    layers: Annotated[int, Field(ge=1, le=24), Search(1, 4)] = 2
    """Blocks of attention and a feed-forward network."""
    heads: int = Field(default=2, ge=1, le=32)
    """Attention heads."""
    max_length: Annotated[int, Field(ge=1, le=MAX_LENGTH), Search(10, 200)] = 50
    """How many of a history's latest events it reads."""
    content_factors: int = Field(default=128, ge=0, le=1024)
    """How many principal components of the items' attributes, if any, feed their embeddings."""
    negatives: Annotated[int, Field(ge=1, le=100_000), Search(64, 2048)] = 256
    """How many sampled items the next item competes with. A catalogue no larger is used whole."""
    dropout: Annotated[float, Field(ge=0, lt=1), Search(0, 0.6, log=False)] = 0.15
    """The share of activations that training drops."""
    penalty: Annotated[float, Field(ge=0, le=100), Search(0.005, 1)] = 0.05
    """The weight decay of an item's embedding, each time that it takes part."""
    learning_rate: Annotated[float, Field(gt=0, le=1), Search(0.002, 0.05)] = 0.01
    """At the start. It falls linearly to 0 at `epochs`."""
    batch_size: int = Field(default=4096, ge=1, le=1 << 20)
    """The most events in one gradient step."""
    epochs: Epochs = 6
    """Passes over the events; with `stop`, the maximum."""
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """Where it trains: "cpu", "cuda", "cuda:1" and so on, or "auto" for a GPU if there is one."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.factors % self.heads:
            raise ValueError(f"heads={self.heads} must divide factors={self.factors}")
        return self
