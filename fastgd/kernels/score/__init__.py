"""Kernels for prediction: `evaluation` is the general path, and reads a `packed_model`."""
