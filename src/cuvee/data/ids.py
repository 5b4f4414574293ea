"""The mapping between external ids and the int32 indices that are used internally."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import polars as pl

from cuvee.arrays import Ints, Longs, Mask
from cuvee.compute.kernel import kernel
from cuvee.compute.threads import over, spans
from cuvee.errors import CuveeError
from cuvee.stored import Shape, Stored

_ZERO_FRACTION = r"^(0|-?[1-9][0-9]*)\.0+$"
"""An integer as it is written from a column of floats."""
_UUID_GROUPS = r"^(.{8})(.{4})(.{4})(.{4})(.{12})$"
_UUID_BYTES = 16
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_CONTROL_CHARACTER = r"[\x00-\x1f\x7f-\x9f]"

# A dict is fastest for a small query, unless it has to be built for a large map.
_MAX_DICT_QUERY_SIZE = 200
_MAX_DICT_SIZE = 100_000
_CHUNK_ROWS = 1 << 20


class IdMap(Stored, tag="id_map"):
    """The external ids of users or of items. An id's position is its internal index.

    Ids are integers or text. Spellings with the same `normalize_ids` form are one id: 7, 7.0 and
    "7", or the NFC and NFD forms of a text. "007" is another id than 7.
    """

    external_ids: Annotated[pl.Series, Shape("count")]

    @classmethod
    def factorize(cls, column: pl.Series) -> tuple[IdMap, Ints]:
        """Return the sorted distinct ids of a column without nulls, and each row's index.

        The indices depend neither on the row order nor on whether integers are given as text.
        An id keeps its spelling if it has only one, so that results join with their source.
        """
        if isinstance(column.dtype, pl.Categorical | pl.Enum):
            categories = column.unique()
            id_map, indices = cls.factorize(categories.cast(pl.String))
            category_codes = categories.to_physical().to_numpy()
            index_by_code = np.zeros(int(category_codes.max(initial=0)) + 1, np.int32)
            index_by_code[category_codes] = indices
            return id_map, _map_in_place(_subtract_offset(column.to_physical(), 0), index_by_code)

        column = column if column.dtype in (pl.Int16, pl.Int32) else cast_to_ids(column)
        if column.dtype.is_integer() and len(column):
            low, high = int(column.min()), int(column.max())  # type: ignore[arg-type]
            if high - low < min(4 * len(column), 1 << 28) and max(-low, high) < 1 << 62:
                # Dense integers index a lookup table, which is several times faster than hashing.
                keys, is_present = _subtract_offset(column, low), np.zeros(high - low + 1, np.bool_)
                over(spans(len(keys), _CHUNK_ROWS), _mark_present, keys, is_present)
                index_by_key = np.cumsum(is_present, dtype=np.int32) - np.int32(1)
                id_map = cls(pl.Series(np.flatnonzero(is_present) + low))
                return id_map, _map_in_place(keys, index_by_key)

        external_ids = cast_to_ids(column.unique()).alias("")
        if external_ids.dtype == pl.String:
            external_ids = _merge_spellings(external_ids).sort()
            id_map = cls(
                external_ids.gather(parse_integer_ids(external_ids).arg_sort(nulls_last=True))
            )
        else:
            id_map = cls(external_ids.sort())
        return id_map, id_map.encode(column)

    @classmethod
    def from_count(cls, count: int) -> IdMap:
        """Return the ids 0 to `count` - 1."""
        return cls(pl.Series(np.arange(count)))

    def __len__(self) -> int:
        return len(self.external_ids)

    def encode(self, external_ids: pl.Series | Iterable[Any]) -> Ints:
        """Return the index of each id, or -1 for an unknown id or a null."""
        if not isinstance(external_ids, pl.Series) or len(external_ids) <= _MAX_DICT_QUERY_SIZE:
            if isinstance(external_ids, pl.Series):
                external_ids = cast_to_ids(external_ids).to_list()
            texts = [format_id(external_id) for external_id in external_ids]
            if len(self) <= _MAX_DICT_SIZE:
                return np.array([self._find_index(text) for text in texts], np.int32)
            if self.external_ids.dtype == pl.Int64 and all(map(_is_plain_integer, texts)):
                return self._search_integers(np.array(texts).astype(np.int64))
            external_ids = pl.Series(texts, dtype=pl.String)
        query, dtype = cast_to_ids(external_ids), self.external_ids.dtype
        if dtype != pl.String:
            if query.dtype == pl.String:
                query = parse_integer_ids(strip_zero_fraction(query))
            return self._find_indices(query.cast(dtype, strict=False))
        indices = self._find_indices(query := query.cast(pl.String))
        if len(unknown_rows := np.flatnonzero(indices < 0)):
            normalized = normalize_ids(query.gather(unknown_rows))
            indices[unknown_rows] = self._find_indices(normalized)
            aliases, aliased_indices = self._aliases
            if len(aliases):
                found = np.append(aliased_indices, np.int32(-1))[aliases._find_indices(normalized)]
                indices[unknown_rows] = np.maximum(indices[unknown_rows], found)
        return indices

    def decode(self, indices: Ints) -> pl.Series:
        """Return the external ids of valid indices."""
        if self.external_ids.dtype == pl.Int64:  # NumPy has a third of the overhead of Polars.
            return pl.Series(self.external_ids.name, self.external_ids.to_numpy()[indices])
        return self.external_ids[indices]  # Unlike `gather`, this runs no query.

    def append_ids(self, external_ids: pl.Series) -> IdMap:
        """Return a map with the same indices, followed by those of `external_ids` that are new."""
        external_ids = cast_to_ids(external_ids).drop_nulls()
        new_ids = IdMap.factorize(external_ids.filter(self.encode(external_ids) < 0))[
            0
        ].external_ids
        if not len(new_ids):
            return self
        if self.external_ids.dtype.is_integer():
            integers = parse_integer_ids(strip_zero_fraction(new_ids.cast(pl.String)))
            if not integers.has_nulls():
                # Int128 holds both Int64 and UInt64, whose common type would otherwise be a float.
                combined = pl.concat([self.external_ids.cast(pl.Int128), integers], rechunk=True)
                return IdMap(cast_to_ids(combined))
        texts = [self.external_ids.cast(pl.String), new_ids.cast(pl.String)]
        return IdMap(pl.concat(texts, rechunk=True))

    def _find_indices(self, query: pl.Series) -> Ints:
        """Look up exact matches. Hashing all ids pays only for a query of similar size."""
        if 16 * len(query) < len(self):
            order, sorted_ids = self._sorted_ids
            positions = np.minimum(sorted_ids.search_sorted(query).to_numpy(), len(self) - 1)
            is_match = sorted_ids.gather(positions).eq_missing(query).to_numpy()
            return np.where(is_match, order[positions], np.int32(-1))
        indices = pl.int_range(len(self), dtype=pl.Int32, eager=True)
        found = query.replace_strict(self.external_ids, indices, default=-1, return_dtype=pl.Int32)
        return found.to_numpy(writable=True)

    def _search_integers(self, query: Longs) -> Ints:
        """Look up a few ids without Polars, whose overhead is as long as ranking a list."""
        order, sorted_ids = self._sorted_ids[0], self._sorted_ids[1].to_numpy()
        positions = np.minimum(np.searchsorted(sorted_ids, query), len(self) - 1)
        return np.where(sorted_ids[positions] == query, order[positions], np.int32(-1))

    def _find_index(self, text: str | None) -> int:
        if text is not None and text not in self._index_by_text:
            text = unicodedata.normalize("NFC", re.sub(_ZERO_FRACTION, r"\1", text))
        return self._index_by_text.get(text, -1)

    @cached_property
    def _sorted_ids(self) -> tuple[Ints, pl.Series]:
        if self.external_ids.is_sorted():
            return np.arange(len(self), dtype=np.int32), self.external_ids
        order = self.external_ids.arg_sort()
        return order.to_numpy().astype(np.int32), self.external_ids.gather(order)

    @cached_property
    def _index_by_text(self) -> dict[str | None, int]:
        aliases, aliased_indices = self._aliases
        index_by_alias = dict(zip(aliases.external_ids, aliased_indices.tolist(), strict=True))
        texts = map(str, self.external_ids.to_list())
        return index_by_alias | {text: index for index, text in enumerate(texts)}

    @cached_property
    def _aliases(self) -> tuple[IdMap, Ints]:
        """The normalized ids that differ from the stored ones, and the indices they stand for."""
        if self.external_ids.dtype != pl.String:
            return IdMap(pl.Series(dtype=pl.String)), np.empty(0, np.int32)
        normalized = normalize_ids(_decode_hexadecimal_ids(self.external_ids))
        indices = ((normalized != self.external_ids) & normalized.is_first_distinct()).arg_true()
        return IdMap(normalized.gather(indices)), indices.to_numpy().astype(np.int32)


def _is_plain_integer(text: str | None) -> bool:
    return text is not None and _PLAIN_INTEGER.fullmatch(text) is not None


def cast_to_ids(column: pl.Series) -> pl.Series:
    """Convert a column to Int64, UInt64 or String without losing a digit. NaN becomes null.

    Raises:
        CuveeError: The column has a nested type.
    """
    dtype = column.dtype
    if dtype in (pl.Int64, pl.String):
        return column
    if isinstance(dtype, pl.BaseExtension):
        return cast_to_ids(column.ext.storage())
    if dtype.is_nested():
        raise CuveeError(f"ids must be numbers or text; column {column.name!r} has type {dtype}")
    if dtype.is_float() or dtype.is_decimal():
        column = column.fill_nan(None) if dtype.is_float() else column
        integers = column.cast(pl.Int64, strict=False)
        if integers.null_count() == column.null_count() and (integers.cast(dtype) == column).all():
            return integers
        return strip_zero_fraction(column.cast(pl.String))
    if dtype.is_integer():
        for integer_type in (pl.Int64, pl.UInt64):
            integers = column.cast(integer_type, strict=False)
            if integers.null_count() == column.null_count():
                return integers
    if dtype == pl.Binary:
        return _format_binary_ids(column)
    if dtype in (pl.Object, pl.Duration):
        return pl.Series(column.name, [format_id(value) for value in column], pl.String)
    return column.cast(pl.String)


def format_id(value: Any) -> str | None:
    """Return one id as text, spelled as by `cast_to_ids`, or None for a missing value."""
    if isinstance(value, float | np.floating):
        return None if np.isnan(value) else str(int(value) if value.is_integer() else value)
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, bytes):
        return str(_format_binary_ids(pl.Series([value])).item())
    return None if value is None else str(value)


def normalize_ids(texts: pl.Series) -> pl.Series:
    """Return the form in which text ids are compared: Unicode NFC, with "7.0" as "7"."""
    return strip_zero_fraction(texts).str.normalize("NFC")


def parse_integer_ids(texts: pl.Series) -> pl.Series:
    """Parse canonical integers to Int128. Other text, such as "007" and "+7", becomes null."""
    integers = texts.cast(pl.Int128, strict=False)
    return integers.set((integers.cast(pl.String) != texts).fill_null(False), None)


def strip_zero_fraction(texts: pl.Series) -> pl.Series:
    """Replace "7.0" with "7"."""
    return texts.str.replace(_ZERO_FRACTION, "$1")


def _merge_spellings(distinct_ids: pl.Series) -> pl.Series:
    """Replace ids that have several spellings with their normalized form."""
    normalized = normalize_ids(distinct_ids)
    if normalized.equals(distinct_ids):
        return distinct_ids
    return normalized.zip_with(normalized.is_duplicated(), distinct_ids).unique()


def _format_binary_ids(column: pl.Series) -> pl.Series:
    """Convert bytes to their UTF-8 text, else to a canonical UUID, else to hexadecimal."""
    texts = _decode_printable_text(column)
    if texts.null_count() == column.null_count():
        return texts
    hexadecimal = column.bin.encode("hex").str.replace(_UUID_GROUPS, "$1-$2-$3-$4-$5")
    # In a column of UUIDs, about one in a million is valid text by chance.
    return hexadecimal if (column.bin.size() == _UUID_BYTES).all() else texts.fill_null(hexadecimal)


def _decode_printable_text(column: pl.Series) -> pl.Series:
    """Decode bytes as UTF-8, with null for invalid bytes and for control characters."""
    try:
        texts = column.cast(pl.String)
    except pl.exceptions.PolarsError:  # Polars has no lenient form of this cast.
        distinct = column.unique().drop_nulls()
        decoded = pl.Series([value.decode(errors="replace") for value in distinct], dtype=pl.String)
        texts = column.replace_strict(distinct, decoded, default=None)
    return texts.set(texts.str.contains(rf"{_CONTROL_CHARACTER}|\x{{fffd}}").fill_null(False), None)


def _decode_hexadecimal_ids(texts: pl.Series) -> pl.Series:
    """Respell the ids that files of format 1 hold in hexadecimal because their column was binary.

    Ids are returned unchanged unless all of them decode, either to UUIDs or to text.
    """
    if not texts.str.contains("^([0-9a-f]{2})+$").all():
        return texts
    if (texts.str.len_bytes() == 2 * _UUID_BYTES).all():
        return _format_binary_ids(texts.str.decode("hex"))
    decoded = _decode_printable_text(texts.str.decode("hex"))
    # Numbers of two digits, such as "41" and "42", are more likely to be just that.
    return texts if decoded.has_nulls() or (texts.str.len_bytes() == 2).all() else decoded


def _subtract_offset(column: pl.Series, offset: int) -> Ints:
    """Return `column - offset` as int32, without an int64 copy of the whole column."""
    keys = np.empty(len(column), np.int32)

    def subtract_chunk(start: int, stop: int) -> None:
        chunk = column.slice(start, stop - start).to_numpy()
        np.subtract(chunk, offset, out=keys[start:stop], dtype=np.int64, casting="unsafe")

    over(spans(len(keys), _CHUNK_ROWS), subtract_chunk)
    return keys


def _map_in_place(keys: Ints, index_by_key: Ints) -> Ints:
    over(spans(len(keys), _CHUNK_ROWS), _map_chunk, keys, index_by_key)
    return keys


@kernel
def _mark_present(start: int, stop: int, keys: Ints, is_present: Mask) -> None:
    for row in range(start, stop):
        if not is_present[keys[row]]:  # Reading first avoids cache-line contention between threads.
            is_present[keys[row]] = True


@kernel
def _map_chunk(start: int, stop: int, keys: Ints, index_by_key: Ints) -> None:
    for row in range(start, stop):
        keys[row] = index_by_key[keys[row]]
