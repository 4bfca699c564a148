"""Compilation and caching of kernels. No other package imports from `numba.core`.

`compilation` is the compilation policy, and `cache` the disk cache. `pipeline` selects Numba's stock passes or the
custom ones in `passes` and `lowering`. `emitter` has the utilities for primitives, `target` the remaining Numba
internals that they use, and `processor` the tile shapes.
"""
