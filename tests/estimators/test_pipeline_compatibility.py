"""Metadata routing, feature selection and masks in scikit-learn's meta-estimators."""

import dask.array as da
import numpy as np
import pytest
import sklearn
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import discriminant_analysis
from sklearn.datasets import make_classification
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils import metadata_routing

import fastgd
from tests.samples import (
    ALL_ESTIMATORS,
    LDA,
    QDA,
    Fisher,
    append_columns,
    make_blobs,
    omit_factories,
    parametrize_estimators,
)

CLASSIFIERS = omit_factories(ALL_ESTIMATORS, "detector", "gmm", "stepwise", "positions")
TRANSFORMERS = {"stepwise": fastgd.StepwiseSelector, "lda": LDA, "fisher": Fisher}
requires_auto_requests = pytest.mark.skipif(
    not hasattr(metadata_routing, "AutoRequestMixin"), reason="scikit-learn 1.9 has no automatic requests"
)


@pytest.fixture
def routing_enabled():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


def make_weighted_problem():
    X, y, _ = make_blobs((40, 40, 40))
    return X, y, np.random.default_rng(0).integers(1, 6, len(y)).astype(float)


@requires_auto_requests
@pytest.mark.usefixtures("routing_enabled")
@parametrize_estimators(ALL_ESTIMATORS)
def test_sample_weight_is_requested_by_default(make):
    estimator = make()
    routing = metadata_routing.get_routing_for_object(estimator)
    for method in ("fit", "partial_fit", "score"):
        if hasattr(estimator, method):
            assert routing.consumes(method, ["sample_weight"]) == {"sample_weight"}, method


@requires_auto_requests
@pytest.mark.usefixtures("routing_enabled")
@parametrize_estimators(CLASSIFIERS)
def test_cross_validation_weights_fit_and_score(make):
    X, y, weights = make_weighted_problem()
    expected = [
        make().fit(X[train], y[train], weights[train]).score(X[test], y[test], weights[test])
        for train, test in StratifiedKFold(2).split(X, y)
    ]
    assert_allclose(cross_val_score(make(), X, y, cv=2, params={"sample_weight": weights}), expected)


@requires_auto_requests
@pytest.mark.usefixtures("routing_enabled")
def test_grid_search_routes_weights_to_every_pipeline_step():
    X, y, weights = make_weighted_problem()
    pipeline = make_pipeline(fastgd.StepwiseSelector(), LDA(), QDA())
    search = GridSearchCV(pipeline, {"stepwiseselector__max_features": [3]}, cv=2, error_score="raise")
    search.fit(X, y, sample_weight=weights)
    actual = search.predict_proba(X)
    repeats = weights.astype(int)
    pipeline.set_params(**search.best_params_).fit(X.repeat(repeats, axis=0), y.repeat(repeats))
    assert_allclose(actual, pipeline.predict_proba(X), atol=1e-9)


@requires_auto_requests
@pytest.mark.usefixtures("routing_enabled")
def test_automatic_requests_can_be_disabled():
    X, y, weights = make_weighted_problem()
    with sklearn.config_context(enable_metadata_auto_requests=False), pytest.raises(UnsetMetadataPassedError):
        make_pipeline(LDA()).fit(X, y, sample_weight=weights)


@pytest.mark.usefixtures("routing_enabled")
@pytest.mark.parametrize("is_requested", [True, False])
def test_explicit_request_takes_precedence(is_requested):
    X, y, weights = make_weighted_problem()
    pipeline = make_pipeline(
        LDA().set_fit_request(sample_weight=is_requested), QDA().set_fit_request(sample_weight=True)
    ).fit(X, y, sample_weight=weights)
    assert_allclose(pipeline[0].means_, LDA().fit(X, y, weights if is_requested else None).means_)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("row_count", [60, 600])
def test_collinear_coefficients_match_scikit_learn(class_count, row_count):
    X, y = make_classification(row_count, 9, n_informative=6, n_repeated=1, n_classes=class_count, random_state=0)
    X = append_columns(X * np.geomspace(0.01, 100, 9), *np.eye(3)[np.arange(row_count) % 3].T)
    queries = X + np.random.default_rng(0).normal(size=X.shape) * X.std(axis=0)
    expected = discriminant_analysis.LinearDiscriminantAnalysis().fit(X, y)
    model = LDA().fit(X, y)
    assert_allclose(model.coef_, expected.coef_, rtol=1e-7)
    assert_allclose(model.intercept_, expected.intercept_, rtol=1e-7)
    assert_allclose(np.abs(model.scalings_), np.abs(expected.scalings_), rtol=1e-7)
    assert_allclose(model.predict_proba(queries), expected.predict_proba(queries), atol=1e-9)
    assert_allclose(model.decision_function(queries), np.squeeze(queries @ model.coef_.T + model.intercept_), atol=1e-9)
    per_position = fastgd.PerPosition(LDA()).fit(X[:, :, None], y)
    assert_allclose(np.squeeze(per_position.coef_), np.squeeze(expected.coef_), rtol=1e-7)
    if class_count == 2:
        assert_allclose(Fisher().fit(X, y).coef_ * row_count, expected.coef_, rtol=1e-7)


@parametrize_estimators({"rfe": RFE, "from model": SelectFromModel})
def test_feature_selection_matches_scikit_learn(make):
    X, y = make_classification(300, 10, n_informative=5, n_redundant=3, n_classes=3, random_state=1)
    expected = make(discriminant_analysis.LinearDiscriminantAnalysis()).fit(X, y).get_support()
    assert_array_equal(make(LDA()).fit(X, y).get_support(), expected)


def make_masked_problem():
    """Return X and y. Column 0 is constant, and column 1, the most discriminative, is masked in every tenth row."""
    X, y, _ = make_blobs((40, 40, 40), spread=2)
    X = np.column_stack([np.ones(len(y)), X[:, 0] + 10 * y, X[:, 1:]])
    X[::10, 1] = -9999
    return np.ma.masked_equal(X, -9999), y


@parametrize_estimators(TRANSFORMERS)
@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("shape", [(120,), (12, 10)], ids=str)
def test_pipeline_preserves_mask(make, is_lazy, shape):
    X, y = make_masked_problem()
    is_masked = X.mask.any(axis=1)
    expected = make_pipeline(make(), LDA()).fit(X.data[~is_masked], y[~is_masked]).predict(X.data[~is_masked])
    X = X.reshape(*shape, -1)
    X = da.from_array(X, 5 if len(shape) > 1 else (50, 2)) if is_lazy else X
    labels = make_pipeline(make(), LDA()).fit(X, y.reshape(shape)).predict(X)
    labels = labels.compute() if is_lazy else labels
    assert_array_equal(labels.mask, is_masked.reshape(shape))
    assert_array_equal(labels.compressed(), expected)


@parametrize_estimators(TRANSFORMERS)
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_masked_values_are_nan_in_data_frames(make, library):
    X, y = make_masked_problem()
    frame = make().set_output(transform=library).fit_transform(X, y)
    assert_array_equal(np.isnan(frame.to_numpy()).any(axis=1), X.mask.any(axis=1))


@pytest.mark.parametrize("is_lazy", [False, True])
def test_inverse_transform_preserves_mask(is_lazy):
    X, y = make_masked_problem()
    selector = fastgd.StepwiseSelector(2).fit(X, y)
    restored = selector.inverse_transform(selector.transform(da.from_array(X, (50, 2)) if is_lazy else X))
    restored = restored.compute() if is_lazy else restored
    assert_array_equal(restored.mask, X.mask)
    assert_array_equal(restored.data, X.data * selector.support_)
    with pytest.raises(ValueError, match="has 5 features, but StepwiseSelector selected 2"):
        selector.inverse_transform(X)


@parametrize_estimators(TRANSFORMERS)
@pytest.mark.parametrize("is_lazy", [False, True])
def test_pipeline_preserves_raster_nodata(make, is_lazy):
    X, y = make_masked_problem()
    expected = make_pipeline(make(), LDA()).fit(X, y).predict(X)
    raster = xr.DataArray(X.data.T.reshape(5, 12, 10), {"band": list("edcba")}, ("band", "y", "x"))
    raster.attrs["_FillValue"] = -9999
    raster = raster.chunk(y=5) if is_lazy else raster
    labels = make_pipeline(make(), LDA()).fit(raster, y.reshape(12, 10)).predict(raster.sortby("band"))
    assert_array_equal(labels.values.ravel(), expected.astype(float).filled(np.nan))


@pytest.mark.parametrize("is_lazy", [False, True])
def test_inverse_transform_restores_the_bands_of_a_raster(is_lazy):
    X, y = make_masked_problem()
    raster = xr.DataArray(X.data.T.reshape(5, 12, 10), {"band": list("edcba")}, ("band", "y", "x"))
    raster.attrs["_FillValue"] = -9999
    selector = fastgd.StepwiseSelector(2).fit(raster, y.reshape(12, 10))
    selected = selector.transform(raster.chunk(y=5) if is_lazy else raster)
    expected = raster.where(raster != -9999) * selector.support_[:, None, None]
    xr.testing.assert_equal(selector.inverse_transform(selected.sortby("band")), expected)
