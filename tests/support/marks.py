"""Marks for the tests that need more than Python."""

import os
import shutil

import pytest
import torch

from hf_paged.kernels.flex import FlexBackend
from hf_paged.kernels.interface import LayerSpec

SPEC = LayerSpec(6, 2, 32, 16, torch.float32, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
CAN_COMPILE = FlexBackend().supports(SPEC) and bool(
    torch.cuda.is_available() or shutil.which(os.environ.get("CXX", "g++"))
)
compiles = pytest.mark.skipif(not CAN_COMPILE, reason="needs a C++ compiler, and a FlexAttention kernel for this CPU")
