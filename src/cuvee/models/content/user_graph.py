"""Expanding a history with the items of similar users, at a bounded cost for each query."""

from typing import Annotated

import numpy as np
from scipy.sparse import csr_array

from cuvee.arrays import Floats, Ints, Longs, compute_offsets
from cuvee.compute.kernel import kernel
from cuvee.compute.random import create_generator
from cuvee.data.csr import CSRPattern
from cuvee.data.events import EventLog
from cuvee.models.content.vectors import get_csr_arrays
from cuvee.models.sequential.counting import prune_rows
from cuvee.retrieval.sparse_scores import CSRArrays, get_item_slots, sum_item_rows
from cuvee.stored import Shape, Stored

_MAX_INTERACTION_COUNT = 4_000_000
_MAX_ITEMS_PER_USER = 200
_MAX_USERS_PER_ITEM = 200
_MAX_HISTORY_EVENTS = 200
_SIMILAR_USER_COUNT = 150
_EXPANDED_ITEM_COUNT = 400
_TIE_BREAK_RANGE = 0.05


def sample_interactions(rows: CSRPattern, seed: int) -> csr_array:
    """Return a binary user × item matrix of bounded size, with its users in random order."""
    generator = create_generator(seed, "content users")
    users = generator.permutation(np.flatnonzero(rows.counts)).astype(np.int32)
    sizes = np.minimum(rows.counts[users], _MAX_ITEMS_PER_USER)
    sample = rows.select_rows(users[np.cumsum(sizes) <= _MAX_INTERACTION_COUNT])[0]
    matrix = sample.to_scipy(np.ones(len(sample), np.float32)).copy()
    matrix.data *= (
        generator.random(len(sample)) * sample.counts[sample.row_index] < _MAX_ITEMS_PER_USER
    )
    matrix.eliminate_zeros()
    return matrix


class UserGraph(Stored, tag="content_user_graph"):
    """A sample of the training interactions by user, and an inverted index of it by item."""

    user_offsets: Annotated[Longs, Shape("peers+1", splits="interactions")]
    user_items: Annotated[Ints, Shape("interactions", below="items")]
    user_weights: Annotated[Floats, Shape("interactions")]
    """n_item^-0.5."""
    item_offsets: Annotated[Longs, Shape("items+1", splits="postings")]
    item_users: Annotated[Ints, Shape("postings", below="peers")]
    item_weights: Annotated[Floats, Shape("postings")]
    """n_item^-0.5 / n_user."""
    item_scale: Annotated[Floats, Shape("items")]
    """n_item^-0.5."""

    @classmethod
    def from_interactions(cls, interactions: csr_array) -> UserGraph:
        """Build it from the result of `sample_interactions`."""
        user_offsets, user_items, _ = get_csr_arrays(interactions)
        offsets, users, _ = get_csr_arrays(interactions.T.tocsr())
        counts = np.diff(offsets)
        kept_counts = np.minimum(counts, _MAX_USERS_PER_ITEM)
        users = users[np.arange(len(users)) - offsets[:-1].repeat(counts) < _MAX_USERS_PER_ITEM]
        item_scale = np.maximum(counts, 1).astype(np.float32) ** -0.5
        weights = item_scale.repeat(kept_counts) / np.diff(user_offsets)[users]
        # Pruning drops a whole group of equal similarities, so no two users may tie.
        weights *= 1 - _TIE_BREAK_RANGE * users / len(user_offsets)
        index = compute_offsets(kept_counts), users, weights.astype(np.float32)
        return cls(user_offsets, user_items, item_scale[user_items], *index, item_scale)

    def expand_histories(self, log: EventLog, users: Ints) -> CSRArrays:
        """Return a unit-length vector of items for each of `users`: theirs and similar users'."""
        item_count, slots = len(self.item_scale), get_item_slots(len(self.item_scale))
        histories = _select_latest_items(log.offsets, log.item, users, slots)
        index = self.item_offsets, self.item_users, self.item_weights
        similarities = sum_item_rows(histories, index, len(self.user_offsets) - 1)
        by_user = self.user_offsets, self.user_items, self.user_weights
        votes = sum_item_rows(prune_rows(similarities, _SIMILAR_USER_COUNT), by_user, item_count)
        pruned = prune_rows(votes, _EXPANDED_ITEM_COUNT)
        return _merge_own_items(histories, pruned, self.item_scale, slots)


@kernel
def _select_latest_items(offsets: Longs, items: Ints, users: Ints, slots: Ints) -> CSRArrays:
    """Return the distinct items of each user's latest events. The user -1 has none."""
    out_offsets, size = np.zeros(len(users) + 1, np.int64), 0
    selected = np.empty(len(users) * _MAX_HISTORY_EVENTS, np.int32)
    for row, user in enumerate(users):
        if user >= 0:
            stop = offsets[user + 1]
            for item in items[max(offsets[user], stop - _MAX_HISTORY_EVENTS) : stop]:
                if not slots[item]:
                    selected[size], slots[item] = item, 1
                    size += 1
        for item in selected[out_offsets[row] : size]:
            slots[item] = 0
        out_offsets[row + 1] = size
    return out_offsets, selected[:size], np.ones(size, np.float32)


@kernel
def _merge_own_items(
    histories: CSRArrays, votes: CSRArrays, item_scale: Floats, slots: Ints
) -> CSRArrays:
    """Raise each of a history's items to the vote that its own user would give, and normalize.

    A user of the training sample has voted already, so a sum would count that user twice.
    """
    (own_offsets, own_items, _), (vote_offsets, vote_items, vote_values) = histories, votes
    offsets, size = np.zeros(len(own_offsets), np.int64), 0
    items = np.empty(len(own_items) + len(vote_items), np.int32)
    values = np.empty(len(items), np.float32)
    for row in range(len(offsets) - 1):
        own, self_similarity, squared_norm = (
            own_items[own_offsets[row] : own_offsets[row + 1]],
            0.0,
            0.0,
        )
        for item in own:
            self_similarity += item_scale[item] / len(own)
        for item in own:
            items[size], values[size] = item, self_similarity * item_scale[item]
            size += 1
            slots[item] = size
        for entry in range(vote_offsets[row], vote_offsets[row + 1]):
            slot = slots[vote_items[entry]]
            if slot > 0:
                values[slot - 1] = max(values[slot - 1], vote_values[entry])
            else:
                items[size], values[size] = vote_items[entry], vote_values[entry]
                size += 1
        for item in own:
            slots[item] = 0
        for index in range(offsets[row], size):
            squared_norm += values[index] ** 2
        for index in range(offsets[row], size):
            values[index] /= np.sqrt(squared_norm)
        offsets[row + 1] = size
    return offsets, items[:size], values[:size]
