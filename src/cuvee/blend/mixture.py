"""A weighted sum of fitted blenders: the result of bagging, cross-validation and stacking."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np

from cuvee.arrays import Floats
from cuvee.blend.base import BlendScore, FittedBlender
from cuvee.stored import Shape, Sizes


class BlendMixture(FittedBlender, tag="blend_mixture"):
    components: Annotated[tuple[FittedBlender, ...], Sizes(inputs="inputs")]
    component_weights: Annotated[Floats, Shape("parts")]
    offset: float
    results: tuple[BlendScore, ...]
    messages: tuple[str, ...] = ()

    @classmethod
    def from_equal_weights(
        cls,
        components: Sequence[FittedBlender],
        results: Sequence[BlendScore],
        messages: Sequence[str] = (),
    ) -> BlendMixture:
        weights = np.full(len(components), 1 / len(components), np.float32)
        return cls(tuple(components), weights, 0.0, tuple(results), tuple(messages))

    def check_invariants(self) -> None:
        if not 0 < len(self.components) == len(self.component_weights):
            raise ValueError("BlendMixture needs at least one component, and one weight for each")

    def predict(self, values: Floats) -> Floats:
        total = np.full(len(values), self.offset)
        for weight, component in zip(self.component_weights, self.components, strict=True):
            total += weight * component.predict(values)
        return total.astype(np.float32)

    @property
    def weights(self) -> Floats | None:
        linear_weights = [component.weights for component in self.components]
        if any(weights is None for weights in linear_weights):
            return None
        return self.component_weights @ np.array(linear_weights)

    @property
    def scores(self) -> tuple[BlendScore, ...]:
        return self.results

    @property
    def stacked_blenders(self) -> dict[str, FittedBlender]:
        by_name = {
            component.scores[-1].blender: component
            for component in self.components
            if component.scores
        }
        return by_name if len(by_name) > 1 else self.components[0].stacked_blenders

    @property
    def notes(self) -> tuple[str, ...]:
        return self.messages
