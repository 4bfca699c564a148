"""`RejectingClassifier` keeps its rate with copies, groups, missing values, zero priors and unequal classes."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastgd
from fastgd import RejectingClassifier
from tests.samples import LDA, MDA, MQDF, QDA, RDACV, make_blobs

pytestmark = pytest.mark.filterwarnings("ignore:X has too few rows")
X, Y, QUERIES = make_blobs((100, 60, 140), queries=24, spread=3)
QUERIES *= 1.3
GROUPS = np.arange(300) % 12


class GroupRecorder(LDA):
    def fit(self, X, y, sample_weight=None, groups=None):
        self.groups_ = groups
        self.weights_ = sample_weight
        return super().fit(X, y, sample_weight)


def remove_values(X, fraction, seed=0):
    return np.where(np.random.default_rng(seed).random(X.shape) < fraction, np.nan, X)


@pytest.mark.parametrize("estimator", [QDA(), LDA(missing="marginalize")], ids=repr)
@pytest.mark.parametrize("per_class", [False, True])
def test_copies_equal_weights_in_any_row_order(estimator, per_class):
    rng = np.random.default_rng(0)
    counts = rng.integers(4, size=len(Y))
    rows = rng.permutation(np.arange(len(Y)).repeat(counts))
    model = RejectingClassifier(estimator, 0.05, cv=3, per_class=per_class)
    queries = remove_values(QUERIES, 0.3 * (estimator.missing == "marginalize"))
    expected = model.fit(X, Y, counts).nearest_distance(queries) / model.threshold_
    assert_allclose(model.fit(X[rows], Y[rows]).nearest_distance(queries) / model.threshold_, expected)


@pytest.mark.slow
@pytest.mark.parametrize("cv", [10, GroupKFold(5)], ids=repr)
@pytest.mark.parametrize("shares_group", [False, True])
def test_class_in_one_group_is_known_and_keeps_threshold(load_dataset, cv, shares_group):
    X, y, X_test, y_test = load_dataset("optdigits")
    X = X[y != 4]
    y = y[y != 4]
    groups = np.where(y == 6, 0 if shares_group else 10, np.arange(len(y)) % 10)
    rejected = RejectingClassifier(MQDF(), 0.02, cv=cv).fit(X, y, groups=groups).predict(X_test).mask
    assert rejected[y_test == 4].mean() > 0.9
    assert rejected[y_test == 6].mean() < 0.05


def test_one_group_for_each_class_raises():
    with pytest.raises(ValueError, match="lies in 1 group"):
        RejectingClassifier(LDA()).fit(X, Y, groups=Y)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [RDACV(), MDA()], ids=repr)
def test_groups_are_passed_to_tuned_estimators(estimator):
    groups = GROUPS % 2  # each fold trains on one group
    expected = sklearn.clone(estimator).fit(X, Y, groups=groups).predict_proba(QUERIES)
    assert_allclose(RejectingClassifier(estimator).fit(X, Y, groups=groups).predict_proba(QUERIES), expected)


def test_groups_and_weights_are_passed_to_pipeline_steps():
    model = RejectingClassifier(make_pipeline(StandardScaler(), GroupRecorder()), cv=3).fit(X, Y, Y + 1, GROUPS)
    assert_array_equal(model.estimator_[-1].groups_, GROUPS)
    assert_array_equal(model.estimator_[-1].weights_, Y + 1)
    assert len(set(model.distance_estimator_[-1].groups_)) == 8
    assert model.predict([X[0], X[0] + 50]).mask.tolist() == [False, True]


def test_groups_are_passed_to_grid_search():
    search = GridSearchCV(QDA(), {"reg_param": [0, 0.1]}, cv=GroupKFold(2))
    model = RejectingClassifier(search, cv=2).fit(X, Y, groups=GROUPS)
    assert model.predict([X[0], X[0] + 50]).mask.tolist() == [False, True]


def test_groups_and_weights_are_routed():
    with sklearn.config_context(enable_metadata_routing=True):
        inner = make_pipeline("passthrough", GroupRecorder().set_fit_request(groups=True, sample_weight=True))
        model = RejectingClassifier(inner, unknown=-1, cv=2)
        if sklearn.__version__.startswith("1.9."):  # it has no automatic requests
            model.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        options = {"params": {"groups": GROUPS, "sample_weight": Y + 1}, "return_indices": True}
        result = cross_validate(model, X, Y, cv=GroupKFold(2), return_estimator=True, **options)
    recorder = result["estimator"][0].estimator_[-1]
    train = result["indices"]["train"][0]
    assert_array_equal(recorder.groups_, GROUPS[train])
    assert_array_equal(recorder.weights_, Y[train] + 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sat", "letter"])
@pytest.mark.parametrize("training_pattern", ["complete", "random", "block"])
def test_rate_holds_when_missing_patterns_differ(load_dataset, name, training_pattern):
    X, y, _, _ = load_dataset(name)
    order = np.random.default_rng(0).permutation(len(y))
    queries = X[order[2000:4400]]
    y = y[order[:2000]]
    X = X[order[:2000]]
    if training_pattern == "block":
        X[400:, X.shape[1] // 2 :] = np.nan
    X = remove_values(X, 0.2 * (training_pattern == "random"))
    model = RejectingClassifier(LDA(missing="marginalize"), 0.05, cv=3).fit(X, y)
    first_half = np.where(np.arange(X.shape[1]) < X.shape[1] // 2, queries, np.nan)
    for rows in (queries, remove_values(queries, 0.2, 1), remove_values(queries, 0.6, 1), first_half):
        assert 0.025 < model.predict(rows).mask.mean() < 0.08


@pytest.mark.parametrize("estimator", [LDA(), QDA(missing="marginalize"), MDA()], ids=repr)
@pytest.mark.parametrize("per_class", [False, True])
def test_class_with_zero_prior_is_rejected(estimator, per_class):
    rows = X + 30 * Y[:, None]
    estimator = sklearn.clone(estimator).set_params(priors=[0.5, 0, 0.5])
    model = RejectingClassifier(estimator, 0.05, cv=2, per_class=per_class).fit(rows, Y)
    rejected = model.predict(rows).mask
    assert rejected[Y == 1].all()
    assert rejected[Y != 1].mean() < 0.1
    assert model.class_thresholds_[1] == 0


@pytest.mark.parametrize("rare_count", [5, 20, 300])
def test_per_class_keeps_rate_of_rare_wide_class(rare_count):
    rng = np.random.default_rng(0)

    def draw_rows(*counts):
        y = np.arange(3).repeat(counts)
        return rng.normal(size=(len(y), 10)) * np.where(y == 2, 2, 1)[:, None] + 10 * y[:, None], y

    queries, labels = draw_rows(2000, 2000, 2000)
    rates = []
    for _ in range(6):
        model = RejectingClassifier(LDA(), cv=5, per_class=True).fit(*draw_rows(1000, 1000, rare_count))
        rates.append(np.bincount(labels, model.predict(queries).mask) / 2000)
    assert np.mean(rates, axis=0).max() < 0.025
    assert np.mean(rates, axis=0)[:2].min() > 0.005
    assert model.predict(queries[:2000] - 3).mask.all()


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.filterwarnings("error:X (does not have valid|has) feature names")
def test_column_names_are_kept_and_checked(make_frame):
    columns = dict(zip("abcd", X.T, strict=True))
    model = RejectingClassifier(LDA(missing="marginalize"), cv=2, per_class=True).fit(make_frame(columns), Y)
    expected = sklearn.clone(model).fit(X, Y).nearest_distance(X)
    assert model.feature_names_in_.tolist() == list("abcd")
    assert_allclose(model.nearest_distance(make_frame(columns)), expected)
    with pytest.raises(ValueError, match="feature names"):
        model.predict(make_frame(dict(reversed(columns.items()))))


@pytest.mark.parametrize("missing", ["raise", "marginalize"])
def test_scaled_distances_agree_across_containers_and_files(missing, tmp_path):
    estimator = QDA(priors=[0.5, 0, 0.5], missing=missing)
    model = RejectingClassifier(estimator, 0.1, -1, cv=2, per_class=True).fit(X, Y)
    queries = remove_values(QUERIES, 0.2 * (missing == "marginalize"))
    expected = model.predict(queries)
    assert set(expected) == {-1, 0, 2}
    assert_array_equal(model.predict(queries.astype(np.float32)), expected)
    assert_array_equal(model.predict(da.from_array(queries, 5)).compute(), expected)
    raster = xr.DataArray(queries.T.reshape(4, 4, 6), dims=["band", "y", "x"])
    assert_array_equal(model.predict(raster).values.ravel(), expected)
    masked = np.ma.masked_array(queries)
    masked[0] = np.ma.masked
    assert model.predict(masked).tolist() == [None, *expected[1:]]
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(queries), expected)
    for statistics in (False, True):
        fastgd.save(model, tmp_path / "model.npz", statistics=statistics)
        assert_allclose(fastgd.load(tmp_path / "model.npz").nearest_distance(queries), model.nearest_distance(queries))


@pytest.mark.parametrize("estimator", [LDA(priors=[0.5, 0, 0.5]), QDA(), MDA()], ids=repr)
def test_per_class_thresholds_export_to_onnx(estimator):
    from tests.export.runtime import run_graph

    model = RejectingClassifier(estimator, 0.1, -1, cv=2, per_class=True).fit(X, Y)
    assert_array_equal(run_graph(fastgd.to_onnx(model, dtype=np.float64), QUERIES)[0], model.predict(QUERIES))


def test_per_class_prediction_matches_class_thresholds():
    model = RejectingClassifier(QDA(), 0.1, per_class=True).fit(X, Y)
    expected = (model.distance_estimator_.mahalanobis(QUERIES) > model.class_thresholds_).all(axis=1)
    assert 0 < expected.sum() < len(expected)
    assert_array_equal(model.predict(QUERIES).mask, expected)


@pytest.mark.parametrize("per_class", [False, True])
def test_raster_bands_and_packing_apply_to_both_models(per_class, tmp_path):
    def make_raster(rows, scale):
        values = rows.T.reshape(4, 6, -1) / scale
        return xr.DataArray(values, {"band": list("abcd")}, ["band", "y", "x"], attrs={"scale_factor": scale})

    model = RejectingClassifier(QDA(), 0.1, -1, cv=2, per_class=per_class)
    expected = model.fit(X, Y, groups=GROUPS).predict(QUERIES)
    fastgd.save(model.fit(make_raster(X, 0.5), Y.reshape(6, -1), groups=GROUPS.reshape(6, -1)), tmp_path / "model.npz")
    queries = make_raster(QUERIES, 0.25).sortby("band", ascending=False)
    for fitted in (model, fastgd.load(tmp_path / "model.npz")):
        assert fitted.feature_names_in_.tolist() == list("abcd")
        assert_array_equal(fitted.predict(queries).values.ravel(), expected)
