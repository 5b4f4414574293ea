"""Self-contained HTML reports, and a summary of a model for notebooks."""

from cuvee.report.page import render_notebook_summary, render_report, write_report

__all__ = ["render_notebook_summary", "render_report", "write_report"]
