"""Neighbourhood models: weighted sums over a user's other ratings, or an item's other raters."""
