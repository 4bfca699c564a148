"""The fast path for small data frames gives the same outputs and errors as the general path."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from fastgd.validation import frames
from tests.samples import LDA, QDA, make_blobs

X, Y, QUERIES = make_blobs()
NAMES = list("abcd")
MODEL = LDA().fit(pd.DataFrame(X, columns=NAMES), Y)
for_each_library = pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])


def make_frame(library, dtypes=("f8",) * 4, names=NAMES, rows=QUERIES[:3]):
    return library.DataFrame(
        {name: column.astype(dtype) for name, column, dtype in zip(names, rows.T, dtypes, strict=True)}
    )


@for_each_library
@pytest.mark.parametrize("dtypes", ["dddd", "ffff", "fffb", "hhhh", "dlfi"])
def test_fast_path_matches_general_path(library, dtypes, monkeypatch):
    frame = make_frame(library, dtypes)
    assert frames.convert_small_frame(frame, MODEL.feature_names_in_) is not None
    fast_outputs = MODEL.predict_proba(frame), MODEL.transform(frame)
    monkeypatch.setattr(frames, "_MAX_COPIED_ELEMENT_COUNT", 0)
    for actual, expected in zip(fast_outputs, (MODEL.predict_proba(frame), MODEL.transform(frame)), strict=True):
        assert_array_equal(actual, expected, strict=True)


@for_each_library
def test_fast_path_raises_on_invalid_frame(library):
    with pytest.raises(ValueError, match="same order"):
        MODEL.predict(make_frame(library, names=NAMES[::-1]))
    with pytest.raises(ValueError, match="0 sample"):
        MODEL.predict(make_frame(library, rows=QUERIES[:0]))
    with pytest.raises(ValueError, match="NaN, in column 'c'"):
        MODEL.predict(make_frame(library, rows=np.array([[0, 0, np.nan, 0]])))


def test_null_in_integer_column_is_marginalized():
    model = QDA(missing="marginalize").fit(pd.DataFrame(X, columns=NAMES), Y)
    frame = pl.DataFrame([[1, None, 0, 2]], schema=dict.fromkeys(NAMES, pl.Int64), orient="row")
    expected = QDA(missing="marginalize").fit(X, Y).predict_proba(np.array([[1, np.nan, 0, 2]]))
    np.testing.assert_allclose(model.predict_proba(frame), expected, atol=1e-12)
