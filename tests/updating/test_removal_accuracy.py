"""The error estimates of `remove_samples` accept valid removals, and reject inaccurate ones."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastgd
from tests.samples import LDA, MQDF, QDA

pytestmark = pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")


@pytest.mark.parametrize("make", [LDA, QDA])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_class_is_removed_after_a_fused_fit_and_a_batch(make, is_loaded, tmp_path):
    X = np.random.default_rng(0).normal(size=(150, 4)) + 8000
    y = np.arange(len(X)) % 3
    model = make().fit(X[:120], y[:120]).partial_fit(X[120:], y[120:])
    if is_loaded:
        fastgd.save(model, tmp_path / "model.npz")
        model = fastgd.load(tmp_path / "model.npz")
    model.remove_samples(X[y == 0], y[y == 0])
    assert_allclose(model.predict_proba(X), make().fit(X[y > 0], y[y > 0]).predict_proba(X), atol=1e-9)


@pytest.mark.parametrize(("make", "offset"), [(LDA, 1), (QDA, 1e6)])
def test_window_slides_over_columns_that_become_nonzero_constants(make, offset, load_dataset):
    X, y, X_test, _ = load_dataset("optdigits")
    order = np.random.default_rng(0).permutation(len(y))[:340]
    X = X[order] + offset
    y = y[order]
    size = 40
    decay = 0.97
    weights = np.ones(len(y))
    model = make().fit(X[:size], y[:size])
    for i in range(len(y) - size):
        model.partial_fit(X[[i + size]], y[[i + size]], decay=decay)
        weights[: i + size] *= decay
        model.remove_samples(X[[i]], y[[i]], weights[[i]])
    expected = make().fit(X[-size:], y[-size:], weights[-size:])
    assert_allclose(model.predict_proba(X_test + offset), expected.predict_proba(X_test + offset), atol=1e-7)


def test_chance_agreement_in_a_tiny_class_is_accepted(load_dataset):
    X, y, _, _ = load_dataset("beef")
    X = X + 1000
    for first_row in np.unique(y, return_index=True)[1]:
        rows = np.flatnonzero(y == y[first_row])[:3]
        fitted_rows = np.union1d(np.flatnonzero(y != y[first_row]), rows)
        remaining_rows = np.setdiff1d(fitted_rows, rows[0])
        model = QDA().fit(X[fitted_rows], y[fitted_rows]).remove_samples(X[rows[:1]], y[rows[:1]])
        expected = QDA().fit(X[remaining_rows], y[remaining_rows])
        assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-7)


@pytest.mark.parametrize("shrinkage", [None, 0.01])
def test_removal_after_a_float32_fit_is_accurate_or_raises(shrinkage, load_dataset):
    X, y, X_test, _ = load_dataset("clinc150")
    order = np.random.default_rng(0).permutation(len(y))
    X = X[order, :300].astype(np.float32, order="C")
    y = y[order]
    queries = X_test[::5, :300]
    model = LDA("eigen", shrinkage).fit(X, y).remove_samples(X[3000:], y[3000:])
    with pytest.raises(ValueError, match="summed these float32 rows in float32"):
        model.remove_samples(X[450:3000], y[450:3000])
    expected = LDA("eigen", shrinkage).partial_fit(X[:3000], y[:3000])
    assert_allclose(model.predict_proba(queries), expected.predict_proba(queries), atol=1e-4)

    expected.remove_samples(X[450:3000], y[450:3000])  # the remedy that the error names
    refitted = LDA("eigen", shrinkage).partial_fit(X[:450], y[:450])
    assert_allclose(expected.predict_proba(queries), refitted.predict_proba(queries), atol=1e-7)


def test_mqdf_loses_rows_and_classes_of_wide_data(load_dataset):
    X, y, X_test, _ = load_dataset("beef")
    is_kept = (y != y[-1]) & (np.arange(len(y)) > 0)
    model = MQDF(3).fit(X, y).remove_samples(X[:1], y[:1]).with_classes(np.unique(y[is_kept]))
    expected = MQDF(3).fit(X[is_kept], y[is_kept])
    assert_allclose(model.predict_log_proba(X_test), expected.predict_log_proba(X_test), 1e-7, 1e-7)


@pytest.mark.parametrize("make", [LDA, QDA])
@pytest.mark.parametrize("column_count", [1, 235])
def test_outlier_among_collinear_columns_is_removed_accurately_or_raises(make, column_count, load_dataset):
    X, y, X_test, _ = load_dataset("strawberry")
    direction = X.std(axis=0) * np.random.default_rng(0).choice([-1, 1], X.shape[1])
    direction[column_count:] = 0

    def remove_outlier(distance):
        outlier = X[:1] + distance * direction
        model = make(nodata=None).fit(X, y).partial_fit(outlier, y[:1])
        return model.remove_samples(outlier, y[:1])

    assert_allclose(remove_outlier(30).predict_proba(X_test), make().fit(X, y).predict_proba(X_test), atol=1e-6)
    with pytest.raises(ValueError, match="combination of columns"):
        remove_outlier(1e4)


def test_repair_of_singular_classes_is_insensitive_to_rounding(load_dataset):
    X, y, X_test, _ = load_dataset("optdigits")
    X = X[:900]  # these rows have linear constraints, and every class has further null directions
    y = y[:900]
    expected = QDA().fit(X[5:], y[5:]).predict_proba(X_test)
    assert_allclose(QDA().fit(X, y).remove_samples(X[:5], y[:5]).predict_proba(X_test), expected, atol=1e-9)
    assert_allclose(QDA().fit(X[:4:-1], y[:4:-1]).predict_proba(X_test), expected, atol=1e-9)
