"""A fit to float32 rows uses float32 products only where its posteriors stay within 1e-3 of a float64 fit's."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastgd
from tests.samples import LDA, RDA, append_columns


def make_embeddings(decay=0.0, separation=0.2, d=101, n=1500):
    """Return float32 rows whose covariance has the eigenvalues j ** -decay in a random basis, and 7 classes."""
    rng = np.random.default_rng(0)
    y = rng.integers(7, size=n)
    mixing = np.arange(1, d + 1)[:, None] ** (-decay / 2) * np.linalg.qr(rng.standard_normal((d, d)))[0]
    means = separation * mixing.std() * np.sqrt(d) * rng.standard_normal((7, d))
    return (rng.standard_normal((n, d)) @ mixing + means[y]).astype(np.float32), y


def add_outlier(X):
    X[1000] *= 20_000
    return X


def uses_float32_products(model):
    return model._fitted_state.moments.errors is not None


def assert_posteriors_match_float64_fit(model, X, y):
    rows = np.asarray(X, np.float64)
    expected = type(model)(**model.get_params()).fit(rows, y)
    queries = (rows[:500] + rows[500:1000]) / 2  # many of these are near a boundary
    actual = model.predict_proba(pd.DataFrame(queries) if isinstance(X, pd.DataFrame) else queries)
    assert_allclose(actual, expected.predict_proba(queries), atol=5e-4)
    assert_allclose(model.statistics_.means, expected.statistics_.means, rtol=1e-9, atol=1e-12 * np.abs(rows).max())


@pytest.mark.parametrize(
    ("convert", "expected"),
    [
        pytest.param(lambda X: X, True, id="plain"),
        pytest.param(np.asfortranarray, True, id="column-major"),
        pytest.param(lambda X: pd.DataFrame(dict(enumerate(X.T)), copy=False), True, id="frame"),
        pytest.param(lambda X: X + 1000, True, id="offset"),
        pytest.param(lambda X: (X > 0.5).astype(X.dtype) / 10, True, id="binary"),
        pytest.param(lambda X: append_columns(X, np.float32(3), 1e-33 * X[::-1, 0]), True, id="dropped columns"),
        pytest.param(lambda X: append_columns(X, X[:, 0] + X[:, 1]), False, id="redundant column"),
        pytest.param(lambda X: append_columns(X, 1e-17 * X[::-1, 0]), False, id="tiny column"),
        pytest.param(lambda X: X * 1e-24, False, id="underflow"),
        pytest.param(lambda X: X * 1e20, False, id="overflow"),
        pytest.param(add_outlier, False, id="outlier"),
    ],
)
def test_float32_products_are_used_only_if_accurate(convert, expected):
    X, y = make_embeddings()
    X = convert(X)
    model = LDA().fit(X, y)
    assert uses_float32_products(model) == expected
    assert_posteriors_match_float64_fit(model, X, y)


@pytest.mark.parametrize("decay", [0, 1, 1.5, 2, 3])
@pytest.mark.parametrize("separation", [0.05, 1, 20])
def test_posteriors_are_accurate_at_any_condition_number(decay, separation):
    X, y = make_embeddings(decay, separation)
    assert_posteriors_match_float64_fit(LDA().fit(X, y), X, y)


@pytest.mark.parametrize("model", [LDA(shrinkage=0.1), RDA(1, 0.1, "diagonal", df=5)])
def test_other_shared_covariances_use_float32_products(model):
    X, y = make_embeddings(d=120)
    assert uses_float32_products(model.fit(X, y))
    assert_posteriors_match_float64_fit(model, X, y)


def test_sentence_embeddings_use_float32_products(load_dataset):
    X, y, _, _ = load_dataset("clinc150")
    model = LDA().fit(X.astype(np.float32), y)
    assert uses_float32_products(model)
    assert_posteriors_match_float64_fit(model, X.astype(np.float32), y)


def test_result_does_not_depend_on_thread_count():
    X, y = make_embeddings(n=9000)
    assert_array_equal(LDA(n_jobs=1).fit(X, y).coef_, LDA(n_jobs=2).fit(X, y).coef_)


def test_nan_raises_as_in_float64():
    X, y = make_embeddings()
    X[-1, 5] = np.nan
    with pytest.raises(ValueError, match="NaN, in column 5"):
        LDA().fit(X, y)


def test_singular_statistics_stay_singular_without_shrinkage():
    X, y = make_embeddings()
    X = append_columns(X, X[:, 0] + X[:, 1])
    model = LDA(shrinkage=0.1).fit(X, y)
    assert uses_float32_products(model)
    assert LDA().fit_statistics(model.statistics_).n_directions_ == 101


def test_rows_can_be_removed_after_save_and_load(tmp_path):
    X, y = make_embeddings(n=3000)
    fastgd.save(LDA().fit(X, y), tmp_path / "model.npz")
    model = fastgd.load(tmp_path / "model.npz")
    assert uses_float32_products(model)
    assert_posteriors_match_float64_fit(model.remove_samples(X[1000:], y[1000:]), X[:1000], y[:1000])


def test_rejection_threshold_matches_float64_fit():
    X, y = make_embeddings()
    actual, expected = (fastgd.RejectingClassifier(LDA(), cv=3).fit(rows, y) for rows in (X, X.astype(float)))
    assert actual.threshold_ == pytest.approx(expected.threshold_, rel=1e-5)
