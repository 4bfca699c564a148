"""No-data sentinels in the training rows."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest

import fastgd
from tests.samples import ALL_ESTIMATORS, LDA, QDA, append_columns, make_blobs, omit_factories, parametrize_estimators

X, Y, _ = make_blobs((50, 40, 60))
# The detector excludes such rows instead of raising, and the two meta-estimators use the parameter of their estimator.
CHECKING_ESTIMATORS = omit_factories(ALL_ESTIMATORS, "detector", "rejecting", "positions")


def fit_in_batches(model, rows, labels, batch_size):
    for start in range(0, len(rows), batch_size):
        model.partial_fit(rows[start : start + batch_size], labels[start : start + batch_size])
    return model


FIT_ROUTES = {
    "fit": lambda model, rows, labels: model.fit(rows, labels),
    "float32": lambda model, rows, labels: model.fit(rows.astype(np.float32), labels),
    "stream": lambda model, rows, labels: fit_in_batches(model, rows, labels, 7),
    "dask": lambda model, rows, labels: model.fit(da.from_array(rows, (37, -1)), labels),
    "statistics": lambda model, rows, labels: model.fit_statistics(
        sum(fastgd.ClassStatistics(rows[start::5], labels[start::5]) for start in range(5))
    ),
    "missing values": lambda model, rows, labels: model.set_params(missing="marginalize").fit(
        np.where(np.arange(rows.size).reshape(rows.shape) == 1, np.nan, rows), labels
    ),
    "positions": lambda model, rows, labels: fastgd.PerPosition(model).fit(rows[:, :, None], labels),
    "stream of positions": lambda model, rows, labels: fit_in_batches(
        fastgd.PerPosition(model), rows[:, :, None], labels, 7
    ),
    "decode": lambda model, rows, labels: fastgd.decode(model, rows[:, :, None], labels),
}
for_each_route = pytest.mark.parametrize("fit", FIT_ROUTES.values(), ids=FIT_ROUTES)


# FIT_ROUTES has PerPosition, which reports indices.
@parametrize_estimators(omit_factories(ALL_ESTIMATORS, "detector", "positions"))
@pytest.mark.parametrize("sentinel", [-9999, -999.9, 65535, -32768, 1e12, 9.97e36, -3.4e38, -1.79e308])
@pytest.mark.parametrize("index", [(7, 2), (slice(30), slice(2, None))], ids=["one value", "many rows"])
def test_error_names_column_and_remedy(make, sentinel, index):
    rows = X.copy()
    rows[index] = sentinel
    with pytest.raises(ValueError, match=r"olumn 'c'.*no-data value.*emove"):
        make().fit(pd.DataFrame(rows, columns=list("abcd")), Y)
    make().fit(rows, Y, sample_weight=rows[:, 2] != sentinel)


@for_each_route
@pytest.mark.parametrize(
    ("lower", "upper", "sentinel"),
    [
        (0, 9420, -9999),
        (-2000, 16000, -9999),
        (0, 200_000, -999),
        (0, 10000, 32767),
        (0, 10000, 65535),
        (1950, 2020, 9999),
        (18, 105, 999),
        (0, 150, -999.25),
        (-30, 40, -999.9),
    ],
)
def test_every_route_detects_sentinel_unless_nodata_is_none(fit, lower, upper, sentinel):
    rows = append_columns(X, np.random.default_rng(0).uniform(lower, upper, len(X)).round())
    rows[[60, 140], -1] = sentinel
    with pytest.raises(ValueError, match=f"contain {str(sentinel)[:5]}.* in column 4.*nodata=None"):
        fit(LDA(), rows, Y)
    fit(LDA(nodata=None), rows, Y)


@parametrize_estimators(CHECKING_ESTIMATORS)
def test_every_estimator_has_nodata_parameter(make, tmp_path):
    rows = X.copy()
    rows[::9, 1] = -9999
    with pytest.raises(ValueError, match="no-data"):
        make().fit(rows, Y)
    fastgd.save(make().set_params(nodata=None).fit(rows, Y), tmp_path / "model.npz")
    assert fastgd.load(tmp_path / "model.npz").nodata is None
    with pytest.raises(ValueError, match="'nodata' parameter"):
        make().set_params(nodata=-9999).fit(X, Y)


def test_batch_of_only_sentinels_raises_and_preserves_state():
    model = LDA().partial_fit(X, Y)
    sentinel_rows = np.full((20, 4), -9999.0)
    with pytest.raises(ValueError, match="no-data value"):
        model.partial_fit(sentinel_rows[:1], Y[:1])
    assert model.statistics_.counts.sum() == len(X)
    with pytest.raises(ValueError, match="no-data value"):
        QDA().fit(da.from_array(np.concatenate([sentinel_rows, X]), (20, 4)), np.concatenate([Y[:20], Y]))


@pytest.mark.parametrize("decimals", [0, 8])
def test_gaussian_stream_is_accepted(decimals):
    rows = np.random.default_rng(0).normal(0, 1000, (800, 20)).round(decimals)
    rows[400:404, 3] = -999, 3, -20, 50  # a sentinel, if this batch were checked alone
    assert fit_in_batches(LDA(), rows, np.arange(800) % 2, 4).statistics_.counts.sum() == 800


def test_saved_and_pickled_streams_keep_their_range(tmp_path):
    rows = np.random.default_rng(0).uniform(0, 12000, (len(X), 4))
    model = LDA().partial_fit(rows, Y)
    fastgd.save(model, tmp_path / "model.npz")
    for restored in (fastgd.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        with pytest.raises(ValueError, match="-9999"):
            restored.partial_fit([[-9999, 1, 2, 3]], Y[:1])


def test_sentinel_in_large_table_is_detected_below_larger_values():
    rows = np.random.default_rng(0).uniform(0, 16000, (200_000, 4))
    rows[::500, 2] = -9999
    with pytest.raises(ValueError, match="-9999 in column 2"):
        LDA().fit(rows, np.arange(len(rows)) // 100_000)


def test_sentinel_class_does_not_hide_sentinel_in_another_class():
    column = np.where(Y == 2, -9999, X[:, 0])
    column[np.argmax(Y == 0)] = -9999
    with pytest.raises(ValueError, match="no-data"):
        QDA().fit(append_columns(X, column), Y)


@pytest.mark.parametrize("route", ["fit", "dask", "missing values"])
@pytest.mark.parametrize(
    "column",
    [
        np.exp(4 * X[:, 0]) * 1e4,
        1e9 * (X[:, 0] > 1),
        np.where(X[:, 0] > 2, 99999, 10_000 * np.abs(X[:, 1])),
        np.where(Y == 2, -9999, X[:, 0]),
        np.where(np.arange(150) == 3, 30_000, X[:, 0] > 0),
        np.where(np.arange(150) == 3, -999.868, 100 * X[:, 0] ** 3 % 400),
        np.minimum(65535, 30_000 * np.abs(X[:, 1])),
    ],
    ids=["heavy tail", "large indicator", "top-coded", "constant class", "one large count", "inexact", "saturated"],
)
def test_real_columns_are_accepted(column, route):
    assert FIT_ROUTES[route](QDA(), append_columns(X, column), Y).n_directions_ == 5


def test_first_rows_of_stream_need_stronger_evidence():
    """One of many integer columns often starts with -999 and a few smaller values."""
    rows = np.random.default_rng(0).normal(0, 600, (40, 3)).round()
    rows[:4, 1] = -999, 310, -250, 120
    assert fit_in_batches(LDA(), rows, np.arange(40) % 2, 2).statistics_.counts.sum() == 40
    rows[:, 1] = np.where(np.arange(40) == 0, -999, rows[:, 1] % 300)
    with pytest.raises(ValueError, match="-999 in column 1"):
        fit_in_batches(LDA(), rows, np.arange(40) % 2, 2)
