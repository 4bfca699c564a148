"""`remove_samples`, `decay` and the arithmetic of `ClassStatistics` equal the corresponding refit."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError

import fastgd
from fastgd import ClassStatistics
from tests.samples import (
    LDA,
    MQDF,
    QDA,
    RDA,
    STREAMING_CLASSIFIERS,
    compute_scores,
    make_blobs,
    make_wide_data,
    parametrize_estimators,
)

CLASSIFIERS = STREAMING_CLASSIFIERS | {
    "mqdf": lambda: MQDF(2),
    "predictive": lambda: RDA(1, 0.1, predictive=True),
    "shrunk": lambda: LDA("eigen", 0.2, ddof=1),
}
ignore_repair = pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")


def assert_same_scores(actual, expected, queries, tolerance=1e-7):
    assert_array_equal(actual.classes_, expected.classes_)
    method = "predict_log_proba" if hasattr(actual, "predict_log_proba") else "transform"
    assert_allclose(getattr(actual, method)(queries), getattr(expected, method)(queries), tolerance, tolerance)


@parametrize_estimators(CLASSIFIERS)
@pytest.mark.parametrize("offset", [0, 1e3, 1e8])
@pytest.mark.parametrize("weighted", [False, True])
def test_removal_equals_refit(make, offset, weighted):
    X, y, queries = make_blobs((60, 50, 70))
    X += offset
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y)) if weighted else np.ones(len(y))
    model = make().fit(X, y, weights)
    assert model.remove_samples(X[:70], y[:70], weights[:70]) is model
    model.remove_samples(X[70:71], y[70:71], weights[70:71])
    assert_same_scores(model, make().fit(X[71:], y[71:], weights[71:]), queries + offset)


@parametrize_estimators(CLASSIFIERS)
def test_decay_equals_refit_with_geometric_weights(make):
    X, y, queries = make_blobs((60, 50, 70))
    X += 1e6
    model = make()
    for start in range(0, 180, 30):
        model.partial_fit(X[start : start + 30], y[start : start + 30], decay=0.8)
    weights = 0.8 ** (5 - np.arange(180) // 30)
    assert_same_scores(model, make().fit(X, y, weights), queries + 1e6)
    model.remove_samples(X[:40], y[:40], weights[:40])
    assert_same_scores(model, make().fit(X[40:], y[40:], weights[40:]), queries + 1e6)


@pytest.mark.parametrize("make", [QDA, LDA])
def test_zero_decay_and_underflow_forget_earlier_classes(make):
    X, y, queries = make_blobs()
    X_new, y_new = X[y > 0] + 1, y[y > 0]
    expected = make().fit(X_new, y_new)
    assert_same_scores(make().fit(X, y).partial_fit(X_new, y_new, decay=0), expected, queries)
    model = make().fit(X, y)
    for _ in range(4):
        model.partial_fit(X_new, y_new, decay=1e-100)
    assert_same_scores(model, expected, queries)


@pytest.mark.parametrize("decay", [-0.1, 1.5, np.nan, None, "0.5", True])
def test_invalid_decay_raises(decay):
    X, y, _ = make_blobs()
    with pytest.raises(ValueError, match=r"decay must be a number in \[0, 1\]"):
        QDA().partial_fit(X, y, decay=decay)


@ignore_repair
@pytest.mark.parametrize("make", [QDA, LDA, lambda: RDA(0.5, 0.1), lambda: QDA(singular="pinv"), lambda: MQDF(3)])
def test_removal_from_low_rank_scatter_equals_refit(make):
    X, y, queries = make_wide_data((8, 11, 7), d=300)
    removed = np.arange(len(y)) % 4 == 1
    model = make().fit(X + 100, y).remove_samples(X[removed] + 100, y[removed])
    assert model.statistics_._moments.scatter.vectors.shape == (np.count_nonzero(~removed) - 3, 300)
    assert_same_scores(model, make().fit(X[~removed] + 100, y[~removed]), queries + 100)
    with pytest.raises(ValueError, match="indefinite"):
        model.remove_samples(X[:1] + 100 + np.eye(1, 300), y[:1])


@ignore_repair
@pytest.mark.parametrize("make", [QDA, LDA, lambda: RDA(0, 1, "diagonal")])
@pytest.mark.parametrize("kept_count", [60, 400])
@pytest.mark.parametrize("offset", [0, 0.37])
def test_columns_that_become_constant_equal_refit(load_dataset, make, kept_count, offset):
    X, y, X_test, _ = load_dataset("optdigits")
    X = X[:1500] + offset
    model = make().fit(X[:1200], y[:1200])
    for start in range(0, 1200 - kept_count, 20):
        model.remove_samples(X[start : start + 20], y[start : start + 20])
    model.partial_fit(X[1200:1210], y[1200:1210])
    expected = make().fit(X[1200 - kept_count : 1210], y[1200 - kept_count : 1210])
    assert_array_equal(model.ranks_, expected.ranks_)
    assert_same_scores(model, expected, X_test[:50] + offset)


@pytest.mark.parametrize("make", [QDA, LDA])
def test_sliding_window_does_not_drift(make):
    rng = np.random.default_rng(0)
    y = np.arange(10_200) % 2
    X = rng.normal(size=(len(y), 3)) + y[:, None] + np.linspace(1e6, 1e6 + 50, len(y))[:, None]
    X = np.column_stack([X, X[:, 0] - X[:, 1]])  # its null direction must stay below the rank tolerance
    model = make().fit(X[:200], y[:200])
    for start in range(0, 10_000, 25):
        model.partial_fit(X[start + 200 : start + 225], y[start + 200 : start + 225])
        model.remove_samples(X[start : start + 25], y[start : start + 25])
    assert model.n_directions_ == 3
    assert_same_scores(model, make().fit(X[-200:], y[-200:]), X[-200:], 1e-8)


def test_subtraction_after_a_threaded_sum_is_accurate_under_a_large_offset():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100_000, 8)) + 1e10
    y = np.sort(rng.integers(3, size=len(X)))
    kept = np.arange(len(X)) % 500 == 0
    remainder = ClassStatistics(X, y) - ClassStatistics(X[~kept], y[~kept])
    assert_allclose(remainder.scatter, ClassStatistics(X[kept], y[kept]).scatter, atol=1e-8)


@parametrize_estimators(CLASSIFIERS)
def test_class_is_removed_with_its_last_row(make):
    X, y, queries = make_blobs()
    y = np.array(["a", "b", "c"])[y]
    model = make().fit(X, y)
    for row in X[y == "b"]:
        model.remove_samples([row], ["b"])
    assert_same_scores(model, make().fit(X[y != "b"], y[y != "b"]), queries)
    model.remove_samples(X[y != "b"], y[y != "b"])
    assert model.classes_.size == 0
    assert_same_scores(model.partial_fit(X[:80], y[:80]), make().fit(X[:80], y[:80]), queries)


@pytest.mark.parametrize("priors", [[0.2, 0.5, 0.3], pd.Series([0.2, 0.5, 0.3]), {"a": 0.2, "b": 0.5, "c": 0.3}])
def test_priors_and_cost_follow_their_labels_when_a_class_is_removed(priors, tmp_path):
    X, y, queries = make_blobs()
    y = np.array(["a", "b", "c"])[y]
    cost = np.array([[0, 1, 9], [1, 0, 2], [3, 1, 0]])
    model = LDA(priors=priors, cost=cost).fit(X, y).remove_samples(X[y == "b"], y[y == "b"])
    fastgd.save(model, tmp_path / "model.npz")
    model = fastgd.load(tmp_path / "model.npz").partial_fit(X[y == "a"], y[y == "a"])
    expected = LDA(priors=[0.4, 0.6], cost=cost[::2, ::2]).fit(X, y, 2.0 * (y == "a") + (y == "c"))
    assert_same_scores(model, expected, queries)
    assert_array_equal(model.predict(queries), expected.predict(queries))
    assert_allclose(model.partial_fit(X[y == "b"], y[y == "b"]).priors_, [0.2, 0.5, 0.3])


@pytest.mark.parametrize("make", [QDA, LDA])
def test_refused_removal_changes_nothing(make):
    X, y, queries = make_blobs()
    X[:, 1] = X[:, 0] + 0.01 * X[:, 1]
    model = make().fit(X, y)
    expected = compute_scores(model, queries)
    off_axis_row = X[y == 0].mean(axis=0) + np.array([0.5, -0.5, 0, 0])
    for rows, labels, weights, message in [
        (X[:1], y[:1], [100], "negative count"),
        (X[:1], [7], None, "label 7 is not among the classes"),
        (X[:1] + 100, y[:1], None, "indefinite"),
        ([off_axis_row], [0], None, "indefinite"),
        (X[y == 0] + 1e-3, y[y == 0], None, "another mean"),
        (X[:1] * np.nan, y[:1], None, "NaN"),
        (X[:1, :2], y[:1], None, "features"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.remove_samples(rows, labels, weights)
        assert_array_equal(compute_scores(model, queries), expected)
    with pytest.raises(NotFittedError):
        make().remove_samples(X, y)


@ignore_repair
@pytest.mark.parametrize("make", [QDA, LDA])
@pytest.mark.parametrize("d", [4, 200])
@pytest.mark.parametrize("columns", [slice(None), slice(1)])
def test_removed_outlier_leaves_an_accurate_model_or_raises(make, d, columns):
    X, y, queries = make_blobs(d=d)
    expected = make().fit(X, y)
    removed_exponents = []
    for exponent in (1, 3, 5, 7, 9, 12, 16, 20, 40):
        outlier = X[:1].copy()
        outlier[:, columns] = 10.0**exponent
        model = make(nodata=None).fit(X, y).partial_fit(outlier, y[:1])
        try:
            model.remove_samples(outlier, y[:1])
        except ValueError as error:
            assert "precision" in str(error)
        else:
            removed_exponents.append(exponent)
            assert_same_scores(model, expected, queries)
    assert removed_exponents == [1, 3]


def test_removal_follows_a_fit_in_float32(load_dataset):
    X, y, X_test, _ = load_dataset("clinc150")
    X = X.astype(np.float32)
    is_removed = np.arange(len(y)) % 5 > 0
    model = LDA("eigen", 0.1).fit(X, y).remove_samples(X[is_removed], y[is_removed])
    expected = LDA("eigen", 0.1).partial_fit(X[~is_removed], y[~is_removed])
    assert_allclose(model.predict_proba(X_test[:200]), expected.predict_proba(X_test[:200]), atol=1e-4)


def test_removal_of_a_dominant_weight_raises():
    X, y, _ = make_blobs()
    for weight in (1e12, 1e20):
        model = QDA().fit(X, y).partial_fit(X[:1], y[:1], sample_weight=[weight])
        with pytest.raises(ValueError, match="precision"):
            model.remove_samples(X[:1], y[:1], [weight])


def test_saved_and_pickled_models_remember_their_rounding_error(tmp_path):
    X, y, _ = make_blobs()
    outliers = np.vstack([np.full(4, 1e6), 1e3 * np.eye(4)])  # after the first removal, every variance is large
    model = QDA(nodata=None).fit(np.vstack([X, outliers]), np.append(y, [0] * 5)).remove_samples(outliers[:1], [0])
    fastgd.save(model, tmp_path / "model.npz")
    for restored in (model, fastgd.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        with pytest.raises(ValueError, match="precision"):
            restored.remove_samples(outliers[1:], [0] * 4)


def test_removal_reads_frames_rasters_and_dask_arrays():
    dask_array = pytest.importorskip("dask.array")
    xarray = pytest.importorskip("xarray")
    X, y, queries = make_blobs()
    names = list("abcd")
    queries = pd.DataFrame(queries, columns=names)
    expected = QDA().fit(pd.DataFrame(X[30:], columns=names), y[30:])
    model = QDA().fit(pd.DataFrame(X, columns=names), y)
    raster = xarray.DataArray(X[:30].T.reshape(4, 5, 6), {"band": names}, ("band", "y", "x"))
    labels = xarray.DataArray(y[:30].reshape(5, 6), dims=("y", "x"))
    for rows, row_labels in [(pd.DataFrame(X[:30], columns=names), y[:30]), (raster[::-1], labels)]:
        assert_same_scores(copy.copy(model).remove_samples(rows, row_labels), expected, queries)
    with pytest.raises(ValueError, match="feature names"):
        model.remove_samples(pd.DataFrame(X[:30], columns=names[::-1]), y[:30])
    lazy_model = QDA().fit(X, y).remove_samples(dask_array.from_array(X[:30], (7, 4)), y[:30])
    assert_allclose(lazy_model.means_, expected.means_)


def test_removal_is_refused_where_statistics_are_insufficient():
    X, y, _ = make_blobs()
    assert not hasattr(LDA("eigen", "auto"), "remove_samples")
    assert not hasattr(QDA(robust=True), "remove_samples")
    incomplete = X.copy()
    incomplete[-1, 0] = np.nan
    with pytest.raises(ValueError, match="estimated with missing values"):
        QDA(missing="marginalize").fit(incomplete, y).remove_samples(X[:5], y[:5])
    model = QDA(missing="marginalize").fit(X, y).remove_samples(X[:5], y[:5])
    assert_same_scores(model, QDA(missing="marginalize").fit(X[5:], y[5:]), incomplete)


def test_no_data_class_survives_decay_and_can_be_removed():
    X, y, _ = make_blobs()
    sentinel_rows = np.full((5, 4), -9999.0)
    model = LDA().fit(np.vstack([X, sentinel_rows]), np.append(y, [3] * 5)).partial_fit(X, y, decay=0.5)
    assert model.with_classes([0, 1, 2]).partial_fit(X, y).classes_.tolist() == [0, 1, 2]
    assert model.remove_samples(sentinel_rows, [3] * 5, 0.5).partial_fit(X, y).classes_.tolist() == [0, 1, 2]


@pytest.mark.parametrize("options", [{}, {"pooled": True}, {"diagonal": True}, {"pooled": True, "diagonal": True}])
def test_statistics_are_subtracted_and_scaled(options):
    X, y, _ = make_blobs()
    total = ClassStatistics(X, y, **options)
    for actual, expected in [
        (total - ClassStatistics(X[:40], y[:40]), ClassStatistics(X[40:], y[40:], **options)),
        (
            ClassStatistics(X, y) - ClassStatistics(X[:40], y[:40], **options),
            ClassStatistics(X[40:], y[40:], **options),
        ),
        (np.float64(0.3) * total, ClassStatistics(X, y, 0.3, **options)),
        (total * 2, total + total),
    ]:
        assert repr(actual) == repr(expected)
        for name in ("counts", "means", "scatter"):
            assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-12)
    assert (total - total).classes.size == (0 * total).classes.size == 0
    for factor in (-1, np.nan, np.inf):
        with pytest.raises(ValueError, match="factor must be non-negative"):
            total * factor


def test_statistics_are_indexed_by_label():
    X, y, _ = make_blobs()
    statistics = ClassStatistics(X, 10 - y)
    assert_array_equal(statistics[[10, 8]].classes, [8, 10])
    assert_allclose(statistics[9].scatter, ClassStatistics(X[y == 1], y[y == 1]).scatter)
    assert_allclose((statistics - statistics[9]).scatter, statistics[[8, 10]].scatter)
    for labels in (0, "9", [True, False, True], slice(2)):
        with pytest.raises(KeyError, match="not among the classes"):
            statistics[labels]
    pooled = ClassStatistics(X, y, pooled=True)
    assert_array_equal(pooled[0].scatter, pooled.scatter)
    with pytest.raises(ValueError, match="indexed by class"):
        pooled - pooled[0]
