"""Memory that hf_paged gives back leaves the process, on the default pool and under vAttention."""

import gc
import sys

import psutil
import pytest

import hf_paged
from tests.support.models import batch, tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's virtual memory calls")
MIB = 1 << 20


def resident():
    return psutil.Process().memory_info().rss


@pytest.mark.sweep
@pytest.mark.parametrize("backend", ["cpu", "virtual"])
@pytest.mark.parametrize("how", ["release", "disable", "delete"])
def test_resident_memory_falls(backend, how):
    gc.collect()
    model = tiny(num_attention_heads=16, num_key_value_heads=16, head_dim=128)  # 32 KiB of KV for each token
    hf_paged.enable(model, backend=backend, max_batch_tokens=2048)
    assert hf_paged.stats(model).committed_bytes == 0
    model.generate(**batch(*[128] * 16), max_new_tokens=2)
    before = resident()
    assert 64 * MIB <= hf_paged.stats(model).committed_bytes < 128 * MIB
    if how == "delete":
        del model
        gc.collect()
    else:
        getattr(hf_paged, how)(model)
    assert before - resident() > 56 * MIB
