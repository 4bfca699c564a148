"""Storage of the factors of many classes in one array, and extraction of a single class's factor."""

from dataclasses import replace

import numpy as np

from fastgd.arrays import Array
from fastgd.fitting.factorization.constants import MAX_PADDING_RATIO, MIN_BLOCK_ROW_COUNT
from fastgd.fitting.moments.scatter import compute_principal_vectors
from fastgd.scoring.score_function import ScoreFunction, ScoreKind
from fastgd.validation.memory import check_memory


def allocate_factors(*shape: int) -> Array:
    """Return zeros of `shape`, after checking that they fit in memory."""
    remedy = "Use fewer features or classes, shrinkage toward the identity only, or pooling=1."
    check_memory(shape, "Factors", remedy, 3)
    return np.zeros(shape)


def allocate_ragged_factors(row_counts: Array, d: int) -> tuple[Array, Array | None]:
    """Return a zero array for factors with `row_counts` rows, and the number of row blocks in each factor.

    The block counts are None if padding every factor to the maximum row count wastes little memory.
    """
    block_size = MIN_BLOCK_ROW_COUNT * max(1, -(-int(row_counts.mean()) // MIN_BLOCK_ROW_COUNT))
    if row_counts.max() <= MAX_PADDING_RATIO * block_size:
        return allocate_factors(len(row_counts), max(int(row_counts.max()), 1), d), None
    block_counts = np.maximum(-(-row_counts // block_size), 1)
    return allocate_factors(int(block_counts.sum()), block_size, d), block_counts


def store_factor(factors: Array, block_counts: Array | None, index: int, rows: Array) -> None:
    """Write `rows` as factor `index` of an array from `allocate_ragged_factors`."""
    start = index if block_counts is None else block_counts[:index].sum()
    factors[start:].reshape(-1, factors.shape[2])[: len(rows)] = rows


def extract_class_distance(distances: ScoreFunction, index: int) -> ScoreFunction:
    """Return `distances` for mean `index` only, with one block of orthogonal rows as `whiten_vectors` requires."""
    distance = distances.select_means(np.array([index]))
    if distance.kind is ScoreKind.SCALED:
        assert distance.factors is not None and distance.projection is not None and distance.input_scale is not None
        rows = (
            compute_principal_vectors(distance.factors @ distance.projection * distance.input_scale)[1]
            * distance.input_scale
        )
        diagonal = distance.input_scale
        return replace(
            distance,
            kind=ScoreKind.DIAGONAL,
            projection=None,
            input_scale=None,
            diagonal=diagonal,
            factors=rows,
            triangular=False,
        )
    if distance.factors is None or distance.block_counts is None:
        return distance
    return replace(distance, factors=distance.factors.reshape(1, -1, distance.factors.shape[2]), block_counts=None)


def to_padded_factors(distances: ScoreFunction) -> ScoreFunction:
    """Return a score function equivalent to `distances`, with one zero-padded factor for each mean."""
    if distances.factors is None or (distances.block_counts is None and distances.kind is not ScoreKind.SCALED):
        return distances
    largest = extract_class_distance(
        distances, 0 if distances.block_counts is None else int(distances.block_counts.argmax())
    )
    assert largest.factors is not None
    factors = allocate_factors(distances.output_count, *largest.factors.shape[1:])
    for index in range(distances.output_count):
        factor = extract_class_distance(distances, index).factors
        assert factor is not None
        factors[index, : factor.shape[1]] = factor
    if distances.kind is ScoreKind.SCALED:
        return replace(largest, means=distances.means, diagonal=distances.input_scale, factors=factors)
    return replace(distances, factors=factors, block_counts=None)
