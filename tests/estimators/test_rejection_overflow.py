"""`RejectingClassifier` rejects the rows whose distances or scores overflow."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fastgd import RejectingClassifier
from tests.samples import LDA, MDA, MQDF, QDA, append_columns, make_blobs

X, Y, QUERIES = make_blobs((60, 60, 60), queries=12, spread=3)
EXTREME_ROW_COUNT = 3


def insert_extreme_values(queries, dtype):
    queries = queries.astype(dtype)
    max_value = np.finfo(dtype).max
    queries[0, 0] = max_value
    queries[1] = -max_value
    queries[2, 1:3] = max_value, -max_value
    return queries


def predict_expected_labels(model, queries):
    expected = model.predict(queries)
    assert (expected != -1).mean() > 0.5
    expected[:EXTREME_ROW_COUNT] = -1
    return expected


@pytest.mark.parametrize("estimator", [QDA(), LDA(), MQDF(), MDA(2, random_state=0)], ids=repr)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("per_class", [False, True])
def test_overflowing_rows_are_rejected(estimator, dtype, per_class):
    model = RejectingClassifier(estimator, 0.05, -1, cv=2, per_class=per_class).fit(X, Y)
    queries = insert_extreme_values(QUERIES, dtype)
    expected = predict_expected_labels(model, QUERIES)
    assert_array_equal(model.predict(queries), expected)
    assert model.score(queries, expected) == 1
    distances = model.nearest_distance(queries)
    assert_allclose(distances[EXTREME_ROW_COUNT:], model.nearest_distance(QUERIES[EXTREME_ROW_COUNT:]), rtol=1e-4)


@pytest.mark.parametrize("missing", ["raise", "marginalize"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_overflowing_rows_are_rejected_in_every_container(missing, dtype):
    model = RejectingClassifier(QDA(missing=missing), 0.05, -1, cv=2).fit(X, Y)
    queries = QUERIES.copy()
    if missing == "marginalize":
        queries[::2, -1] = np.nan
    expected = predict_expected_labels(model, queries)
    queries = insert_extreme_values(queries, dtype)
    raster = xr.DataArray(queries.T.reshape(4, 3, 4), dims=["band", "y", "x"])
    for container in (queries, pd.DataFrame(queries), da.from_array(queries, 5), raster, raster.chunk(y=1)):
        assert_array_equal(np.asarray(model.predict(container)).ravel(), expected)


def test_overflowing_rows_are_rejected_after_pipeline_steps():
    model = RejectingClassifier(make_pipeline(StandardScaler(with_std=False), QDA()), 0.05, -1, cv=2).fit(X, Y)
    queries = QUERIES.astype(np.float32)
    queries[:EXTREME_ROW_COUNT, 0] = 1e36
    assert_array_equal(model.predict(queries), predict_expected_labels(model, QUERIES))


@pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")
@pytest.mark.parametrize("estimator", [QDA(), LDA()], ids=repr)
def test_overflowing_value_in_constant_column_is_rejected(estimator):
    model = RejectingClassifier(estimator, 0.05, -1, cv=2).fit(append_columns(X, 0.0), Y)
    queries = append_columns(QUERIES, 0.0).astype(np.float32)
    expected = predict_expected_labels(model, queries)
    queries[:EXTREME_ROW_COUNT, -1] = 3.4e38
    assert_array_equal(model.predict(queries), expected)


@pytest.mark.parametrize(("value", "message"), [(np.nan, "marginalize"), (np.inf, "inf")])
def test_non_finite_value_raises(value, message):
    model = RejectingClassifier(QDA(), 0.05, cv=2).fit(X, Y)
    queries = insert_extreme_values(QUERIES, np.float32)[::-1].copy()
    queries[0, 0] = value
    with pytest.raises(ValueError, match=message):
        model.predict(queries)
