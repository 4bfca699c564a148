"""`decode` reports each score with the chance level that applies to it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.model_selection import (
    KFold,
    LeaveOneGroupOut,
    LeaveOneOut,
    StratifiedKFold,
    TimeSeriesSplit,
    cross_val_predict,
)

from fastgd import decode
from fastgd.models.positions import permuted_lda
from fastgd.plot import DecodingDisplay
from tests.samples import LDA, QDA

BALANCED_SCORINGS = ["balanced_accuracy", "roc_auc"]


def make_noise(row_count, position_count=200):
    return np.random.default_rng(0).normal(size=(row_count, 2, position_count))


def make_single_class_groups(*group_counts):
    """Return y and groups, with this many groups of 6 rows for each class."""
    return np.arange(len(group_counts)).repeat(group_counts).repeat(6), np.arange(sum(group_counts)).repeat(6)


@pytest.mark.parametrize("scoring", BALANCED_SCORINGS)
@pytest.mark.parametrize("group_counts", [(12, 3), (4, 4), (8, 4, 4)], ids=str)
@pytest.mark.parametrize("estimator", [LDA(), LDA(priors="uniform"), QDA()], ids=repr)
@pytest.mark.parametrize("cv", [LeaveOneGroupOut(), KFold(8), LeaveOneOut()], ids=repr)
def test_noise_scores_at_chance_when_folds_lack_classes(scoring, group_counts, estimator, cv):
    y, groups = make_single_class_groups(*group_counts)
    result = decode(estimator, make_noise(len(y)), y, cv, scoring, groups=groups)
    assert result.chance == (0.5 if scoring == "roc_auc" else 1 / len(group_counts))
    # Holding out most of a small class leaves its model noisier, which lowers the score.
    assert -0.06 < result.scores.mean() - result.chance < 0.02


@pytest.mark.parametrize("generalize", [False, True])
def test_pooled_scores_match_cross_val_predict(generalize):
    y, groups = make_single_class_groups(6, 3)
    X = make_noise(len(y), 3) + y[:, None, None]
    options = {"cv": LeaveOneGroupOut(), "groups": groups}
    decisions = cross_val_predict(LDA(priors=[2 / 3, 1 / 3]), X[:, :, 1], y, method="decision_function", **options)
    expected = {"balanced_accuracy": balanced_accuracy_score(y, decisions > 0), "roc_auc": roc_auc_score(y, decisions)}
    for scoring, score in expected.items():
        result = decode(LDA(), X, y, scoring=scoring, generalize=generalize, **options)
        assert result.pooled
        assert_allclose(result.scores[:, 1, 1] if generalize else result.scores[:, 1], [score])


@pytest.mark.parametrize("scoring", BALANCED_SCORINGS)
def test_class_in_one_group_is_omitted_with_warning(scoring):
    y, groups = make_single_class_groups(5, 1, 5)
    X = make_noise(len(y))
    with pytest.warns(UserWarning, match=r"leaves out the classes \[1\]"):
        result = decode(LDA(), X, y, LeaveOneGroupOut(), scoring, groups=groups)
    expected = decode(LDA(), X[y != 1], y[y != 1], LeaveOneGroupOut(), scoring, groups=groups[y != 1])
    assert result.chance == 0.5
    assert_allclose(result.scores, expected.scores)


@pytest.mark.parametrize("scoring", BALANCED_SCORINGS)
def test_split_that_lacks_training_class_is_omitted_with_warning(scoring):
    y = np.r_[np.arange(30) % 2, np.arange(90) % 3]
    with pytest.warns(UserWarning, match="uses 2 of 3 splits"):
        result = decode(LDA(), make_noise(120), y, TimeSeriesSplit(3), scoring)
    assert result.scores.mean() == pytest.approx(result.chance, abs=0.02)


def test_accuracy_chance_weights_folds_as_the_score_does():
    """Class 0 has 77% of the rows but 91% of the folds."""
    groups = np.r_[np.arange(20).repeat(4), np.repeat([20, 21], 12)]
    y = (groups >= 20).astype(int)
    result = decode(LDA(), make_noise(len(y)), y, LeaveOneGroupOut(), groups=groups)
    assert result.chance == pytest.approx(20 / 22)
    assert result.scores.mean() == pytest.approx(result.chance, abs=0.02)


def test_accuracy_chance_follows_class_frequencies_of_each_split():
    y = np.r_[np.arange(100) % 10 == 0, np.arange(100) % 10 > 0]
    splits = [(start + np.arange(50), start + np.arange(50, 100)) for start in (0, 100)]
    result = decode(LDA(), make_noise(200), y, splits)
    assert result.chance == pytest.approx(0.9)
    assert result.scores.mean() == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize("priors", [None, "uniform", [0.1, 0.9], [1, 0]], ids=str)
def test_noise_accuracy_does_not_exceed_chance_under_any_priors(priors):
    result = decode(LDA(priors=priors), make_noise(100), np.arange(100) % 5 == 0)
    assert result.chance == pytest.approx(0.8)
    assert result.scores.mean() < result.chance + 0.01


@pytest.mark.parametrize("scoring", ["accuracy", *BALANCED_SCORINGS])
def test_splits_without_testable_classes_raise(scoring):
    with pytest.raises(ValueError, match="at least 2 classes"):
        decode(LDA(), make_noise(30, 2), np.arange(3).repeat(10), KFold(3), scoring)


@pytest.mark.parametrize("scoring", BALANCED_SCORINGS)
@pytest.mark.parametrize("generalize", [False, True])
def test_pooled_permutation_updates_match_refits(scoring, generalize, monkeypatch):
    y = np.r_[np.zeros(12, int), np.arange(48) % 3]
    options = {"groups": np.arange(60) // 12, "generalize": generalize, "random_state": 0}
    updated = decode(LDA(), make_noise(60, 3), y, LeaveOneGroupOut(), scoring, 5, **options)
    monkeypatch.setattr(permuted_lda.PermutedLDA, "from_split", lambda *arguments: None)
    refitted = decode(LDA(), make_noise(60, 3), y, LeaveOneGroupOut(), scoring, 5, **options)
    assert updated.pooled
    assert_allclose(updated.permutation_scores, refitted.permutation_scores)


def test_pooled_p_values_are_uniform_and_plot_shows_chance():
    import matplotlib.pyplot as plt

    y, groups = make_single_class_groups(6, 3)
    splits = list(LeaveOneGroupOut().split(y, y, groups))
    result = decode(LDA(), make_noise(len(y), 400), y, splits, "roc_auc", 19, random_state=0)
    assert (result.p_values <= 0.2).mean() == pytest.approx(0.2, abs=0.06)
    assert_allclose(DecodingDisplay.from_decoding(result).ax_.lines[1].get_ydata(), 0.5)
    plt.close("all")


def test_oversampled_noise_scores_at_chance():
    X = np.random.default_rng(0).normal(size=(60, 10, 100))
    y = np.arange(60) % 4 == 0
    rows = np.r_[np.arange(60), np.tile(np.flatnonzero(y), 2)]
    result = decode(LDA(), X[rows], y[rows], scoring="roc_auc")
    assert result.scores.mean() == pytest.approx(result.chance, abs=0.03)


def test_equal_discrete_rows_are_split_as_independent_rows():
    X = (make_noise(200, 1) > 0).astype(float)
    y = np.arange(200) % 2
    assert_allclose(decode(LDA(), X, y).scores, decode(LDA(), X, y, StratifiedKFold(5)).scores)
