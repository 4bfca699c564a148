"""Kernels for fitting: moments, Cholesky factors, downdates, responsibilities and row hashes."""
