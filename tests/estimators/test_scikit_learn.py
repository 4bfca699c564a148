"""Compatibility with scikit-learn: its estimator checks, and equal results after changing the import."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import discriminant_analysis
from sklearn.base import clone, is_outlier_detector
from sklearn.calibration import CalibratedClassifierCV
from sklearn.covariance import OAS
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

from fastgd import RejectingClassifier, SemiSupervisedDiscriminantAnalysis
from tests import reference
from tests.samples import (
    ALL_ESTIMATORS,
    DISCRIMINANT_CLASSIFIERS,
    LDA,
    MQDF,
    QDA,
    RDA,
    RDACV,
    Distance,
    Fisher,
    compute_scores,
    make_blobs,
    make_wide_data,
    parametrize_estimators,
)

# Every registered estimator, and further configurations. The checks need a label for every row, hence the tiny rate.
CHECKED_FACTORIES = ALL_ESTIMATORS | {"rejecting": lambda: RejectingClassifier(QDA(reg_param=0.01), 1e-6, cv=3)}
CHECKED_ESTIMATORS = [make() for make in CHECKED_FACTORIES.values()]
CHECKED_ESTIMATORS += [Distance("pooled"), RDA(), RDA(0.5, 0.2, "diagonal"), MQDF(), MQDF(1), RDACV()]


def get_expected_failures(estimator):
    if isinstance(estimator, SemiSupervisedDiscriminantAnalysis):  # scikit-learn exempts its own by name
        return {
            "check_classifiers_classes": "it uses -1 as a class",
            "check_non_transformer_estimators_n_iter": "it has no unlabeled rows, so EM does not run",
        }
    reason = "they expect `contamination` to be the outlier fraction of the training rows, and not of new rows"
    checks = ["check_outliers_train", "check_outliers_fit_predict"] if is_outlier_detector(estimator) else []
    return dict.fromkeys(checks, reason)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")
@estimator_checks.parametrize_with_checks(
    [*CHECKED_ESTIMATORS, LDA(shrinkage="auto")], expected_failed_checks=get_expected_failures
)
def test_estimator_passes_scikit_learn_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", CHECKED_ESTIMATORS, ids=repr)
def test_column_names_are_checked(estimator):
    estimator_checks.check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.parametrize("estimator", [LDA(), Fisher()], ids=repr)
@pytest.mark.filterwarnings("ignore:X .* feature names")
def test_set_output_passes_scikit_learn_checks(estimator):
    name = type(estimator).__name__
    estimator_checks.check_set_output_transform_pandas(name, estimator)
    estimator_checks.check_set_output_transform_polars(name, estimator)
    estimator_checks.check_transformer_get_feature_names_out_pandas(name, estimator)


@parametrize_estimators(DISCRIMINANT_CLASSIFIERS)
def test_estimator_works_in_meta_estimators(make):
    X, y, queries = make_blobs(spread=3)
    frame = pd.DataFrame(X, columns=list("abcd"))
    pipeline = make_pipeline(StandardScaler(), make())
    search = GridSearchCV(pipeline.set_output(transform="pandas"), {"standardscaler__with_mean": [True, False]}, cv=3)
    assert search.fit(frame, y).best_score_ > 0.9
    assert CalibratedClassifierCV(make(), cv=3).fit(X, y).score(X, y) > 0.9
    model = make().fit(X, y)
    assert_array_equal(compute_scores(pickle.loads(pickle.dumps(model)), queries), compute_scores(model, queries))
    assert_array_equal(compute_scores(clone(model).fit(X, y), queries), compute_scores(model, queries))


OPTIONS = [{}, {"shrinkage": 0.3}, {"shrinkage": 1.0}, {"shrinkage": "auto"}, {"covariance_estimator": OAS()}]


def assert_models_match(model, expected, queries, attributes):
    for method in ("predict_proba", "predict"):
        assert_allclose(getattr(model, method)(queries), getattr(expected, method)(queries), atol=1e-9)
    for name in ("means_", "priors_", "classes_", "covariance_", *attributes):
        assert_allclose(getattr(model, name), getattr(expected, name), atol=1e-9, err_msg=name)


@pytest.mark.parametrize("options", [*OPTIONS, {"reg_param": 0.2}, {"priors": [0.1, 0.6, 0.3]}], ids=str)
@pytest.mark.parametrize("solver", ["svd", "eigen"])
def test_qda_matches_scikit_learn(options, solver):
    X, y, queries = make_blobs()
    reference_solver = "svd" if "reg_param" in options else "eigen"
    expected = discriminant_analysis.QuadraticDiscriminantAnalysis(
        solver=reference_solver, store_covariance=True, **options
    ).fit(X, y)
    model = QDA(solver=solver, store_covariance=True, **options).fit(X, y)
    assert_models_match(model, expected, queries, ["scalings_"])
    assert_allclose(model.decision_function(queries), expected.decision_function(queries), atol=1e-9)
    for rotation, values, covariance in zip(model.rotations_, model.scalings_, expected.covariance_, strict=True):
        assert_allclose(rotation * values @ rotation.T, covariance, atol=1e-9)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("solver", ["svd", "lsqr", "eigen"])
def test_lda_matches_scikit_learn_with_any_solver(options, solver):
    for X, y, queries in [make_blobs(), make_wide_data(d=30)][: 1 + bool(options)]:
        X[:, 0] *= not options or 0  # shrinkage gives a constant column a variance
        expected = discriminant_analysis.LinearDiscriminantAnalysis("lsqr", **options).fit(X, y)
        assert_models_match(LDA(solver, store_covariance=True, **options).fit(X, y), expected, queries / 4, [])


@pytest.mark.parametrize("sizes", [(30, 40), (30, 24, 36, 20)])
def test_lda_attributes_match_svd_solver(sizes):
    X, y, queries = make_blobs(sizes)
    model = LDA(store_covariance=True).fit(X, y)
    expected = discriminant_analysis.LinearDiscriminantAnalysis(store_covariance=True).fit(X, y)
    assert_models_match(model, expected, queries, ["coef_", "intercept_", "xbar_", "explained_variance_ratio_"])
    signs = np.sign((model.scalings_ * expected.scalings_).sum(axis=0))
    assert_allclose(model.transform(queries) * signs, expected.transform(queries), atol=1e-9)
    assert_allclose(model.decision_function(queries), expected.decision_function(queries), atol=1e-9)


@pytest.mark.parametrize("make", [QDA, LDA])
@pytest.mark.parametrize("options", OPTIONS[3:], ids=str)
@pytest.mark.parametrize("ddof", [0, 1])
def test_row_based_options_treat_weights_as_repeats(make, options, ddof):
    X, y, queries = make_blobs()
    weights = np.arange(len(y)) % 4
    model = make(ddof=ddof, **options)
    assert_allclose(
        compute_scores(clone(model).fit(X, y, weights), queries),
        compute_scores(model.fit(X.repeat(weights, 0), y.repeat(weights)), queries),
    )


def test_pooled_covariance_ignores_priors():
    X, y, queries = make_blobs((60, 10, 8))
    actual = LDA("lsqr", priors=[0.1, 0.1, 0.8]).fit(X, y).predict_proba(queries)
    assert_allclose(actual, reference.compute_posteriors(X, y, queries, pooling=1, priors=[0.1, 0.1, 0.8]), atol=1e-12)


@pytest.mark.slow
def test_scikit_learn_test_suite_passes_with_fastgd_classes(run_python):
    """Check that the only failures expect an error on input that fastgd supports."""
    program = """
        import pytest, fastgd
        from sklearn import discriminant_analysis
        for name in ("LinearDiscriminantAnalysis", "QuadraticDiscriminantAnalysis"):
            setattr(discriminant_analysis, name, getattr(fastgd, name))

        class Report:
            def pytest_runtest_logreport(self, report):
                if report.when == "call" or report.failed:
                    did_not_raise = report.failed and "DID NOT RAISE" in report.longreprtext
                    outcome = "did_not_raise" if did_not_raise else report.outcome
                    print("\\nRESULT", outcome, report.head_line.split("[")[0])

        # scikit-learn's tests fit tiny classes, and cannot expect fastgd's warning about them.
        options = ["-qs", "--tb=short", "-p", "no:cacheprovider", "-W", "ignore::fastgd.RepairWarning", "--pyargs"]
        pytest.main([*options, "sklearn.tests.test_discriminant_analysis"], [Report()])
    """
    results = [line.split()[1:] for line in run_python(program).splitlines() if line.startswith("RESULT")]
    assert sum(outcome == "passed" for outcome, _ in results) >= 52
    assert {tuple(result) for result in results if result[0] != "passed"} == {
        ("did_not_raise", "test_lda_predict"),  # shrinkage with "svd"
        ("did_not_raise", "test_qda_covariance_estimator"),  # likewise
        ("did_not_raise", "test_lda_transform"),  # transform with "lsqr"
        ("did_not_raise", "test_qda"),  # a class of one row
        ("did_not_raise", "test_raises_value_error_on_one_sample_per_class"),  # likewise
        ("did_not_raise", "test_qda_regularization"),  # a singular class
    }
