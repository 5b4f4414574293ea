"""The graph of base models, and its training on folds."""
