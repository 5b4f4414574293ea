"""The note's measurements of one pass over the ratings."""

from functools import partial
from typing import Any

import numpy as np

from cuvee.arrays import Floats, Ints
from cuvee.compute.kernel import kernel
from cuvee.compute.random import create_generator
from cuvee.compute.simd import LANES, dot, load, pad_matrix, store
from cuvee.compute.threads import limit_threads, over, spans
from cuvee.experiments.result import ExperimentResult, Plot, Row
from cuvee.experiments.study import Study
from cuvee.experiments.timing import list_thread_counts, measure_min_seconds
from cuvee.models import SVD
from cuvee.models.base import TrainingContext
from cuvee.models.factorization.gradient import SquaredError, Weights
from cuvee.models.factorization.sgd import SGDTrainer

_LEARNING_RATE, _PENALTY = 0.02, 0.05


def measure_gradient_speedup(study: Study) -> ExperimentResult:
    data = study.training
    initial_model = _create_trainer(study, 32).get_model()
    weights = Weights(
        initial_model.user_bias,
        initial_model.item_bias,
        initial_model.user_factors,
        initial_model.item_factors,
    )
    evaluate = partial(SquaredError(data, data.mean, data.std), weights)
    seconds = {}
    for thread_count in list_thread_counts():
        with limit_threads(thread_count):
            seconds[thread_count] = measure_min_seconds(evaluate)
    rows = [
        {"cores": thread_count, "ms": 1e3 * duration, "speed-up": seconds[1] / duration}
        for thread_count, duration in seconds.items()
    ]
    note = "One evaluation of the loss and its gradient, with 32 factors."
    return ExperimentResult("The gradient's speed-up", note, rows, Plot("cores", "speed-up"))


def measure_epochs_by_rank(study: Study) -> ExperimentResult:
    with limit_threads(1):
        rows = [
            {
                "factors": factor_count,
                **_time_epoch(study, partial(_create_trainer(study, factor_count).train_epoch, 0)),
            }
            for factor_count in (2, 4, 8, 16, 32, 64, 128)
        ]
    plot = Plot("factors", "ms an epoch")
    return ExperimentResult("Epoch time by number of factors", "SGD on one core.", rows, plot)


def compare_layouts(study: Study) -> ExperimentResult:
    data, trainer = study.training, _create_trainer(study, 32, keep_order=True)
    target = (data.value - np.float32(data.mean)) / np.float32(data.std)
    orders: dict[str, Any] = {
        "triples, shuffled": create_generator(study.seed, "triples").permutation(len(data)),
        "triples, by user": slice(None),
        "triples, in the tiles' order": trainer.tiles.order,
    }
    rows: list[Row] = []
    with limit_threads(1):
        for name, order in orders.items():
            triples = data.user[order], data.item[order], target[order]
            weights = pad_matrix(trainer.p), pad_matrix(trainer.q)
            chunks = spans(len(data), 1 << 20)
            run_epoch = partial(
                over, chunks, run_sgd_on_triples, *triples, *weights, _LEARNING_RATE, _PENALTY
            )
            bytes_per_rating = sum(array.itemsize for array in triples)
            rows.append(
                {
                    "layout": name,
                    "bytes a rating": bytes_per_rating,
                    **_time_epoch(study, run_epoch),
                }
            )
        bytes_per_rating = trainer.tiles.key.itemsize + trainer.tiles.target.itemsize
        tiled_timing = _time_epoch(study, partial(trainer.train_epoch, 0))
    rows.append(
        {"layout": "tiles, as SVD has them", "bytes a rating": bytes_per_rating, **tiled_timing}
    )
    note = (
        "SGD with 32 factors on one core. The first three rows run the same plain step; the last "
        "also pays for biases, and for each user's and item's own rate."
    )
    return ExperimentResult("Triples against tiles", note, rows)


def _create_trainer(study: Study, factor_count: int, *, keep_order: bool = False) -> SGDTrainer:
    model = SVD(factors=factor_count, learning_rate=_LEARNING_RATE)
    return SGDTrainer(
        model, study.training, TrainingContext(study.seed), _PENALTY, keep_order=keep_order
    )


def _time_epoch(study: Study, run_epoch: partial) -> Row:
    seconds = measure_min_seconds(run_epoch)
    return {"ms an epoch": 1e3 * seconds, "ns a rating": 1e9 * seconds / len(study.training)}


@kernel
def run_sgd_on_triples(
    start: int,
    stop: int,
    user: Ints,
    item: Ints,
    target: Floats,
    p: Floats,
    q: Floats,
    learning_rate: float,
    penalty: float,
) -> None:
    """The note's SGD, with the vector instructions of `SVD`, so that only the layout differs."""
    decay_factor = np.float32(1 - learning_rate * penalty)
    for row in range(start, stop):
        n = np.uint64(row)  # Unsigned indices avoid the check for negative ones.
        u: Any = np.uint32(user[n])
        i: Any = np.uint32(item[n])
        step = np.float32(learning_rate) * (target[n] - dot(p, u, q, i))
        for column in range(0, p.shape[1], LANES):
            old_p, old_q = load(p, u, column), load(q, i, column)
            store(p, u, column, decay_factor * old_p + step * old_q)
            store(q, i, column, decay_factor * old_q + step * old_p)
