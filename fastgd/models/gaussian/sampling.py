"""Random sampling from a fitted model."""

import numpy as np

from fastgd.arrays import Array
from fastgd.backends import linear_algebra
from fastgd.caching import weak_memoize
from fastgd.chunking import ChunkBudget, iterate_chunks
from fastgd.fitting.factorization.layouts import extract_class_distance
from fastgd.fitting.factorization.whitening import Factorization, unwhiten_vectors, whiten_vectors
from fastgd.models.gaussian.model import GaussianModel
from fastgd.scoring.score_function import ScoreFunction, ScoreKind, expand_columns
from fastgd.validation.memory import check_memory

_MAX_DENSE_RATIO = 8  # a (d, d) matrix is used if it is at most this many times the size of a class's factors
_MAX_ALWAYS_DENSE_ORDER = 128
_TRIANGLE_BLOCK_SIZE = 96  # columns in one matrix product
_MIN_SEGMENT_ELEMENT_COUNT = 1 << 13  # of one component in one block, to amortize the interpreter's overhead
_MAX_SEGMENT_ROW_COUNT = 256  # enough for a matrix product to reach full speed


def draw_samples(model: GaussianModel, n: int, seed: int) -> tuple[Array, Array]:
    """Return `n` random rows from `model`, (n, d), and their (n,) labels, drawn according to the priors.

    The rows satisfy the linear constraints and constant columns of the training data. Each block of rows has its own
    generator, so the result does not depend on the thread count.
    """
    d = len(model.factors.scales)
    component_count = len(model.component_priors)
    check_memory((n, d), "Samples", "Use a smaller n_samples.", 3)
    segments = model.component_segments
    component_labels = model.classes if segments is None else model.classes.repeat(np.diff(segments.starts))
    X = np.empty((n, d))
    y = np.empty(n, model.classes.dtype)

    def draw_block(span: slice) -> None:
        rng = np.random.Generator(np.random.SFC64([seed, span.start]))
        counts = rng.multinomial(span.stop - span.start, model.component_priors / model.component_priors.sum())
        order = rng.permutation(span.stop - span.start)
        # The default mode would buffer `out`.
        _draw_sorted_rows(model, counts, rng, X[span]).take(order, axis=0, out=X[span], mode="clip")
        component_labels.repeat(counts).take(order, out=y[span], mode="clip")

    segment_size = max(_MIN_SEGMENT_ELEMENT_COUNT, d * min(d, _MAX_SEGMENT_ROW_COUNT))
    block_size = max(ChunkBudget.L2_CACHE, min(component_count * segment_size, n * d // 2 + d))
    linear_algebra.map_matrices(draw_block, iterate_chunks(n, d, block_size), block_size)
    return X, y


def _draw_sorted_rows(model: GaussianModel, counts: Array, rng: np.random.Generator, scratch: Array) -> Array:
    """Return `counts[k]` rows of each component k, sorted by component. `scratch` has the shape of the result."""
    factors = model.factors
    n = len(scratch)
    noise = rng.standard_normal(out=scratch)
    student_scales = None if model.df == np.inf else np.sqrt(model.df / rng.chisquare(model.df, (n, 1)))
    if model.variance_scales is not None:
        class_scales = np.sqrt(model.variance_scales).repeat(counts)[:, None]
        student_scales = class_scales if student_scales is None else class_scales * student_scales
    rows = np.empty_like(noise)
    has_one_factor = len(factors.ranks) == 1

    def write_residuals(index: int, span: slice) -> None:
        scales = None if student_scales is None else student_scales[span]
        _write_residuals(factors, index, noise[span], scales, rows[span])

    if has_one_factor:
        write_residuals(0, slice(None))
    stops = counts.cumsum()
    for index in np.flatnonzero(counts).tolist():
        span = slice(stops[index] - counts[index], stops[index])
        if not has_one_factor:
            write_residuals(index, span)
        rows[span] += factors.means[index]
    return rows


def _write_residuals(
    factors: Factorization, index: int, noise: Array, student_scales: Array | None, out: Array
) -> None:
    """Transform `noise` to the distribution of `_compute_residuals`, by a matrix product where that is faster."""
    matrices = _get_coloring_matrices(factors, index)
    if matrices is None:
        out[...] = _compute_residuals(factors, index, noise, 1.0 if student_scales is None else student_scales)
        return
    triangle, unscaled_part = matrices
    for columns in iterate_chunks(len(triangle), 1, _TRIANGLE_BLOCK_SIZE):
        np.matmul(noise[:, : columns.stop], triangle[: columns.stop, columns], out=out[:, columns])
    if student_scales is not None:
        out *= student_scales
        if unscaled_part is not None:
            out += (1 - student_scales) * (noise @ unscaled_part)


@weak_memoize
def _get_coloring_matrices(factors: Factorization, index: int) -> tuple[Array, Array | None] | None:
    """Return an upper-triangular (d, d) root of covariance `index`, and any part that Student-t scales do not multiply.

    Return None if the matrix would be much larger than the diagonal or low-rank factors.
    """
    d = len(factors.scales)
    distance = extract_class_distance(factors.score_function, index)
    factor_size = sum(array.size for array in (distance.projection, distance.factors) if array is not None)
    if d > _MAX_ALWAYS_DENSE_ORDER and d * d > _MAX_DENSE_RATIO * factor_size:
        return None
    matrix = _compute_residuals(factors, index, np.eye(d), 1.0)
    # Rotating the noise does not change its distribution, and a triangular matrix halves the product's cost.
    if distance.projection is None or not factors.complement_terms:
        return np.linalg.qr(matrix, "r"), None
    rotation, triangle = np.linalg.qr(matrix)
    return triangle, rotation.T @ _compute_residuals(factors, index, np.eye(d), 0.0)


def _compute_residuals(factors: Factorization, index: int, noise: Array, student_scales: Array | float) -> Array:
    """Transform (n, d) standard normal `noise` to covariance `index`, times the (n, 1) `student_scales`."""
    distance = extract_class_distance(factors.score_function, index)
    noise = noise[:, : distance.columns.size]
    if distance.projection is None:
        residuals = student_scales * unwhiten_vectors(distance, noise)
    else:
        complement = next(
            (term for term in (distance, *factors.complement_terms) if _is_complement_term(term, distance)), None
        )
        # In units of `scales`, the rows of the projection are orthogonal to each other and to the complement.
        if complement is not None:
            scales = 1 / _get_inverse_scales(complement)
        elif len(distance.projection) < distance.columns.size:  # a pseudo-inverse, which is defined in the input units
            scales = np.ones(distance.columns.size)
        else:
            scales = factors.scales[distance.columns]
        basis, triangle = np.linalg.qr((distance.projection * scales).T)
        scaled = student_scales * (np.linalg.solve(triangle.T, unwhiten_vectors(distance, noise @ basis).T).T @ basis.T)
        if complement is not None:
            scaled += (noise - noise @ basis @ basis.T) * (student_scales if complement is distance else 1)
        residuals = scaled * scales
    if not distance.uses_all_columns:
        residuals = expand_columns(distance, residuals)
    if (constraints := factors.constraint_term) is not None:
        null_basis = _compute_null_basis(distance, constraints, factors.scales)
        residuals -= (
            np.linalg.solve(whiten_vectors(constraints, null_basis).T, whiten_vectors(constraints, residuals).T).T
            @ null_basis
        )
    return residuals


def _compute_null_basis(distance: ScoreFunction, constraints: ScoreFunction, scales: Array) -> Array:
    """Return (q, d) directions along which `distance` is constant, one for each of the q `constraints`."""
    assert constraints.factors is not None
    unit_steps = np.diag(scales)[constraints.columns]
    left_vectors = np.linalg.svd(whiten_vectors(distance, unit_steps))[0]
    return np.asarray(left_vectors.T[-constraints.factors.shape[1] :] @ unit_steps)


def _is_complement_term(term: ScoreFunction, distance: ScoreFunction) -> bool:
    """Return whether `term` measures the null space of the projection of `distance`."""
    if term is distance:
        return term.kind is ScoreKind.NESTED
    return term.kind is not ScoreKind.WHITENED and np.array_equal(term.columns, distance.columns)


def _get_inverse_scales(term: ScoreFunction) -> Array:
    inverse_scales = term.diagonal if term.input_scale is None else term.input_scale
    assert inverse_scales is not None
    return inverse_scales[0]
