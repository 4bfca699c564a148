"""Scheduling of kernel calls. Only this package knows about threads, tiles and devices.

`dispatch` selects the backend for an array: `cpu`, `dask_arrays` or `gpu`. The last two are imported on first use.
All follow the limits in `precision`. `linear_algebra` distributes stacks of matrices over `threads`, while `blas`
limits BLAS to one thread. `batched` runs the kernels for many small models, and `fused_fit` for one.
"""
