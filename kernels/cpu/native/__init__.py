"""The kernels, in Numba, and the program that compiles them.

Only `jobs` and `loader` are imported by the model's process. The rest is imported by the processes that compile the
kernels and try them, as a top-level package so that they start without torch: hence the relative imports.
"""
