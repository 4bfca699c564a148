"""The transform from a squared distance to a Student-t deviance, for NumPy, PyTorch and the kernels."""

from collections.abc import Callable
from typing import Any


def apply_student_transform(distances: Any, df: Any, power: Any, base: Any, log1p: Callable[[Any], Any]) -> Any:
    """Return `base + power * log(1 + distances / df)`, with broadcasting.

    `log1p` is that of the operands' library: `np.log1p`, `torch.log1p` or the kernels' vector version.
    """
    return log1p(distances * (1 / df)) * power + base
