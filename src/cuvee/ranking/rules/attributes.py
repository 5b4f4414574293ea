"""The conditions of business rules, evaluated on an item attribute table."""

from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from cuvee import progress
from cuvee.arrays import Mask
from cuvee.config import format_suggestion
from cuvee.errors import CuveeError
from cuvee.ranking.rules.config import FilterRule, normalize_value

_BOOLEAN_SPELLINGS = {
    "true": ("true", "t", "yes", "y", "1"),
    "false": ("false", "f", "no", "n", "0"),
}


class OneHotAttribute(NamedTuple):
    """The distinct normalized values of an attribute, and which items have each."""

    values: pl.Series
    matrix: csr_array
    """Ones, of shape (item_count, len(values))."""


class AttributeTable:
    """A frame from `SideFeatures.to_frame`, with a cache of its one-hot encoded columns."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self._frame = frame
        self._encoded: dict[str, OneHotAttribute] = {}

    def get_column(self, attribute: str) -> pl.Series:
        """Return the column named `attribute`, in any case.

        Raises:
            CuveeError: There is no such column, or it holds embeddings.
        """
        names = self._frame.columns
        matches = [name for name in names if name.lower() == attribute.lower()]
        if not matches:
            hint = format_suggestion(attribute, names) or (
                "; the model has no item attributes: give --items to fit or update"
            )
            raise CuveeError(f"unknown item attribute {attribute!r}{hint}")
        column = self._frame[attribute if attribute in matches else matches[0]]
        if column.dtype == pl.Array:
            raise CuveeError(f"attribute {attribute!r} holds embeddings, which rules cannot test")
        return column

    def encode_one_hot(self, attribute: str) -> OneHotAttribute:
        """Return the one-hot encoding of a column. A list column may give a row several ones."""
        column = self.get_column(attribute)
        if column.name not in self._encoded:
            pairs = column.alias("value").to_frame().with_row_index("item")
            pairs = pairs.explode("value") if column.dtype == pl.List else pairs
            text = pl.col("value").cast(pl.String).str.strip_chars().str.to_lowercase()
            text = text.str.strip_suffix(".0") if column.dtype.is_float() else text
            pairs = pairs.with_columns(text).drop_nulls().unique()
            values = pairs["value"].unique().sort()
            coordinates = pairs["item"].to_numpy(), values.search_sorted(pairs["value"]).to_numpy()
            ones = np.ones(len(pairs), np.float32)
            matrix = csr_array((ones, coordinates), (len(column), len(values)))
            self._encoded[column.name] = OneHotAttribute(values, matrix)
        return self._encoded[column.name]

    def evaluate_filters(self, rules: list[FilterRule]) -> Mask:
        """Return which items meet all of `rules`, which test one attribute.

        Raises:
            CuveeError: The attribute has one value per item, and the `any_of` lists are disjoint.
        """
        allowed = [set(map(normalize_value, rule.any_of)) for rule in rules if rule.any_of]
        column = self.get_column(rules[0].attribute)
        if allowed and column.dtype != pl.List and not set.intersection(*allowed):
            raise CuveeError(
                f"contradictory filters on attribute {column.name!r}: no value is in all of "
                f"{[sorted(values) for values in allowed]}"
            )
        return np.all([self.evaluate_condition(rule) for rule in rules], axis=0)

    def evaluate_condition(self, rule: FilterRule) -> Mask:
        """Return which items meet `rule`. A missing value passes only `none_of`.

        Raises:
            CuveeError: The attribute is unknown, or it has `min` or `max` and is not numeric.
        """
        column = self.get_column(rule.attribute)
        is_met = np.ones(len(column), np.bool_)
        if rule.any_of:
            is_met &= self._match_values(rule.attribute, rule.any_of)
        if rule.none_of:
            is_met &= ~self._match_values(rule.attribute, rule.none_of)
        if rule.min is not None or rule.max is not None:
            _require_numeric(column)
            numbers = column.cast(pl.Float64).to_numpy()
            is_met &= numbers >= (-np.inf if rule.min is None else rule.min)
            is_met &= numbers <= (np.inf if rule.max is None else rule.max)
        return is_met

    def _match_values(self, attribute: str, requested: tuple[str | float, ...]) -> Mask:
        values, matrix = self.encode_one_hot(attribute)
        spellings = {
            value: _BOOLEAN_SPELLINGS.get(text := normalize_value(value), (text,))
            for value in requested
        }
        is_requested = values.is_in([text for texts in spellings.values() for text in texts])
        found = set(values.filter(is_requested))
        # No error, because a catalogue may lack a category for a while.
        if unknown := [value for value, texts in spellings.items() if found.isdisjoint(texts)]:
            progress.log_message(f"No item has the values {unknown} of attribute {attribute!r}.")
        return matrix @ is_requested.to_numpy().astype(np.float32) > 0


def _require_numeric(column: pl.Series) -> None:
    invalid = column.drop_nulls()
    if column.dtype != pl.List:
        invalid = invalid.filter(invalid.cast(pl.Float64, strict=False).is_null())
    if len(invalid):
        raise CuveeError(
            f"min and max need a numeric attribute, but {column.name!r} has the value "
            f"{invalid.head(1).to_list()[0]!r}"
        )
