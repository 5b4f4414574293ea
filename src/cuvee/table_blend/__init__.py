"""Blending a table of predictions from any software."""

from cuvee.table_blend.fitted import TableBlend
from cuvee.table_blend.training import blend_table

__all__ = ["TableBlend", "blend_table"]
