"""Reads the dtype and vector unit to compile for from the environment. The kernels see them as constants."""

import os

DTYPE = os.environ.get("HF_PAGED_BUILD_DTYPE", "float32")
LANES = int(os.environ.get("HF_PAGED_BUILD_LANES", "8"))  # floats in a vector
REGISTERS = int(os.environ.get("HF_PAGED_BUILD_REGISTERS", "16"))  # vector registers
FORMAT = os.environ.get("HF_PAGED_BUILD_FORMAT", "")  # of quantized weights, or KV. Only their kernels are then built
INT8 = FORMAT == "int8"
PER_BYTE = 2 if FORMAT.endswith("codes") else 1  # a weight of 4-bit codes is addressed by bytes
WEIGHT_DTYPE = "int8" if INT8 else "uint8" if FORMAT else DTYPE
PAIRS = DTYPE == "bfloat16" and os.environ.get("HF_PAGED_BUILD_PAIRS") == "1"  # multiplied two at a time
PER_WORD = 2 if PAIRS else 1  # numbers in the 32 bits that a lane multiplies
DTYPE_BYTES = 4 if DTYPE == "float32" else 2
WEIGHT_BYTES = 1 if FORMAT else DTYPE_BYTES
