"""The trained stages of a model graph."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cuvee.arrays import Floats, Ints
from cuvee.data.ratings import Pairs, Ratings
from cuvee.ensemble.fold_training import compute_residuals, derive_stage_seed
from cuvee.ensemble.graph import ROOT, ModelGraph
from cuvee.models.base import DatasetDelta, Fitted, TrainingContext
from cuvee.models.precision import round_weights
from cuvee.retrieval.scores import DenseScores, Scores
from cuvee.stored import Stored


class FittedModelGraph(Stored, tag="fitted_model_graph"):
    """Predicts for all base models at once, evaluating each shared stage once."""

    graph: ModelGraph
    stages: tuple[Fitted, ...]

    def check_invariants(self) -> None:
        if len(self.stages) != len(self.graph.models):
            raise ValueError(f"{len(self.graph.models)} models have {len(self.stages)} stages")

    def predict(self, pairs: Pairs) -> list[Floats]:
        """Return each base model's predictions."""
        return self._sum_along_chains(lambda fitted: fitted.predict(pairs))

    def score_items(self, users: Ints, items: int, time: int) -> list[Floats]:
        """Return each base model's (len(users), items) matrix of scores."""
        return self._sum_along_chains(lambda fitted: fitted.score_items(users, items, time))

    def score_query(self, output_stage: int, users: Ints, item_count: int, time: int) -> Scores:
        """Return the scores of the chain that ends in `output_stage`."""
        chain = [self.stages[stage] for stage in self.graph.get_path(output_stage)]
        if len(chain) == 1:
            return chain[0].score_query(users, item_count, time)
        return DenseScores(np.sum([each.score_items(users, item_count, time) for each in chain], 0))

    def for_users(self, data: Ratings) -> FittedModelGraph:
        """Return the base models for the users of `data`, by fold-in."""
        return self._map_stages(data, lambda stage, targets: self.stages[stage].for_users(targets))

    def apply_update(self, data: Ratings, change: DatasetDelta, seed: int) -> FittedModelGraph:
        """Return the base models brought up to `data`."""

        def update_stage(stage: int, targets: Ratings) -> Fitted:
            context = TrainingContext(derive_stage_seed(self.graph, stage, seed))
            model, fitted = self.graph.models[stage], self.stages[stage]
            return round_weights(model.update(fitted, targets, change, context))

        return self._map_stages(data, update_stage)

    def _sum_along_chains(self, evaluate: Callable[[Fitted], Floats]) -> list[Floats]:
        totals: list[Floats] = []
        for fitted, parent in zip(self.stages, self.graph.parents, strict=True):
            values = evaluate(fitted)
            totals.append(values if parent == ROOT else np.add(values, totals[parent]))
        return [totals[stage] for stage in self.graph.outputs.values()]

    def _map_stages(
        self, data: Ratings, refit: Callable[[int, Ratings], Fitted]
    ) -> FittedModelGraph:
        targets, stages = self.graph.select_root_data(data), []
        for stage in range(len(self.stages)):
            stages.append(refit(stage, targets[stage]))
            if children := self.graph.get_children(stage):
                targets |= dict.fromkeys(children, compute_residuals(stages[stage], targets[stage]))
        return replace(self, stages=tuple(stages))
