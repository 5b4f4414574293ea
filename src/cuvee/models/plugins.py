"""A check of what a plug-in model returns, because the kernels that read it check no bounds."""

import numpy as np

from cuvee.data.ratings import Ratings
from cuvee.errors import CuveeError, DivergedError
from cuvee.models.base import Fitted, Model
from cuvee.retrieval.scores import Scores


def check_plugin_scores(model: Model, fitted: Fitted, data: Ratings) -> None:
    """Score a known and an unknown user, if `model` ranks items and is not one of Cuvee's.

    Raises:
        CuveeError: The scores have the wrong type or shape, or are not finite.
    """
    if model.predicts_ratings or type(model).__module__.startswith("cuvee."):
        return
    users, item_count = np.array([data.rows.counts.argmax(), -1], np.int32), len(data.items)
    name, scores = type(fitted).__name__, fitted.score_query(users, item_count, data.now)
    if not isinstance(scores, Scores):
        raise CuveeError(
            f"{name}.score_query returned {type(scores).__name__}; expected DenseScores(matrix)"
        )
    matrix = scores.to_dense()
    if matrix.shape not in ((1, item_count), (len(users), item_count)):
        raise CuveeError(
            f"{name} returned scores of shape {matrix.shape} for {len(users)} users and "
            f"{item_count} items"
        )
    if not np.isfinite(matrix).all():
        raise DivergedError(
            f"{name} returned scores that are not finite, for a known user or for the index -1"
        )
