"""Side information about users or items: sparse features, and the columns that they came from."""

from dataclasses import field, replace
from typing import Annotated

import numpy as np
import polars as pl

from cuvee.arrays import Doubles, Floats, Ints
from cuvee.data.csr import CSRPattern
from cuvee.data.ids import cast_to_ids
from cuvee.errors import CuveeError
from cuvee.stored import Shape, Sizes, Stored

_LIST_SEPARATOR = "\x1f"

type _TextColumns = dict[str, Annotated[pl.Series, Shape("count")]]


class SideFeatures(Stored, tag="side_features"):
    """One row for each user or item, in index order.

    A category is one feature of weight 1; a list of n categories is n features of weight 1/sqrt(n);
    a number is the category of its quantile bin. The `*_columns` fields keep the attribute table
    itself, by column name; `to_frame` returns it.
    """

    features: Annotated[CSRPattern, Sizes(rows="count", entries="entries", column_count="features")]
    weight: Annotated[Floats, Shape("entries")]
    source: Annotated[Ints, Shape("features")]
    """For each feature, the index of the table column that it was extracted from."""
    titles: Annotated[pl.Series, Shape("count")] | None = None
    year: Annotated[Floats, Shape("count")] | None = None
    """The year of release; NaN where it is unknown."""
    text_columns: _TextColumns = field(default_factory=dict)
    list_columns: _TextColumns = field(default_factory=dict)
    """Each list is joined into one string, because a model file holds no nested arrays."""
    numeric_columns: dict[str, Annotated[Doubles, Shape("count")]] = field(default_factory=dict)
    """NaN is a missing value. Booleans are 0 and 1."""
    embedding_columns: dict[str, Floats] = field(default_factory=dict)
    """Matrices of shape (count, dimension). A row of NaN is a missing value."""
    text_encoder: str | None = None
    """The pretrained model that computed one of `embedding_columns` from the text, if any."""

    @classmethod
    def create_empty(cls, row_count: int) -> SideFeatures:
        """Return `row_count` rows without features or columns."""
        no_indices = np.empty(0, np.int32)
        features = CSRPattern(np.zeros(row_count + 1, np.int64), no_indices, 0)
        return cls(features, np.empty(0, np.float32), no_indices)

    @property
    def is_empty(self) -> bool:
        """Whether the attribute table had nothing but ids."""
        columns = self.text_columns, self.list_columns, self.numeric_columns, self.embedding_columns
        return not (any(columns) or len(self.features) or self.titles is not None)

    def is_title_column(self, column: pl.Series) -> bool:
        """Return whether a column of `to_frame` repeats `titles`.

        An update may have brought some titles under another column name, so most values suffice.
        """
        if self.titles is None or column.dtype != pl.String:
            return False
        return 2 * (column == self.titles).sum() > column.count()

    def check_invariants(self) -> None:
        for name, matrix in self.embedding_columns.items():
            if matrix.ndim != 2 or len(matrix) != self.features.row_count:
                raise ValueError(f"embedding column {name!r} has the wrong shape, {matrix.shape}")

    def select_rows(self, indices: Ints) -> SideFeatures:
        """Return the rows at `indices`; -1 gives a row of missing values."""
        features, entries = self.features.select_rows(indices)
        nullable_indices = pl.Series(indices).replace(-1, None)

        def select_numbers(array: np.ndarray) -> np.ndarray:
            selected = np.full_like(array, np.nan, shape=(len(indices), *array.shape[1:]))
            selected[indices >= 0] = array[indices[indices >= 0]]
            return selected

        return SideFeatures(
            features,
            self.weight[entries],
            self.source,
            None if self.titles is None else self.titles.gather(nullable_indices),
            None if self.year is None else select_numbers(self.year),
            {name: column.gather(nullable_indices) for name, column in self.text_columns.items()},
            {name: column.gather(nullable_indices) for name, column in self.list_columns.items()},
            {name: select_numbers(column) for name, column in self.numeric_columns.items()},
            {name: select_numbers(column) for name, column in self.embedding_columns.items()},
            self.text_encoder,
        )

    def to_frame(self) -> pl.DataFrame:
        """Return the attribute table, with null for missing values.

        Its column types are String, List(String), Float64 and, for embeddings, Array(Float32). It
        has no columns for a model of format 1, which did not store them.
        """
        columns = dict(self.text_columns)
        for name, joined in self.list_columns.items():
            columns[name] = joined.str.split(_LIST_SEPARATOR)
        for name, values in self.numeric_columns.items():
            columns[name] = pl.Series(values, nan_to_null=True)
        for name, matrix in self.embedding_columns.items():
            is_present = pl.Series(~np.isnan(matrix[:, 0]))
            columns[name] = pl.select(pl.when(is_present).then(pl.Series(matrix))).to_series()
        return pl.DataFrame(columns)

    def replace_columns(self, frame: pl.DataFrame) -> SideFeatures:
        """Return a copy whose attribute table is `frame`, which has the types of `to_frame`."""
        text, lists, numbers, embeddings = {}, {}, {}, {}
        for column in frame:
            if column.dtype == pl.Array:
                embeddings[column.name] = column.to_numpy(writable=True)
            elif column.dtype == pl.List:
                lists[column.name] = column.list.join(_LIST_SEPARATOR).replace("", None)
            elif column.dtype == pl.Float64:
                numbers[column.name] = column.to_numpy(writable=True)
            else:
                text[column.name] = column
        return replace(
            self,
            text_columns=text,
            list_columns=lists,
            numeric_columns=numbers,
            embedding_columns=embeddings,
        )

    def merge_columns(self, new: SideFeatures) -> SideFeatures:
        """Return a copy with the titles, years and columns of `new`, which has the same rows.

        A missing value in `new` keeps the old value. `features` is unchanged: the reader's
        `rebuild_features` brings it up to date.

        Raises:
            CuveeError: An embedding column of `new` has another dimension.
        """
        titles, year = self.titles, self.year
        if new.titles is not None:
            titles = new.titles if titles is None else _merge_column(titles, new.titles)
        if new.year is not None:
            year = new.year if year is None else np.where(np.isnan(new.year), year, new.year)
        merged = replace(self, titles=titles, year=year)
        return merged.replace_columns(merge_frames(self.to_frame(), new.to_frame()))


def merge_frames(old: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    """Return the columns of two aligned attribute tables; non-null values of `new` win."""
    columns = old.to_dict()
    for column in new:
        known = columns.get(column.name)
        columns[column.name] = column if known is None else _merge_column(known, column)
    return pl.DataFrame(columns)


def _merge_column(old: pl.Series, new: pl.Series) -> pl.Series:
    # A table of a few rows may be inferred to have another type than the whole catalogue.
    if old.dtype != new.dtype:
        if old.dtype == pl.Array or new.dtype == pl.Array:
            raise CuveeError(f"attribute {new.name!r} has type {new.dtype}, expected {old.dtype}")
        old, new = (
            column if column.dtype == pl.List else cast_to_ids(column).cast(pl.String)
            for column in (old, new)
        )
        if old.dtype != new.dtype:
            old, new = (
                column if column.dtype == pl.List else column.str.extract_all(r"[^|;,\s][^|;,]*")
                for column in (old, new)
            )
    return new.zip_with(new.is_not_null(), old)
