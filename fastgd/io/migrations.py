"""In-place conversion of a header and its arrays to the next format version. Factors are never recomputed."""

from collections.abc import Callable

import numpy as np

from fastgd.arrays import Array
from fastgd.fitting.moments.accumulation import Moments
from fastgd.io.model_arrays import pack_triangles, serialize_scatter, serialize_score_function
from fastgd.io.reader import ANY_LENGTH, MIN_POSITIVE, POSITIVE_LENGTH, ArrayReader, check_condition, prefix_keys
from fastgd.io.values import Header, decode_value
from fastgd.scoring.score_function import ScoreFunction, ScoreKind
from fastgd.validation.rows import to_rows


def _migrate_format_1(header: Header, arrays: dict[str, Array]) -> None:
    reader = ArrayReader(dict(arrays))
    class_count = len(decode_value(header["classes"], arrays))
    d = header["features"]
    header["settings"] = header.pop("recipe")
    settings = header["settings"]
    del settings["n_jobs"]
    repairs_singular = decode_value(settings["singular"], arrays) != "pinv"
    if "statistics/counts" in reader:
        arrays |= _migrate_statistics(reader, class_count, d)
    if "pairs/ranks" in reader:
        arrays["pairs/repaired"] = repairs_singular & (arrays["pairs/ranks"] < arrays["pairs/ranks"].max(initial=0))
    if "model/priors" in reader:
        reader.read_optional_array("model/divisors", ((1, class_count),), low=0, high=np.inf)  # validated, but unused
        reader.read_array("model/nullity", arrays["model/ranks"].shape, low=0, high=np.inf)
        arrays["model/scales"] = arrays["metric0/scales"]
        arrays["model/repaired"] = repairs_singular & (arrays["model/ranks"] < reader.read_integer("model/directions"))
        for index in range(reader.read_integer("model/terms", 1)):
            arrays |= serialize_score_function(f"form{index}", _read_metric(reader, f"metric{index}", d))
    arrays |= _migrate_covariances(reader, class_count, d)

    if not header["plain"] and header["estimator"] == "ModifiedQuadraticDiscriminant":  # as format 1 names it
        _set_covariance_method(settings, "spiked")
        arrays |= _recover_spiked_covariances(_read_metric(reader, "metric0", d), arrays["model/counts"] > 0)
    elif "estimate/weights" in arrays and "statistics/counts" in reader:
        _set_covariance_method(settings, "ledoit_wolf" if header["arguments"]["shrinkage"] == "auto" else "external")
    if header["search"]:
        candidate_count = len(decode_value(header["search"]["param_pooling"], arrays))
        for name, default in (("df", np.inf), ("temperature", 1.0)):
            header["search"][f"param_{name}"] = {"array": f"value/{name}"}
            arrays[f"value/{name}"] = np.full(candidate_count, default)


def _set_covariance_method(settings: Header, method: str) -> None:
    """Replace the keys of the "blend" method in `settings`, which format 1 always stores, with those of `method`."""
    pooling, _, _, ridge = (settings.pop(key) for key in ("pooling", "shrinkage", "target", "ridge"))
    settings |= {"method": method} | ({} if method == "spiked" else {"shared": pooling == 1, "ridge": ridge})


def _migrate_statistics(reader: ArrayReader, class_count: int, d: int) -> dict[str, Array]:
    weight_sums = reader.read_array("statistics/counts", (class_count,), low=0)
    n = reader.read_integer("statistics/samples", 0)
    sample_counts = weight_sums
    if weight_sums.sum() < n:
        sample_counts = np.maximum(np.round(weight_sums * n / weight_sums.sum()), weight_sums > 0)
    means = reader.read_array("statistics/anchors", (class_count, d))
    pooled = reader.read_flag("statistics/pooled")
    checksums = reader.read_optional_array("statistics/checksums", (ANY_LENGTH,), np.uint32)
    arrays = prefix_keys("statistics", {"sizes": sample_counts, "means": means, "varied": checksums is None})
    X = reader.read_optional_array("statistics/X", (n, d))
    matrices = reader.read_array("statistics/scatter", (0 if X is not None else 1 if pooled else class_count, d, d))
    if X is None:
        return arrays | {"statistics/triangles": pack_triangles(matrices)}
    codes = reader.read_array("statistics/codes", (n,), np.int32, 0, class_count - 1)
    weights = reader.read_array("statistics/weights", (n,), low=0)
    compensation = reader.read_array("statistics/shifts", (class_count, d))
    magnitudes = reader.read_array("statistics/magnitudes", (d,))
    moments = Moments(weight_sums, sample_counts, means, compensation, magnitudes, 0.0, pooled, False, ())
    scatter = (
        moments.compute_scatter_factors(to_rows(X), codes, weights) if n else Moments.create_empty(d, pooled).scatter
    )
    return arrays | serialize_scatter("statistics", scatter)


def _read_metric(reader: ArrayReader, prefix: str, d: int) -> ScoreFunction:
    """Return the `ScoreFunction` for `d` features that format 1 stores under `prefix` in `reader`."""
    columns = reader.read_array(f"{prefix}/columns", (ANY_LENGTH,), np.int64, 0, d - 1)
    means = reader.read_array(f"{prefix}/means", (POSITIVE_LENGTH, d))
    scales = reader.read_array(f"{prefix}/scales", (d,), low=MIN_POSITIVE)
    diagonal = reader.read_optional_array(f"{prefix}/diagonal", (ANY_LENGTH,) * 2)
    projection = reader.read_optional_array(f"{prefix}/basis", (ANY_LENGTH,) * 2)
    factors = reader.read_optional_array(f"{prefix}/whiteners", (ANY_LENGTH,) * 3)
    triangular = reader.read_flag(f"{prefix}/triangular")
    is_square = factors is not None and factors.shape[1] == factors.shape[2]
    check_condition(is_square or not triangular, f"array {prefix}/whiteners is triangular but not square")
    kind = ScoreKind.WHITENED if diagonal is None else ScoreKind.DIAGONAL
    return ScoreFunction.from_means(
        kind, means, scales, columns, projection=projection, diagonal=diagonal, factors=factors, triangular=triangular
    )


def _migrate_covariances(reader: ArrayReader, class_count: int, d: int) -> dict[str, Array]:
    if (matrices := reader.read_optional_array("covariances/matrices", ((1, class_count), d, d))) is not None:
        return prefix_keys("estimate", {"triangles": pack_triangles(matrices), "weights": np.ones(len(matrices))})
    if (diagonal_loading := reader.read_optional_array("covariances/diagonal", ((1, class_count), d))) is None:
        return {}
    return {
        "estimate/added": diagonal_loading,
        "estimate/vectors": reader.read_array("covariances/roots", (ANY_LENGTH, d)),
        "estimate/heights": reader.read_array("covariances/heights", (ANY_LENGTH,), np.int64),
        "estimate/weights": np.ones(len(diagonal_loading)),
    }


def _recover_spiked_covariances(score_function: ScoreFunction, observed_mask: Array) -> dict[str, Array]:
    """Return MQDF's covariances as "estimate/*" arrays, from the inverses that format 1 stores in `score_function`.

    Each class in `observed_mask` has v I + sum of r r' v / (1 / v - r' r), for the residual variance v and the rows r
    of `score_function.factors`.
    """
    assert score_function.diagonal is not None
    residual_variance = score_function.diagonal.max(initial=1e-150) ** -2.0
    factors = score_function.factors
    row_count = 1 if factors is None else factors.shape[1]
    d = score_function.center.size
    vectors = np.zeros((len(observed_mask), row_count, d))
    if factors is not None:
        vectors[:, :, score_function.columns] = factors
    vectors = vectors[observed_mask]
    vectors *= np.sqrt(residual_variance / (1 / residual_variance - np.square(vectors).sum(axis=2, keepdims=True)))
    return {
        "estimate/added": np.full((len(vectors), d), residual_variance),
        "estimate/vectors": vectors.reshape(-1, d),
        "estimate/heights": np.full(len(vectors), row_count),
        "estimate/weights": np.ones(len(vectors)),
    }


def _migrate_format_2(header: Header, arrays: dict[str, Array]) -> None:
    """Leave `header` and `arrays` unchanged: format 3's new keys are optional, and `parse_header` reads `Infinity`."""


MIGRATIONS: dict[int, Callable[[Header, dict[str, Array]], None]] = {1: _migrate_format_1, 2: _migrate_format_2}
