"""Ridge regression on products of inputs: polynomials, and feature-weighted linear stacking."""

from collections.abc import Iterator
from functools import partial
from itertools import combinations_with_replacement, islice, product
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from cuvee.arrays import Floats, Ints
from cuvee.blend.base import Candidate, FittedBlender, Inputs, get_optional_meta_features
from cuvee.blend.least_squares import PENALTIES, compute_gram_matrix, solve_ridge
from cuvee.blend.nonlinear import NonlinearBlender
from cuvee.blend.standardization import Standardizer
from cuvee.compute.kernel import kernel
from cuvee.compute.memory import require_memory
from cuvee.compute.threads import parallel_map, spans
from cuvee.errors import CuveeError
from cuvee.stored import Shape, Sizes

MAX_TERMS = 2500


@kernel
def _multiply_columns(columns: Floats, terms: Ints, out: Floats) -> None:
    for term in range(len(terms)):
        for row in range(columns.shape[1]):
            out[term, row] = 1
        for column in terms[term]:
            if column >= 0:
                for row in range(columns.shape[1]):
                    out[term, row] *= columns[column, row]


def _expand_terms(standardizer: Standardizer, terms: Ints, values: Floats) -> Floats:
    """Return the product features, of shape (len(terms), len(values))."""
    out = np.empty((len(terms), len(values)), np.float32)
    _multiply_columns(np.ascontiguousarray(standardizer.transform(values).T), terms, out)
    return out


class FittedProducts(FittedBlender, tag="fitted_products"):
    standardizer: Annotated[Standardizer, Sizes(inputs="inputs")]
    inputs: int
    terms: Annotated[Ints, Shape("terms", "order", below="inputs", or_unknown=True)]
    """The columns that each term multiplies, padded with -1."""
    coefficients: Annotated[Floats, Shape("terms")]
    offset: float

    def predict(self, values: Floats) -> Floats:
        out = np.empty(len(values), np.float32)

        def fill_chunk(span: tuple[int, int]) -> None:
            expanded = _expand_terms(self.standardizer, self.terms, values[slice(*span)])
            out[slice(*span)] = np.einsum("t,tr->r", self.coefficients, expanded)

        parallel_map(fill_chunk, spans(len(values), 1024))
        return out + np.float32(self.offset)


class ProductRegression(NonlinearBlender):
    """One ridge regression on products of the standardized inputs."""

    final: ClassVar[Literal["mean", "retraining"]] = "retraining"

    penalty: float | None = Field(default=None, ge=0)
    """The L2 penalty, per row and on standardized terms. None selects it by validation."""

    @property
    def has_fixed_hyperparameters(self) -> bool:
        return self.penalty is not None

    def generate_terms(self, inputs: Inputs) -> Iterator[tuple[int, ...]]:
        """Yield the indices of the columns that each term multiplies."""
        raise NotImplementedError

    def generate_candidates(
        self, inputs: Inputs, target: Floats, holdout_values: Floats, seed: int
    ) -> Iterator[Candidate]:
        terms = self._build_term_matrix(inputs)
        standardizer = Standardizer.from_values(inputs.values)
        expand = partial(_expand_terms, standardizer, terms)
        mean = float(target.mean(dtype=np.float64))
        penalties = PENALTIES if self.penalty is None else np.array([self.penalty])
        gram = compute_gram_matrix(lambda rows: expand(inputs.values[rows]).T, target - mean)
        solutions = solve_ridge(gram, penalties)
        offsets, coefficients = mean + solutions[0], solutions[1:].T.astype(np.float32, order="C")

        # Separate arrays, so that each is freed when its candidate is.
        holdout_predictions = [np.empty(len(holdout_values), np.float32) for _ in penalties]
        for start, stop in spans(len(holdout_values), 4096):
            block = coefficients @ expand(holdout_values[start:stop]) + offsets[:, None]
            for out, row in zip(holdout_predictions, block, strict=True):
                out[start:stop] = row
        for index, penalty in enumerate(penalties):
            fields = (
                standardizer,
                len(standardizer),
                terms,
                coefficients[index].copy(),
                float(offsets[index]),
            )
            yield Candidate(
                f"penalty {penalty:.2g}",
                holdout_predictions.pop(0),
                partial(FittedProducts, *fields),
            )

    def _build_term_matrix(self, inputs: Inputs) -> Ints:
        terms = list(islice(self.generate_terms(inputs), MAX_TERMS + 1))
        if len(terms) > MAX_TERMS:
            raise CuveeError(
                f"{self!r} makes more than {MAX_TERMS:,} terms of {len(inputs.names)} columns; "
                "use fewer columns or fewer products"
            )
        require_memory(20 * 8 * len(terms) ** 2, repr(self))
        order = max(map(len, terms))
        return np.array([term + (-1,) * (order - len(term)) for term in terms], np.int32)


class Polynomial(ProductRegression):
    """Every product of up to `order` inputs, or only their powers."""

    order: int = Field(default=2, ge=1, le=8)
    """The highest degree."""
    cross_terms: bool = True
    """Multiply different inputs with each other too."""

    def generate_terms(self, inputs: Inputs) -> Iterator[tuple[int, ...]]:
        columns = range(len(inputs.names))
        for degree in range(1, self.order + 1):
            if self.cross_terms:
                yield from combinations_with_replacement(columns, degree)
            else:
                yield from ((column,) * degree for column in columns)


class FeatureWeighted(ProductRegression):
    """A linear blend in which each base model's weight is linear in the meta-features."""

    features: tuple[str, ...] | None = None
    """The columns that the weights depend on. None takes as many as the term limit allows."""

    @property
    def required_meta_features(self) -> tuple[str, ...]:
        return get_optional_meta_features(self.features or ())

    def generate_terms(self, inputs: Inputs) -> Iterator[tuple[int, ...]]:
        columns = range(len(inputs.names))
        max_feature_count = max(0, MAX_TERMS - len(columns)) // max(1, inputs.members)
        features = list(columns[inputs.members :][:max_feature_count])
        if self.features is not None:
            features = [inputs.get_column_index(name) for name in self.features]
        yield from product(columns)
        yield from product(range(inputs.members), features)
