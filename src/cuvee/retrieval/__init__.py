"""Scores of items for a batch of queries, and the retrieval of candidates from them."""
