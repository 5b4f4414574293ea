"""Global effects: a sequence of univariate regressions, each on the previous one's residuals."""
