"""`RejectingClassifier` skips the remaining folds only when it has tested enough independent rows."""

from unittest import mock

import numpy as np
import pytest
from sklearn.model_selection import KFold

from fastgd import RejectingClassifier
from fastgd.estimators.rejection_folds import FoldFitter
from tests.samples import LDA

ROW_COUNT = 80_000


def draw_heavy_tailed_rows(row_count, seed=0):
    y = np.arange(row_count) % 2
    return np.random.default_rng(seed).standard_t(4, (row_count, 3)) + 5 * y[:, None], y


def count_evaluated_folds(model, X, y, **options):
    append = FoldFitter._append_fold_distances
    with mock.patch.object(FoldFitter, "_append_fold_distances", autospec=True, side_effect=append) as spy:
        model.fit(X, y, **options)
    return spy.call_count


@pytest.mark.parametrize(("rate", "expected_fold_count"), [(0.01, 5), (0.2, 4), (0.001, 10)])
def test_rate_holds_and_threshold_ignores_row_order(rate, expected_fold_count):
    X, y = draw_heavy_tailed_rows(ROW_COUNT)
    model = RejectingClassifier(LDA(), rate)
    assert count_evaluated_folds(model, X, y) == expected_fold_count
    assert model.predict(draw_heavy_tailed_rows(400_000, seed=1)[0]).mask.mean() == pytest.approx(
        rate, rel=3 / np.sqrt(rate * expected_fold_count * ROW_COUNT / 10)
    )
    assert RejectingClassifier(LDA(), rate).fit(X[::-1], y[::-1]).threshold_ == pytest.approx(model.threshold_)


@pytest.mark.parametrize(
    ("parameters", "options", "expected_fold_count"),
    [
        ({"per_class": True}, {}, 8),
        ({"cv": KFold(10)}, {}, 10),
        ({}, {"groups": np.arange(ROW_COUNT) // 2 % 50}, 10),
        ({}, {"sample_weight": np.where(np.arange(ROW_COUNT) < 1000, 1, 1e-3)}, 10),
        ({}, {"sample_weight": np.full(ROW_COUNT, 3.0)}, 4),
    ],
)
def test_fold_count_depends_on_effective_sample_size(parameters, options, expected_fold_count):
    model = RejectingClassifier(LDA(), 0.05, **parameters)
    assert count_evaluated_folds(model, *draw_heavy_tailed_rows(ROW_COUNT), **options) == expected_fold_count


def test_duplicates_do_not_count_as_independent_rows():
    X, y = draw_heavy_tailed_rows(ROW_COUNT // 4)
    assert count_evaluated_folds(RejectingClassifier(LDA(), 0.05), X.repeat(4, axis=0), y.repeat(4)) == 10


@pytest.mark.slow
def test_rate_holds_on_real_data_after_early_stop(load_dataset):
    X, y, _, _ = load_dataset("mnist")
    order = np.random.default_rng(0).permutation(len(X))
    train, test = np.split(order, [45_000])
    X = X[:, 100:700:7]
    model = RejectingClassifier(LDA(), 0.05)
    assert count_evaluated_folds(model, X[train], y[train]) < 10
    assert model.predict(X[test]).mask.mean() == pytest.approx(0.05, abs=0.007)
