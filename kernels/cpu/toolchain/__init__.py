"""Compiles, tries, caches and loads the kernels of `native`. Start at `library`.

The model's process imports only `library`, `cache`, `loader` and `pointers`. The rest runs in child processes.
"""
