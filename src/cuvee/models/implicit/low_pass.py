"""The ideal low-pass filter on the degree-normalized interaction graph.

With R = D_user^-0.5 X D_item^-0.5 and V its top right singular vectors, a history x scores
x D_item^-p V V' D_item^p, where p = 0.5 - damping.
"""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from cuvee.arrays import Floats, Ints, rows_of
from cuvee.compute.gram import compute_gram, transform_factors
from cuvee.compute.kernel import kernel
from cuvee.compute.memory import require_memory
from cuvee.compute.random import create_generator
from cuvee.compute.simd import LANES, add_scaled, allocate_padded, pad_matrix
from cuvee.compute.threads import over, spans, split_rows_by_nnz
from cuvee.data.csr import CSRPattern
from cuvee.data.ratings import Pairs, Ratings
from cuvee.models.base import DatasetDelta, Fitted, Search, TrainingContext
from cuvee.models.implicit.base import replace_users, transpose_weighted
from cuvee.models.implicit.grid_search import Grid, search_grid
from cuvee.models.implicit.item_to_item import FittedItemToItem, ItemToItem, OpenDamping
from cuvee.retrieval.factor_scores import FactorScores, ItemFactorIndex
from cuvee.retrieval.ivf import IVFPartition, train_partition
from cuvee.retrieval.sparse_scores import CSRArrays
from cuvee.stored import Precision, Shape, Sizes

_DAMPING_GRID = Grid((0.0, 0.1, 0.2, 0.3), default=0.1)
_MAX_OPEN_RANK = 512
_MAX_OPEN_ENTRY_COUNT = 1 << 26
"""Limits an open rank on large data: the entries of the taller factor matrix."""
_OVERSAMPLING = 16
_ITERATION_COUNT = 5
_MIN_EIGENVALUE_RATIO = 1e-7
_BATCH_USER_COUNT = 1024
_CHUNK_PAIR_COUNT = 4096


class LowPassFilter(ItemToItem):
    """Projects a history onto the smoothest eigenvectors of the item graph."""

    factors: Annotated[Annotated[int, Field(ge=1, le=4096)] | None, Search(16, 1024)] = None
    """The number of eigenvectors. Open by default, up to 512."""
    damping: OpenDamping = None
    """The exponent of the popularity that divides an item's score. Open by default."""

    @property
    def needs_probe(self) -> bool:
        return self.factors is None or self.damping is None

    def train(self, data: Ratings, run: TrainingContext) -> FittedLowPass:
        sets = self.get_cooccurrence_sets(data)
        shape = sets.row_count, sets.column_count
        open_rank = min(_MAX_OPEN_RANK, min(shape) // 4, _MAX_OPEN_ENTRY_COUNT // max(shape))
        rank = min(self.factors or max(open_rank, 1), shape[1])
        width = rank + _OVERSAMPLING
        require_memory(4 * (shape[0] + 3 * shape[1]) * width, f"{self!r} on this data")
        generator = create_generator(run.seed, "low pass")
        basis = pad_matrix(generator.standard_normal((shape[1], width), np.float32))
        return self._fit_from_basis(sets, basis, rank, _ITERATION_COUNT, data, run)

    def update(
        self, fitted: Fitted, data: Ratings, change: DatasetDelta, run: TrainingContext
    ) -> Fitted:
        """Take one subspace iteration from the previous eigenvectors, which embeds new items."""
        assert isinstance(fitted, FittedLowPass)
        rank = int(np.count_nonzero(fitted.item_factors.any(axis=0)))
        # `train` is cheap below that rank, and can use the directions that new data has added.
        if rank < LANES:
            return self.train(data, run)
        basis = rows_of(fitted.item_factors * fitted.basis_scale[:, None], change.old_item)
        return self._fit_from_basis(self.get_cooccurrence_sets(data), basis, rank, 1, data, run)

    def _fit_from_basis(
        self,
        sets: CSRPattern,
        basis: Floats,
        rank: int,
        iteration_count: int,
        data: Ratings,
        run: TrainingContext,
    ) -> FittedLowPass:
        degrees = np.maximum(sets.column_counts, 1).astype(np.float32)
        _compute_singular_vectors(sets, degrees, basis, iteration_count)
        trend_factors, history = self.compute_trend_factors(data), self.build_history_fields(data)

        def build_model(factors: int, damping: float) -> FittedLowPass:
            input_scale = degrees ** (damping - 0.5)
            item_factors = pad_matrix(basis[:, : min(factors, rank)])
            basis_scale = input_scale / trend_factors
            item_factors /= basis_scale[:, None]
            return FittedLowPass(
                item_factors=item_factors,
                basis_scale=basis_scale,
                input_scale=input_scale,
                **history,
            )

        ranks = sorted({max(rank >> halvings, 1) for halvings in range(5)})
        grids = {"factors": Grid(ranks, default=rank), "damping": _DAMPING_GRID}
        return search_grid(self, grids, build_model, data, run).attach_partition()


class FittedLowPass(FittedItemToItem, tag="fitted_low_pass"):
    """A history's vector is computed for each query, so no user factors are stored."""

    item_factors: Annotated[Floats, Shape("items", "k"), Precision(7)]
    """Padded. Row i is V[i] / basis_scale[i]."""
    basis_scale: Annotated[Floats, Shape("items")]
    input_scale: Annotated[Floats, Shape("items")]
    """D_item^-p."""
    partition: Annotated[IVFPartition, Sizes(k="k")] | None = None
    """The approximate index, where it is faster than an exact scan."""

    def check_invariants(self) -> None:
        super().check_invariants()
        if (width := self.item_factors.shape[1]) % LANES:
            raise ValueError(f"item_factors has {width} columns; expected a multiple of {LANES}")

    def attach_partition(self) -> Self:
        """Return this model with an approximate index, if one pays."""
        user_count = self.history.row_count
        sample = np.arange(0, user_count, 1 + user_count // _BATCH_USER_COUNT, dtype=np.int32)
        partition = train_partition(self.item_factors, self._embed_histories(sample))
        return replace(self, partition=partition)

    def predict(self, pairs: Pairs) -> Floats:
        predictions, order = np.zeros(len(pairs), np.float32), pairs.sort_known_by_user()

        def predict_chunk(start: int, stop: int) -> None:
            chunk = order[start:stop]
            users, user_index = np.unique(pairs.user[chunk], return_inverse=True)
            queries = self._embed_histories(users)[user_index]
            predictions[chunk] = np.vecdot(queries, self.item_factors[pairs.item[chunk]])

        over(spans(len(order), _CHUNK_PAIR_COUNT), predict_chunk)
        return predictions

    def score_items(self, users: Ints, items: int, time: int) -> Floats:
        return self.score_query(users, items, time).to_dense()

    def score_query(self, users: Ints, item_count: int, time: int) -> FactorScores:
        return FactorScores(self._embed_histories(users), self._item_index)

    def for_users(self, data: Ratings) -> Self:
        return replace_users(self, "_item_index", **self.build_user_fields(data))

    def _embed_histories(self, users: Ints) -> Floats:
        offsets, items, weights = self.select_histories(users)
        histories = offsets, items, weights * self.input_scale[items] * self.basis_scale[items]
        queries = allocate_padded(len(users), self.item_factors.shape[1])
        _multiply_rows(0, len(users), histories, self.item_factors, queries)
        return queries

    @cached_property
    def _item_index(self) -> ItemFactorIndex:
        return ItemFactorIndex(self.item_factors, self.partition)


def _compute_singular_vectors(
    sets: CSRPattern, degrees: Floats, basis: Floats, iteration_count: int
) -> None:
    """Turn the padded `basis` into R's top right singular vectors by subspace iteration, in place.

    They are in order of decreasing singular value. Columns beyond R's rank become zero.
    """
    values = (sets.counts.repeat(sets.counts) * degrees[sets.indices]).astype(np.float32) ** -0.5
    by_item, transposed_values = transpose_weighted(sets, values)
    projections = allocate_padded(sets.row_count, basis.shape[1])

    def multiply_matrix(pattern: CSRPattern, values: Floats, factors: Floats, out: Floats) -> None:
        matrix = pattern.offsets, pattern.indices, values
        over(split_rows_by_nnz(pattern.offsets), _multiply_rows, matrix, factors, out)

    for _ in range(iteration_count):
        multiply_matrix(sets, values, basis, projections)
        multiply_matrix(by_item, transposed_values, projections, basis)
        eigenvalues, eigenvectors = np.linalg.eigh(compute_gram(basis))
        is_significant = eigenvalues > _MIN_EIGENVALUE_RATIO * eigenvalues[-1]
        whitening = eigenvectors / np.sqrt(np.where(is_significant, eigenvalues, np.inf))
        transform_factors(basis, whitening[:, ::-1].astype(np.float32), basis)
    # The Rayleigh-Ritz step orders the directions within the subspace.
    multiply_matrix(sets, values, basis, projections)
    kept = slice(int(np.count_nonzero(basis.any(axis=0))))
    rotation = np.zeros((basis.shape[1],) * 2, np.float32)
    rotation[kept, kept] = np.linalg.eigh(compute_gram(projections)[kept, kept])[1][:, ::-1]
    transform_factors(basis, rotation, basis)


@kernel
def _multiply_rows(start: int, stop: int, matrix: CSRArrays, factors: Floats, out: Floats) -> None:
    offsets, indices, values = matrix
    for row in range(start, stop):
        out[row] = 0
        for entry in range(offsets[row], offsets[row + 1]):
            add_scaled(out, row, values[entry], factors, indices[entry])
