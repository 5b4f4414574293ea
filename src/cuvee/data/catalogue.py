"""Item lookup by external id, or else by title."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl

from cuvee.arrays import Floats, Ints
from cuvee.data.ids import IdMap
from cuvee.data.metadata import Dataset
from cuvee.errors import CuveeError

_MAX_EXAMPLES = 5
_YEAR_SUFFIX = r" ?\((\d{4})\)$"


@dataclass(frozen=True, eq=False)
class Catalogue:
    """A model's items. An id takes precedence over a title."""

    ids: IdMap
    titles: pl.Series | None
    years: Floats | None = None
    """The year of release; NaN where it is unknown."""

    @classmethod
    def from_ratings(cls, data: Dataset) -> Self:
        if (attributes := data.item_attributes) is None:
            return cls(data.items, None)
        return cls(data.items, attributes.titles, attributes.year)

    def __len__(self) -> int:
        return len(self.ids)

    def encode(self, keys: pl.Series | list[Any]) -> Ints:
        """Return the index of each id or title in `keys`, or -1 if it is unknown.

        Raises:
            CuveeError: A title matches several items.
        """
        return self.resolve_titles(self.ids.encode(keys), keys)

    def resolve_titles(self, indices: Ints, keys: pl.Series | list[Any]) -> Ints:
        """Return `indices`, the result of looking `keys` up as ids, with -1 retried as a title."""
        if not len(unknown_rows := np.flatnonzero(indices < 0)):
            return indices
        if self.titles is None and self.ids.external_ids.dtype != pl.String:
            return indices
        if isinstance(keys, pl.Series):
            unknown_keys = keys.gather(unknown_rows).cast(pl.String)
        else:
            unknown_keys = pl.Series([str(keys[row]) for row in unknown_rows])
        # A number is always an id. Otherwise the unknown id 300 would match "300 (2007)".
        is_text = unknown_keys.cast(pl.Float64, strict=False).is_null()
        if not len(texts := unknown_keys.filter(is_text).unique().sort()):
            return indices
        matches = self._match_titles(texts)
        # "Alien (1979)" also names the id or title "Alien", unless that item has another year.
        if len(
            retried := np.flatnonzero((matches < 0) & texts.str.contains(_YEAR_SUFFIX).to_numpy())
        ):
            matches[retried] = self._match_without_year(texts.gather(retried))
        indices = indices.copy()
        indices[unknown_rows] = unknown_keys.replace_strict(texts, matches, default=-1).to_numpy()
        return indices

    def _match_without_year(self, texts: pl.Series) -> Ints:
        names = texts.str.replace(_YEAR_SUFFIX, "")
        is_number = names.cast(pl.Float64, strict=False).is_not_null().to_numpy()
        as_ids = np.where(is_number, -1, self.ids.encode(names))
        matches = np.where(as_ids >= 0, as_ids, self._match_titles(names, undated_only=True))
        given_years = texts.str.extract(_YEAR_SUFFIX).cast(pl.Float32).to_numpy()
        return np.where(np.abs(self._release_years[matches] - given_years) > 0, -1, matches)

    def _match_titles(self, texts: pl.Series, undated_only: bool = False) -> Ints:
        """Return the index of the item that each of `texts` is the title of, or -1."""
        if self.titles is None:
            return np.full(len(texts), -1, np.int32)
        variants = self._title_variants
        variants = variants.filter("is_undated") if undated_only else variants
        matches = (
            pl.DataFrame({"text": texts})
            .with_columns(variant=_normalize_title(pl.col("text")))
            .join(variants, "variant", how="left", maintain_order="left")
        )
        if len(ambiguous := matches.filter(pl.col("indices").list.len() > 1)):
            text, indices = ambiguous.select("text", "indices").row(0)
            examples = ", ".join(
                f"{self.titles[index]!r} (id {self.ids.external_ids[index]})"
                for index in indices[:_MAX_EXAMPLES]
            )
            raise CuveeError(f"the title {text!r} names {len(indices):,} items, such as {examples}")
        return matches["indices"].list.first().fill_null(-1).to_numpy(writable=True)

    @cached_property
    def _release_years(self) -> Floats:
        """The year in each title, or else in `years`, or else NaN."""
        years = np.full(len(self), np.nan, np.float32) if self.years is None else self.years
        if self.titles is None:
            return years
        in_title = self.titles.str.strip_chars().str.extract(_YEAR_SUFFIX).cast(pl.Float32)
        return in_title.fill_null(pl.Series(years)).to_numpy()

    @cached_property
    def _title_variants(self) -> pl.DataFrame:
        """The item indices of each variant. A full title takes precedence over a shortened one."""
        full = pl.col("full")
        without_brackets = full.str.replace(r"( ?\([^()]*\))+$", "")
        article_first = without_brackets.str.replace(r"^(.+), (the|an?)$", "$2 $1")
        year = pl.format("({})", pl.col("year").cast(pl.Int32, strict=False))
        return (
            pl.DataFrame({"full": self.titles, "year": self._release_years})
            .with_columns(_normalize_title(full), indices=pl.int_range(pl.len(), dtype=pl.Int32))
            .with_columns(
                without_brackets=without_brackets,
                article_first=article_first,
                with_year=without_brackets + " " + year,
                article_first_with_year=article_first + " " + year,
            )
            .unpivot(index=["indices", "year"], variable_name="form", value_name="variant")
            .filter(pl.col("variant") != "")
            .with_columns(is_full=pl.col("form") == "full")
            .filter(pl.col("is_full") == pl.col("is_full").max().over("variant"))
            .group_by("variant")
            .agg(pl.col("indices").unique().sort(), is_undated=pl.col("year").is_nan().all())
        )


def _normalize_title(text: pl.Expr) -> pl.Expr:
    """Remove case, accents and redundant whitespace."""
    unaccented = text.str.normalize("NFKD").str.replace_all(r"[\u0300-\u036f]", "")
    return unaccented.str.to_lowercase().str.replace_all(r"\s+", " ").str.strip_chars()
