"""Choosing a model's open hyperparameters on the validation set, during one training."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from cuvee.data.ratings import Ratings
from cuvee.models.base import Fitted, Model, TrainingContext
from cuvee.models.validation import NDCG, RMSE


class Grid(NamedTuple):
    """One hyperparameter's candidates, in order, and the one to start from."""

    values: Sequence[Any]
    default: Any


def search_grid[F: Fitted](
    model: Model,
    grids: Mapping[str, Grid],
    build: Callable[..., F],
    data: Ratings,
    run: TrainingContext,
) -> F:
    """Return the best fitted model, and record its open hyperparameters in `run.settled`.

    Each hyperparameter in turn moves along its grid while the validation loss falls. Without a
    validation set, it keeps the grid's default.

    Args:
        grids: By hyperparameter name. Only those that are None in `model` are open.
        build: Takes all of them as keywords. It should reuse the costly part of training.
    """
    open_names = [name for name in grids if getattr(model, name) is None]
    chosen = {name: getattr(model, name) for name in grids}
    chosen |= {name: grids[name].default for name in open_names}
    best = build(**chosen)
    if open_names and run.probe:
        # In a blend of rating models the metric is RMSE, which means nothing for ranking scores.
        metric = NDCG() if isinstance(run.metric, RMSE) else run.metric
        best_loss = metric.compute_loss(best, data, run.probe)
        for name in open_names:
            values, default = grids[name]
            start = values.index(default)
            for direction in (values[start + 1 :], values[:start][::-1]):
                for value in direction:
                    candidate = build(**chosen | {name: value})
                    if (loss := metric.compute_loss(candidate, data, run.probe)) >= best_loss:
                        break
                    best, best_loss, chosen[name] = candidate, loss, value
                if chosen[name] != default:
                    break
    run.settled |= {name: chosen[name] for name in open_names}
    return best
