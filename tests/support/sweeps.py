"""A test that is marked `sweep` runs a quarter of its cases, and all of them with HF_PAGED_SLOW_TESTS=1.

HF_PAGED_TEST_SHARE, from 0 to 3, says which quarter. CI takes the next one at each commit.
"""

import os
import random

import pytest

SLOW = os.environ.get("HF_PAGED_SLOW_TESTS") == "1"
SHARES, SHARE = 4, int(os.environ.get("HF_PAGED_TEST_SHARE", "0"))
slow = pytest.mark.skipif(not SLOW, reason="set HF_PAGED_SLOW_TESTS=1")


def share(cases, seed=""):
    cases = list(cases)
    if SLOW:
        return cases
    order = random.Random(seed).sample(range(len(cases)), len(cases))
    count = min(SHARES, len(cases))
    return [cases[index] for index in sorted(order[SHARE % count :: count])]
