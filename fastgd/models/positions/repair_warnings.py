"""The choice of a position whose unbatched estimator would emit a `RepairWarning`."""

import numpy as np

from fastgd.backends import batched
from fastgd.fitting.covariance.estimator import SampleSizeScope
from fastgd.models.positions.position_models import PositionModels


def find_warning_position(models: PositionModels) -> int | None:
    """Return the flat position index of `models` most likely to emit `RepairWarning`, or None if none can.

    Only the repair of a full-rank covariance warns, so positions with more directions than rows are excluded.
    """
    if not any(np.count_nonzero(batch.get_diagnostic(batched.REPAIRED)) for batch in models.group_models):
        return None
    direction_counts = models.get_diagnostic(batched.DIRECTION_COUNT)
    degrees_of_freedom = np.maximum(models.group_moments[0].sample_counts - 1, 0)
    max_rank = (
        degrees_of_freedom.max()
        if models.config.method.sample_size_scope is SampleSizeScope.CLASS
        else degrees_of_freedom.sum()
    )
    is_candidate = (models.get_diagnostic(batched.REPAIRED) > 0) & (direction_counts <= np.ceil(max_rank))
    if not is_candidate.any():
        return None
    # The others are usually singular.
    is_preferred = is_candidate & (models.get_diagnostic(batched.NEEDS_FALLBACK) == 0)
    return int(((is_preferred if is_preferred.any() else is_candidate) * direction_counts).argmax())
