"""Runs a test's body in a forked child, so that a crash fails only that test."""

import functools
import multiprocessing
from collections.abc import Callable

import pytest
import torch


def in_child(test: Callable[..., None]) -> Callable[..., None]:
    def body(arguments: dict[str, object]) -> None:
        torch.set_num_threads(1)  # torch's threads stayed in the parent
        test(**arguments)

    @functools.wraps(test)
    def run(**arguments: object) -> None:
        child = multiprocessing.get_context("fork").Process(target=body, args=(arguments,), daemon=True)
        child.start()
        child.join(600)
        child.kill()
        assert child.exitcode == 0

    return pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")(run)
