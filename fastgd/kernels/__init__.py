"""Numba kernels. They release the GIL, allocate nothing and validate nothing: callers pass the correct shapes.

Each subpackage builds on the earlier ones:

- `compiler` compiles and caches kernels, and selects the processor's tile shape.
- `simd` has the primitives, which emit LLVM vector code: arithmetic, micro-kernels, transposition and quantization.
- `fit` and `score` have the entry points that Python calls, with their helpers and routines. A helper is inlined. A
  routine is compiled separately, when a kernel first calls it.
- `batched` fits and scores many small models, one per lane.

`catalog` lists every entry point. In a kernel, an index is never negative.

The input is a matrix `X` with any strides, and `displacements`: the bytes to add to the address of each column. They
are zero except for a data frame whose columns are separate allocations.

The shared data structure is the *tile*: a (depth, lanes) array whose last axis fills a few vector registers. In
scoring, each lane is a sample and each tile row a feature; in fitting it is the reverse. Tiles are stacked in
C-ordered (tile count, depth, lanes) views of a scratch buffer that the caller allocates.
"""
