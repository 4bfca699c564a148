"""Correctness under default settings on ill-conditioned, badly scaled, redundant and wide data."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer, load_iris

import fastgd
from tests import reference
from tests.samples import (
    ALL_ESTIMATORS,
    DISCRIMINANT_CLASSIFIERS,
    LDA,
    MDA,
    MQDF,
    PROBABILISTIC_CLASSIFIERS,
    QDA,
    RDA,
    SCALE_INVARIANT_CLASSIFIERS,
    append_columns,
    compute_scores,
    make_blobs,
    make_wide_data,
    omit_factories,
    parametrize_estimators,
)

WRAPPERS = {name: ALL_ESTIMATORS[name] for name in ("rejecting", "positions")}
DETECTOR = {"detector": ALL_ESTIMATORS["detector"]}
# The mixture is always shrunk, toward a target that may depend on the column scales. So it is not invariant to
# redundant columns, and does not resolve directions of very low variance.
MIXTURE = {"mixture": pytest.param(ALL_ESTIMATORS["mixture"], marks=pytest.mark.slow)}
DIAGONAL_MIXTURE = {"mixture": pytest.param(lambda: MDA(2, target="diagonal"), marks=pytest.mark.slow)}
SCORING = omit_factories(ALL_ESTIMATORS, "stepwise", "gmm") | MIXTURE  # the reg_covar of "gmm" depends on the units
CLASSIFIERS = omit_factories(SCORING, "detector")

SHAPES = {"regular": make_blobs(), "singular": make_blobs((30, 3, 40), 6), "wide": make_wide_data(d=40)}
ignore_repair_warning = pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")
parametrize_shapes = pytest.mark.parametrize(("X", "y", "queries"), SHAPES.values(), ids=SHAPES)


@ignore_repair_warning
@parametrize_estimators(
    {**SCALE_INVARIANT_CLASSIFIERS, "diagonal target": lambda: RDA(0.2, 0.3, "diagonal")}
    | WRAPPERS
    | DETECTOR
    | DIAGONAL_MIXTURE
)
@parametrize_shapes
@pytest.mark.parametrize("exponents", [[-7], [-100], [120], [-14, -3, 4, 9]])
def test_scores_are_invariant_to_column_scales(make, X, y, queries, exponents):
    scales = 10.0 ** np.resize(exponents, X.shape[1])
    assert_allclose(
        compute_scores(make().fit(X * scales, y), queries * scales),
        compute_scores(make().fit(X, y), queries),
        atol=1e-8,
    )


def test_posteriors_match_reference_when_determinant_underflows():
    X, y, queries = make_blobs((700, 700), 200, spread=0.1)
    assert_allclose(
        QDA().fit(X / 50, y).predict_proba(queries / 50), reference.compute_posteriors(X, y, queries), atol=1e-8
    )


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_small_and_mixed_scales_have_full_rank(dtype):
    for (X, y), scale in ((load_iris(return_X_y=True), 0.01), (load_breast_cancer(return_X_y=True), 1)):
        assert set(QDA(singular="raise").fit((X * scale).astype(dtype), y).ranks_) == {X.shape[1]}


@parametrize_estimators(SCORING)
@pytest.mark.parametrize("d", [4, 40])
def test_scores_are_invariant_to_large_offset(make, d):
    X, y, queries = make_blobs((150, 140, 160), d, spread=2 / d**0.5)
    offset = 1.7e9 * (np.arange(d) == 1)
    assert_allclose(
        compute_scores(make().fit(X + offset, y), queries + offset),
        compute_scores(make().fit(X, y), queries),
        atol=1e-5,
    )


@pytest.mark.parametrize(("make", "pooling"), [(QDA, 0), (LDA, 1), (lambda: RDA(0.5), 0.5)])
@pytest.mark.parametrize(
    ("distance", "dtype", "tolerance"), [(1e9, "f8", 1e-5), (1e13, "f8", 1e-5), (1e5, "f4", 1e-3), (1e9, "f4", 1e-3)]
)
def test_distant_class_does_not_change_posteriors_of_near_classes(make, pooling, distance, dtype, tolerance):
    X, y, queries = make_blobs()
    X = (X + distance * (y == 2)[:, None]).astype(dtype)
    queries = queries.astype(dtype)
    centered = X.astype("f8") - X[y == 2][0] * (y == 2)[:, None]  # exact, and the covariances are the same
    priors, means, class_covariances, pooled = reference.compute_class_moments(centered, y)
    near_scores = reference.compute_log_joint(
        queries, priors[:2], means[:2], (1 - pooling) * class_covariances[:2] + pooling * pooled
    )
    assert_allclose(
        make().fit(X, y).predict_proba(queries),
        append_columns(reference.compute_softmax(near_scores), 0),
        atol=tolerance,
    )


@pytest.mark.parametrize(("make", "pooling"), [(QDA, 0), (LDA, 1)])
def test_posteriors_are_accurate_within_two_distant_class_pairs(make, pooling):
    X, y, queries = make_blobs((30,) * 4)
    model = make().fit(X + 1e9 * (y > 1)[:, None], y)
    near_scores = reference.compute_posteriors(X, y, queries, pooling)
    for pair, offset in ((slice(2), 0), (slice(2, 4), 1e9)):
        expected = near_scores[:, pair] / near_scores[:, pair].sum(axis=1, keepdims=True)
        assert_allclose(model.predict_proba(queries + offset)[:, pair], expected, atol=1e-5)


@pytest.mark.parametrize("make", [QDA, LDA])
def test_distant_class_does_not_change_distances_on_wide_data(make):
    X, y, queries = make_wide_data(d=60)
    far, farther = (make().fit(X + distance * (y == 2)[:, None], y) for distance in (1e7, 1e9))
    assert_allclose(farther.mahalanobis(queries)[:, :2], far.mahalanobis(queries)[:, :2], rtol=1e-4)
    assert_allclose(farther.nearest_distance(queries + 1e9), far.nearest_distance(queries + 1e7), rtol=1e-4)


@parametrize_estimators(SCORING)
@pytest.mark.parametrize(
    "convert_dtype",
    [
        lambda X: (X + 2000).astype(np.float32),
        lambda X: (X + 5).astype(np.float16),
        lambda X: np.clip(140 + 30 * X, 0, 255).astype(np.uint8),
        lambda X: (25 * X).clip(-128, 127).astype(np.int8),
        lambda X: X > 0,
        lambda X: (X * [1, 1, 1, 4000] + [0, 0, 0, 1.7e9]).astype(np.float32),
        lambda X: (X @ np.triu(np.ones((4, 4)) * [1, 1e-4, 1, 1]).T).astype(np.float32),
    ],
    ids=["float32", "float16", "uint8", "int8", "bool", "float32 timestamp", "float32 ill-conditioned"],
)
def test_low_precision_dtypes_match_float64(make, convert_dtype):
    X, y, queries = make_blobs((400, 300, 500), spread=0.5)
    X = convert_dtype(X)
    queries = convert_dtype(queries)
    actual = compute_scores(make().fit(X, y), queries)
    assert actual.dtype == (np.float32 if X.dtype == np.float32 else np.float64)
    assert_allclose(actual, compute_scores(make().fit(X.astype("f8"), y), queries.astype("f8")), atol=1e-3)


def test_covariance_of_many_float32_rows_has_float64_accuracy():
    X, y, _ = make_blobs((400_000, 300_000), 2)
    X = (X + 3000).astype(np.float32)
    assert_allclose(
        QDA(store_covariance=True).fit(X, y).covariance_, reference.compute_class_moments(X, y)[2], rtol=1e-9
    )


REDUNDANT = {
    "copy": lambda X: append_columns(X, X[:, 1]),
    "sum": lambda X: append_columns(X, X @ np.linspace(-1.3, 0.9, X.shape[1]) + 7),
    "zero": lambda X: append_columns(X, 0.0),
    "tenth": lambda X: append_columns(X, 0.1),
    "several": lambda X: append_columns(X, 1e9, X[:, 0] - X[:, 2], -3 * X[:, 0]),
}


@pytest.mark.slow
@ignore_repair_warning
@parametrize_estimators(SCALE_INVARIANT_CLASSIFIERS | WRAPPERS | DETECTOR)
@pytest.mark.parametrize(
    ("redundancy", "sizes"),
    [*((name, (20, 25, 15)) for name in REDUNDANT), *((name, (20, 3, 1)) for name in ("copy", "zero", "tenth"))],
    ids=str,
)
def test_scores_are_invariant_to_redundant_columns(make, redundancy, sizes):
    """A sum column changes a repair, whose ridge weights all dependent columns equally, so it needs full rank."""
    append_redundant = REDUNDANT[redundancy]
    if sizes[1] == 3 and make().__class__.__name__ == "FisherDiscriminant":
        sizes = (20, 3, 9)  # every pair needs more rows than features
    for seed in range(200 if make is QDA else 20):
        X, y, queries = make_blobs(sizes, seed=seed)
        assert_allclose(
            compute_scores(make().fit(append_redundant(X), y), append_redundant(queries)),
            compute_scores(make().fit(X, y), queries),
            atol=1e-8,
        )


@pytest.mark.parametrize("make", [QDA, LDA])
@pytest.mark.parametrize(
    ("dtype", "offset", "class_offset", "tolerance"), [("f4", 100, 0, 1e-3), ("f8", 1e9, 0, 1e-5), ("f8", 0, 1e9, 1e-5)]
)
def test_sum_column_with_rounding_error_is_detected_as_redundant(make, dtype, offset, class_offset, tolerance):
    for seed in range(100):
        X, y, queries = make_blobs(seed=seed)
        X = (X + offset + class_offset * (y == 2)[:, None]).astype(dtype)
        queries = (queries + offset).astype(dtype)
        model = make().fit(append_columns(X, X.sum(axis=1)), y)
        assert model.n_directions_ == 4
        assert_allclose(
            model.predict_proba(append_columns(queries, queries.sum(axis=1))),
            make().fit(X, y).predict_proba(queries),
            atol=tolerance,
        )


@ignore_repair_warning
@parametrize_estimators({name: PROBABILISTIC_CLASSIFIERS[name] for name in ("qda", "lda", "distance", "diagonal")})
@parametrize_shapes
def test_deviation_from_constant_column_increases_only_distances(make, X, y, queries):
    model = make().fit(append_columns(X, 0.1), y)
    baseline = make().fit(X, y)
    inliers = append_columns(queries, 0.1)
    outliers = append_columns(queries, 1e6)
    assert_allclose(model.mahalanobis(inliers), baseline.mahalanobis(queries), rtol=1e-9)
    assert_allclose(model.score_samples(inliers), baseline.score_samples(queries), rtol=1e-9)
    assert_array_equal(model.predict_proba(outliers), model.predict_proba(inliers))
    assert (
        min(
            model.mahalanobis(outliers).min(),
            model.nearest_distance(outliers).min(),
            -model.score_samples(outliers).max(),
        )
        > 1e10
    )


def test_constraint_violation_adds_one_variance_floor_term():
    X, y, queries = make_blobs()
    model = QDA().fit(append_columns(X, X.sum(axis=1)), y)
    variances = reference.compute_class_moments(append_columns(X, X.sum(axis=1)), y)[3].diagonal()
    projected = queries + 50 * variances[:4] / variances.sum()
    expected = QDA().fit(X, y).mahalanobis(projected) + 50**2 / (0.3 * variances.sum())
    assert_allclose(model.mahalanobis(append_columns(queries, queries.sum(axis=1) + 50)), expected)


@parametrize_estimators(SCALE_INVARIANT_CLASSIFIERS | WRAPPERS)
@pytest.mark.parametrize("noise_scale", [1e-3, 1e-6])
def test_predict_uses_low_variance_direction(make, noise_scale):
    a, noise = np.random.default_rng(0).standard_normal((2, 200))
    y = np.arange(200) % 2
    X = np.column_stack([a, a + noise_scale * (noise + 10 * y)])
    assert_array_equal(make().fit(X[:100], y[:100]).predict(X[100:]), y[100:])


@parametrize_estimators(
    {
        **SCALE_INVARIANT_CLASSIFIERS,
        "diagonal": PROBABILISTIC_CLASSIFIERS["diagonal"],
        "cv": PROBABILISTIC_CLASSIFIERS["cv"],
        "mqdf": MQDF,
    }
    | WRAPPERS
    | MIXTURE
)
@pytest.mark.parametrize("copies", [1, 3])
def test_predict_uses_column_equal_to_label(make, copies):
    y = np.arange(120) % 3
    X = append_columns(np.random.default_rng(0).standard_normal((120, 2)), *(0.1 * y * (j + 1) for j in range(copies)))
    assert_array_equal(make().fit(X[:60], y[:60]).predict(X[60:]), y[60:])


def test_copy_of_perfect_separator_is_dropped():
    X, y, _ = make_blobs()
    assert QDA().fit(append_columns(X, y, y**2, 2 * y - X[:, 0], y**2 + y), y).n_directions_ == 6


@ignore_repair_warning
@parametrize_estimators(SCALE_INVARIANT_CLASSIFIERS | WRAPPERS | MIXTURE)
def test_singular_class_is_not_predicted_far_from_its_span(make):
    X = np.array([[-2.0, 0], [2, 0], [-9, 60], [9, 60], [0, 51], [0, 69]])
    assert make().fit(X, [0, 0, 1, 1, 1, 1]).predict([[0, 60], [1, 0]]).tolist() == [1, 0]


def test_indicator_constant_in_one_class_does_not_reduce_recall(load_dataset):
    X, y, queries, y_test = load_dataset("sat")
    baseline = QDA().fit(X, y).predict(queries)
    rng = np.random.default_rng(0)
    for label in np.unique(y):
        indicator, test_indicator = ((rng.random(len(labels)) < 0.3) & (labels != label) for labels in (y, y_test))
        actual = QDA().fit(append_columns(X, indicator), y).predict(append_columns(queries, test_indicator))
        assert np.mean(actual[y_test == label] == label) >= np.mean(baseline[y_test == label] == label) - 0.02


@ignore_repair_warning
@parametrize_estimators(CLASSIFIERS)
def test_predict_is_accurate_with_few_samples_per_class(make):
    X, y, queries = make_blobs((25, 25, 1), spread=6, queries=30)
    assert_array_equal(make().fit(X, y).predict(queries)[np.arange(30) % 3 < 2], np.arange(20) % 2)
    X, y, queries = make_wide_data(d=300)
    assert np.mean(make().fit(X, y).predict(queries) == y) >= 0.95


@pytest.mark.slow
@parametrize_estimators(
    {
        **SCALE_INVARIANT_CLASSIFIERS,
        "pinv": lambda: QDA(singular="pinv"),
        "auto": lambda: LDA(shrinkage="auto"),
        "rda": DISCRIMINANT_CLASSIFIERS["rda"],
        "mqdf": MQDF,
    }
    | DETECTOR
    | {"rejecting": WRAPPERS["rejecting"]}
)
def test_memory_is_linear_on_very_wide_data(make, measure_peak_bytes):
    X, y, queries = make_wide_data((15, 15), 50_000)
    assert measure_peak_bytes(lambda: make().fit(X, y).predict(queries)) < 20 * X.nbytes


def test_lda_allocates_no_matrix_per_class(measure_peak_bytes):
    X, y, queries = make_blobs((4,) * 400, 100, queries=10)
    for model in (LDA(), LDA(shrinkage="auto")):
        assert measure_peak_bytes(lambda m=model: m.fit(X, y).mahalanobis(queries)) < 400 * 100 * 100 * 8 / 6


@parametrize_estimators(CLASSIFIERS)
def test_predict_proba_returns_priors_if_all_columns_are_constant(make):
    y = np.array([0, 1, 1, 1, 1, 0, 1])
    model = make()
    model.set_params(**{"temperatures": [1]} if hasattr(model, "temperatures") else {}).fit(np.full((7, 2), 3.0), y)
    if hasattr(model, "predict_proba"):
        assert_allclose(model.predict_proba([[3, 3], [4, 1]]), [[2 / 7, 5 / 7]] * 2)
    else:
        assert_array_equal(model.decision_function([[3, 3], [4, 1]]), 0)
    if hasattr(model, "mahalanobis"):
        assert_allclose(model.mahalanobis([[3, 3]]), 0)


@pytest.mark.parametrize("make", [QDA, LDA])
def test_log_probabilities_are_not_clipped(make):
    model = make().fit([[-6.0], [-4], [4], [6]], [0, 0, 1, 1])
    assert_allclose(model.predict_log_proba([[4], [-4], [400]]), [[-40, 0], [0, -40], [-4000, 0]], atol=1e-9)


@parametrize_estimators(DISCRIMINANT_CLASSIFIERS | MIXTURE)
def test_huge_values_are_predicted_correctly_or_raise(make):
    X, y, _ = make_blobs()
    model = make().fit(X, y)
    direction = np.array([[-1.0, 0, 0, 0], [0, 1, 0, 0]])
    for far in (3.4e38 * direction, (3.4e38 * direction).astype(np.float32)):
        assert_array_equal(model.predict(far), model.predict(1e5 * direction))
        assert np.isfinite(compute_scores(model, far)).all()
    with pytest.raises(ValueError, match="no-data markers"):
        make().fit(X / 1e3, y).predict(1.79e308 * direction)
    for scale, message in ((1e160, "overflow"), (1e-170, "underflow")):
        with pytest.raises(ValueError, match=f"{message}.*Rescale"):
            make().fit(X * scale, y)


def test_predict_raises_on_tie_caused_by_rounding():
    model = QDA().fit([[-6.0], [-4], [4], [6]], [0, 0, 1, 1])
    assert model.predict(np.float32([[1e9], [-1e9]])).tolist() == [1, 0]
    with pytest.raises(ValueError, match="rounding hides"):
        model.predict([[1e20]])
    with pytest.raises(ValueError, match="overflow float32"):
        model.mahalanobis(np.float32([[1e20]]))


@pytest.mark.slow
@ignore_repair_warning
@pytest.mark.parametrize(
    ("name", "min_accuracy"), [("optdigits", 0.97), ("mnist", 0.875), ("indian_pines", 0.73), ("khan_srbct", 0.95)]
)
def test_default_accuracy_and_float32_error_on_real_data(load_dataset, name, min_accuracy):
    X, y, queries, y_test = load_dataset(name)
    model = QDA().fit(X, y)
    float32_queries = queries[:2000].astype(np.float32)
    assert model.score(queries, y_test) >= min_accuracy
    assert_allclose(
        model.predict_proba(float32_queries), model.predict_proba(float32_queries.astype(np.float64)), atol=1e-3
    )


@parametrize_estimators(SCALE_INVARIANT_CLASSIFIERS | WRAPPERS | MIXTURE)
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_separator_for_one_class_preserves_low_variance_direction(make, dtype):
    a, noise, jitter = np.random.default_rng(0).standard_normal((3, 900))
    y = np.arange(900) % 3
    separator = (y == 2) if dtype == "float64" else 1.7e9 + 60 * jitter + 86_400 * (y == 2)
    X = np.column_stack([a, a + 0.01 * (noise + 10 * y), separator]).astype(dtype)
    assert_array_equal(make().fit(X, y).predict(X), y)


@pytest.mark.parametrize("make", [QDA, LDA])
@pytest.mark.parametrize("separation", [3, 100, 3000])
def test_float32_distances_match_float64_on_wide_data(make, separation):
    X, y, _ = make_wide_data(d=300)
    X = (X + separation * y[:, None]).astype(np.float32)
    model = make().fit(X, y)
    assert_allclose(model.mahalanobis(X), model.mahalanobis(X.astype(np.float64)), rtol=1e-4, atol=2e-3)


@ignore_repair_warning
@parametrize_estimators(SCALE_INVARIANT_CLASSIFIERS | WRAPPERS | DETECTOR | MIXTURE)
@parametrize_shapes
def test_predictions_are_invariant_to_normalized_weights(make, X, y, queries):
    X = append_columns(X, X[:, 0])
    queries = append_columns(queries, queries[:, 0])
    weighted = make().fit(X, y, np.full(len(y), 1 / len(y)))
    baseline = make().fit(X, y)
    method = "predict_proba" if hasattr(baseline, "predict_proba") else "predict"
    assert_allclose(getattr(weighted, method)(queries), getattr(baseline, method)(queries), atol=1e-8)


@ignore_repair_warning
@parametrize_estimators(
    {**SCALE_INVARIANT_CLASSIFIERS, "mqdf": lambda: MQDF(3), "mqdf of every column": lambda: MQDF(7)} | WRAPPERS
)
def test_scores_are_invariant_to_many_constant_columns(make):
    X, y, queries = make_blobs((8, 8, 8), 6)
    X = append_columns(X, X[:, 0])
    queries = append_columns(queries, queries[:, 0])
    actual = compute_scores(make().fit(append_columns(X, *range(40)), y), append_columns(queries, *range(40)))
    assert_allclose(actual, compute_scores(make().fit(X, y), queries), atol=1e-8)


def test_deviation_from_constant_column_is_detected_with_large_scales():
    X, y, _ = make_blobs()
    assert QDA().fit(append_columns(1e7 * X, 0.0), y).nearest_distance(append_columns(1e7 * X, 1e6)).min() > 1e10


@parametrize_estimators(
    {
        "qda": QDA,
        "lda": LDA,
        "distance": SCALE_INVARIANT_CLASSIFIERS["distance"],
        "fisher": SCALE_INVARIANT_CLASSIFIERS["fisher"],
    }
    | WRAPPERS
    | DETECTOR
)
def test_predictions_on_wide_data_are_invariant_to_repeated_rows(make):
    X, y, queries = make_wide_data(d=60)
    X = X - 0.7 * X.mean(axis=0)
    queries = queries / 3
    baseline = make().fit(X, y)
    method = next(name for name in ("predict_log_proba", "predict_proba", "predict") if hasattr(baseline, name))
    for model in (make().fit(X, y, np.full(len(y), 50)), make().fit(X.repeat(50, axis=0), y.repeat(50))):
        assert_allclose(getattr(model, method)(queries), getattr(baseline, method)(queries), atol=1e-7)


@parametrize_estimators(SCALE_INVARIANT_CLASSIFIERS | WRAPPERS)
@pytest.mark.parametrize("mean_spacing", [1, 0.1, 1e-4])
@pytest.mark.parametrize("class_size", [4, 200])
def test_predict_uses_multi_column_perfect_separator(make, mean_spacing, class_size):
    X = np.random.default_rng(0).standard_normal((6 * class_size, 4))
    y = np.arange(6 * class_size) % 3
    X = append_columns(X, X[:, 0] + mean_spacing * y)
    assert_array_equal(make().fit(X[: 3 * class_size], y[: 3 * class_size]).predict(X), y)


@parametrize_estimators(SCALE_INVARIANT_CLASSIFIERS | WRAPPERS | MIXTURE)
@pytest.mark.parametrize(("distance", "dtype"), [(1e5, "f8"), (1e9, "f8"), (1e5, "f4")])
def test_distant_class_preserves_separator_of_near_classes(make, distance, dtype):
    y = np.arange(600) % 3
    X = append_columns(np.random.default_rng(0).standard_normal((600, 1)), y == 1) + distance * (y == 2)[:, None]
    assert_array_equal(make().fit(X.astype(dtype), y).predict(X.astype(dtype)), y)


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("columns", [slice(None), 1], ids=["all", "one"])
def test_high_variance_class_does_not_regularize_other_classes(columns, dtype):
    X, y, queries = make_blobs((30, 24, 36, 40))
    X = X.astype(dtype)
    queries = queries.astype(dtype)
    X[y == 3, columns] *= 1e8
    model = QDA().fit(X, y)
    assert model.ranks_[:3].tolist() == [4, 4, 4]
    expected = reference.compute_posteriors(X[y < 3].astype("f8"), y[y < 3], queries.astype("f8"))
    assert_allclose(model.predict_proba(queries), append_columns(expected, 0), atol=1e-5)


@pytest.mark.parametrize("target", ["identity", "diagonal"])
def test_weights_equal_repeated_rows_in_singular_shrunk_class(target):
    X, y, queries = make_wide_data((10, 9, 1), 26)
    X[y == 0, 0] = 0
    weighted = RDA(0, 0.5, target).fit(X, y, np.full(20, 3))
    repeated = RDA(0, 0.5, target)
    assert_allclose(weighted.mahalanobis(queries), repeated.fit(X.repeat(3, axis=0), y.repeat(3)).mahalanobis(queries))


@pytest.mark.parametrize("make", [MQDF, lambda: RDA(0, 0.1), lambda: QDA(reg_param=0.1), lambda: QDA(shrinkage="auto")])
def test_coarsely_rounded_constant_column_preserves_shrinkage(make):
    X, y, queries = make_blobs((200,) * 3, 30, spread=0.1)
    X, queries = (append_columns(rows, 1.7e9).astype("f4") for rows in (X, queries))
    assert_allclose(
        compute_scores(make().fit(X, y), queries), compute_scores(make().fit(X.astype("f8"), y), queries), atol=1e-3
    )


def test_tiny_class_with_near_zero_variance_matches_reference():
    X, y, queries = make_wide_data((1, 2, 12), 30)
    X[2, 0] = X[1, 0] + 1e-9
    assert_allclose(
        QDA().fit(X, y).predict_proba(queries), reference.compute_repaired_posteriors(X, y, queries), atol=1e-9
    )


@pytest.mark.parametrize("make", [QDA, LDA])
@pytest.mark.parametrize("d", [60, 75, 200])
def test_bootstrap_of_wide_data_matches_accuracy_of_distinct_rows(make, d):
    X, y, queries = make_blobs((30,) * 3, d, queries=900, spread=3 / d**0.5)
    row_indices = np.random.default_rng(0).integers(90, size=90)
    y_test = np.arange(900) % 3
    model = make().fit(X[row_indices], y[row_indices])
    distinct = np.unique(row_indices)
    assert model.score(queries, y_test) > make().fit(X[distinct], y[distinct]).score(queries, y_test) - 0.05
    streamed = make()
    for batch in np.array_split(row_indices, 7):
        streamed = pickle.loads(pickle.dumps(streamed.partial_fit(X[batch], y[batch])))
    for other in (streamed, make().fit(X, y, np.bincount(row_indices, minlength=90))):
        assert_allclose(other.predict_proba(queries), model.predict_proba(queries), atol=1e-7)


@parametrize_estimators(SCALE_INVARIANT_CLASSIFIERS | WRAPPERS | MIXTURE)
def test_predict_uses_separator_among_duplicated_columns(make):
    X, y, _ = make_blobs((200, 200), 2, spread=0.1)
    X = append_columns(X, X[:, 0] + 0.1 * y)
    assert_array_equal(make().fit(np.tile(X, 4), y).predict(np.tile(X, 4)), y)


@parametrize_shapes
@pytest.mark.parametrize(("scale", "offset"), [(1e-100, 0), (1e120, 0), (1, 1.7e9)])
def test_stepwise_selection_is_invariant_to_scales_offsets_and_constant_columns(X, y, queries, scale, offset):
    make = ALL_ESTIMATORS["stepwise"]
    expected = make().fit(X, y).get_support(indices=True)
    assert_array_equal(make().fit(append_columns(X * scale + offset, 0.0), y).get_support(indices=True), expected)


@parametrize_estimators(WRAPPERS)
def test_wrappers_predict_huge_values_correctly_or_raise(make):
    X, y, _ = make_blobs()
    model = make().fit(X, y)
    direction = np.array([[-1.0, 0, 0, 0], [0, 1, 0, 0]])
    assert_allclose(model.predict_proba(1e15 * direction), model.predict_proba(1e5 * direction))
    model = make().fit(X / 1e3, y)
    with pytest.raises(ValueError, match="no-data"):
        model.predict_proba(1.79e308 * direction)
    if isinstance(model, fastgd.RejectingClassifier):
        assert (model.nearest_distance(1.79e308 * direction) > model.threshold_).all()
    else:
        with pytest.raises(ValueError, match="no-data"):
            model.predict(1.79e308 * direction)


@pytest.mark.parametrize(("value", "dtype"), [(3.4e38, "f4"), (3.4e38, "f8"), (1.79e308, "f8")])
def test_detector_flags_huge_values(value, dtype):
    X, _, _ = make_blobs()
    queries = (value * np.array([[-1.0, 0, 0, 0], [0, 1, 0, 0]])).astype(dtype)
    assert_array_equal(ALL_ESTIMATORS["detector"]().fit(X / 1e3).predict(queries), -1)
