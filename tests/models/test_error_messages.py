"""An error for bad values recommends only options that the same call accepts."""

import numpy as np
import pytest

from fastgd import MahalanobisDetector, PerPosition, decode
from tests.samples import LDA, MDA, QDA, Fisher, make_blobs, make_epochs

X, Y, _ = make_epochs(60, 3, 2, 2)
CALLS = {
    "decode": lambda rows: decode(LDA(), rows, Y),
    "fit": lambda rows: PerPosition(QDA()).fit(rows, Y),
    "partial_fit": lambda rows: PerPosition(LDA()).partial_fit(rows, Y),
    "predict": lambda rows: PerPosition(QDA()).fit(X, Y).predict(rows),
    "detect": lambda rows: PerPosition(MahalanobisDetector()).fit(X).predict(rows),
}


@pytest.mark.parametrize(
    ("name", "value"),
    [(name, value) for name in CALLS for value in (np.nan, np.inf, 1e200) if (name, value) != ("detect", 1e200)],
)
def test_position_errors_name_no_unsupported_option(name, value):
    rows = X.copy()
    rows[3, 1, 1] = value
    with pytest.raises(ValueError, match=r"NaN|infinity|overflow|no-data") as caught:
        CALLS[name](rows)
    assert not any(option in str(caught.value) for option in ("mask", "marginalize", "robust", "sample_weight"))


def test_detector_flags_overflowing_value_instead_of_raising():
    rows = X.copy()
    rows[3, 1, 1] = 1e200
    assert CALLS["detect"](rows)[3, 1] == -1


@pytest.mark.parametrize(
    ("estimator", "accepts_missing"),
    [(QDA(), True), (Fisher(), False), (MDA(), False), (QDA(robust=True), False), (LDA(rank=1), False)],
    ids=repr,
)
def test_nan_error_names_marginalize_only_where_accepted(estimator, accepts_missing):
    rows, y, _ = make_blobs()
    rows[0, 0] = np.nan
    with pytest.raises(ValueError, match="contains NaN") as caught:
        estimator.fit(rows, y)
    assert ("marginalize" in str(caught.value)) == accepts_missing
