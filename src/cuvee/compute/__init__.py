"""Numerical infrastructure: compiled kernels, threads, random numbers and small solvers."""
