"""pytest-benchmark comparisons. An ordinary test run calls each once, untimed, and checks its labels.

To time them: pytest tests/speed --benchmark-enable --benchmark-columns=min,median
"""

import pytest
from numpy.testing import assert_array_equal
from sklearn import discriminant_analysis

from benchmarks.loops import PerSampleLoop
from benchmarks.suites.problems import generate_gaussian_problem
from tests import reference
from tests.samples import LDA, QDA

QDA_FACTORIES = {
    "fastgd": QDA,
    "scikit-learn": lambda: discriminant_analysis.QuadraticDiscriminantAnalysis(solver="eigen"),
    "loop, inverses hoisted": lambda: PerSampleLoop(hoisted=True),
    "loop": PerSampleLoop,
}
LDA_FACTORIES = {"fastgd": LDA, "scikit-learn": lambda: discriminant_analysis.LinearDiscriminantAnalysis(solver="lsqr")}


@pytest.mark.parametrize("implementation", QDA_FACTORIES)
@pytest.mark.parametrize(("d", "class_count"), [(4, 3), (16, 26), (64, 10)])
def test_qda_predict_matches_reference(benchmark, implementation, d, class_count):
    X, y, queries = generate_gaussian_problem(d, class_count, 1000)
    benchmark.group = f"QDA predict, 1,000 x {d}, K = {class_count}"
    labels = benchmark(QDA_FACTORIES[implementation]().fit(X, y).predict, queries)
    assert_array_equal(labels, reference.compute_posteriors(X, y, queries).argmax(axis=1))


@pytest.mark.parametrize("implementation", LDA_FACTORIES)
def test_lda_predict_matches_reference(benchmark, implementation):
    X, y, queries = generate_gaussian_problem(32, 10, 50_000)
    benchmark.group = "LDA predict, 50,000 x 32, K = 10"
    labels = benchmark(LDA_FACTORIES[implementation]().fit(X, y).predict, queries)
    assert_array_equal(labels, reference.compute_posteriors(X, y, queries, pooling=1).argmax(axis=1))


@pytest.mark.parametrize("implementation", QDA_FACTORIES)
def test_qda_error_count_on_sat_matches_reference(benchmark, load_dataset, implementation):
    X, y, queries, y_test = load_dataset("sat")
    benchmark.group = "QDA fit and predict, sat"
    labels = benchmark(lambda: QDA_FACTORIES[implementation]().fit(X, y).predict(queries))
    assert (labels != y_test).sum() == 304
