"""A table of user and item pairs as indices, for stored users and for folded-in histories."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cuvee import progress, tables
from cuvee.arrays import Floats, Mask
from cuvee.data.catalogue import Catalogue
from cuvee.data.metadata import Dataset
from cuvee.data.ratings import Pairs, Ratings
from cuvee.recommender.evaluate import encode_pairs
from cuvee.recommender.fold_in import find_history_users


@dataclass(frozen=True)
class PairQueries:
    """The rows of a table of pairs, in its order."""

    data: Dataset
    """The model's training data."""
    pairs: Pairs
    """A user indexes `histories` where `history_mask` is set, and otherwise `data`."""
    histories: Ratings | None
    history_mask: Mask

    def map_groups(self, compute: Callable[[Ratings | None, Pairs], Floats]) -> Floats:
        """Return the rows of `compute(histories, pairs)`, where None stands for stored users."""
        if not self.history_mask.any():
            return compute(None, self.pairs)
        folded_in = compute(self.histories, self.pairs.take(self.history_mask))
        result = np.empty((len(self.pairs), *folded_in.shape[1:]), np.float32)
        result[self.history_mask] = folded_in
        result[~self.history_mask] = compute(None, self.pairs.take(~self.history_mask))
        return result


def read_queries(
    source: Any,
    data: Dataset,
    catalogue: Catalogue,
    histories: Ratings | None,
    read_options: Mapping[str, Any],
) -> PairQueries:
    """Read pairs from any table, and log how many have an unknown user or item."""
    is_read = isinstance(source, tables.PairTable)
    table = source if is_read else tables.read_pairs(source, **read_options)
    pairs = encode_pairs(data, table.user, table.item, table.time)
    pairs = replace(pairs, item=catalogue.resolve_titles(pairs.item, table.item))
    history_mask = np.zeros(len(pairs), np.bool_)
    if histories is not None:
        history_users = find_history_users(histories, table.user, pairs.user >= 0)
        history_mask = history_users >= 0
        pairs = replace(pairs, user=np.where(history_mask, history_users, pairs.user))
    if unknown_count := np.count_nonzero((pairs.user < 0) | (pairs.item < 0)):
        progress.log_message(
            f"{unknown_count:,} of {len(pairs):,} rows have an unknown user or item."
        )
    return PairQueries(data, pairs, histories, history_mask)
