"""The recipe of Jahrer, Töscher and Legenstein (KDD 2010): Table 2's predictors, Table 7's blend.

The models, chains and neighbour counts are the paper's. Its other constants suit only the Netflix
Prize, so the data's size sets the ranks, and the validation set the epochs and the damping.
"""

import math

from cuvee.blend import paper_ensemble
from cuvee.data.ratings import Ratings
from cuvee.ensemble.recipe import Recipe
from cuvee.models import AFM, AUF, RBM, SVD, GlobalEffects, ItemKNN, Stopping, SVDe

_NETFLIX_RATING_COUNT = 100_000_000
_MAX_PAPER_RANK = 2000


def build_kdd2010_recipe(data: Ratings) -> Recipe:
    """Return the 18 predictors, blended by bagged networks, trees and polynomials."""
    max_rank = _MAX_PAPER_RANK * (len(data) / _NETFLIX_RATING_COUNT) ** 0.7

    def scale_rank(paper_rank: int) -> int:
        """Use the geometric mean with `max_rank`, so that the base models still differ."""
        return min(paper_rank, max(4, round(math.sqrt(paper_rank * max_rank))))

    stop = Stopping()
    afm_1 = AFM(factors=scale_rank(200), values=True, epochs=120, stop=stop)
    knn_1 = afm_1 >> ItemKNN(neighbours=24)

    ge_2 = GlobalEffects()
    knn_4 = ge_2 >> ItemKNN(neighbours=21)
    ge_3 = knn_4 >> GlobalEffects()
    afm_2 = ge_3 >> AFM(factors=scale_rank(2000), values=True, epochs=23, stop=stop)

    time_effects = GlobalEffects(time_aware=data.time is not None)
    knn_3 = RBM(hidden=scale_rank(150), stop=stop) >> ItemKNN(neighbours=55)

    members = {
        "AFM-1": afm_1,
        "AFM-2": afm_2,
        "AFM-3": AFM(factors=scale_rank(40), epochs=96, stop=stop),
        "AFM-4": AFM(factors=scale_rank(900), epochs=43, stop=stop),
        "GE-1": knn_1 >> GlobalEffects(),
        "GE-2": ge_2,
        "GE-3": ge_3,
        "GE-4": afm_2 >> time_effects,
        "KNN-1": knn_1,
        "KNN-2": knn_3 >> time_effects >> ItemKNN(neighbours=122, correlation="set"),
        "KNN-3": knn_3,
        "KNN-4": knn_4,
        "RBM-1": RBM(hidden=scale_rank(10), stop=stop),
        "RBM-2": RBM(hidden=scale_rank(250), stop=stop),
        "SVD-1": SVD(factors=scale_rank(300), biases="item", epochs=158, stop=stop),
        "SVD-2": SVD(factors=scale_rank(20), biases="item", epochs=158, stop=stop),
        "SVD-3": AUF(factors=scale_rank(1000), epochs=158, stop=stop),
        "SVD-4": SVDe(factors=scale_rank(150), epochs=100, stop=stop),
    }
    return Recipe(members, blend=paper_ensemble(), context="support")
