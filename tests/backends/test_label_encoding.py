"""Long label vectors in every container give the classes, codes and errors of the encoding by sorting."""

import enum

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from sklearn.metrics import accuracy_score

from fastgd.backends import label_encoding
from fastgd.backends.threads import call_with_jobs
from fastgd.validation import labels
from tests.samples import LDA, MDA, Fisher, make_blobs

# Strings of every length up to 20, which differ in one character at each position.
NAMES = np.unique(["a" * i + middle + "a" * j for i in range(10) for j in range(10) for middle in ("", "b", "é", "字")])
Color = enum.StrEnum("Color", ["RED", "GREEN"])
CONTAINERS = {
    "unicode": lambda y: y,
    "strided": lambda y: np.stack([y, y], 1)[:, 0],
    "big-endian": lambda y: y.astype(y.dtype.newbyteorder()),
    "bytes": lambda y: np.char.encode(y, "utf-8"),
    "variable width": lambda y: y.astype("T"),
    "objects": lambda y: y.astype(object),
    "shared objects": lambda y: np.array(["x", "y", "z"], object)[np.strings.str_len(y) % 3],
    "integer objects": lambda y: (np.strings.str_len(y) * 100).astype(object),
    "floats": lambda y: np.where(np.strings.str_len(y) > 9, 0.0, -0.0) + (np.strings.str_len(y) // 8),
    "booleans": lambda y: y > "ab",
    "wide integers": lambda y: np.strings.str_len(y) << 40,
    "dates": lambda y: np.strings.str_len(y).astype("M8[D]"),
    "list": lambda y: y.tolist(),
    "tuple": lambda y: tuple(y),
    "enums": lambda y: [Color.RED if is_red else Color.GREEN for is_red in y > "ab"],
    "surrogates": lambda y: [*y[1:].tolist(), "\ud800"],
    "pandas": lambda y: pd.Series(y, index=np.arange(len(y))[::-1]),
    "pandas objects": lambda y: pd.Series(y, dtype=object),
    "pandas index": pd.Index,
    "pandas array": lambda y: pd.array(y, dtype="str"),
    "pandas categorical": lambda y: pd.Series(pd.Categorical(y, ["unused", *NAMES[::-1]])),
    "pandas integer categorical": lambda y: pd.Categorical(np.strings.str_len(y) * 7),
    "polars": pl.Series,
    "polars categorical": lambda y: pl.Series(y, dtype=pl.Categorical),
    "polars enum": lambda y: pl.Series(y, dtype=pl.Enum(["unused", *NAMES[::-1]])),
    "arrow": lambda y: pa.array(["unused", *y])[1:],
    "arrow chunks": lambda y: pa.chunked_array([y[:100], y[100:]]),
    "arrow dictionaries": lambda y: pa.chunked_array([pa.array(x).dictionary_encode() for x in (y[:9], y[9:])]),
}


def draw_names(row_count):
    """Return `row_count` of `NAMES`, one of which occurs only in the last row."""
    return np.append(np.random.default_rng(0).choice(NAMES[:-1], row_count - 1), NAMES[-1])


@pytest.mark.parametrize("convert", CONTAINERS.values(), ids=CONTAINERS)
def test_encoding_equals_encoding_by_sorting(convert, monkeypatch):
    monkeypatch.setattr(label_encoding, "_CHUNK_ROW_COUNT", 1024)
    y = convert(draw_names(2500))
    actual = call_with_jobs(2, label_encoding.encode_labels, y, 2500)
    for actual_array, expected_array in zip(actual, labels.encode_labels(y, 2500), strict=True):
        assert_array_equal(actual_array, expected_array, strict=True)
    with pytest.raises(ValueError, match="inconsistent numbers of samples"):
        label_encoding.encode_labels(y, 2501)


def test_distinct_labels_get_distinct_codes():
    y = np.arange(4096).astype(str)
    classes, codes = label_encoding.encode_labels(y, len(y))
    assert_array_equal(classes[codes], y)


def test_hash_collision_does_not_merge_classes(monkeypatch):
    monkeypatch.setattr(pl.Series, "hash", lambda series: series.str.len_chars())
    y = draw_names(600)
    classes, codes = label_encoding.encode_labels(pl.Series(y), len(y))
    assert_array_equal(classes[codes], y)


@pytest.mark.parametrize(
    "convert",
    [list, np.array, pd.Series, pd.Categorical, pl.Series, pa.array, lambda y: pl.Series(y, dtype=pl.Categorical)],
)
def test_missing_label_raises(convert):
    with pytest.raises(ValueError, match="missing label"):
        label_encoding.encode_labels(convert([*draw_names(599).tolist(), None]), 600)


def test_mixed_types_raise():
    with pytest.raises(TypeError, match="mixes labels"):
        label_encoding.encode_labels([*draw_names(599).tolist(), 1], 600)


@pytest.mark.parametrize("row_count", [30, 900])
@pytest.mark.parametrize("name", ["unicode", "objects", "list", "pandas categorical", "polars", "arrow"])
def test_score_equals_accuracy_score(name, row_count):
    X, y, _ = make_blobs((row_count // 3,) * 3)
    model = LDA().fit(X, NAMES[y + 1])
    true_labels = NAMES[np.where(y == 1, 0, y + 1)]  # one class is absent, and one is unknown to the model
    for weights in (None, np.arange(row_count) % 5):
        expected = accuracy_score(true_labels, model.predict(X), sample_weight=weights)
        assert model.score(X, CONTAINERS[name](true_labels), weights) == pytest.approx(expected, abs=1e-15)


def test_score_compares_numbers_across_dtypes_and_rejects_other_labels():
    X, y, _ = make_blobs()
    model = LDA().fit(X, y)
    assert model.score(X, y.astype(float)) == model.score(X, y.tolist()) == np.mean(model.predict(X) == y)
    with pytest.raises(ValueError, match="Mix of label input types"):
        model.score(X, y.astype(str))
    with pytest.raises(ValueError, match="continuous"):
        model.score(X, y + 0.5)
    with pytest.raises(ValueError, match="inconsistent numbers of samples"):
        model.score(X, y[1:])
    with pytest.raises(ValueError, match="sample_weight is zero"):
        model.score(X, y, np.zeros(len(y)))


class MirroredLDA(LDA):
    def predict(self, X):
        return super().predict(-X)


@pytest.mark.parametrize(
    "model", [MirroredLDA(), LDA(cost=1 - np.eye(3) + np.eye(3, k=1)), LDA(missing="marginalize"), Fisher(), MDA(2)]
)
def test_score_of_string_labels_follows_predict(model):
    X, y, _ = make_blobs()
    names = NAMES[3 - y]
    expected = np.mean(model.fit(X, names).predict(X)[1:] == names[1:])
    masked_rows = np.ma.MaskedArray(X, np.arange(X.size).reshape(X.shape) == 0)
    assert model.score(X, np.ma.MaskedArray(names, np.arange(len(y)) == 0)) == expected
    assert model.score(masked_rows, names) == np.mean(model.predict(masked_rows)[1:] == names[1:])
