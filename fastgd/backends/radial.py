"""The radial projection on the CPU."""

from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.caching import weak_memoize
from fastgd.kernels.compiler.processor import PANEL_ROWS
from fastgd.kernels.score.panels import Panels, pack_panels
from fastgd.kernels.score.radial import get_radial_kernel
from fastgd.kernels.simd.lanes import compute_scratch_size
from fastgd.scoring.radial import RadialProjection
from fastgd.validation.dtypes import FLOAT32


class _PackedProjection(NamedTuple):
    scales: Array  # the nonzero ones
    center: Array
    exponents: Panels  # x -> 2 x . l - |l|^2 for each centered landmark l
    coefficients: Panels


def project_radial(radial: RadialProjection, X: Array, working_dtype: np.dtype = FLOAT32) -> Array:
    """Return `radial` of the (n, p) rows `X` as a Fortran-ordered (n, r) float64 array, computed in `working_dtype`.

    A Fortran-ordered float64 `X` is not copied. The result for a row does not depend on the other rows.
    """
    packed = _pack_projection(radial, working_dtype)
    landmark_count = len(radial.landmarks)
    feature_count = len(packed.scales)
    scratch_size = compute_scratch_size(feature_count + landmark_count + 2 * PANEL_ROWS, working_dtype.itemsize)
    out = np.empty((radial.coefficients.shape[1], len(X)))
    columns = np.ascontiguousarray(X.T if feature_count == X.shape[1] else X.T[radial.scales != 0], np.float64)
    get_radial_kernel(working_dtype)(columns, *packed, np.empty(scratch_size, working_dtype), out)
    return out.T


@weak_memoize
def _pack_projection(radial: RadialProjection, dtype: np.dtype) -> _PackedProjection:
    is_used = radial.scales != 0  # the landmarks are zero in the other columns
    landmarks = radial.landmarks[:, is_used]
    center = landmarks.mean(axis=0)  # centering reduces the cancellation in the expanded square
    landmarks = landmarks - center
    exponents = pack_panels(2 * landmarks[None], np.zeros((1, len(center))), False, dtype)
    exponents.biases[: len(landmarks)] = -(landmarks**2).sum(axis=1)
    coefficients = pack_panels(radial.coefficients.T[None], np.zeros((1, len(landmarks))), False, dtype)
    return _PackedProjection(radial.scales[is_used].astype(np.float64), center, exponents, coefficients)
