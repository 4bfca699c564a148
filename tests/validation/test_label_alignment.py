"""Priors, costs and parameters are matched by their class labels and feature names."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastgd
from tests import reference
from tests.samples import LDA, PROBABILISTIC_CLASSIFIERS, QDA, make_blobs, parametrize_estimators

X, CODES, QUERIES = make_blobs((60, 15, 30))
NAMES = np.array(["ash", "elm", "oak"])
COLUMNS = list("abcd")
Y = NAMES[CODES]
COST = np.array([[0, 1, 2], [9, 0, 8], [1, 3, 0]])
COST_FRAME = pd.DataFrame(COST, NAMES, NAMES)


@parametrize_estimators(PROBABILISTIC_CLASSIFIERS)
@pytest.mark.parametrize(
    "priors",
    [
        {"oak": 0.5, "ash": 0.2, "elm": 0.3},
        pd.Series([0.5, 0.3, 0.2], ["oak", "elm", "ash"]),
        pd.Series([0.2, 0.3, 0.5]),
        pd.Series({"yew": 0.5, "oak": 0.25, "ash": 0.1, "elm": 0.15}),
        pl.Series(["oak"] * 5 + ["elm"] * 3 + ["ash"] * 2).value_counts(normalize=True),
    ],
    ids=["dict", "series", "default index", "extra class", "polars"],
)
@pytest.mark.filterwarnings("error")
def test_priors_are_matched_by_label(make, priors, tmp_path):
    models = [make().set_params(priors=priors).fit(X, Y), make().fit(X, Y).with_priors(priors)]
    if hasattr(models[0], "partial_fit"):
        models.append(make().set_params(priors=priors).partial_fit(X[CODES == 2], Y[CODES == 2]).partial_fit(X, Y))
    fastgd.save(models[0], tmp_path / "model")
    for model in (*models, fastgd.load(tmp_path / "model").fit(X, Y)):
        assert_allclose(model.priors_, [0.2, 0.3, 0.5])


def test_priors_are_matched_by_integer_label():
    assert_allclose(
        LDA(priors=pd.Series(CODES).value_counts(normalize=True)).fit(X, CODES).priors_, np.bincount(CODES) / 105
    )
    assert_allclose(LDA(priors=pd.Series([0.2, 0.2, 0.6])).fit(X[CODES > 0], CODES[CODES > 0]).priors_, [0.25, 0.75])


@pytest.mark.parametrize(
    "cost",
    [
        COST_FRAME.iloc[[2, 0, 1], [1, 2, 0]],
        COST_FRAME.iloc[::-1].to_dict("index"),
        pl.from_pandas(COST_FRAME.iloc[::-1, ::-1]),
    ],
    ids=["frame", "dicts", "polars"],
)
def test_cost_is_matched_by_label(cost):
    assert_array_equal(QDA(cost=cost).fit(X, Y).predict(X), QDA(cost=COST).fit(X, Y).predict(X))
    assert_array_equal(QDA(cost=cost).partial_fit(X, Y).predict(X), QDA(cost=COST).fit(X, Y).predict(X))
    subset = CODES > 0
    expected = QDA(cost=COST[1:, 1:]).fit(X[subset], Y[subset]).predict(X)
    assert_array_equal(QDA(cost=cost).fit(X[subset], Y[subset]).predict(X), expected)


@pytest.mark.parametrize("options", [{"priors": {"ash": 0.5, "oak": 0.5}}, {"cost": COST_FRAME.drop(columns="elm")}])
def test_error_names_class_without_entry(options):
    for fit in (QDA(**options).fit, QDA(**options).partial_fit):
        with pytest.raises(ValueError, match=r"no entry for the classes \['elm'\]"):
            fit(X, Y)


@pytest.mark.parametrize(
    "convert", [lambda frame: frame, pl.from_pandas, lambda frame: pa.Table.from_pandas(frame, preserve_index=False)]
)
def test_parameters_are_matched_by_feature_name(convert):
    _, means, class_covariances, pooled = reference.compute_class_moments(X, CODES)
    queries = pd.DataFrame(QUERIES, columns=COLUMNS)
    mean_frame = pd.DataFrame(means, columns=COLUMNS)
    order = list("cadb")
    pooled_table, *class_tables = (
        convert(pd.DataFrame(matrix, COLUMNS, COLUMNS).loc[order, order]) for matrix in (pooled, *class_covariances)
    )
    for covariance_tables, covariance_arrays in ((pooled_table, pooled), (class_tables, class_covariances)):
        expected = reference.compute_distances(QUERIES, means, covariance_arrays)
        assert_allclose(
            fastgd.mahalanobis(convert(queries[list("dcba")]), convert(mean_frame), covariance_tables), expected
        )
        model = QDA.from_parameters(convert(mean_frame), covariance_tables)
        assert_allclose(model.mahalanobis(convert(queries)), expected)
        with pytest.raises(ValueError, match="same order"):
            model.predict(convert(queries[order]))
    with pytest.raises(ValueError, match=r"feature names of means differ.*'z'"):
        fastgd.mahalanobis(convert(queries), convert(mean_frame.rename(columns={"a": "z"})), pooled_table)


def test_from_parameters_matches_priors_by_label():
    model = QDA.from_parameters([[0], [1]], [[1]], pd.Series({"ill": 0.1, "well": 0.9}), ["well", "ill"])
    assert (model.means_.tolist(), model.priors_.tolist()) == ([[1], [0]], [0.1, 0.9])


def test_mahalanobis_accepts_single_mean_vector():
    frame = pd.DataFrame(X, columns=COLUMNS)
    expected = reference.compute_distances(X, [X.mean(axis=0)], np.cov(X.T))[:, 0]
    assert_allclose(fastgd.mahalanobis(X, X.mean(axis=0), np.cov(X.T)), expected, strict=True)
    assert_allclose(fastgd.mahalanobis(frame, frame.mean()[::-1], frame.cov().iloc[::-1]), expected, strict=True)


def test_classes_attribute_is_immutable():
    model = QDA().fit(X, Y)
    with pytest.raises(AttributeError):
        model.classes_ = NAMES[::-1]
    model.classes_[0] = "yew"
    assert set(model.predict(X)) == set(model.classes_) == set(NAMES)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pl.DataFrame({"a": X[:, 0], "count": pl.Series(CODES, dtype=pl.Int128)}), "Int128.*'count'"),
        (pd.DataFrame({"a": X[:, 0], "month": pd.period_range("2020", periods=105, freq="M")}), "period.*'month'"),
        (pl.LazyFrame(X), "lazy frame.*collect"),
        (pd.DataFrame({"a": X[:, 0], "mass": 1e160 * X[:, 1]}), "Column 'mass'"),
        (pa.table({"a": X[:, 0], "incomplete": np.where(CODES, X[:, 1], np.nan)}), "NaN, in column 'incomplete'"),
    ],
)
def test_error_names_cause_and_column(table, message):
    with pytest.raises((ValueError, TypeError), match=message):
        QDA().fit(table, Y)
