"""Finds out, once for each structure of a model, whether it runs on the kernels."""
