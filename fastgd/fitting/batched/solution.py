"""The score functions of a position group, in a format that is independent of the CPU's SIMD width."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import batched
from fastgd.scoring.score_function import ScoreFunction


@dataclass(eq=False)
class GroupSolution:
    """A batch of P score functions for the classes that have rows, with the diagnostics that a file stores."""

    score_function: ScoreFunction
    offsets: Array  # (P, K), infinite where the prior is zero
    direction_counts: Array  # (P,), like the remaining fields
    repaired: Array
    max_mean_distances: Array  # with `cancellation_bounds`, these determine whether float32 is accurate enough
    cancellation_bounds: Array

    @classmethod
    def from_packed(cls, model: batched.BatchedModel, position_count: int, d: int) -> GroupSolution:
        """Unpack `model`, which interleaves `position_count` models of `d` features across SIMD lanes."""
        diagnostics = batched.deinterleave_lanes(model.diagnostics, position_count)
        return cls(
            batched.unpack_score_function(model, position_count, d),
            batched.deinterleave_lanes(model.offsets, position_count),
            direction_counts=diagnostics[:, batched.DIRECTION_COUNT].astype(np.int64),
            repaired=diagnostics[:, batched.REPAIRED] > 0,
            max_mean_distances=diagnostics[:, batched.MAX_MEAN_DISTANCE],
            cancellation_bounds=diagnostics[:, batched.CANCELLATION_BOUND],
        )

    def to_packed(self) -> batched.BatchedModel:
        """Return this solution as a `BatchedModel`, interleaved across SIMD lanes for the kernels."""
        diagnostics = np.zeros((len(self.offsets), batched.DIAGNOSTIC_COUNT))
        diagnostics[:, batched.DIRECTION_COUNT] = self.direction_counts
        diagnostics[:, batched.REPAIRED] = self.repaired
        diagnostics[:, batched.MAX_MEAN_DISTANCE] = self.max_mean_distances
        diagnostics[:, batched.CANCELLATION_BOUND] = self.cancellation_bounds
        return batched.pack_model(self.score_function, self.offsets, diagnostics)

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> GroupSolution:
        """Return the solution that `to_arrays` serialized."""
        biases = arrays.get("biases")
        score_function = ScoreFunction.from_batch(
            arrays["centre"], arrays["weights" if biases is None else "triangles"], biases
        )
        return cls(
            score_function,
            arrays["offsets"],
            arrays["directions"],
            arrays["repaired"],
            arrays["farthest"],
            arrays["terms"],
        )

    def to_arrays(self) -> dict[str, Array]:
        """Return a dict from each key of the saved-file format to its array, for `from_arrays`."""
        score_function = self.score_function
        if score_function.factor_biases is None:
            assert score_function.projection is not None
            weights = {"weights": score_function.projection}
        else:
            weights = {"triangles": score_function.extract_triangles(), "biases": score_function.factor_biases}
        return weights | {
            "centre": score_function.center,
            "offsets": self.offsets,
            "directions": self.direction_counts,
            "repaired": self.repaired,
            "farthest": self.max_mean_distances,
            "terms": self.cancellation_bounds,
        }

    def __reduce__(self) -> Any:
        return GroupSolution.from_arrays, (self.to_arrays(),)  # triangles take half the size of square factors
