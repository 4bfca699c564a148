"""`report`. Expected values are from R (`summary.manova`, MASS's `lda` and `qda`) and statsmodels `test_cov_oneway`."""

import pickle
from html.parser import HTMLParser

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.datasets import load_iris
from sklearn.metrics import confusion_matrix
from sklearn.pipeline import make_pipeline

from fastgd import leave_one_out, report
from tests.samples import (
    DISCRIMINANT_CLASSIFIERS,
    LDA,
    QDA,
    Fisher,
    append_columns,
    make_blobs,
    make_wide_data,
    parametrize_estimators,
)

TEST_TABLE_NAMES = {"univariate_tests", "multivariate_tests", "box_m"}


def get_values(actual, name, *columns):
    """Return `columns` of the table `name` as floats, by default all but the label column."""
    table = pd.DataFrame(actual.tables[name])
    return (table[list(columns)] if columns else table.iloc[:, 1:]).to_numpy(float)


def has_note(actual, substring):
    return any(substring in note for note in actual.notes)


def assert_same_tables(actual, expected, names=None):
    for name in names or expected.tables:
        assert_allclose(get_values(actual, name), get_values(expected, name), rtol=1e-7, err_msg=name)


@pytest.fixture(scope="module")
def iris_report():
    data = load_iris(as_frame=True)
    return report(LDA(ddof=1), data.data, data.target_names[data.target])


def test_multivariate_tests_match_r_on_iris(iris_report):
    expected = [
        [0.0234386306509, 199.14534354, 8, 288, 1.36500583259e-112],
        [1.19189882504, 53.4664887846, 8, 290, 9.74216271943e-53],
        [32.4773202409, 580.532099306, 8, 286, 6.43617620124e-172],
        [32.1919291983, 1166.95743344, 4, 145, 3.78729764964e-109],
    ]
    assert_allclose(get_values(iris_report, "multivariate_tests"), expected, rtol=1e-9)
    assert_allclose(get_values(iris_report, "functions", "chi_square", "df"), [[546.1, 8], [36.5, 3]], atol=0.05)


def test_box_m_matches_statsmodels_on_iris(iris_report):
    expected = [146.6632492125, 140.9430499235, 20, 3.3520341783e-20, 7.0452616957, 77566.751269, 3.5781060196e-20]
    assert_allclose(get_values(iris_report, "box_m")[0], expected, rtol=1e-9)
    assert "favors QDA" in str(iris_report)


def test_box_m_matches_bartlett_test_for_one_feature():
    X, y = load_iris(return_X_y=True)
    m, df2, p_value = get_values(report(LDA(), X[:, :1], y), "box_m", "M", "df2", "F_p_value")[0]
    assert_allclose([m, df2], [16.150878308636, 48620.25])
    assert p_value == pytest.approx(stats.bartlett(*X[:, 0].reshape(3, 50)).pvalue, rel=2e-3)


def test_coefficients_and_confusion_table_match_r_on_iris(iris_report):
    scaling = [
        [0.829377642266, 1.5344730677, -2.201211655562, -2.810460308843],
        [-0.024102148877, -2.164521234658, 0.931921210029, -2.839187852983],
    ]
    assert_allclose(get_values(iris_report, "raw_coefficients")[:4].T * [[-1], [1]], scaling, rtol=1e-9)
    assert_allclose(
        get_values(iris_report, "confusion_leave_one_out"), [[50, 0, 0, 1], [0, 48, 2, 0.96], [0, 1, 49, 0.98]]
    )
    assert iris_report.notes == []


def test_tables_match_reference_on_penguins(data_directory):
    table = pd.read_csv(data_directory / "frames" / "penguins.csv").iloc[:, [0, 2, 3, 4, 5]].dropna()
    actual = report(QDA(ddof=1), table.iloc[:, 1:], table.species)
    assert_allclose(
        actual.tables["multivariate_tests"]["F"], [528.87049012, 379.487200257, 726.206394281, 1265.36584151]
    )
    assert_allclose(get_values(actual, "box_m", "M", "chi_square", "F")[0], [78.30078751, 76.79470701, 3.839313324])
    assert_array_equal(get_values(actual, "confusion_leave_one_out")[:, :3], [[149, 2, 0], [2, 66, 0], [0, 0, 123]])


def test_multivariate_tests_match_r_on_vowel(load_dataset):
    expected = [[22.6013456936, 3648.99350376], [13.2443835815, 5170], [36.5187099888, 5062], [209.488090806, 517]]
    assert_allclose(get_values(report(LDA(), *load_dataset("vowel")[:2]), "multivariate_tests", "F", "df2"), expected)


@pytest.mark.parametrize("sizes", [(30, 24), (30, 24, 36, 11)])
def test_mean_tests_equal_one_way_anova_for_one_feature(sizes):
    X, y, _ = make_blobs(sizes, 1)
    actual = report(LDA(), X, y)
    expected = stats.f_oneway(*(X[y == k, 0] for k in range(len(sizes))))
    for name in ("univariate_tests", "multivariate_tests"):
        assert_allclose(get_values(actual, name, "F", "p_value") / expected, 1)


@pytest.mark.parametrize("model", [LDA(), LDA(ddof=1), LDA(shrinkage=0.3)], ids=repr)
@pytest.mark.parametrize(
    "data", [make_blobs(), make_blobs((20, 30)), make_wide_data(d=40)], ids=["three classes", "two classes", "wide"]
)
def test_coefficients_reproduce_transform_and_log_probabilities(model, data):
    X, y, _ = data
    actual = report(model.fit(X, y), X, y)
    scores = model.transform(X)
    class_count = len(model.classes_)
    assert_allclose(append_columns(X, 1) @ get_values(actual, "raw_coefficients"), scores, atol=1e-9)
    centroids = get_values(actual, "centroids")
    assert_allclose(centroids, [scores[y == k].mean(axis=0) for k in range(class_count)])
    residuals = X - model.means_[y]
    d = X.shape[1]
    deviations = np.sqrt((residuals**2).sum(axis=0) / (len(y) - model.ddof * class_count))
    assert_allclose(get_values(actual, "standardized_coefficients"), model.scalings_ * deviations[:, None])
    assert_allclose(
        get_values(actual, "structure_coefficients"), np.corrcoef(residuals.T, (scores - centroids[y]).T)[:d, d:]
    )
    values = append_columns(X, 1) @ get_values(actual, "classification_functions")
    assert_allclose(np.diff(values), np.diff(model.predict_log_proba(X)), atol=1e-8)


@parametrize_estimators(DISCRIMINANT_CLASSIFIERS)
def test_hypothesis_tests_do_not_depend_on_estimator(make):
    X, y, _ = make_blobs()
    model = make().fit(X, y)
    actual = report(model, X, y)
    assert_same_tables(actual, report(LDA(priors=[0.8, 0.1, 0.1], ddof=1), X, y), TEST_TABLE_NAMES | {"means"})
    assert_array_equal(get_values(actual, "confusion_resubstitution")[:, :3], confusion_matrix(y, model.predict(X)))
    assert ("confusion_leave_one_out" in actual.tables) != isinstance(model, Fisher)
    assert str(pickle.loads(pickle.dumps(actual))) == str(actual)


def test_leave_one_out_table_applies_cost_matrix():
    X, y, _ = make_blobs(spread=0.4)
    model = LDA(cost=[[0, 1, 1], [9, 0, 9], [1, 1, 0]])
    expected = confusion_matrix(y, (leave_one_out(model, X, y) @ model.cost).argmin(axis=1))
    assert_array_equal(get_values(report(model, X, y), "confusion_leave_one_out")[:, :3], expected)


@pytest.mark.parametrize("make", [LDA, QDA])
def test_constant_and_redundant_columns_are_listed_and_do_not_change_tests(make):
    X, y, _ = make_blobs()
    frame = pd.DataFrame(append_columns(X, 2.0, X[:, 0] - X[:, 3]), columns=[*"abcd", "constant", "sum"])
    actual = report(make(), frame, y)
    assert_same_tables(actual, report(make(), X, y), ["multivariate_tests", "functions", "box_m", "centroids"])
    assert has_note(actual, "dropped: constant.") and has_note(actual, "in which they vary: a, d, sum.")
    assert np.isnan(actual.tables["univariate_tests"]["F"]).tolist() == [False] * 4 + [True, False]


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::fastgd.RepairWarning")
def test_inapplicable_hypothesis_tests_are_omitted_with_note():
    X, y, _ = make_blobs()
    constant_in_one_class = append_columns(X, np.where(y == 1, 0, np.arange(len(y)) % 5))
    for actual, missing, reasons in [
        (
            report(LDA(), *make_wide_data(d=40)[:2]),
            {"multivariate_tests", "box_m"},
            ["17 degrees", "pooled covariance was sing"],
        ),
        (report(QDA(), *make_blobs((30, 3, 30))[:2]), {"box_m"}, ["too few: 1.", "was repaired: 1"]),
        (report(QDA(), constant_in_one_class, y), {"box_m"}, ["a singular covariance: 1."]),
        (report(LDA(), append_columns(X, y), y), {"multivariate_tests", "box_m"}, ["only between the classes"]),
        (report(LDA(), 0 * X, y), {"multivariate_tests", "box_m"}, ["every feature is constant"]),
        (report(LDA(), X, y, np.linspace(0.1, 0.9, len(y))), TEST_TABLE_NAMES, ["fractions"]),
    ]:
        assert TEST_TABLE_NAMES - actual.tables.keys() == missing
        assert [reason for reason in reasons if not has_note(actual, reason)] == []
    shrunk = report(LDA(shrinkage=0.5), X, y)
    assert "p_value" not in shrunk.tables["functions"] and has_note(shrunk, "Bartlett's tests are omitted")
    assert has_note(report(QDA(), constant_in_one_class, y, max_refits=5), "max_refits")


def test_non_training_data_only_changes_confusion_table():
    X, y, queries = make_blobs()
    model = LDA().fit(X, y)
    actual = report(model, queries, np.arange(25) % 2)
    assert_same_tables(actual, report(model, X, y), ["groups", "multivariate_tests", "centroids"])
    assert [name for name in actual.tables if "confusion" in name] == ["confusion_given_rows"]
    assert np.isnan(actual.tables["confusion_given_rows"]["recall"][2]) and has_note(actual, "not its training data")
    from_parameters = report(LDA.from_parameters(model.means_, np.eye(4)), X, y)
    assert_same_tables(from_parameters, report(model, X, y), TEST_TABLE_NAMES)


def test_tables_match_for_data_frames_weights_dask_and_partial_fit():
    X, y, _ = make_blobs()
    weights = np.arange(len(y)) % 3
    expected = report(LDA(), X.repeat(weights, axis=0), y.repeat(weights))
    for table in (X, pl.DataFrame(X), da.from_array(X, 40)):
        actual = report(LDA(), table, y, weights)
        assert_same_tables(actual, expected, expected.tables.keys() - {"confusion_leave_one_out"})
    assert has_note(report(LDA(), da.from_array(X, 40), da.from_array(y, 40)), "rows in memory")
    streamed = report(LDA().partial_fit(X[:40], y[:40], classes=[-1, 0, 1, 2]).partial_fit(X[40:], y[40:]), X, y)
    assert_same_tables(
        streamed, report(LDA(), X, y), [*TEST_TABLE_NAMES, "groups", "centroids", "classification_functions"]
    )


def test_feature_names_and_labels_are_escaped():
    X, y, _ = make_blobs()
    names = ["<script>", "a&amp;b", "line\nbreak", "体重"]
    labels = np.array(["</td><i>", "class", "recall"])
    actual = report(LDA(), pd.DataFrame(X, columns=names), labels[y])
    tags = set()
    texts = set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.handle_data = texts.add
    parser.feed(actual._repr_html_())
    assert not tags & {"script", "i"}
    assert texts >= {"<script>", "a&amp;b", "line\\nbreak", "体重", *labels}
    assert list(actual.tables["confusion_resubstitution"]) == ["class_", *labels, "recall_"]
    lines = str(actual).split("\n\n")[2].replace("体重", "wide").splitlines()[1:]
    assert len(lines) == 6 and len(set(map(len, lines))) == 1


def test_large_tables_are_truncated_only_when_formatted():
    X, y, _ = make_blobs((3,) * 200, 2)
    actual = report(LDA(), X, y)
    assert pd.DataFrame(actual.tables["confusion_resubstitution"]).shape == (200, 202)
    assert len(str(actual).splitlines()) < 250 and 'tables["confusion_resubstitution"]' in str(actual)


def test_report_raises_on_invalid_arguments():
    X, y, _ = make_blobs()
    with pytest.raises(TypeError, match="last step"):
        report(make_pipeline(LDA()), X, y)
    with pytest.raises(ValueError, match="labels that are not in"):
        report(LDA().fit(X, y), X, y + 1)
    with pytest.raises(ValueError, match="expecting 4 features"):
        report(LDA().fit(X, y), X[:, :3], y)
