"""A causal Transformer over histories. It trains with PyTorch, and scores with NumPy."""
