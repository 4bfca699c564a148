"""Access to the rows of a SciPy sparse matrix or array."""

import functools

import numpy as np

from fastgd.arrays import Array, Data


class SparseReader:
    """The `read` function of `Rows` for a sparse `matrix`, which a backend may also read without densifying it."""

    def __init__(self, matrix: Data, dtype: np.dtype) -> None:
        if matrix.dtype == bool and not getattr(matrix, "has_canonical_format", True):
            matrix = matrix.tocsr(copy=True)
            matrix.sum_duplicates()  # duplicate Boolean entries are combined by `or`, whereas a kernel adds them
        self.matrix = matrix if matrix.format in ("csr", "csc", "coo") else matrix.tocsr()
        self.dtype = dtype

    @functools.cached_property
    def csr_matrix(self) -> Data:
        """`matrix` in CSR format, which is converted on first use."""
        return self.matrix.tocsr()

    @property
    def has_nan(self) -> bool:
        """Whether `matrix` stores a NaN."""
        return bool(np.isnan(self.matrix.data).any())

    def __call__(self, start: int, stop: int) -> Array:
        """Return the rows from `start` to `stop` as a dense array of `dtype`."""
        matrix = self.csr_matrix
        is_whole_matrix = start == 0 and stop >= matrix.shape[0]  # slicing would take most of a small call
        return np.require((matrix if is_whole_matrix else matrix[start:stop]).toarray(), self.dtype)
