"""The CPU kernels, in Numba, and their argument structs.

The model's process imports only `args`. Importing any other module compiles it, which `toolchain.build` does.
"""
