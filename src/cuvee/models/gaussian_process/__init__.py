"""Gaussian process regression of each user's ratings, over items and time."""
