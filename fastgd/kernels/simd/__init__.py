"""Primitives that emit LLVM vector code: arithmetic, micro-kernels, transposition and quantization."""
