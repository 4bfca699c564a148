"""The epilogue: one kernel reduces scores to outputs, and flags the rows that need higher precision."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from fastgd.arrays import Array
from fastgd.backends import precision
from fastgd.backends.gpu import kernels
from fastgd.backends.gpu.arrays import TENSOR_DTYPES, Tensor, choose_block_size, count_blocks, to_device
from fastgd.kernels.score.packed_model import NEGLIGIBLE_DEVIANCE_DIFFERENCE
from fastgd.scoring.outputs import OutputKind
from fastgd.scoring.queries import ScoreQuery
from fastgd.scoring.student import apply_student_transform

# A kernel can read a global only if it is a constexpr.
_LABEL = tl.constexpr(int(OutputKind.LABEL))
_PROBABILITIES = tl.constexpr(int(OutputKind.PROBABILITIES))
_LOG_SUM_EXP = tl.constexpr(int(OutputKind.LOG_SUM))
_DEVIANCES = tl.constexpr(int(OutputKind.DEVIANCES))
_MINIMUM = tl.constexpr(int(OutputKind.LOWEST))
_DIFFERENCE = tl.constexpr(int(OutputKind.DIFFERENCE))


class Epilogue:
    """Reduces the scores of `query` to its outputs. It does not reference `query`, so `weak_memoize` can cache it."""

    def __init__(self, query: ScoreQuery, device: Any, output_dtype: np.dtype, working_dtype: np.dtype) -> None:
        def to_tensor(values: Any) -> Tensor:
            return to_device(np.asarray(values, np.float64), device, TENSOR_DTYPES[working_dtype])

        self.output_kind = query.output_kind
        self.segments = query.segments
        # The Student-t transform is monotonic, so it changes a label only in a mixture.
        self.student = query.student_transform if query.segments or query.output_kind != OutputKind.LABEL else None
        self.offsets = to_tensor(query.offsets)
        self.zeros = to_tensor(np.zeros(query.score_function.output_count))
        self.factor = to_tensor([1 if query.output_kind == OutputKind.LOG_SUM else query.factor])
        self.one = to_tensor([1])
        self.bounds = to_tensor(
            [
                precision.get_deviance_limit(query, working_dtype),
                precision.get_overflow_limit(output_dtype, working_dtype),
                precision.get_square_sum_limit(query, working_dtype),
                NEGLIGIBLE_DEVIANCE_DIFFERENCE,
            ]
        )
        if query.segments:
            self.component_indices, self.padding_mask = (
                to_device(array, device) for array in _index_components(query.segments.starts)
            )

    def __call__(self, scores: Tensor, minuends: Tensor | None, out: Tensor, recompute_mask: Tensor) -> None:
        """Write the outputs for `scores`, (n, K), to `out`, and the rows to recompute to `recompute_mask`, (n,)."""
        if not (self.student or self.segments):
            self._launch_kernel(self.output_kind, scores, minuends, self.offsets, self.factor, out, recompute_mask)
            return
        deviances = torch.empty_like(scores)
        self._launch_kernel(OutputKind.DEVIANCES, scores, minuends, self.offsets, self.one, deviances, recompute_mask)
        self._launch_kernel(
            self.output_kind,
            self._compute_class_deviances(deviances),
            None,
            self.zeros,
            self.factor,
            out,
            torch.empty_like(recompute_mask),
        )

    def _launch_kernel(self, output_kind: OutputKind, scores: Tensor, *tensors: Tensor) -> None:
        n, class_count = scores.shape
        block_classes = choose_block_size(class_count, 256)
        block_rows = 1024 // block_classes
        reduce_scores[count_blocks(n, block_rows),](
            scores,
            *tensors,
            self.bounds,
            n,
            class_count,
            int(output_kind),
            block_rows,
            block_classes,
            **kernels.LAUNCH_OPTIONS,
        )

    def _compute_class_deviances(self, deviances: Tensor) -> Tensor:
        """Return `deviances` (n, components) reduced to one per class, (n, K), after any Student-t transform."""
        if student := self.student:
            deviances = apply_student_transform(deviances, student.df, student.power, student.base, torch.log1p)
        if self.segments is None:
            return deviances
        components = deviances[:, self.component_indices].masked_fill_(self.padding_mask, np.inf)
        return (
            components.mul_(-0.5).logsumexp(2).mul_(-2) if self.segments.use_logsumexp else components.amin(2)
        ).contiguous()


def _index_components(starts: Array) -> tuple[Array, Array]:
    """Return each class's component indices, (K, max component count), and their padding mask, given `starts`."""
    component_counts = np.diff(starts)[:, None]
    ranks = np.arange(component_counts.max())
    return starts[:-1, None] + ranks % component_counts, ranks >= component_counts


@triton.jit(do_not_specialize=["n"])
def reduce_scores(
    scores: tl.tensor,
    minuends: tl.tensor,
    offsets: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    recompute_mask: tl.tensor,
    bounds: tl.tensor,
    n: int,
    class_count: int,
    OUTPUT_KIND: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
) -> None:
    """Write the `OUTPUT_KIND` reduction of `scores + offsets` to `out`, and set `recompute_mask`.

    The scalars in `factors` and `bounds` are passed as tensors, since Triton rounds a Python float to float32.
    """
    i = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    starts = tl.minimum(i, n - 1)[:, None] * class_count
    row_mask = i < n
    factor = tl.load(factors)
    lanes = tl.arange(0, BLOCK_CLASSES)[None, :]
    row_pointers = scores + starts

    magnitudes = tl.zeros((BLOCK_ROWS, BLOCK_CLASSES), factor.dtype)
    lane_argmin = tl.zeros((BLOCK_ROWS, BLOCK_CLASSES), tl.int32)
    lane_min = magnitudes + float("inf")
    inexact_min = magnitudes + float("inf")
    for start in range(0, class_count, BLOCK_CLASSES):
        k = start + lanes
        score = tl.load(row_pointers + k, mask=k < class_count, other=0)
        deviance = score + tl.load(offsets + k, mask=k < class_count, other=float("inf"))
        magnitudes = magnitudes + tl.abs(score)
        lane_argmin = tl.where(deviance < lane_min, k, lane_argmin)
        lane_min = tl.minimum(deviance, lane_min)
        if minuends is not None:
            is_inexact = tl.load(minuends + starts + k, mask=k < class_count, other=0) > tl.load(bounds + 2)
            inexact_min = tl.where(is_inexact, tl.minimum(deviance, inexact_min), inexact_min)
        if OUTPUT_KIND == _DEVIANCES:
            tl.store(out + starts + k, deviance * factor, mask=row_mask[:, None] & (k < class_count))
    minimum = tl.min(lane_min, 1)
    is_accurate = (tl.abs(minimum) < tl.load(bounds)) & (tl.sum(magnitudes, 1) < tl.load(bounds + 1))
    if minuends is not None:
        is_accurate &= tl.min(inexact_min, 1) >= minimum + tl.load(bounds + 3)
    tl.store(recompute_mask + i, ~is_accurate, mask=row_mask)

    if OUTPUT_KIND == _LABEL:  # ties go to the first class
        tl.store(out + i, tl.min(tl.where(lane_min > minimum[:, None], class_count - 1, lane_argmin), 1), mask=row_mask)
    elif OUTPUT_KIND == _MINIMUM:
        tl.store(out + i, minimum * factor, mask=row_mask)
    elif OUTPUT_KIND == _DIFFERENCE:
        difference = (tl.load(row_pointers + 1) + tl.load(offsets + 1)) - (tl.load(row_pointers) + tl.load(offsets))
        tl.store(out + i[:, None], difference * factor, mask=row_mask[:, None])
    elif OUTPUT_KIND != _DEVIANCES:
        odds = tl.zeros_like(magnitudes)
        for start in range(0, class_count, BLOCK_CLASSES):
            odds += tl.exp(_compute_log_odds(row_pointers, offsets, start + lanes, class_count, minimum, factor))
        total = tl.sum(odds, 1)
        if OUTPUT_KIND == _LOG_SUM_EXP:
            tl.store(out + i, tl.log(total) - 0.5 * minimum, mask=row_mask)
        else:
            normalizer = 1 / total[:, None] if OUTPUT_KIND == _PROBABILITIES else tl.log(total)[:, None]
            for start in range(0, class_count, BLOCK_CLASSES):
                k = start + lanes
                log_odds = _compute_log_odds(row_pointers, offsets, k, class_count, minimum, factor)
                value = tl.exp(log_odds) * normalizer if OUTPUT_KIND == _PROBABILITIES else log_odds - normalizer
                tl.store(out + starts + k, value, mask=row_mask[:, None] & (k < class_count))


@triton.jit
def _compute_log_odds(
    row_pointers: tl.tensor, offsets: tl.tensor, k: tl.tensor, class_count: int, minimum: tl.tensor, factor: tl.tensor
) -> tl.tensor:
    """Return `-factor / 2 * (deviance - minimum)` for the classes `k`: the log odds against each row's best class."""
    deviance = tl.load(row_pointers + k, mask=k < class_count, other=0) + tl.load(
        offsets + k, mask=k < class_count, other=float("inf")
    )
    return (deviance - minimum[:, None]) * (-0.5 * factor)
