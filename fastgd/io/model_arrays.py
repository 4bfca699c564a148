"""Moments, covariance estimates, factors and models as named arrays. `d` is the number of features."""

import numpy as np

from fastgd.arrays import Array
from fastgd.fitting.covariance.estimator import CovarianceEstimate
from fastgd.fitting.covariance.matrices import Covariances
from fastgd.fitting.factorization.whitening import Factorization
from fastgd.fitting.moments.accumulation import Moments
from fastgd.fitting.moments.scatter import DenseScatter, DiagonalScatter, LowRankScatter, Scatter
from fastgd.io.reader import MIN_POSITIVE, POSITIVE_LENGTH, ArrayReader, check_condition, prefix_keys
from fastgd.io.removals import read_dropped_classes, read_rounding_errors, serialize_rounding_errors
from fastgd.models.config import ModelConfig
from fastgd.models.gaussian.model import GaussianModel
from fastgd.models.gaussian.pairwise import PairwiseModel
from fastgd.scoring.score_function import ScoreFunction, ScoreKind
from fastgd.validation.nodata import ColumnExtremes

_SCORE_KINDS = (ScoreKind.WHITENED, ScoreKind.DIAGONAL, ScoreKind.NESTED, ScoreKind.SCALED)  # a file stores the index


def pack_triangles(matrices: Array) -> Array:
    """Return the lower triangles of (K, d, d) `matrices` in row-major order, with shape (K, d * (d + 1) / 2)."""
    return matrices[:, np.tri(matrices.shape[1], dtype=bool)]


def unpack_triangles(triangles: Array, d: int, symmetric: bool) -> Array:
    """Return the (K, d, d) matrices for packed `triangles`: symmetric if `symmetric`, and else lower triangular."""
    indices = np.arange(d).cumsum()[:, None] + np.arange(d)
    lower_mask = np.tri(d, dtype=bool)
    matrices = triangles.take(np.where(lower_mask, indices, indices.T), axis=1)
    return matrices if symmetric else np.multiply(matrices, lower_mask, out=matrices)


def serialize_scatter(prefix: str, scatter: Scatter) -> dict[str, Array]:
    """Return the arrays of `scatter` under `prefix`: low-rank factors, diagonals, or packed triangles."""
    if isinstance(scatter, DiagonalScatter):
        return prefix_keys(prefix, {"diagonals": scatter.diagonals})
    if isinstance(scatter, LowRankScatter):
        return prefix_keys(
            prefix, {"vectors": scatter.rotate_to_principal_axes().vectors, "heights": scatter.row_counts}
        )
    return prefix_keys(prefix, {"triangles": pack_triangles(scatter.stack)})


def _read_scatter(reader: ArrayReader, prefix: str, matrix_count: int, d: int) -> Scatter:
    if (row_counts := reader.read_optional_array(f"{prefix}/heights", (matrix_count,), np.int64, 0)) is not None:
        vectors = reader.read_array(f"{prefix}/vectors", (int(row_counts.sum()), d))
        return LowRankScatter(vectors, np.repeat(np.arange(matrix_count), row_counts), matrix_count)
    triangles = reader.read_array(f"{prefix}/triangles", (matrix_count, d * (d + 1) // 2))
    return DenseScatter(unpack_triangles(triangles, d, symmetric=True))


def serialize_moments(moments: Moments) -> dict[str, Array]:
    """Return `moments` as the arrays "statistics/*", and "rounding/*" and "extremes/*" if it has those."""
    values = {
        "counts": moments.weight_sums,
        "sizes": moments.sample_counts,
        "means": moments.means,
        "shifts": moments.mean_compensation,
        "magnitudes": moments.magnitudes,
        "pooled": moments.pooled,
        "varied": moments.has_enough_distinct_rows,
        "resolution": np.broadcast_to(moments.input_epsilon, moments.feature_count),
        "dropped_classes": moments.dropped_classes if moments.dropped_classes.size else None,
        "imputed": moments.is_imputed or None,
    }
    arrays = prefix_keys("statistics", values) | serialize_scatter("statistics", moments.scatter)
    arrays |= serialize_rounding_errors("rounding", moments.errors)
    return arrays if moments.extremes is None else arrays | serialize_extremes(moments.extremes)


def serialize_extremes(extremes: ColumnExtremes) -> dict[str, Array]:
    """Return `extremes` as the arrays "extremes/*"."""
    stacked = np.array([extremes.bounds, extremes.candidates])
    values = {"values": np.nan_to_num(stacked), "present": ~np.isnan(stacked), "weights": extremes.candidate_weights}
    return prefix_keys("extremes", values)


def read_moments(reader: ArrayReader, class_count: int, d: int) -> Moments | None:
    """Return the `Moments` in the arrays "statistics/*" of `reader`, or None if they are absent."""
    if "statistics/counts" not in reader:
        return None
    pooled = reader.read_flag("statistics/pooled")
    group_count = 1 if pooled else class_count
    diagonals = reader.read_optional_array("statistics/diagonals", (group_count, d), low=0)
    scatter = _read_scatter(reader, "statistics", group_count, d) if diagonals is None else DiagonalScatter(diagonals)
    return Moments(
        weight_sums=reader.read_array("statistics/counts", (class_count,), low=0),
        sample_counts=reader.read_array("statistics/sizes", (class_count,), low=0),
        means=reader.read_array("statistics/means", (class_count, d)),
        mean_compensation=reader.read_array("statistics/shifts", (class_count, d)),
        magnitudes=reader.read_array("statistics/magnitudes", (d,), low=0),
        input_epsilon=reader.read_array("statistics/resolution", (d,), low=0, high=1),
        pooled=pooled,
        has_enough_distinct_rows=reader.read_flag("statistics/varied"),
        parts=(scatter,),
        extremes=read_extremes(reader, d),
        errors=read_rounding_errors(reader, "rounding", class_count, pooled, d),
        dropped_classes=read_dropped_classes(reader),
        is_imputed="statistics/imputed" in reader and reader.read_flag("statistics/imputed"),
    )


def read_extremes(reader: ArrayReader, d: int) -> ColumnExtremes | None:
    """Return the `ColumnExtremes` in the arrays "extremes/*" of `reader`, or None if they are absent."""
    if (values := reader.read_optional_array("extremes/values", (2, 2, d))) is None:
        return None
    bounds, candidates = np.where(reader.read_array("extremes/present", values.shape, np.bool_), values, np.nan)
    return ColumnExtremes(bounds, candidates, reader.read_array("extremes/weights", (2, d), low=0))


def serialize_estimate(estimate: CovarianceEstimate) -> dict[str, Array]:
    """Return the covariances, means and shrinkage intensities of `estimate` as the arrays "estimate/*"."""
    covariances = estimate.covariances
    values = {
        "weights": covariances.weights,
        # The diagonal loading has an integer dtype if it comes from an integer argument.
        "added": None
        if covariances.diagonal_loading is None
        else covariances.diagonal_loading.astype(np.float64, copy=False),
        "means": estimate.means,
        "shrinkages": estimate.shrinkages,
    }
    return prefix_keys("estimate", values) | serialize_scatter("estimate", covariances.scatter)


def read_estimate(reader: ArrayReader, class_count: int, d: int) -> CovarianceEstimate | None:
    """Return the `CovarianceEstimate` in `reader`, or None. `class_count` excludes the classes with zero weight."""
    if (weights := reader.read_optional_array("estimate/weights", ((1, class_count),), low=0)) is None:
        return None
    diagonal_loading = reader.read_optional_array("estimate/added", (len(weights), d), low=0)
    return CovarianceEstimate(
        covariances=Covariances(_read_scatter(reader, "estimate", len(weights), d), weights, diagonal_loading),
        means=reader.read_optional_array("estimate/means", (class_count, d)),
        shrinkages=reader.read_optional_array("estimate/shrinkages", (class_count,), low=0, high=1),
    )


def serialize_pairwise_model(model: PairwiseModel) -> dict[str, Array]:
    """Return the hyperplanes, ranks and repair flags of `model` as the arrays "pairs/*"."""
    values = {
        "coefficients": model.hyperplanes.projection,
        "biases": model.hyperplanes.bias,
        "centre": model.hyperplanes.center,
        "reach": model.hyperplanes.feature_range,
        "ranks": model.ranks,
        "repaired": model.repaired,
    }
    return prefix_keys("pairs", values)


def read_pairwise_model(reader: ArrayReader, classes: Array, d: int) -> PairwiseModel:
    """Return the one-versus-one model for `classes` and `d` features from the arrays "pairs/*" of `reader`."""
    pair_count = len(classes) * (len(classes) - 1) // 2
    hyperplanes = ScoreFunction(
        kind=ScoreKind.LINEAR,
        center=reader.read_array("pairs/centre", (d,)),
        columns=np.arange(d),
        feature_range=reader.read_array("pairs/reach", (d,)),
        projection=reader.read_array("pairs/coefficients", (pair_count, d)),
        bias=reader.read_array("pairs/biases", (pair_count,)),
    )
    ranks = reader.read_array("pairs/ranks", (pair_count,), np.int64, 0, d)
    return PairwiseModel(classes, hyperplanes, ranks, reader.read_array("pairs/repaired", (pair_count,), np.bool_))


def serialize_gaussian_model(model: GaussianModel) -> dict[str, Array]:
    """Return `model` as the arrays "model/*", and "form<i>/*" for each of its score functions."""
    factors = model.factors
    values = {
        "priors": model.priors,
        "counts": model.weight_sums,
        "dropped_counts": model.dropped_weight_sums if model.dropped_weight_sums.size else None,
        "cost": model.cost_matrix,
        "variance_scales": model.variance_scales,
        "log_determinants": factors.log_determinants,
        "dimensions": factors.dimensions,
        "ranks": factors.ranks,
        "repaired": factors.repaired,
        "directions": factors.direction_count,
        "scales": factors.scales,
        "terms": 1 + len(factors.complement_terms),
    }
    arrays = prefix_keys("model", values)
    for index, score_function in enumerate((factors.score_function, *factors.complement_terms)):
        arrays |= serialize_score_function(f"form{index}", score_function)
    return arrays


def read_gaussian_model(reader: ArrayReader, classes: Array, d: int, config: ModelConfig) -> GaussianModel:
    """Return the `GaussianModel` for `classes` and `d` features from the arrays "model/*" and "form<i>/*"."""
    priors, cost_matrix = read_priors_and_cost(reader, len(classes), config)
    weight_sums = reader.read_optional_array("model/counts", classes.shape, low=0)
    check_condition(weight_sums is not None or "statistics/counts" not in reader, "array model/counts is missing")
    factors = read_factors(reader, len(classes), d)
    scales = reader.read_optional_array("model/variance_scales", classes.shape, low=1)
    model = GaussianModel(
        classes, priors, cost_matrix, factors, weight_sums, *config.model_arguments, variance_scales=scales
    )
    if "model/dropped_counts" in reader:
        model.dropped_weight_sums = reader.read_array("model/dropped_counts", (POSITIVE_LENGTH,), low=MIN_POSITIVE)
    return model


def read_priors_and_cost(reader: ArrayReader, class_count: int, config: ModelConfig) -> tuple[Array, Array | None]:
    """Return the (K,) priors in `reader`, and the (K, K) cost matrix, or None if `config.cost` is None."""
    priors = reader.read_array("model/priors", (class_count,), low=0)
    check_condition(abs(priors.sum() - 1) < 1e-9, f"array model/priors sums to {priors.sum()}; expected 1")
    return priors, None if config.cost is None else reader.read_array("model/cost", (class_count, class_count))


def read_factors(reader: ArrayReader, mean_count: int, d: int) -> Factorization:
    """Return the factorized covariances of `mean_count` Gaussians, which may share one covariance."""
    ranks = reader.read_array("model/ranks", ((1, mean_count),), np.int64, 0, d)
    term_indices = range(1, reader.read_integer("model/terms", 1))
    return Factorization(
        score_function=_read_score_function(reader, "form0", (mean_count,), len(ranks), d),
        complement_terms=tuple(_read_score_function(reader, f"form{i}", (1, mean_count), 1, d) for i in term_indices),
        scales=reader.read_array("model/scales", (d,), low=MIN_POSITIVE),
        log_determinants=reader.read_array("model/log_determinants", ranks.shape),
        dimensions=reader.read_array("model/dimensions", ranks.shape, np.int64, 0, d),
        ranks=ranks,
        repaired=reader.read_array("model/repaired", ranks.shape, np.bool_),
        direction_count=reader.read_integer("model/directions", 0, d),
    )


def serialize_score_function(prefix: str, score_function: ScoreFunction) -> dict[str, Array]:
    """Return the arrays of a quadratic `score_function` under `prefix`."""
    values = {
        "kind": _SCORE_KINDS.index(score_function.kind),
        "centre": score_function.center,
        "columns": score_function.columns,
        "reach": score_function.feature_range,
        "means": score_function.means,
        "front": score_function.projection,
        "outer": score_function.input_scale,
        "diagonal": score_function.diagonal,
    }
    if score_function.triangular and score_function.factors is not None:
        return prefix_keys(prefix, values | {"triangles": pack_triangles(score_function.factors)})
    return prefix_keys(prefix, values | {"factors": score_function.factors, "pieces": score_function.block_counts})


def _read_score_function(
    reader: ArrayReader, prefix: str, allowed_mean_counts: tuple[int, ...], covariance_count: int, d: int
) -> ScoreFunction:
    kind = _SCORE_KINDS[reader.read_integer(f"{prefix}/kind", 0)]
    columns = reader.read_array(f"{prefix}/columns", (range(d + 1),), np.int64, 0, d - 1)
    check_condition(np.unique(columns).size == columns.size, f"array {prefix}/columns has duplicates")
    projection = reader.read_optional_array(f"{prefix}/front", (range(1, d + 1), columns.size))
    dimension = len(columns if projection is None else projection)

    triangle_size = dimension * (dimension + 1) // 2
    triangles = reader.read_optional_array(f"{prefix}/triangles", (covariance_count, triangle_size))
    block_counts = reader.read_optional_array(f"{prefix}/pieces", (covariance_count,), np.int64, 1, d)
    if triangles is None:
        factor_count = covariance_count if block_counts is None else int(block_counts.sum())
        factors = reader.read_optional_array(f"{prefix}/factors", (factor_count, POSITIVE_LENGTH, dimension))
    else:
        factors = unpack_triangles(triangles, dimension, symmetric=False)
    if block_counts is not None:
        is_valid = covariance_count > 1 and triangles is None and factors is not None
        check_condition(is_valid, f"array {prefix}/pieces requires {prefix}/factors for each class")

    diagonal = None
    input_scale = None
    if kind in (ScoreKind.DIAGONAL, ScoreKind.NESTED):
        diagonal = reader.read_array(f"{prefix}/diagonal", (covariance_count, dimension), low=0)
        check_condition(triangles is None, f"array {prefix}/triangles cannot be combined with {prefix}/diagonal")
    if kind in (ScoreKind.NESTED, ScoreKind.SCALED):
        input_scale = reader.read_array(f"{prefix}/outer", (covariance_count, columns.size), low=0)
        check_condition(projection is not None, f"array {prefix}/outer requires {prefix}/front")
    if kind is ScoreKind.SCALED:
        is_valid = covariance_count > 1 and triangles is not None
        check_condition(is_valid, f"{prefix}/kind=3 requires {prefix}/triangles for each class")
    check_condition(factors is not None or (diagonal is not None and dimension), f"array {prefix}/factors is missing")
    return ScoreFunction(
        kind=kind,
        center=reader.read_array(f"{prefix}/centre", (d,)),
        columns=columns,
        feature_range=reader.read_array(f"{prefix}/reach", columns.shape, low=MIN_POSITIVE),
        projection=projection,
        means=reader.read_array(f"{prefix}/means", (allowed_mean_counts, d)),
        input_scale=input_scale,
        diagonal=diagonal,
        factors=factors,
        triangular=triangles is not None,
        block_counts=block_counts,
    )
