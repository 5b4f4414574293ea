"""The model that orders the candidates: a linear one, corrected by a network and boosted trees."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import numpy as np
lazy import lightgbm

from cuvee.arrays import Floats, Longs
from cuvee.blend.forest import Forest
from cuvee.blend.trees import get_deterministic_lightgbm_parameters
from cuvee.compute.threads import over, raise_if_cancelled, spans
from cuvee.ranking.listwise import ListwiseExamples, compute_expected_gains, compute_log_softmax
from cuvee.ranking.network import RerankerNetwork, train_network
from cuvee.stored import Shape, Sizes, Stored

_NEWTON_STEPS = 12
_NEWTON_BLOCK_SIZE = 32
_RIDGE_PENALTY = 2.0
_MAX_LINEAR_QUERIES = 5000


class Reranker(Stored, tag="reranker"):
    """The sum of a linear model, the mean of some networks, and a forest."""

    weights: Annotated[Floats, Shape("inputs")]
    forest: Annotated[Forest, Sizes(inputs="inputs")] | None = None
    networks: Annotated[tuple[RerankerNetwork, ...], Sizes(inputs="inputs")] = ()

    @classmethod
    def from_average(cls, rerankers: Sequence[Reranker]) -> Reranker:
        """Return the reranker whose scores are the mean of those of `rerankers`."""
        weights, forest = np.mean([reranker.weights for reranker in rerankers], axis=0), None
        if forests := [reranker.forest for reranker in rerankers if reranker.forest is not None]:
            forest = Forest.concatenate(forests)
            np.divide(forest.value, len(rerankers), out=forest.value)
        networks = tuple(network for reranker in rerankers for network in reranker.networks)
        return cls(weights, forest, networks)

    def score_linear(self, features: Floats) -> Floats:
        return np.vecdot(features, self.weights)

    def score(self, features: Floats) -> Floats:
        """Map an array of shape (queries, candidates, inputs) to (queries, candidates)."""
        rows = features.reshape(-1, features.shape[-1])
        scores = self.score_linear(rows)
        for network in self.networks:
            scores += network.predict(rows) / len(self.networks)
        if self.forest is not None:
            scores += self.forest.predict(rows)
        return scores.reshape(features.shape[:-1])


def train_reranker(
    examples: ListwiseExamples, queries: Longs, tree_count: int, hidden_units: int, seed: int
) -> Reranker:
    """Train each part on what the earlier ones leave.

    Args:
        queries: The examples to train on, each with a relevant candidate. They are not copied,
            because they may take a gigabyte.
    """
    if not len(queries):
        return Reranker(np.zeros(examples.features.shape[-1], np.float32))
    sample = queries[:: 1 + len(queries) // _MAX_LINEAR_QUERIES]
    reranker = Reranker(_fit_linear_weights(examples.take(sample)))

    def add_scores(examples: ListwiseExamples) -> ListwiseExamples:
        return examples._replace(offsets=examples.offsets + reranker.score(examples.features))

    if hidden_units:
        network = train_network(add_scores(examples), queries, hidden_units, seed)
        reranker = replace(reranker, networks=(network,))
    if tree_count:
        forest = _fit_forest(add_scores(examples.take(queries)), tree_count, seed)
        reranker = replace(reranker, forest=forest)
    return reranker


def _fit_linear_weights(examples: ListwiseExamples) -> Floats:
    """Minimize the loss by Newton's method with step halving."""
    features, offsets, gains = examples
    feature_count, total_gains = features.shape[-1], gains.sum(axis=1, keepdims=True)
    centred = features - features[:, :1]  # What is constant within a query cannot order it.
    rows = centred.reshape(-1, feature_count)

    def compute_loss(weights: Floats) -> tuple[float, Floats]:
        logs = compute_log_softmax((rows @ weights).reshape(gains.shape) + offsets)
        loss = _RIDGE_PENALTY * weights @ weights / 2 - np.sum(gains * logs, dtype=np.float64)
        return float(loss), np.exp(logs)

    def compute_derivatives(start: int, stop: int, probabilities: Floats) -> tuple[Floats, Floats]:
        """Return the gradient and the Hessian of a block of queries, which stays in the cache."""
        block, totals, shares = (each[start:stop] for each in (centred, total_gains, probabilities))
        expected, block_rows = totals * shares, block.reshape(-1, feature_count)
        means = (shares[:, None] @ block)[:, 0] * np.sqrt(totals)
        scaled = block_rows * np.sqrt(expected).reshape(-1, 1)
        gradient = (expected - gains[start:stop]).reshape(-1) @ block_rows
        return gradient, scaled.T @ scaled - means.T @ means

    blocks = spans(len(gains), _NEWTON_BLOCK_SIZE)
    weights = np.zeros(feature_count, np.float32)
    loss, probabilities = compute_loss(weights)
    for _ in range(_NEWTON_STEPS):
        gradient, hessian = _RIDGE_PENALTY * weights, _RIDGE_PENALTY * np.eye(feature_count)
        for block_gradient, block_hessian in over(blocks, compute_derivatives, probabilities):
            gradient, hessian = gradient + block_gradient, hessian + block_hessian
        step = np.linalg.lstsq(hessian, gradient)[0].astype(np.float32)
        if step @ gradient < 1e-3 * total_gains.sum():
            return weights - step
        while (trial := compute_loss(weights - step))[0] > loss and np.abs(step).max() > 1e-4:
            step /= 2
        weights, (loss, probabilities) = weights - step, trial
    return weights


def _fit_forest(examples: ListwiseExamples, tree_count: int, seed: int) -> Forest:
    features, offsets, gains = examples

    def compute_derivatives(scores: np.ndarray, _: object) -> tuple[Floats, Floats]:
        expected = compute_expected_gains(offsets + scores.reshape(gains.shape).astype("f4"), gains)
        return (expected - gains).reshape(-1), expected.reshape(-1)

    parameters = {
        "objective": "none",
        "num_leaves": 24,
        "max_depth": 6,
        "learning_rate": min(0.3, 9 / tree_count),
        "extra_trees": True,
        "min_data_in_leaf": 0,
        "min_sum_hessian_in_leaf": 5,
        "lambda_l2": 20,
        "bin_construct_sample_cnt": 20_000,
        **get_deterministic_lightgbm_parameters(seed),
    }
    dataset = lightgbm.Dataset(features.reshape(-1, features.shape[-1]), params=parameters)
    booster = lightgbm.Booster(parameters, dataset)
    for _ in range(tree_count):
        booster.update(fobj=compute_derivatives)
        raise_if_cancelled()
    return Forest.from_booster(booster)
