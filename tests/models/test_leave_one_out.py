"""`leave_one_out` against one refit for each row."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

from fastgd import leave_one_out
from tests import reference
from tests.samples import LDA, MQDF, QDA, RDA, Distance, Fisher, append_columns, make_blobs, make_wide_data


def compute_refit_posteriors(estimator, X, y):
    model = clone(estimator).set_params(priors=clone(estimator).fit(X, y).priors_)
    return np.concatenate([model.fit(np.delete(X, i, 0), np.delete(y, i)).predict_proba(X[[i]]) for i in range(len(y))])


@pytest.mark.parametrize(
    "estimator", [QDA(), LDA(), QDA(ddof=1, priors=[0.7, 0, 0.3]), LDA(ddof=1), Distance(), RDA(1)], ids=repr
)
@pytest.mark.parametrize(
    "add_columns", [lambda X: X, lambda X: append_columns(X, 3.0, X[:, 0]) + 1e4], ids=["full rank", "redundant"]
)
def test_closed_form_matches_refits(estimator, add_columns):
    X, y, _ = make_blobs()
    assert_allclose(
        leave_one_out(estimator, add_columns(X), y, max_refits=0),
        compute_refit_posteriors(estimator, add_columns(X), y),
        atol=1e-9,
    )


@pytest.mark.parametrize("estimator", [QDA(), LDA(), QDA(singular="pinv")], ids=repr)
def test_row_whose_removal_lowers_rank_is_refitted(estimator):
    X, y, _ = make_blobs()
    X = append_columns(
        X, np.isin(np.arange(len(y)), np.unique(y, return_index=True)[1][: 1 if isinstance(estimator, LDA) else 3])
    )
    assert_allclose(leave_one_out(estimator, X, y, max_refits=3), compute_refit_posteriors(estimator, X, y), atol=1e-9)
    with pytest.raises(ValueError, match="may make a covariance singular"):
        leave_one_out(estimator, X, y, max_refits=0)


@pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")
@pytest.mark.parametrize(
    ("estimator", "problem", "reason"),
    [
        (QDA(), make_blobs((20, 3, 15)), "is singular"),
        (LDA(), make_wide_data(d=30), "is singular"),
        (QDA(singular="pinv"), make_blobs((20, 3, 15)), "is singular"),
        (LDA(shrinkage="auto"), make_blobs(), "shrunk"),
        (QDA(), make_blobs((30, 12, 25), 10), "rows and is repaired"),
        (LDA(rank=1), make_blobs(), "rank"),
        (MQDF(2), make_blobs(), "shrunk"),
    ],
)
def test_models_without_downdate_refit_or_raise(estimator, problem, reason):
    X, y, _ = problem
    assert_allclose(leave_one_out(estimator, X, y), compute_refit_posteriors(estimator, X, y), atol=1e-9)
    with pytest.raises(ValueError, match=reason):
        leave_one_out(estimator, X, y, max_refits=2)


def test_singleton_class_has_zero_posterior_for_its_row():
    X, y, _ = make_blobs((20, 25, 1))
    posteriors = leave_one_out(LDA(n_components=2), X, y, max_refits=1)[y == 2]
    assert_allclose(posteriors, append_columns(LDA().fit(X[y < 2], y[y < 2]).predict_proba(X[y == 2]), 0))


def test_large_float32_input_keeps_dtype_and_accuracy():
    X, y, _ = make_blobs((30_000,) * 3)
    posteriors = leave_one_out(QDA(), X.astype(np.float32), y)
    assert posteriors.dtype == np.float32
    assert_allclose(posteriors[-1:], QDA(priors="uniform").fit(X[:-1], y[:-1]).predict_proba(X[-1:]), atol=1e-6)
    with pytest.raises(TypeError, match="FisherDiscriminant"):
        leave_one_out(Fisher(), X, y)


def test_constant_rows_return_priors():
    assert_allclose(leave_one_out(QDA(ddof=1), np.zeros((6, 1)), [0, 1, 0, 1, 1, 1]), [[1 / 3, 2 / 3]] * 6)


def compute_fixed_target_posteriors(X, y, pooling, shrinkage, target, ddof, df=np.inf, temperature=1):
    """Return refitted posteriors, with the full data's identity target or the other folds' diagonal target."""

    def pool_covariances(rows):
        _, means, covariances, pooled = reference.compute_class_moments(X[rows], y[rows], ddof)
        return means, (1 - pooling) * covariances + pooling * pooled

    n, d = X.shape
    folds = np.argsort(np.argsort(y, kind="stable")) % 5
    posteriors = []
    for i in range(n):
        variances = pool_covariances(folds != (folds[i] if target == "diagonal" else -1))[1].diagonal(0, 1, 2)
        target_matrices = (variances if target == "diagonal" else variances.mean(axis=1, keepdims=True))[
            :, None
        ] * np.eye(d)
        means, covariances = pool_covariances(np.arange(n) != i)
        scores = reference.compute_log_joint(
            X[[i]], np.bincount(y) / n, means, (1 - shrinkage) * covariances + shrinkage * target_matrices, df
        )
        posteriors.append(reference.compute_softmax(scores / temperature)[0])
    return posteriors


@pytest.mark.parametrize("problem", [make_blobs(), make_wide_data(d=70)], ids=["regular", "wide"])
@pytest.mark.parametrize("pooling", [0, 0.3, 1])
@pytest.mark.parametrize(("shrinkage", "target"), [(0.2, "identity"), (0.2, "diagonal"), (1, "diagonal")])
@pytest.mark.parametrize("options", [{"ddof": 0}, {"ddof": 1, "df": 4, "temperature": 30}], ids=["gaussian", "student"])
def test_shrunk_downdate_matches_fixed_target_refits(problem, pooling, shrinkage, target, options):
    X, y, _ = problem
    posteriors = leave_one_out(RDA(pooling, shrinkage, target, **options), X, y, max_refits=0)
    assert_allclose(posteriors, compute_fixed_target_posteriors(X, y, pooling, shrinkage, target, **options), atol=1e-8)


@pytest.mark.parametrize("estimator", [RDA(0.4), QDA(reg_param=0.1), RDA(df=3, temperature=2)], ids=repr)
def test_downdate_is_exact_without_estimated_target(estimator):
    X, y, _ = make_blobs()
    assert_allclose(leave_one_out(estimator, X, y, max_refits=0), compute_refit_posteriors(estimator, X, y), atol=1e-9)


@pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")
@pytest.mark.parametrize("estimator", [QDA(), LDA(), RDA(0.4)], ids=repr)
def test_row_whose_removal_triggers_repair_is_refitted(estimator):
    X, y, _ = make_blobs((17, 30) if isinstance(estimator, QDA) else (9, 9), 10)
    assert not estimator.fit(X, y).repaired_.any()
    assert_allclose(leave_one_out(estimator, X, y), compute_refit_posteriors(estimator, X, y), atol=1e-9)


@pytest.mark.parametrize("target", ["identity", "diagonal"])
def test_accuracy_on_wide_noise_is_near_chance(target):
    X = np.random.default_rng(0).standard_normal((60, 800))
    y = np.arange(60) % 2
    assert np.mean(leave_one_out(RDA(0.001, 0.9, target), X, y).argmax(axis=1) == y) < 0.7
