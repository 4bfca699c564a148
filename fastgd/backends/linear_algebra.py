"""Linear algebra on stacks of matrices. Callers specify the computation, and this module assigns the threads."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fastgd.arrays import Array
from fastgd.backends.blas import limit_blas_threads
from fastgd.backends.cpu.accumulation import accumulate_rows, allocate_sums
from fastgd.backends.cpu.pruning import compute_pruning_order as compute_pruning_order
from fastgd.backends.cpu.segments import run_segmented_query as run_segmented_query
from fastgd.backends.cpu.segments import sparsify_responsibilities as sparsify_responsibilities
from fastgd.backends.threads import (
    MAX_KERNEL_CALL_CYCLES,
    MIN_CYCLES_PER_THREAD,
    allowed_jobs,
    get_thread_count,
    map_threads,
    run_interruptible_tasks,
)
from fastgd.chunking import ChunkBudget, iterate_chunks
from fastgd.kernels.fit.cholesky import (
    CHOLESKY_BLOCK_SIZE,
    CholeskyOutput,
    allocate_cholesky_scratch,
    get_cholesky_kernel,
)
from fastgd.kernels.fit.cholesky import MatrixTerms as MatrixTerms
from fastgd.kernels.fit.moments import RunningMoments

_MIN_BLAS_THREADED_SIZE = 2048  # elements; BLAS starts no threads for fewer
_MIN_THREADED_ORDER = 25  # for smaller matrices, the interpreter takes longer than LAPACK


def get_allowed_thread_count() -> int:
    """Return the thread count for the `n_jobs` value in the context variable `allowed_jobs`."""
    return get_thread_count(allowed_jobs.get())


@limit_blas_threads
def map_matrices[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], matrix_order: int
) -> list[Result]:
    """Return `[function(item) for item in items]`, on threads if `matrix_order` is at least `_MIN_THREADED_ORDER`."""
    return map_threads(function, items, get_allowed_thread_count() if matrix_order >= _MIN_THREADED_ORDER else 1)


def map_matrix_batches[Result](
    function: Callable[[slice], Result], matrix_count: int, matrix_size: int
) -> list[Result]:
    """Return `function(span)` for slices of `matrix_count` matrices of `matrix_size` elements, computed on threads."""
    if 0 < matrix_count * matrix_size < _MIN_BLAS_THREADED_SIZE:
        return [function(slice(0, matrix_count))]
    return map_matrices(
        function, iterate_chunks(matrix_count, matrix_size, ChunkBudget.L3_CACHE // 2), _MIN_THREADED_ORDER
    )


def add_outer_products(stack: Array, vectors: Array, matrix_indices: Array) -> None:
    """Add the outer product of each row `vectors[i]` with itself to `stack[matrix_indices[i]]`, in place."""
    sums = allocate_sums(len(stack), stack.shape[1], 0)._replace(scatter=stack)
    sums.weight_sums[:] = 1e300  # with this weight the class means stay at zero, so the products are not centered
    if vectors.size:
        accumulate_rows(sums, vectors, matrix_indices.astype(np.int32), None, allowed_jobs.get())


def compute_indexed_sums(
    X: Array, row_indices: Array | None, codes: Array, weights: Array, class_count: int, matrix_count: int
) -> RunningMoments:
    """Return the class sums of `X[row_indices]`, or of all `X` if that is None. Rows are gathered in chunks."""
    sums = allocate_sums(class_count, X.shape[1], matrix_count)
    for span in iterate_chunks(len(codes), X.shape[1], 2 * ChunkBudget.HOST_MEMORY):
        chunk = X[span] if row_indices is None else X.take(row_indices[span], axis=0)
        accumulate_rows(sums, chunk, codes[span].astype(np.int32, copy=False), weights[span], allowed_jobs.get())
    return sums


class InverseCholesky(NamedTuple):
    """Inverse Cholesky factors with the columns permuted by `order`. The other fields are as in `CholeskyOutput`."""

    order: Array
    inverse_factors: Array
    pivots: Array
    pivot_tolerances: Array


def compute_inverse_cholesky(
    terms: MatrixTerms, scales: Array, tolerances: Array, order: Array | None = None
) -> InverseCholesky:
    """Return the inverse factors of the matrices of `terms`, with `tolerances` (matrices, d) in units of `scales` (d,).

    The columns are eliminated in `order`, of shape (d,), or else in their own.
    """
    order = np.arange(len(scales)) if order is None else order
    factors = _factorize_stack(terms, order, scales, tolerances, computes_inverse=True)
    return InverseCholesky(order, factors.inverse_factors, factors.pivots, factors.pivot_tolerances)


def exceeds_tolerances(terms: MatrixTerms, scales: Array, tolerances: Array) -> bool:
    """Return whether each matrix of `terms` minus `diag(tolerances * scales**2)` has only nonzero Cholesky pivots.

    This takes half the time of `compute_inverse_cholesky`.
    """
    shifted_terms = terms._replace(
        diagonal_loading=(terms.diagonal_loading if terms.diagonal_loading.size else 0) - tolerances * scales**2
    )
    factors = _factorize_stack(shifted_terms, np.arange(len(scales)), scales, tolerances, computes_inverse=False)
    return bool(factors.pivots.all())


def _factorize_stack(
    terms: MatrixTerms, order: Array, scales: Array, tolerances: Array, computes_inverse: bool
) -> CholeskyOutput:
    terms = MatrixTerms(*(term if term.flags.carray else term.copy() for term in terms))
    matrix_count = len(terms.scatter)
    d = order.size
    whiteners = np.empty((matrix_count * computes_inverse, d, d))
    factors = CholeskyOutput(whiteners, np.empty((matrix_count, d)), np.empty((matrix_count, d)), computes_inverse)
    inverse_scales = 1 / scales[order]
    tolerances = tolerances.take(order, axis=1)
    kernel = get_cholesky_kernel()
    block_count = -(-d // CHOLESKY_BLOCK_SIZE)
    cycles_per_matrix = d**3 // 20 + 8 * d**2 + 1
    if matrix_count * cycles_per_matrix < 2 * MIN_CYCLES_PER_THREAD:
        scratch = allocate_cholesky_scratch(d)
        kernel(terms, order, inverse_scales, tolerances, factors, (0, matrix_count), (0, block_count), scratch)
        return factors

    def factorize_span(matrices: slice) -> Iterator[None]:
        scratch = allocate_cholesky_scratch(d)
        matrix_range = matrices.start, matrices.stop
        for blocks in iterate_chunks(block_count, cycles_per_matrix, block_count * MAX_KERNEL_CALL_CYCLES):
            block_range = blocks.start, blocks.stop
            kernel(terms, order, inverse_scales, tolerances, factors, matrix_range, block_range, scratch)
            yield

    matrices_per_task = min(4 * MIN_CYCLES_PER_THREAD // cycles_per_matrix, matrix_count // 2)
    run_interruptible_tasks(
        [factorize_span(span) for span in iterate_chunks(matrix_count, 1, matrices_per_task)],
        get_allowed_thread_count(),
    )
    return factors
