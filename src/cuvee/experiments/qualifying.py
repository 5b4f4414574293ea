"""The qualifying set: ratings that neither base models nor blenders train on."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cuvee.arrays import Floats, Mask
from cuvee.compute.random import derive_seed
from cuvee.data.ratings import Pairs, Ratings
from cuvee.data.splits import latest_rows, random_rows
from cuvee.errors import CuveeError
from cuvee.recommender.evaluate import encode_pairs
from cuvee.tables import read, read_pairs


@dataclass(frozen=True)
class QualifyingSet:
    pairs: Pairs
    value: Floats


def hold_out_qualifying_set(
    data: Ratings, latest: bool, seed: int
) -> tuple[Ratings, QualifyingSet]:
    """Split off the users' latest ratings, or a random tenth of the ratings."""
    seed = derive_seed(seed, "qualifying")
    return _split_by_mask(
        data, latest_rows(data, seed=seed) if latest else random_rows(data, seed=seed)
    )


def extract_qualifying_pairs(
    data: Ratings, source: Any, **read_options: Any
) -> tuple[Ratings, QualifyingSet]:
    """Split off the ratings of the pairs in `source`, such as the Netflix Prize's probe.txt."""
    table = read_pairs(source, **read_options)
    qualifying_mask = _mask_pairs(data, encode_pairs(data, table.user, table.item, None))
    if not qualifying_mask.any():
        raise CuveeError("none of the qualifying pairs has a rating in the data")
    return _split_by_mask(data, qualifying_mask)


def read_qualifying_ratings(
    data: Ratings, source: Any, **read_options: Any
) -> tuple[Ratings, QualifyingSet]:
    """Return `data` without the pairs of the table `source`, and the ratings of that table."""
    ratings = read(source, **{**read_options, "kind": "ratings"})
    external_ids = ratings.users.decode(ratings.user), ratings.items.decode(ratings.item)
    pairs = encode_pairs(data, *external_ids, ratings.time)
    return data.take(~_mask_pairs(data, pairs)), QualifyingSet(pairs, ratings.value)


def _split_by_mask(data: Ratings, qualifying_mask: Mask) -> tuple[Ratings, QualifyingSet]:
    qualifying_rows = data.take(qualifying_mask)
    return data.take(~qualifying_mask), QualifyingSet(
        qualifying_rows.to_pairs(), qualifying_rows.value
    )


def _mask_pairs(data: Ratings, pairs: Pairs) -> Mask:
    """Return the mask of the rows of `data` that are among `pairs`."""
    entries = data.rows.find_entries(pairs.user, pairs.item)
    mask = np.zeros(len(data), np.bool_)
    mask[entries[entries >= 0]] = True
    return mask
