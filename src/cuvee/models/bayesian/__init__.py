"""Bayesian matrix factorization by Gibbs sampling. `model.py` has the formula."""
