"""Each position matches a separate fit, which other tests compare with the reference implementation."""

import pickle
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.covariance import OAS
from sklearn.utils import estimator_checks

import fastgd
from fastgd import MahalanobisDetector as Detector
from fastgd import PerPosition, RepairWarning
from fastgd.backends import batched
from fastgd.fitting.batched.moments import GroupMoments
from fastgd.models.positions import null_distributions
from tests.models.position_cases import add_degenerate_columns
from tests.samples import LDA, MQDF, QDA, RDA, make_epochs

# Most of these data sets are singular or have few rows on purpose.
pytestmark = pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")

CLASSIFIERS = [
    LDA(),
    QDA(),
    LDA(shrinkage=0.2, ddof=1),
    LDA(shrinkage="auto"),
    QDA(shrinkage="auto"),
    QDA(reg_param=0.1, priors="uniform"),
    LDA(singular="pinv"),
    RDA(),
    RDA(0, 1, target="diagonal"),
    RDA(0.5, 0, df=5, temperature=2),
]
DETECTORS = [Detector(0.2), Detector(0.2, shrinkage=0.3), Detector(0.2, reg_param=0.01)]
CLASSIFIER_METHODS = "predict", "predict_proba", "predict_log_proba", "decision_function"
DETECTOR_METHODS = "predict", "mahalanobis", "score_samples", "decision_function", "p_values"


def make_degenerate_epochs(n, d, classes):
    """Return X, y and query rows, with degenerate columns at 4 of 11 positions."""
    X, y, queries = make_epochs(n, d, 11, classes)
    add_degenerate_columns(X, y)
    return X, y, queries


def assert_matches_separate_fits(model, X, y, queries, weights=None, tolerance=1e-7, columns=None):
    methods = DETECTOR_METHODS if isinstance(model.estimator, Detector) else CLASSIFIER_METHODS
    actual = {method: getattr(model, method)(queries) for method in methods}
    for position in np.ndindex(actual["predict"].shape[1:]):
        table = np.s_[:, :, *position] if columns is None else np.s_[:, columns[position[0]]]
        separate = clone(model.estimator).fit(X[table], y, weights)
        for method in methods:
            expected = getattr(separate, method)(queries[table])
            message = f"{method} at {position}"
            assert actual[method].dtype == expected.dtype, message
            if method == "predict":
                assert_array_equal(actual[method][:, *position], expected, message)
            else:
                assert_allclose(actual[method][:, *position], expected, tolerance, tolerance, err_msg=message)


@pytest.mark.slow
@estimator_checks.parametrize_with_checks([PerPosition(LDA()), PerPosition(QDA())])
def test_passes_sklearn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", CLASSIFIERS + DETECTORS, ids=repr)
@pytest.mark.parametrize(("n", "d", "classes"), [(121, 7, 3), (31, 9, 3), (15, 19, 2), (303, 33, 5)])
def test_positions_match_separate_fits(estimator, n, d, classes):
    X, y, queries = make_degenerate_epochs(n, d, classes)
    assert_matches_separate_fits(PerPosition(estimator).fit(X, y), X, y, queries)


@pytest.mark.parametrize("estimator", [LDA(), QDA(), LDA(shrinkage="auto")], ids=repr)
@pytest.mark.parametrize(("n", "d"), [(121, 7), (31, 9), (15, 19)])
def test_only_separating_column_needs_fallback(estimator, n, d):
    model = PerPosition(estimator).fit(*make_degenerate_epochs(n, d, 3)[:2])
    assert model._stored_state.get_diagnostic(batched.NEEDS_FALLBACK).nonzero()[0].tolist() == [6]


@pytest.mark.parametrize("estimator", [LDA(), QDA(), LDA(shrinkage="auto"), Detector()], ids=repr)
def test_weighted_fit_matches_separate_fits(estimator):
    X, y, queries = make_epochs(90, 5, 9, 3)
    weights = np.arange(90) % 4 * (y != 1)
    assert_matches_separate_fits(PerPosition(estimator).fit(X, y, weights), X, y, queries, weights)


@pytest.mark.parametrize("estimator", [LDA(), QDA()], ids=repr)
def test_duplicate_rows_match_separate_fits(estimator):
    X, y, queries = make_epochs(9, 12, 3, 2)
    X = X.repeat(5, axis=0)
    y = y.repeat(5)
    assert_matches_separate_fits(PerPosition(estimator).fit(X, y), X, y, queries)


@pytest.mark.parametrize("estimator", DETECTORS, ids=repr)
@pytest.mark.parametrize("n", [6, 11, 90])
def test_detector_thresholds_need_no_unbatched_fits(estimator, n, monkeypatch):
    X, y, _ = make_epochs(n, 8, 37, 1)
    extract_moments = GroupMoments.extract_moments

    def extract_first_position(moments, index):
        assert index == 0  # which is read to check the row count
        return extract_moments(moments, index)

    monkeypatch.setattr(null_distributions, "ChunkBudget", SimpleNamespace(L2_CACHE=1))
    monkeypatch.setattr(GroupMoments, "extract_moments", extract_first_position)
    expected = [clone(estimator).fit(X[:, :, p]).offset_ for p in range(37)]
    assert_allclose(PerPosition(estimator).fit(X, y).offset_, expected, 1e-7)


def test_string_labels_costs_and_zero_priors_match_separate_fits():
    X, y, queries = make_epochs(90, 4, 9, 3)
    y = np.array(["ant", "bee", "cat"])[y]
    cost = [[0, 1, 1], [9, 0, 9], [1, 1, 0]]
    for estimator in (LDA(cost=cost), QDA(priors=[0.5, 0, 0.5]), LDA(priors={"cat": 0.6, "bee": 0.3, "ant": 0.1})):
        assert_matches_separate_fits(PerPosition(estimator).fit(X, y), X, y, queries)


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        lambda X: X[:, ::-1, :, ::-1],
        lambda X: np.moveaxis(np.moveaxis(X, 1, -1).copy(), -1, 1),
        pytest.param(lambda X: (X * 9).astype(np.int16), marks=pytest.mark.slow),
        lambda X: X.astype(">f8"),
    ],
    ids=["fortran", "reversed", "channels last", "int16", "big-endian"],
)
def test_fit_accepts_any_memory_order_and_dtype(convert):
    X, y, queries = (
        convert(array.reshape(len(array), 5, 3, 7)) if array.ndim > 1 else array for array in make_epochs(80, 5, 21, 3)
    )
    model = PerPosition(QDA()).fit(X, y)
    assert model.predict_proba(queries).shape == (len(queries), 3, 7, 3)
    assert_matches_separate_fits(model, X, y, queries)


@pytest.mark.parametrize("estimator", [LDA(), QDA(), Detector(reg_param=0.01)], ids=repr)
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-13, 0), (1, 3000)])
def test_float32_is_accurate_at_extreme_scales(estimator, scale, offset):
    X, y, queries = (((a + offset) * scale).astype(np.float32) if a.ndim > 1 else a for a in make_epochs(200, 6, 37, 3))
    assert_matches_separate_fits(PerPosition(estimator).fit(X, y), X, y, queries, tolerance=2e-3)


@pytest.mark.parametrize("estimator", [LDA(), QDA(), RDA(df=4), Detector()], ids=repr)
def test_float64_scores_may_exceed_float32_range(estimator):
    X, y, queries = make_epochs(90, 4, 3, 3)
    queries[0, 1] = 3.4e38
    assert_matches_separate_fits(PerPosition(estimator).fit(X, y), X, y, queries)


def test_fit_and_predict_do_not_copy_input(measure_peak_bytes):
    X, y, _ = make_epochs(1500, 8, 300, 2)
    X = np.asfortranarray(X)
    assert measure_peak_bytes(lambda: PerPosition(LDA()).fit(X, y).predict(X)) < X.nbytes / 4


@pytest.mark.parametrize("estimator", [LDA(), LDA(shrinkage=0.3), QDA(shrinkage="auto"), RDA(), Detector()], ids=repr)
def test_neighborhoods_of_unequal_size_match_separate_fits(estimator):
    X, y, queries = (array[:, :, 0] if array.ndim > 1 else array for array in make_epochs(61, 70, 1, 2))
    columns = [np.sort(np.random.default_rng(w).permutation(70)[:w]) for w in (9, 1, 70, 3, 2, 10, 33, 11, 12, 4, 9)]
    matrix = sparse.lil_matrix([np.isin(np.arange(70), indices) for indices in columns])
    model = PerPosition(estimator, matrix).fit(X, y)
    assert_matches_separate_fits(model, X, y, queries, columns=columns)
    assert model[6].n_features_in_ == 33


@pytest.mark.parametrize("estimator", [LDA(), QDA(), RDA(), Detector()], ids=repr)
def test_partial_fit_matches_fit(estimator):
    X, y, queries = make_degenerate_epochs(120, 6, 3)
    model = PerPosition(estimator)
    for batch in np.split(np.argsort(-y, kind="stable"), [1, 30, 95]):
        model.partial_fit(X[batch], y[batch])
    model.partial_fit(X + 9, y, sample_weight=0 * y)
    assert_matches_separate_fits(model, X, y, queries)


def test_empty_class_has_zero_probability():
    X, y, queries = make_epochs(60, 4, 5, 2)
    model = PerPosition(QDA()).partial_fit(X, 2 * y, classes=[0, 1, 2])
    expected = PerPosition(QDA()).fit(X, 2 * y)
    assert_allclose(model.predict_proba(queries), np.insert(expected.predict_proba(queries), 1, 0, axis=2))
    assert_array_equal(model.predict(queries), expected.predict(queries))


@pytest.mark.parametrize("estimator", [LDA(), QDA(shrinkage="auto"), Detector(shrinkage=0.1)], ids=repr)
def test_indexing_returns_unbatched_estimator(estimator):
    X, y, queries = (
        array.reshape(len(array), 5, 2, 6) if array.ndim > 1 else array for array in make_epochs(80, 5, 12, 3)
    )
    model = PerPosition(estimator).fit(X, y)
    expected = clone(estimator).fit(X[:, :, 1, 4], y)
    assert type(model[1, -2]) is type(estimator)
    assert_allclose(model[1, -2].mahalanobis(queries[:, :, 1, 4]), expected.mahalanobis(queries[:, :, 1, 4]))
    for invalid_position in (1, (2, 0), (0, -7)):
        with pytest.raises(IndexError, match="one position"):
            model[invalid_position]


@pytest.mark.parametrize("classes", [2, 4])
def test_coefficients_and_patterns_match_separate_fits(classes):
    X, y, _ = make_degenerate_epochs(100, 5, classes)
    model = PerPosition(LDA()).fit(X, y)
    for p in range(11):
        separate = LDA().fit(X[:, :, p], y)
        assert_allclose(model.coef_[..., p], separate.coef_, 1e-6, 1e-8)
        assert_allclose(model.intercept_[..., p], separate.intercept_, 1e-6, 1e-8)
        assert_allclose(model.patterns_[..., p], separate.coef_ @ np.cov(X[:, :, p].T), 1e-6, 1e-8)
    assert not hasattr(PerPosition(QDA()).fit(X, y), "coef_")


def test_coefficients_match_after_quadratic_fallback():
    X, y, _ = make_epochs(100, 5, 3, 3)
    X[y == 2] += 1e5
    model = PerPosition(LDA()).fit(X, y)
    assert model._stored_state.group_models[0].packed.biases.size
    for p in range(3):
        separate = LDA().fit(X[:, :, p], y)
        assert_allclose(model.coef_[..., p], separate.coef_, 1e-6)
        assert_allclose(model.intercept_[..., p], separate.intercept_, 1e-6)


def test_predict_top_k_sorts_by_posterior():
    X, y, queries = make_epochs(100, 3, 5, 4)
    model = PerPosition(QDA()).fit(X, 10 * y)
    assert_array_equal(model.predict_top_k(queries, 3), 10 * np.argsort(-model.predict_log_proba(queries))[..., :3])


def test_score_and_repaired_match_separate_fits():
    X, y, _ = make_epochs(24, 8, 4, 2)
    with pytest.warns(RepairWarning, match="12 rows") as caught:
        model = PerPosition(QDA()).fit(X, y)
    assert [warning.filename for warning in caught] == [__file__]
    assert model.repaired_.all()
    assert not PerPosition(LDA()).fit(X, y).repaired_.any()
    assert_allclose(model.score(X, y), [QDA().fit(X[:, :, p], y).score(X[:, :, p], y) for p in range(4)])


@pytest.mark.parametrize("estimator", [LDA(shrinkage="auto"), RDA(df=4), Detector()], ids=repr)
@pytest.mark.parametrize("searchlight", [False, True])
def test_save_and_pickle_preserve_predictions(estimator, searchlight, tmp_path):
    X, y, queries = make_degenerate_epochs(70, 5, 3)
    matrix = sparse.csr_array(np.tri(9, 55, 2)) if searchlight else None
    if searchlight:
        X = X.reshape(len(X), -1)
        queries = queries.reshape(len(queries), -1)
    model = PerPosition(estimator, matrix).fit(X, y)
    fastgd.save(model, tmp_path / "model.npz")
    for copy in (fastgd.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(copy.decision_function(queries), model.decision_function(queries))
        assert_array_equal(copy.fit(X, y).predict(queries), model.predict(queries))


@pytest.mark.parametrize("estimator", [QDA(), Detector()], ids=repr)
def test_dask_input_matches_numpy(estimator):
    X, y, queries = (
        array.reshape(len(array), 4, 2, 3) if array.ndim > 1 else array for array in make_epochs(90, 4, 6, 3)
    )
    model = PerPosition(estimator).fit(da.from_array(X, (25, 2, 1, 3)), y)
    assert_matches_separate_fits(model, X, y, queries)
    for method in (model.predict, model.decision_function):
        lazy = method(da.from_array(queries, ((0, 5, len(queries) - 5), 4, 2, 2)))
        expected = method(queries)
        assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
        assert_array_equal(lazy.compute(), expected)


def test_data_frame_column_names_are_checked():
    X, y, _ = make_epochs(40, 3, 1, 2)
    frame = pd.DataFrame(X[:, :, 0], columns=["a", "b", "c"])
    model = PerPosition(LDA(), sparse.eye_array(3)).fit(frame, y)
    assert_array_equal(model.predict(frame)[:, 1], LDA().fit(frame[["b"]], y).predict(frame[["b"]]))
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[["c", "b", "a"]])


def test_invalid_input_raises_and_preserves_model():
    X, y, queries = make_epochs(60, 4, 9, 2)
    model = PerPosition(LDA()).fit(X, y)
    invalid = X.copy()
    before = model.decision_function(queries)
    for value, message in ((np.nan, "NaN"), (np.inf, "infinit"), (-3.4e38, "no-data")):
        invalid[7, 2, 8] = value
        for call in (model.fit, model.partial_fit):
            with pytest.raises(ValueError, match=rf"(?s)(?=.*{message})(?=.*2 at position \(8,\))"):
                call(invalid, y)
    invalid[7, 2, 8] = np.nan
    with pytest.raises(ValueError, match=r"2 at position \(8,\)"):
        model.predict(invalid)
    with pytest.raises(ValueError, match=r"rows of shape \(4, 8\)"):
        model.predict(queries[:, :, 1:])
    with pytest.raises(ValueError, match="1 class"):
        model.fit(X, 0 * y)
    with pytest.raises(ValueError, match="since the first batch"):
        model.set_params(estimator=QDA()).partial_fit(X, y)
    assert_array_equal(model.decision_function(queries), before)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (PerPosition(MQDF()), "must be one of"),
        (PerPosition(LDA(covariance_estimator=OAS())), "covariance_estimator"),
        (PerPosition(QDA(robust=True)), "robust"),
        (PerPosition(LDA(shrinkage=2)), "shrinkage"),
        (PerPosition(LDA(), sparse.eye_array(5)), "neighborhoods has shape"),
        (PerPosition(QDA(singular="raise")), "not full rank"),
    ],
)
def test_fit_raises_on_unsupported_parameters(model, message):
    with pytest.raises((TypeError, ValueError), match=message):
        model.fit(*make_epochs(12, 8, 3, 2)[:2])
