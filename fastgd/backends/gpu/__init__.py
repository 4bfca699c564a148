"""The GPU backend: the same score functions as on the CPU, evaluated by Triton kernels and PyTorch."""

import importlib.util

if not (importlib.util.find_spec("torch") and importlib.util.find_spec("triton")):
    raise ImportError("GPU arrays need PyTorch and Triton. Install fastgd's `gpu` extra.")
