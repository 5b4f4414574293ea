"""Extracting titles, years and sparse features from the columns of an attribute table."""

import re
from dataclasses import replace

import numpy as np
import polars as pl

from cuvee.arrays import Ints, compute_offsets
from cuvee.data.attributes import SideFeatures
from cuvee.data.content_tokens import is_free_text
from cuvee.data.csr import CSRPattern
from cuvee.data.ids import IdMap, cast_to_ids
from cuvee.tables.column_names import find_named, is_named, normalize_column_name
from cuvee.tables.messages import quote_value, quote_values
from cuvee.tables.number_parsing import NULL_TOKENS, coerce_numbers, is_numeric_column

_BIN_COUNT = 10
_MIN_FLAG_COLUMN_COUNT = 3
_MIN_TOKEN_COUNT_TO_REJECT = 21
"""In a smaller table, even the values of a categorical column may be mostly unique."""
_MAX_EXACT_INTEGER = 2**53
_YEAR = r"(?:^|\D)(1[89]\d\d|20\d\d)(?:\D|$)"
_YEAR_IN_TITLE = r"\((1[89]\d\d|20\d\d)[-–\d ]*\)[^(]*(?:\(\D*\))?\s*$"
_MISSING_VALUES = ["", "(no genres listed)", "\\N", "NULL"]


def extract_side_features(
    frame: pl.DataFrame, key: str, is_item_table: bool, has_header: bool
) -> tuple[SideFeatures, str]:
    """Return the attributes in `frame`, and a phrase that says how each column was parsed.

    Args:
        frame: One row for each user or item, in index order.
        key: The name of the id column.
        is_item_table: Whether to look for a title and a year.
        has_header: Whether the column names are the user's own, and so indicate roles.
    """
    table = {c.name: parse_attribute_column(c) for c in frame if c.name != key and c.count()}
    columns = {
        name: _convert_column(frame[name]) for name in table if table[name].dtype != pl.Array
    }
    roles: list[str] = []
    titles = years = None
    if is_item_table:
        if title_name := _find_title_column(columns, has_header):
            titles = table[title_name] = cast_to_ids(frame[title_name]).cast(pl.String).alias("")
            del columns[title_name]
            roles.append(f"{quote_value(title_name)} as title")
        dated_names = titles if titles is not None else cast_to_ids(frame[key]).cast(pl.String)
        years = dated_names.str.extract(_YEAR_IN_TITLE).cast(pl.Float64)
        if year_name := _find_year_column(columns, has_header):
            stated = columns.pop(year_name).cast(pl.String).str.extract(_YEAR).cast(pl.Float64)
            years = stated.fill_null(years)
            roles.append(f"{quote_value(year_name)} as year")
        years = years if years.count() else None

    flag_names = _find_flag_columns(columns)
    roles += [f"{len(flag_names)} columns of flags as one list"] if flag_names else []
    sources, unused_names = _tokenize_columns(columns, years), []
    for name, column in columns.items():
        if name in flag_names:
            continue
        if name in sources:
            is_number = column.dtype == pl.Float64 and not _is_identifier_name(name)
            roles.append(f"{quote_value(name)} as {'number' if is_number else 'category'}")
            if table[name].dtype == pl.String:
                table[name] = _strip_elements(_split_lists(name, table[name]))
        elif is_item_table and column.dtype == pl.String and is_free_text(column):
            roles.append(f"{quote_value(name)} as text")
        else:
            unused_names.append(name)
    roles += [
        f"{quote_value(name)} as embedding" for name in table if table[name].dtype == pl.Array
    ]
    if unused_names:
        roles.append(f"and not {quote_values(unused_names)}, whose values are links or unique")
    year = None if years is None else years.cast(pl.Float32).to_numpy(writable=True)
    attributes = replace(_assemble_features(sources, frame.height), titles=titles, year=year)
    return attributes.replace_columns(pl.DataFrame(table)), ", ".join(roles) or "and nothing else"


def rebuild_features(attributes: SideFeatures) -> SideFeatures:
    """Return `attributes` with features extracted from their columns, after those have changed.

    Attributes from a file of format 1 have features without columns, and are returned as they are.
    """
    frame = attributes.to_frame().drop(attributes.embedding_columns)
    has_value = np.zeros(attributes.features.row_count, np.bool_)
    for column in frame:
        has_value |= column.is_not_null().to_numpy()
    if not frame.width or attributes.features.counts[~has_value].any():
        return attributes
    columns = {c.name: _convert_column(c) for c in frame if not attributes.is_title_column(c)}
    years = None if attributes.year is None else pl.Series(attributes.year, nan_to_null=True)
    if years is not None and (year_name := _find_year_column(columns, has_header=True)):
        del columns[year_name]
    rebuilt = _assemble_features(_tokenize_columns(columns, years), frame.height)
    return replace(
        attributes, features=rebuilt.features, weight=rebuilt.weight, source=rebuilt.source
    )


def parse_attribute_column(column: pl.Series) -> pl.Series:
    """Return a column in a type of `SideFeatures.to_frame`, without losing a value.

    Lists of floats of one length are embeddings. Text becomes numbers only if all of it is numeric.
    """
    if isinstance(column.dtype, pl.List | pl.Array) and column.dtype.inner.is_float():
        lists = column.cast(pl.List(pl.Float32))
        if len(lengths := lists.list.len().drop_nulls().unique()) == 1 and lengths[0] > 1:
            return lists.list.to_array(lengths[0])
    parsed = _convert_column(column)
    if parsed.dtype != pl.Float64 or column.dtype.is_float() or column.dtype == pl.Boolean:
        return _strip_elements(parsed)
    text = cast_to_ids(column).cast(pl.String).str.strip_chars().replace(_MISSING_VALUES, None)
    is_lost = parsed.is_null() & ~text.str.to_lowercase().is_in(NULL_TOKENS)
    return text if (is_lost | (parsed.abs() >= _MAX_EXACT_INTEGER)).any() else parsed


def _strip_elements(column: pl.Series) -> pl.Series:
    """Remove padding and empty elements from a list column."""
    if column.dtype != pl.List:
        return column
    element = pl.element().str.strip_chars()
    return column.list.eval(element.filter(element != ""))


def _convert_column(column: pl.Series) -> pl.Series:
    """Return `column` as Float64, String or List(String). Text among numbers becomes null."""
    if column.dtype in (pl.List, pl.Array) and not column.dtype.inner.is_nested():  # type: ignore
        return column.cast(pl.List(pl.String))
    if column.dtype.is_nested():
        return pl.repeat(None, len(column), dtype=pl.String, eager=True)
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return column.cast(pl.Float64).fill_nan(None)
    text = cast_to_ids(column).str.strip_chars()
    if is_numeric_column(text, 0.8) and not text.str.contains(r"^0\d").any():
        return coerce_numbers(text)
    return text.replace(_MISSING_VALUES, None)


def _find_title_column(columns: dict[str, pl.Series], has_header: bool) -> str | None:
    if has_header:
        scalar_names = [name for name, column in columns.items() if column.dtype != pl.List]
        names = find_named(scalar_names, "title", "description")
    else:
        texts = {name: column for name, column in columns.items() if column.dtype == pl.String}
        names = [name for name, text in texts.items() if 2 * text.n_unique() > text.count()]
    return names[0] if names else None


def _find_year_column(columns: dict[str, pl.Series], has_header: bool) -> str | None:
    for name, column in columns.items():
        if column.dtype == pl.List or (
            has_header and not re.search("year|release|publi", normalize_column_name(name))
        ):
            continue
        text = column.cast(pl.String).drop_nulls()
        if (text.str.contains(_YEAR) & (text.str.len_bytes() < 30)).sum() > 0.9 * len(text):
            return name
    return None


def _find_flag_columns(columns: dict[str, pl.Series]) -> list[str]:
    """Return the columns of 0 and 1, if there are enough of them to be one multi-hot list."""
    names = [
        name
        for name, column in columns.items()
        if column.dtype == pl.Float64 and column.drop_nulls().is_in([0.0, 1.0]).all()
    ]
    return names if len(names) >= _MIN_FLAG_COLUMN_COUNT else []


def _is_identifier_name(name: str) -> bool:
    normalized = normalize_column_name(name)
    return normalized.endswith(("id", "zip", "code")) or bool(re.search("isbn|ean", normalized[:4]))


def _tokenize_columns(
    columns: dict[str, pl.Series], years: pl.Series | None
) -> dict[str | int, pl.DataFrame]:
    """Return the tokens of each usable column, by name. The years are 0, and the flags 1."""
    sources: dict[str | int, pl.DataFrame] = {}
    if years is not None:
        sources[0] = _explode_tokens(_compute_bins(years))
    if flag_names := _find_flag_columns(columns):
        sources[1] = pl.concat(
            _explode_tokens(columns[name]).filter(token="1").with_columns(token=pl.lit(str(index)))
            for index, name in enumerate(flag_names)
        )
    for name, column in columns.items():
        if name not in flag_names and (tokens := _tokenize_column(name, column)) is not None:
            sources[name] = tokens
    return sources


def _tokenize_column(name: str, column: pl.Series) -> pl.DataFrame | None:
    """Return the tokens of a column, or None if it holds free text, links or unique ids."""
    if column.dtype == pl.Float64 and not _is_identifier_name(name):
        return _explode_tokens(_compute_bins(column))
    tokens = _explode_tokens(_split_lists(name, column) if column.dtype == pl.String else column)
    if tokens.is_empty() or tokens["token"].str.contains("^https?://").any():
        return None
    is_mostly_unique = 2 * tokens["token"].is_unique().sum() > tokens.height
    return None if is_mostly_unique and tokens.height >= _MIN_TOKEN_COUNT_TO_REJECT else tokens


def _split_lists(name: str, text: pl.Series) -> pl.Series:
    """Return lists if `text` is like a|b or ['a', 'b'], or has fewer distinct parts than values."""
    if name.endswith(":token_seq"):  # RecBole's type of space-separated lists.
        return text.str.split(" ")
    if text.str.contains(r"^\[.*\]$").all():
        return text.str.replace_all(r"""[\[\]'"]""", "").str.split(",")
    for separator in "|;,":
        if text.str.contains(separator, literal=True).any():
            lists = text.str.split(separator)
            part_count = _explode_tokens(lists)["token"].n_unique()
            has_fewer_parts = part_count < text.drop_nulls().n_unique()
            if separator == "|" or has_fewer_parts or is_named(name, "list"):
                return lists
    return text


def _compute_bins(numbers: pl.Series) -> pl.Series:
    """Return each number's quantile bin."""
    values = numbers.drop_nulls().to_numpy()
    edges = np.unique(values)
    if len(edges) > _BIN_COUNT:
        quantiles = np.arange(1, _BIN_COUNT) / _BIN_COUNT
        edges = np.unique(np.quantile(values, quantiles, method="lower"))
    bins = pl.Series(np.searchsorted(edges, numbers.to_numpy(), side="left"))
    return bins.set(numbers.is_null(), None)


def _explode_tokens(column: pl.Series) -> pl.DataFrame:
    """Return the distinct pairs of a "row" index and a normalized "token"."""
    frame = column.alias("token").to_frame().with_row_index("row")
    frame = frame.explode("token") if column.dtype == pl.List else frame
    tokens = cast_to_ids(frame["token"]).cast(pl.String)
    tokens = tokens.str.normalize("NFKC").str.strip_chars().str.to_lowercase()
    return frame.with_columns(token=tokens).filter(pl.col("token") != "").unique()


def _assemble_features(sources: dict[str | int, pl.DataFrame], row_count: int) -> SideFeatures:
    row_parts: list[Ints] = [np.empty(0, np.int32)]
    feature_parts, weight_parts, widths = row_parts.copy(), [np.empty(0)], list[int]()
    for tokens in sources.values():
        vocabulary, features = IdMap.factorize(tokens["token"])
        rows = tokens["row"].to_numpy().astype(np.int32)
        row_parts.append(rows)
        feature_parts.append(features + sum(widths))
        weight_parts.append(np.bincount(rows)[rows] ** -0.5)
        widths.append(len(vocabulary))
    rows, features = np.concatenate(row_parts), np.concatenate(feature_parts)
    order = np.lexsort((features, rows))
    offsets = compute_offsets(np.bincount(rows, minlength=row_count))
    return SideFeatures(
        CSRPattern(offsets, features[order], sum(widths)),
        np.concatenate(weight_parts)[order].astype(np.float32),
        np.repeat(np.arange(len(widths), dtype=np.int32), np.array(widths, np.int64)),
    )
