"""The ids and statistics of a data set whose rows stay in partitions on a cluster."""

from typing import Annotated

from cuvee.arrays import Floats, Longs
from cuvee.data.ids import IdMap
from cuvee.data.ratings import Kind, Ratings
from cuvee.errors import CuveeError
from cuvee.stored import Shape, Sizes, Stored

NO_HISTORIES_MESSAGE = (
    "this model was fitted on partitions and holds no users' histories. For "
    "recommendations, pass --seen DIRECTORY (recommend_partitioned in Python) or a history"
)


class MarginalCounts(Stored, tag="marginal_counts"):
    """The entry counts of a users × items `CSRPattern`, without the entries."""

    counts: Annotated[Longs, Shape("users")]
    column_counts: Annotated[Longs, Shape("items")]


class DatasetMetadata(Stored, tag="dataset_metadata"):
    """A data set without its rows. Each attribute means what it does in `Ratings`."""

    users: Annotated[IdMap, Sizes(count="users")]
    items: Annotated[IdMap, Sizes(count="items")]
    rows: MarginalCounts
    kind: Kind
    mean: float = 0.0
    std: float = 1.0
    scale: tuple[float, float] = (0.0, 0.0)
    levels: Annotated[Floats, Shape("levels")] | None = None
    notes: tuple[str, ...] = ()
    has_order: bool = False

    # A model that was fitted on partitions keeps neither times nor side features.
    time = user_attributes = item_attributes = None
    now = 0

    def __len__(self) -> int:
        return int(self.rows.column_counts.sum())

    def __repr__(self) -> str:
        user_count, item_count = self.shape
        return f"<{len(self):,} {self.kind} of {user_count:,} users, {item_count:,} items>"

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.users), len(self.items)


type Dataset = Ratings | DatasetMetadata
"""The type for code that reads only ids, counts and the scale."""


def require_histories(data: Dataset) -> Ratings:
    """Return `data` if it has rows.

    Raises:
        CuveeError: `data` is the metadata of a model that was fitted on partitions.
    """
    if isinstance(data, DatasetMetadata):
        raise CuveeError(NO_HISTORIES_MESSAGE)
    return data
