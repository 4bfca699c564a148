"""Basis expansion on the CPU."""

import numpy as np

from fastgd.arrays import Array
from fastgd.kernels.score.interpolation import SCRATCH_ROW_COUNT, get_interpolation_kernel
from fastgd.scoring.basis import Basis
from fastgd.validation.dtypes import FLOAT64


def expand_basis(basis: Basis, X: Array, dtype: np.dtype = FLOAT64) -> Array:
    """Return the outputs of `basis` for the encoded rows `X`, as a Fortran-ordered (n, output_count) array of `dtype`.

    They are computed in float64, where they are finite. The kernel releases the GIL.
    """
    out = np.empty((basis.output_count, len(X)), dtype)
    get_interpolation_kernel(out.dtype)(
        np.asarray(X, np.float64),
        basis.columns,
        basis.knot_counts,
        basis.widths,
        basis.knots,
        basis.values,
        out,
        np.empty((2, SCRATCH_ROW_COUNT), np.int64),
        np.empty(SCRATCH_ROW_COUNT),
    )
    return out.T
