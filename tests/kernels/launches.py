"""Lets a test see, change or refuse each launch of a Triton kernel."""

from hf_paged.kernels.triton.launcher import Launcher


def launch(kernel, grid, **arguments):
    kernel[grid](**arguments)


def intercept(monkeypatch, hook):
    """`hook` is called as `launch` is, and in its place."""

    def call(launcher, grid, **first):
        hook(launcher._kernel, grid, **first, **launcher._constants)

    monkeypatch.setattr(Launcher, "__call__", call)
