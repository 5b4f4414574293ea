"""Comparing models and recipes on the same splits of one data set."""

from cuvee.cross_validation.api import cross_validate

__all__ = ["cross_validate"]
