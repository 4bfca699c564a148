"""The optional arrays of statistics that have lost rows or classes."""

import numpy as np

from fastgd.arrays import Array
from fastgd.fitting.moments.rounding import RoundingErrors
from fastgd.fitting.moments.scatter import DiagonalScatter
from fastgd.io.reader import ANY_LENGTH, ArrayReader, prefix_keys


def serialize_rounding_errors(prefix: str, errors: RoundingErrors | None) -> dict[str, Array]:
    """Return the arrays of `errors` under `prefix`, or an empty dict if it is None."""
    if errors is None:
        return {}
    return prefix_keys(
        prefix, {"counts": errors.weight_sums, "sums": errors.sums, "diagonals": errors.scatter.diagonals}
    )


def read_rounding_errors(
    reader: ArrayReader, prefix: str, class_count: int, pooled: bool, d: int
) -> RoundingErrors | None:
    """Return the errors of `d` columns under `prefix`, or None if `reader` has none."""
    if f"{prefix}/counts" not in reader:
        return None
    return RoundingErrors(
        reader.read_array(f"{prefix}/counts", (class_count,), low=0),
        reader.read_array(f"{prefix}/sums", (class_count, d), low=0),
        DiagonalScatter(reader.read_array(f"{prefix}/diagonals", (1 if pooled else class_count, d), low=0)),
    )


def read_dropped_classes(reader: ArrayReader) -> Array:
    """Return the (2, m) weight sums and sample counts of the classes that remain only in the pooled scatter."""
    totals = reader.read_optional_array("statistics/dropped_classes", (2, ANY_LENGTH), low=0)
    return np.empty((2, 0)) if totals is None else totals
