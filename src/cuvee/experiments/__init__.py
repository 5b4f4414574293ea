"""The experiments of two papers, on any ratings.

The blending paper is Jahrer, Töscher and Legenstein, "Combining Predictions for an Accurate
Recommender System" (KDD 2010). The note is "Matrix factorization for the Netflix Prize" (2012).
"""

from collections.abc import Callable, Sequence

from cuvee.blend import Trees
from cuvee.blend.openmp import require_openmp
from cuvee.config import format_suggestion
from cuvee.errors import CuveeError
from cuvee.experiments import blending, factorization, predictors, speed
from cuvee.experiments.result import ExperimentResult
from cuvee.experiments.study import Study

type Experiment = Callable[[Study], ExperimentResult]

EXPERIMENTS: dict[str, Experiment] = {
    "costs": predictors.measure_costs,
    "predictors": predictors.evaluate_predictors,
    "weights": predictors.fit_linear_weights,
    "bins": blending.compare_bins,
    "networks": blending.compare_networks,
    "trees": blending.compare_trees,
    "ensemble": blending.evaluate_stack,
    "kernel": blending.evaluate_kernel_ridge,
    "neighbours": blending.evaluate_neighbours,
    "qualifying": blending.evaluate_qualifying_set,
    "optimisers": factorization.compare_optimizers,
    "gradient": speed.measure_gradient_speedup,
    "factors": speed.measure_epochs_by_rank,
    "layout": speed.compare_layouts,
    "biases": factorization.compare_biases,
    "support": factorization.compare_support_scaling,
}
_TREE_EXPERIMENTS = frozenset({"trees", "ensemble", "qualifying"})


def select_experiments(names: Sequence[str]) -> dict[str, Experiment]:
    """Return the named experiments, or all of them if `names` is empty.

    Raises:
        CuveeError: A name is unknown, or an experiment trains trees and LightGBM cannot be loaded.
    """
    for name in names:
        if name not in EXPERIMENTS:
            raise CuveeError(
                f"unknown experiment {name!r}{format_suggestion(name, list(EXPERIMENTS))}"
            )
    if not _TREE_EXPERIMENTS.isdisjoint(names or EXPERIMENTS):
        require_openmp(Trees())
    return {name: EXPERIMENTS[name] for name in names or EXPERIMENTS}


__all__ = ["EXPERIMENTS", "ExperimentResult", "Study", "select_experiments"]
