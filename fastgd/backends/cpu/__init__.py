"""The CPU backend.

`accumulation` and `scheduler` split the rows into chunks for the thread pool. A `scorer` evaluates one chunk, with a
model from `packing`, and `top_k` ranks its scores. `fast_paths` is the table of alternatives to those general paths:
`pruning`, `float32_screening`, `integer_screening` (with `quantization`), `nearest_class` and `sparse_projection`.
`segments`, `leave_one_out` and `missing_values` drive the specialized kernels.
"""
