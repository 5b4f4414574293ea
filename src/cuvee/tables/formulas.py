"""Escaping of CSV text that a spreadsheet would evaluate as a formula."""

import polars as pl

_FORMULA_PREFIX = r"^['\s]*[=+\-@\t\r]"
_NUMBER = r"^[+-]?[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?$"


def escape_formula(text: pl.Expr) -> pl.Expr:
    """Prefix formulas with an apostrophe, which makes a spreadsheet treat them as text."""
    return pl.when(_is_formula(text)).then("'" + text).otherwise(text).name.keep()


def unescape_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    """Remove the apostrophes that `escape_formula` added."""
    text = pl.col(pl.String)
    is_escaped = text.str.starts_with("'") & _is_formula(text.str.slice(1))
    return frame.with_columns(pl.when(is_escaped).then(text.str.slice(1)).otherwise(text))


def _is_formula(text: pl.Expr) -> pl.Expr:
    return text.str.contains(_FORMULA_PREFIX) & ~text.str.contains(_NUMBER)
