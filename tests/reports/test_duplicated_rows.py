"""The report's leave-one-out table for duplicated rows."""

import numpy as np
from sklearn.datasets import load_iris

import fastgd
from tests.samples import LDA


def create_report(X, y):
    return fastgd.report(LDA().fit(X, y), X, y)


def test_leave_one_out_is_omitted_for_oversampled_rows():
    X, y = load_iris(return_X_y=True)
    assert "confusion_leave_one_out" in create_report(X, y).tables
    report = create_report(X.repeat(2, axis=0), y.repeat(2))
    assert "confusion_leave_one_out" not in report.tables
    assert any("of 300 rows are duplicates" in note for note in report.notes)


def test_leave_one_out_is_reported_for_discrete_features():
    X = np.random.default_rng(0).integers(2, size=(400, 3)).astype(float)
    assert "confusion_leave_one_out" in create_report(X, np.arange(400) % 2).tables
