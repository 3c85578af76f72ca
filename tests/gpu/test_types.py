"""The sweep of every causal LM type, on a real GPU."""

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests import sweep
from tests.pretend import machine as pretend

pytestmark = pytest.mark.skipif(pretend.installed, reason="too slow for the pretend device")


@pytest.mark.parametrize("model_type", sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
def test_type(model_type):
    result = sweep.examine(model_type, device="cuda")
    print(result)
    if result.route == "skipped":
        pytest.skip(result.reason)
    assert result.right, result
    assert result.route == sweep.examine(model_type).route, "it takes another route on a CPU"
    assert result.backend == ("triton" if result.route == "continuous" else None)
