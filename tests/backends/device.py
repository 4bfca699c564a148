"""The test device: a GPU if available, or else the CPU under Triton's interpreter. Skips without the gpu extra."""

import os

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="needs the gpu extra")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported
pytest.importorskip("triton", reason="needs the gpu extra")
requires_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="requires a CUDA GPU")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # the interpreter computes with NumPy


def to_tensor(X, dtype=None):
    """Return a contiguous tensor with the values of X on `DEVICE`."""
    return torch.from_numpy(np.ascontiguousarray(X)).to(DEVICE, dtype)
