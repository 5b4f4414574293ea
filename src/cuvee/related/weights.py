"""Learning the weights of the signals from held-out baskets, by Poisson regression."""

import numpy as np
lazy import scipy.optimize

from cuvee.arrays import Doubles, Floats
from cuvee.compute.random import create_generator
from cuvee.compute.threads import over, spans
from cuvee.related.interactions import Interactions
from cuvee.related.scoring import NeighbourScorer, SignalWeights
from cuvee.related.signals import (
    Signal,
    build_cooccurrence_factors,
    compute_base_rates,
    compute_item_features,
)

# A row for each signal; the columns are the intercept, popularity and the two trends.
PRIOR_WEIGHTS = SignalWeights(
    source=np.array([[-1.0, 0, 0, 0], [-1.5, 0, 0, 0], [-0.5, 0, 0, 0], [-1.0, -0.6, 0, 0]]),
    target=np.array([[0, 0, 0.7, 0.4], [0, 0, 0.0, 0.4], [0, 0, 0.7, 0.4], [0, 0.6, 0.9, 0.4]]),
)
"""The weights without a validation set, and the mean of the Gaussian prior with one."""

_PRIOR_PRECISION = 20.0
_SOURCE_SAMPLE_SIZE = 1000
_CANDIDATE_COUNT = 60
_MIN_SOURCE_COUNT = 20
_MAX_ITERATIONS = 40
_BATCH_SIZE = 125


def learn_weights(
    signals: tuple[Signal, ...], training: Interactions, validation: Interactions
) -> SignalWeights:
    """Return the weights under which `signals` best predict the groups of `validation`.

    `signals` must come from `training`. The samples are the best neighbours of random items under
    `PRIOR_WEIGHTS`. That choice does not depend on the targets, so it does not bias the regression.
    """
    item_count = training.item_count
    ones = np.ones(len(validation.item), np.float32)
    item_groups, group_items, totals = build_cooccurrence_factors(
        validation.group, validation.item, ones, item_count
    )
    sources = np.flatnonzero(item_groups @ (np.diff(group_items.indptr) > 1)).astype(np.int32)
    if len(sources) < _MIN_SOURCE_COUNT:
        return PRIOR_WEIGHTS
    sources = create_generator(0, "related items").permutation(sources)[:_SOURCE_SAMPLE_SIZE]

    features = compute_item_features(training)
    scorer = NeighbourScorer.from_weights(signals, features, PRIOR_WEIGHTS)
    # A catalogue that comes from the log has such items only because they sell later.
    is_unsold = np.bincount(training.item, minlength=item_count) == 0

    def collect_samples(start: int, stop: int) -> tuple[np.ndarray, ...]:
        batch = sources[start:stop]
        neighbours, evidence = scorer.find_evidence(batch, _CANDIDATE_COUNT, is_unsold)
        row, column = np.nonzero(neighbours >= 0)
        target = neighbours[row, column]
        counts = (item_groups[batch] @ group_items)[row, target] if len(row) else np.empty(0)
        return batch[row], target, evidence[row, column], counts

    batches = over(spans(len(sources), _BATCH_SIZE), collect_samples)
    source, target, evidence, counts = map(np.concatenate, zip(*batches, strict=True))
    if not counts.any():
        return PRIOR_WEIGHTS
    inputs = np.hstack([features[source], features[target]])
    base_rate = compute_base_rates(group_items)[target]
    # The square root keeps the best-sellers' pages from outweighing all others.
    sample_weight = np.sqrt(totals[source])
    return _fit_regression(inputs, evidence, base_rate, counts / totals[source], sample_weight)


def _fit_regression(
    inputs: Doubles,
    evidence: Floats,
    base_rate: Doubles,
    observed_rate: Doubles,
    sample_weight: Doubles,
) -> SignalWeights:
    """Minimize the Poisson deviance of the rates, with a Gaussian prior around `PRIOR_WEIGHTS`.

    `base_rate` accounts for chance, so that the weights need not learn popularity.
    """
    prior = np.hstack(PRIOR_WEIGHTS)
    prior_terms = np.exp(prior @ inputs.T) * evidence.T  # A contiguous row for each signal.
    # Centering decouples the slopes from the intercept in column 0, which speeds up convergence.
    center = inputs.mean(axis=0)
    center[0] = 0
    centered = np.asfortranarray(inputs - center)

    def compute_loss(parameters: Doubles) -> tuple[float, Doubles]:
        terms = prior_terms * np.exp(parameters.reshape(prior.shape) @ centered.T)
        rate = terms.sum(axis=0) + base_rate
        loss = sample_weight @ (rate - observed_rate * np.log(rate))
        gradient = (terms * (sample_weight * (1 - observed_rate / rate))) @ centered
        penalty = _PRIOR_PRECISION * parameters
        return float(loss + penalty @ parameters / 2), gradient.ravel() + penalty

    solution = scipy.optimize.minimize(
        compute_loss,
        np.zeros(prior.size),
        jac=True,
        method="L-BFGS-B",
        bounds=scipy.optimize.Bounds(-3, 3),
        options={"maxiter": _MAX_ITERATIONS},
    )
    change = solution.x.reshape(prior.shape)
    change[:, 0] -= change @ center
    return SignalWeights(*np.hsplit(prior + change, 2))
