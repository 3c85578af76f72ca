"""The CPU backend. `backend` and `fusions` `launch` the kernels in `native/`, which `toolchain/` compiles.

The toolchain's child processes import this file, so it must import nothing.
"""
