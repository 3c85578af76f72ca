"""Two pretend CUDA devices on a CPU build of torch: ordinary tensors whose device is `cuda:N`, over host memory.

`python -m tests.pretend MODULE [arguments]` runs a module on them. Setting them up cannot be undone, so that takes a
process of its own. They have no CUDA numerics and no speed. They do enforce what a GPU enforces, and report what a GPU
would let pass in silence: `machine.py` lists it.
"""
