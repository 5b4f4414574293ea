"""Estimating the parameters of items without ratings from those of items with similar content."""

import numpy as np
from scipy.sparse import csr_array

from cuvee.arrays import Floats, Ints
from cuvee.data.ratings import Ratings
from cuvee.models.content.neighbours import regress_on_neighbours
from cuvee.models.content.user_graph import sample_interactions
from cuvee.models.content.vectors import build_item_vectors

_NEIGHBOUR_COUNT = 100
_PENALTY = 2.0


def impute_item_parameters(data: Ratings, items: Ints, parameters: Floats) -> Floats:
    """Return the regression estimate of `parameters[items]` from the items that have rows.

    Args:
        data: Must have item attributes. Transpose it to impute users.
        items: The indices of the items to estimate.
        parameters: A row for each item. An item without similar ones gets zeros.
    """
    assert data.item_attributes is not None
    vectors = build_item_vectors(data.item_attributes, sample_interactions(data.rows, 0))
    counts = data.rows.column_counts
    # The parameters of a rarely rated item say little more than that it is rare.
    counts = counts * (counts >= np.median(counts[counts > 0]))
    found = regress_on_neighbours(vectors, counts, items, _NEIGHBOUR_COUNT, _PENALTY)
    rows, columns = np.nonzero(found.items >= 0)
    coordinates = rows, found.items[rows, columns]
    weights = csr_array((found.weights[rows, columns], coordinates), (len(items), len(counts)))
    return weights @ parameters
