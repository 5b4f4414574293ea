"""Sequence models: they score the next item from the order of a history."""
