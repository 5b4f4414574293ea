"""A recipe's base models as a forest of stages, in which chains share their common prefixes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import rshift

from cuvee.data.ratings import Ratings
from cuvee.models.base import Model
from cuvee.stored import Stored

ROOT = -1


class ModelGraph(Stored, tag="model_graph"):
    """Stage n trains on the residuals of stage `parents[n]`, which precedes it."""

    models: tuple[Model, ...]
    parents: tuple[int, ...]
    outputs: dict[str, int]
    """The last stage of each base model, by name."""
    dislike_threshold: float | None = None
    """Implicit-feedback models do not see the rows whose value is at most this."""

    @classmethod
    def from_members(
        cls, members: Mapping[str, Model], dislike_threshold: float | None = None
    ) -> ModelGraph:
        stages: list[tuple[int, Model]] = []
        outputs = {}
        # Rating models come first, because a blender takes the others as meta-features.
        for name in sorted(members, key=lambda name: not members[name].stages[-1].predicts_ratings):
            stage = ROOT
            for model in members[name].stages:
                if (stage, model) not in stages:
                    stages.append((stage, model))
                stage = stages.index((stage, model))
            outputs[name] = stage
        models = tuple(model for _, model in stages)
        return cls(models, tuple(parent for parent, _ in stages), outputs, dislike_threshold)

    def check_invariants(self) -> None:
        is_ordered = all(ROOT <= parent < stage for stage, parent in enumerate(self.parents))
        has_outputs = all(0 <= stage < len(self.models) for stage in self.outputs.values())
        if not (is_ordered and has_outputs and len(self.models) == len(self.parents)):
            raise ValueError("ModelGraph.parents and ModelGraph.outputs do not form chains")

    @property
    def rating_model_count(self) -> int:
        """How many of the outputs, from the first on, are predicted ratings."""
        return sum(self.models[stage].predicts_ratings for stage in self.outputs.values())

    @property
    def uses_content(self) -> bool:
        return any(model.uses_content for model in self.models)

    def get_children(self, stage: int) -> list[int]:
        return [child for child, parent in enumerate(self.parents) if parent == stage]

    def get_path(self, stage: int) -> list[int]:
        """Return the stages of the chain that ends in `stage`."""
        return [] if stage == ROOT else [*self.get_path(self.parents[stage]), stage]

    def to_members(self) -> dict[str, Model]:
        """Invert `from_members`."""
        return {
            name: reduce(rshift, (self.models[index] for index in self.get_path(stage)))
            for name, stage in self.outputs.items()
        }

    def replace_models(self, models: Sequence[Model]) -> ModelGraph:
        return replace(self, models=tuple(models))

    def select_root_data(self, data: Ratings) -> dict[int, Ratings]:
        """Return the rows of `data` that each first stage trains on."""
        without_dislikes = remove_dislikes(data, self.dislike_threshold)
        return {
            root: data if self.models[root].predicts_ratings else without_dislikes
            for root in self.get_children(ROOT)
        }


def remove_dislikes(data: Ratings, threshold: float | None) -> Ratings:
    """Return `data` without the rows whose value is at most `threshold`."""
    if threshold is None or not len(data) or data.value.min() > threshold:
        return data
    return data.take(data.value > threshold)
