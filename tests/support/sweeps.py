"""Long sweeps run whole with HF_PAGED_SLOW_TESTS=1. Otherwise a fixed share of each runs."""

import os

import pytest

SLOW = os.environ.get("HF_PAGED_SLOW_TESTS") == "1"
slow = pytest.mark.skipif(not SLOW, reason="set HF_PAGED_SLOW_TESTS=1")


def share(cases, every=4):
    return list(cases)[:: 1 if SLOW else every]
