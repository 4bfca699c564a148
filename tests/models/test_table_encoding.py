"""Reading tables: libraries, dtypes, categories and errors."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from fastgd.models.tables import encoding
from fastgd.models.tables.training import read_training_table
from tests.table_samples import CONTAINERS, make_mixed_table


def fit_encoder(X, **options):
    return read_training_table(X, np.arange(len(X)) % 2, **options).encoder


def encode_table(encoder, X):
    return encoder.encode(X).read(0, len(X))


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("row_count", [2, 100, 5000])  # each size is read in another way
def test_every_container_has_the_same_encoding(container, row_count):
    encoder = fit_encoder(make_mixed_table()[0])
    X = make_mixed_table(row_count, seed=1)[0]
    expected = X[["size", "count", "age", "flag"]].to_numpy(float, na_value=np.nan)
    for index, vocabulary in encoder.vocabularies.items():
        codes = X.iloc[:, index].fillna("").map({name: code for code, name in enumerate(vocabulary.categories)})
        expected = np.column_stack([expected, codes.to_numpy(float)])
    assert_array_equal(encode_table(encoder, CONTAINERS[container](X)), expected)


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_fits_the_same_vocabularies(container):
    X = make_mixed_table()[0]
    vocabularies = fit_encoder(CONTAINERS[container](X)).vocabularies
    assert list(vocabularies) == [4, 5, 6]
    assert vocabularies[4].categories == ("", "1", "bleu pâle", "green", "red")
    assert vocabularies[5].categories == fit_encoder(X).vocabularies[5].categories
    assert vocabularies[6].categories == ()
    assert all(vocabulary.is_text for vocabulary in vocabularies.values())


@pytest.mark.parametrize("selector", [[1], np.array([1]), [False, True], ["code"], pd.Index(["code"]), ("code",)])
def test_categorical_features_accepts_indices_masks_and_names(selector):
    X = pd.DataFrame({"size": [0.5, 1, 2, 3, 4, 5], "code": [10, 10, 2, 2, np.nan, np.nan]})
    encoder = fit_encoder(X, categorical_features=selector)
    assert list(encoder.vocabularies) == [1]
    assert encoder.vocabularies[1].categories == ("", "10", "2")
    assert not encoder.vocabularies[1].is_text


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ([2], r"indices \[2\]"),
        ([-1], r"indices \[-1\]"),
        ([True], "mask of length 1"),
        (["c"], r"names \['c'\]"),
        ("a", "must be"),
        ([0.5], "must be"),
        ([0, "a"], "must be"),
    ],
)
def test_invalid_categorical_features_raises(selector, message):
    with pytest.raises(ValueError, match=f"categorical_features .*{message}"):
        fit_encoder(pd.DataFrame({"a": [1, 2], "b": [3, 4]}), categorical_features=selector)


@pytest.mark.parametrize("repeat_count", [1, 10])
def test_integer_categories_match_in_every_dtype(repeat_count):
    encoder = fit_encoder(np.array([[7], [7], [30], [30]]), categorical_features=[0])
    values = [30, 7, 5] * repeat_count
    queries = [
        np.array(values, np.uint8)[:, None],
        np.array(values, np.float32)[:, None],
        np.array(values).astype(str)[:, None],
        *(pd.DataFrame({"a": values}, dtype=dtype) for dtype in ("Int64", "category", object)),
        pl.DataFrame({"a": values}),
        pa.table({"a": pa.array(values).dictionary_encode()}),
    ]
    for X in queries:
        assert_array_equal(encode_table(encoder, X)[:, 0], [0, 1, np.nan] * repeat_count)


@pytest.mark.parametrize("convert", [lambda X: X, pl.from_pandas, pa.table])
def test_large_nullable_integer_categories_stay_distinct(convert):
    X = convert(pd.DataFrame({"a": pd.array([2**60, 2**60 + 1, None] * 10, "Int64")}))
    assert fit_encoder(X, categorical_features=[0]).vocabularies[0].categories == ("", str(2**60), str(2**60 + 1))


def test_arrow_chunks_whose_dictionaries_overflow_their_indices():
    chunks = [
        pa.DictionaryArray.from_arrays(np.arange(128, dtype=np.int8).repeat(2), [f"{prefix}{i}" for i in range(128)])
        for prefix in "ab"
    ]
    X = pa.table({"a": pa.chunked_array(chunks)})
    assert np.unique(encode_table(fit_encoder(X), X)).tolist() == list(range(256))


def test_interval_categories_are_text():
    X = pd.DataFrame({"a": pd.cut([1, 1, 5, 5], [0, 2, 9])})
    vocabulary = fit_encoder(X).vocabularies[0]
    assert (vocabulary.categories, vocabulary.is_text) == (("(0, 2]", "(2, 9]"), True)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame, pa.table])
def test_decimals_are_numeric(convert):
    X = convert({"a": [Decimal("0.1"), None, Decimal("2.3")]})
    assert_array_equal(encode_table(fit_encoder(X), X)[:, 0], [0.1, np.nan, 2.3])


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("value", [datetime.date(2020, 1, 1), datetime.timedelta(1), [1], {"a": 1}, b"bytes"], ids=type)
def test_unsupported_column_is_named(convert, value):
    X = convert({"size": [1.0] * 40, "signup": [value] * 40})
    with pytest.raises(ValueError, match="Column 'signup' of X has"):
        fit_encoder(X)
    for training_values in ([1, 2], ["a", "a"]):
        encoder = fit_encoder(convert({"size": [1.0, 2.0], "signup": training_values}))
        for queries in (X, X[:1]):
            with pytest.raises(TypeError, match="Column 'signup' of X has"):
                encoder.encode(queries)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame, pa.table])
def test_column_that_changes_type(convert):
    encoder = fit_encoder(convert({"size": [1.0, 2.0], "color": ["red", "red"], "empty": [None, None]}))
    queries = convert({"size": [None], "color": [None], "empty": ["text"]})
    assert np.isnan(encode_table(encoder, queries)).all()
    with pytest.raises(ValueError, match="Column 'size' of X was numeric in fit, but now holds 'large'"):
        encoder.encode(convert({"size": ["large"], "color": ["red"], "empty": [1]}))


def test_vocabulary_keeps_the_most_frequent_categories(monkeypatch):
    monkeypatch.setattr(encoding, "MAX_CATEGORY_COUNT", 2)
    X = np.array(list("aabbbccdddd"))[:, None]
    assert fit_encoder(X).vocabularies[0].categories == ("b", "d")
    assert fit_encoder(X, sample_weight=np.where(X[:, 0] == "d", 0, 1)).vocabularies[0].categories == ("a", "b")


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize(
    ("numbers", "markers"),
    [(np.arange(100) % 50 / 4, []), (np.arange(12) / 4, ["?"]), (np.arange(100) * 731, ["?", "n/a", None])],
)
def test_numbers_stored_as_text_are_numeric(convert, numbers, markers):
    X = convert({"a": [*map(str, numbers), *markers]})
    encoder = fit_encoder(X)
    assert_array_equal(encode_table(encoder, X)[:, 0], [*numbers, *[np.nan] * len(markers)])
    for values in (["1.5", "error"], [1.5, None]):
        assert_array_equal(encode_table(encoder, convert({"a": values}))[:, 0], [1.5, np.nan])


def test_numbers_beside_a_string_are_numeric_unless_declared():
    X = pd.DataFrame({"a": [*np.arange(99) / 4, "?"]})
    assert_array_equal(encode_table(fit_encoder(X), X)[:, 0], [*np.arange(99) / 4, np.nan])
    assert list(fit_encoder(X, categorical_features=[0]).vocabularies) == [0]


@pytest.mark.parametrize(
    "values",
    [
        pd.Categorical((np.arange(100) / 4).astype(str)),
        np.arange(100).astype(str),
        [*map(str, range(10_000, 10_050)), "unknown"] * 4,
        ["1.5", "2.5", "3.5", "4.5"] * 10,
        [f"{prefix}{code / 4}" for prefix in ("", "V") for code in range(50)],
    ],
    ids=["categorical dtype", "identifiers", "postal codes", "few values", "diagnosis codes"],
)
def test_codes_stored_as_text_are_categorical(values):
    assert list(fit_encoder(pd.DataFrame({"a": values})).vocabularies) == [0]


def test_text_categories_match_their_parsed_values():
    encoder = fit_encoder(pd.DataFrame({"code": ["01", "2.50", "A"] * 2, "flag": ["False", "True", "maybe"] * 2}))
    queries = pd.DataFrame({"code": [2.5, 1, 7], "flag": [True, False, None]})
    assert_array_equal(encode_table(encoder, queries), [[1, 1], [0, 0], [np.nan, np.nan]])
