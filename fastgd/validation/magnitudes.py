"""Detection of columns whose squares overflow or underflow float64, and the error for scores that overflow."""

import numpy as np

from fastgd.arrays import Array
from fastgd.validation.feature_names import ColumnError

MIN_MAGNITUDE = 1e-135
_MAX_MAGNITUDE = 1e150
NEGLIGIBLE_SCALE = 1e-20  # a column whose scale is below this fraction of the median scale is treated as constant


class ScoreOverflowError(ValueError):
    """A finite row is so far from the training data that its scores overflow, or cannot be told apart."""


def check_magnitudes(magnitudes: Array, total_weight: float) -> None:
    """Raise ColumnError if a column's sum of squares can overflow or underflow float64.

    `magnitudes` is each column's maximum absolute value, and `total_weight` the sum of the sample weights.
    """
    max_magnitude = _MAX_MAGNITUDE / max(total_weight, 1) ** 0.5
    is_invalid = (magnitudes > max_magnitude) | ((magnitudes > 0) & (magnitudes < MIN_MAGNITUDE))
    if is_invalid.any():
        is_invalid &= magnitudes > NEGLIGIBLE_SCALE * compute_lower_median(magnitudes[magnitudes > 0])
    if is_invalid.any():
        j = int(is_invalid.argmax())
        raise ColumnError(
            f"Column {{column}} of X has values of magnitude {magnitudes[j]:.3g}, whose squares "
            f"{'overflow' if magnitudes[j] > 1 else 'underflow'} float64. Rescale that column or, if "
            "that is a no-data value, remove its rows.",
            j,
        )


def compute_lower_median(scales: Array) -> float:
    """Return the lower median of `scales`, or 0 if empty. For two columns it is the smaller, so both are retained."""
    return float(np.sort(scales)[(scales.size - 1) // 2]) if scales.size else 0.0
