"""The fitted form of sequence models that are a sparse item × item matrix."""

from typing import Annotated

from cuvee.arrays import Floats, Ints, Longs
from cuvee.models.sequential.base import FittedSequenceModel
from cuvee.retrieval.scores import Scores
from cuvee.retrieval.sparse_scores import CSRArrays, SparseScores, sum_item_rows
from cuvee.stored import Precision, Shape


class FittedSequenceMatrix(FittedSequenceModel, tag="fitted_sequence_matrix"):
    """Sums the rows of a history's items, weighted by `decay` to the power of their age."""

    offsets: Annotated[Longs, Shape("items+1", splits="links")]
    targets: Annotated[Ints, Shape("links", below="items")]
    weights: Annotated[Floats, Shape("links"), Precision(8)]
    decay: float
    view_decays: tuple[float, ...] = ()
    view_event_types: tuple[str, ...] = ()
    """The blend also gets the scores at these other decays, and from only these event types."""

    @property
    def item_count(self) -> int:
        return len(self.offsets) - 1

    @property
    def view_names(self) -> tuple[str, ...]:
        return (*(f"decay {decay}" for decay in self.view_decays), *self.view_event_types)

    def score_query(self, users: Ints, item_count: int, time: int) -> SparseScores:
        return self._sum_rows(self.weight_histories(users, self.decay))

    def score_views(self, users: Ints, item_count: int, time: int) -> list[Scores]:
        histories = [self.weight_histories(users, decay) for decay in self.view_decays]
        histories += [self.weight_histories(users, self.decay, t) for t in self.view_event_types]
        return [self._sum_rows(each) for each in histories]

    def _sum_rows(self, histories: CSRArrays) -> SparseScores:
        return sum_item_rows(histories, (self.offsets, self.targets, self.weights), self.item_count)
