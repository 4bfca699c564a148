"""Comparisons with results from R's MASS and klaR, and from textbooks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks import classical
from fastgd import leave_one_out
from tests.samples import LDA, QDA, RDA

ESTIMATORS = {"qda": QDA, "lda": LDA}
DATASETS = {"iris": ("bezdekIris", "all"), "vowel": ("vowel", "test"), "sat": ("sat", "test")}


@pytest.mark.parametrize("model_name", ESTIMATORS)
@pytest.mark.parametrize("name", DATASETS)
def test_posteriors_match_mass(load_dataset, load_r_result, model_name, name):
    X, y, queries, _ = load_dataset(DATASETS[name][0])
    expected = load_r_result(f"{name}_{model_name}_{DATASETS[name][1]}_posterior")
    assert_allclose(
        ESTIMATORS[model_name](ddof=1).fit(X, y).predict_proba(queries[: len(expected)]), expected, rtol=0, atol=1e-9
    )


@pytest.mark.parametrize("name", DATASETS)
def test_projection_matches_mass(load_dataset, load_r_result, name):
    X, y, queries, _ = load_dataset(DATASETS[name][0])
    model = LDA(ddof=1).fit(X, y)
    scalings = load_r_result(f"{name}_lda_scaling")
    scores = load_r_result(f"{name}_lda_{DATASETS[name][1]}_scores")
    signs = np.sign((scalings * model.scalings_).sum(axis=0))
    class_count = len(model.classes_)
    assert_allclose(model.scalings_ * signs, scalings, rtol=0, atol=1e-8)
    assert_allclose(model.transform(queries[: len(scores)]) * signs, scores, rtol=0, atol=1e-8)
    assert_allclose(
        model.eigenvalues_ * (len(X) - class_count) / (class_count - 1), load_r_result(f"{name}_lda_svd")[:, 0] ** 2
    )


@pytest.mark.parametrize("model_name", ESTIMATORS)
@pytest.mark.parametrize("name", ["iris", "vowel"])
def test_leave_one_out_matches_mass(load_dataset, load_r_result, model_name, name):
    actual = leave_one_out(ESTIMATORS[model_name](ddof=1), *load_dataset(DATASETS[name][0])[:2], max_refits=0)
    assert_allclose(actual, load_r_result(f"{name}_{model_name}_loo_posterior"), rtol=0, atol=1e-9)


@pytest.mark.parametrize(("gamma", "lambda_"), [(0.1, 0.5), (0.3, 1), (0, 0.3)])
@pytest.mark.parametrize("name", ["iris", "vowel"])
def test_rda_matches_klar(load_dataset, load_r_result, name, gamma, lambda_):
    X, y, queries, _ = load_dataset(DATASETS[name][0])
    expected = load_r_result(f"{name}_rda_g{gamma}_l{lambda_}_{DATASETS[name][1]}_posterior")
    assert_allclose(RDA(lambda_, gamma, ddof=1).fit(X, y).predict_proba(queries), expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(("make", "error"), [(LDA, 0.556), (QDA, 0.528)])
def test_vowel_errors_match_elements_of_statistical_learning(load_dataset, make, error):
    X, y, queries, y_test = load_dataset("vowel")
    assert round(1 - make(ddof=1).fit(X, y).score(queries, y_test), 3) == error


@pytest.mark.parametrize(
    ("name", "qdf", "ldf"),
    [("letter", 3501, 3471), ("optdigits", 1720, 1704), ("sat", 1714, 1646), ("vowel", 218, 201)],
)
def test_qdf_and_ldf_match_published_correct_counts(load_dataset, name, qdf, ldf):
    assert [
        classical.count_correct_predictions(make(), load_dataset(name))
        for make in (classical.make_qdf, classical.make_ldf)
    ] == [qdf, ldf]


def test_pseudo_inverse_matches_published_count_on_optdigits(load_dataset):
    assert classical.count_correct_predictions(QDA(singular="pinv", ddof=1), load_dataset("optdigits")) == 1720


def test_iris_matches_published_values(data_directory):
    actual = classical.compute_iris_quantities(data_directory)
    assert actual["QDA errors on all 150 rows"] == 3
    assert_allclose(actual["first row of S_w"], [30.871, 10.7195, 19.913, 3.9915], atol=1e-6)
    assert_allclose(actual["first row of S_b"], [53.280667, -15.290333, 135.802833, 58.707667], atol=1e-6)
    assert_allclose(actual["generalised eigenvalues"], [32.559759, 0.304510], atol=1e-6)
    line = actual["line between classes 0 and 1"]
    expected = [0.03365838, 0.20991248, -0.30015625, -0.39647698, 0.34261898]
    assert_allclose(line * expected[-1] / line[-1], expected, atol=1e-7)
    assert actual["LDA and one-against-one accuracy"] == [1.0, 1.0]


@pytest.mark.slow
def test_fisher_separates_mnist_six_from_eight(data_directory):
    split = classical.load_sixes_and_eights(data_directory)
    assert len(split.y_test) == 1932
    assert 1932 - classical.count_correct_predictions(classical.make_fisher(), split) <= 35
