"""Instance-based blenders, which are averaged over small random subsets of the rows."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field
from scipy.linalg import cho_factor, cho_solve

from cuvee.arrays import Doubles, Floats
from cuvee.blend.base import Candidate, FittedBlender, Inputs
from cuvee.blend.nonlinear import NonlinearBlender
from cuvee.blend.standardization import Standardizer
from cuvee.compute.memory import require_memory
from cuvee.compute.random import create_generator
from cuvee.compute.threads import get_thread_count, limit_threads, parallel_map, spans
from cuvee.stored import Shape, Sizes, Stored

_WIDTHS = (8.0, 4.0, 2.0, 1.0)
_PENALTIES = (100.0, 10.0, 1.0, 0.1, 0.01)
_NEIGHBOUR_COUNTS = (400, 200, 100, 50, 20, 10, 5)
_MAX_DISTANCE_COUNT = 1 << 18
"""The number of distances in memory at once."""


class ReferenceSamples(Stored, tag="reference_samples"):
    """Subsets of standardized training rows."""

    standardizer: Annotated[Standardizer, Sizes(inputs="inputs")]
    points: Annotated[Floats, Shape("subsets", "rows", "inputs")]

    def average_estimates(
        self, values: Floats, estimate_count: int, estimate: Callable[[int, Doubles], np.ndarray]
    ) -> Floats:
        """Average `estimate(subset, squared_distances)`, of shape (estimate_count, rows)."""
        table = self.standardizer.transform(values)
        out = np.zeros((estimate_count, len(values)), np.float32)

        def fill_chunk(span: tuple[int, int]) -> None:
            for subset, points in enumerate(self.points):
                distances = _compute_squared_distances(table[slice(*span)], points)
                out[:, slice(*span)] += estimate(subset, distances)

        with limit_threads():
            parallel_map(
                fill_chunk, spans(len(values), 1 + _MAX_DISTANCE_COUNT // self.points.shape[1])
            )
        return out / np.float32(len(self.points))


def _compute_squared_distances(left: Floats, right: Floats) -> Doubles:
    """Average over the columns, so that a kernel width is independent of their number."""
    a, b = (matrix.astype(np.float64) / np.sqrt(matrix.shape[1]) for matrix in (left, right))
    distances = a @ (-2 * b.T)
    distances += (a * a).sum(axis=1)[:, None]
    distances += (b * b).sum(axis=1)
    return np.maximum(distances, 0, out=distances)


class SubsetBlender(NonlinearBlender):
    """The mean of several fits, each to a random subset of the rows."""

    final: ClassVar[Literal["mean", "retraining"]] = "retraining"

    subsets: int = Field(default=8, ge=1, le=1000)
    """Fits to average."""
    subset_rows: int = Field(default=1000, ge=1, le=50_000)
    """Rows in each."""

    def draw_subsets(
        self, inputs: Inputs, target: Floats, seed: int
    ) -> tuple[ReferenceSamples, Floats]:
        """Return the subsets and their targets. A table that fits in one subset is used once."""
        rng, size = create_generator(seed, "subsets"), min(self.subset_rows, len(inputs))
        subset_count = self.subsets if size < len(inputs) else 1
        rows = np.array([rng.choice(len(inputs), size, replace=False) for _ in range(subset_count)])
        standardizer = Standardizer.from_values(inputs.values)
        points = standardizer.transform(inputs.values[rows.ravel()]).reshape(subset_count, size, -1)
        return ReferenceSamples(standardizer, points), target[rows].astype(np.float32)


def _apply_gaussian_kernel(squared_distances: Doubles, width: float) -> Doubles:
    return np.exp(squared_distances * (-1 / width**2))


class FittedKernelRidge(FittedBlender, tag="fitted_kernel_ridge"):
    samples: Annotated[ReferenceSamples, Sizes(inputs="inputs", subsets="subsets", rows="rows")]
    coefficients: Annotated[Doubles, Shape("subsets", "rows")]
    width: float
    offset: float

    def predict(self, values: Floats) -> Floats:
        def estimate_targets(subset: int, distances: Doubles) -> Doubles:
            return (
                _apply_gaussian_kernel(distances, self.width) @ self.coefficients[subset]
                + self.offset
            )

        return self.samples.average_estimates(values, 1, estimate_targets)[0]


class KernelRidge(SubsetBlender):
    """Ridge regression with the Gaussian kernel exp(−distance² / width²)."""

    width: float | None = Field(default=None, ge=1e-6)
    """In RMS differences of standardized inputs. None selects it by validation."""
    penalty: float | None = Field(default=None, ge=1e-8)
    """Added to the kernel matrix's diagonal. None selects it by validation."""

    @property
    def has_fixed_hyperparameters(self) -> bool:
        return self.width is not None and self.penalty is not None

    def generate_candidates(
        self, inputs: Inputs, target: Floats, holdout_values: Floats, seed: int
    ) -> Iterator[Candidate]:
        samples, targets = self.draw_subsets(inputs, target, seed)
        require_memory(4 * 8 * targets.shape[1] ** 2 * get_thread_count(), repr(self))
        mean = float(target.mean(dtype=np.float64))
        penalties = [self.penalty] if self.penalty else _PENALTIES

        def solve_subset(width: float, subset: int) -> list[Doubles]:
            points, solutions = samples.points[subset], []
            gram = _apply_gaussian_kernel(_compute_squared_distances(points, points), width)
            for penalty in penalties:
                np.fill_diagonal(gram, 1 + penalty)
                factor = cho_factor(gram.T, check_finite=False)
                solutions.append(cho_solve(factor, targets[subset] - mean, check_finite=False))
            return solutions

        def estimate_targets(
            width: float, coefficients: Doubles, subset: int, distances: Doubles
        ) -> Doubles:
            return coefficients[subset] @ _apply_gaussian_kernel(distances, width).T + mean

        for width in [self.width] if self.width else _WIDTHS:
            coefficients = np.array(parallel_map(partial(solve_subset, width), range(len(targets))))
            holdout_predictions = samples.average_estimates(
                holdout_values, len(penalties), partial(estimate_targets, width, coefficients)
            )
            for index, penalty in enumerate(penalties):
                build = partial(
                    FittedKernelRidge, samples, coefficients[:, index].copy(), width, mean
                )
                yield Candidate(
                    f"width {width:g}, penalty {penalty:g}", holdout_predictions[index], build
                )


def _average_nearest_targets(
    targets: Floats, counts: Sequence[int], subset: int, squared_distances: Doubles
) -> Doubles:
    """Return the inverse-distance-weighted mean target for each of the neighbour `counts`."""
    means, neighbour_targets = [], np.broadcast_to(targets[subset], squared_distances.shape)
    for count in counts:  # In descending order, so each selects among the previous neighbours.
        if count < squared_distances.shape[1]:
            nearest = np.argpartition(squared_distances, count - 1, axis=1)[:, :count]
            squared_distances, neighbour_targets = (
                np.take_along_axis(matrix, nearest, 1)
                for matrix in (squared_distances, neighbour_targets)
            )
        weights = 1 / np.sqrt(squared_distances + 1e-12)
        means.append((weights * neighbour_targets).sum(axis=1) / weights.sum(axis=1))
    return np.array(means)


class FittedNeighbourBlender(FittedBlender, tag="fitted_neighbour_blender"):
    samples: Annotated[ReferenceSamples, Sizes(inputs="inputs", subsets="subsets", rows="rows")]
    targets: Annotated[Floats, Shape("subsets", "rows")]
    neighbour_count: int

    def predict(self, values: Floats) -> Floats:
        estimate = partial(_average_nearest_targets, self.targets, [self.neighbour_count])
        return self.samples.average_estimates(values, 1, estimate)[0]


class Neighbours(SubsetBlender):
    """The mean target of the nearest rows, weighted by the inverse of their distance."""

    neighbours: int | None = Field(default=None, ge=1)
    """Rows to average in each subset. None selects it by validation."""

    @property
    def has_fixed_hyperparameters(self) -> bool:
        return self.neighbours is not None

    def generate_candidates(
        self, inputs: Inputs, target: Floats, holdout_values: Floats, seed: int
    ) -> Iterator[Candidate]:
        samples, targets = self.draw_subsets(inputs, target, seed)
        counts = [self.neighbours] if self.neighbours else _NEIGHBOUR_COUNTS
        holdout_predictions = samples.average_estimates(
            holdout_values, len(counts), partial(_average_nearest_targets, targets, counts)
        )
        for count, estimates in zip(counts, holdout_predictions, strict=True):
            build = partial(FittedNeighbourBlender, samples, targets, count)
            yield Candidate(f"{count} neighbours", estimates, build)
