"""Saving and loading `AutoDiscriminantAnalysis`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastgd import AutoDiscriminantAnalysis, load, save
from fastgd.io.header import parse_header, serialize_header
from tests.storage.test_frozen_files import read_file_keys
from tests.table_samples import fit_ensemble_of_all_members, make_mixed_table

FROZEN_DIRECTORY = Path(__file__).parent / "format3_ensemble"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


@pytest.mark.parametrize("statistics", [True, False])
def test_round_trip_preserves_outputs(path, statistics):
    model = fit_ensemble_of_all_members()
    X = make_mixed_table(100, seed=1)[0]
    save(model, path, statistics)
    loaded = load(path)
    assert (repr(loaded), vars(loaded).keys()) == (repr(model), vars(model).keys())
    assert loaded.estimator_names_ == model.estimator_names_
    assert_array_equal(loaded.predict_proba(pl.from_pandas(X)), model.predict_proba(X), strict=True)
    assert_array_equal(loaded.with_priors("uniform").predict(X), model.with_priors("uniform").predict(X))
    assert all(hasattr(member, "statistics_") for member in model.estimators_)
    assert all(hasattr(member, "statistics_") == statistics for member in loaded.estimators_)


@pytest.mark.parametrize("categories", [["a\0", "a", "\ud800", None], ["same"] * 4])
def test_round_trip_preserves_categories_and_arguments(path, categories):
    X = pd.DataFrame({"text": pd.Series(categories * 10, dtype=object), "code": 7})
    options = {"categorical_features": ["code"], "priors": {"b": 0.5, "a": 0.5}, "cost": [[0, 1], [5, 0]]}
    model = AutoDiscriminantAnalysis(**options).fit(X, list("abab") * 10)
    save(model, path)
    loaded = load(path)
    assert loaded.get_params() == model.get_params()
    assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))
    assert_array_equal(loaded.predict(X), model.predict(X), strict=True)


def test_round_trip_preserves_numbers_stored_as_text(path):
    X = pd.DataFrame({"size": [*map(str, np.arange(39) / 4), "?"]})
    y = np.arange(40) >= 20
    model = AutoDiscriminantAnalysis().fit(X, y)
    assert model.score(X, y) > 0.9
    save(model, path)
    assert_array_equal(load(path).predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize("stem", ["auto", "auto_bare"])
def test_frozen_file_reproduces_recorded_outputs(path, stem):
    recorded = json.loads((FROZEN_DIRECTORY / "answers.json").read_text())
    X = pd.DataFrame(recorded["queries"])
    loaded = load(FROZEN_DIRECTORY / f"{stem}.npz")
    assert loaded.predict(X).tolist() == recorded["predict"]
    assert_allclose(loaded.predict_proba(X), recorded["predict_proba"], rtol=0, atol=1e-5)  # a kernel is in float32
    save(loaded, path)
    saved_keys, saved_header_keys = read_file_keys(path)
    frozen_keys, frozen_header_keys = read_file_keys(FROZEN_DIRECTORY / f"{stem}.npz")
    assert set(saved_keys) >= set(frozen_keys)
    assert saved_header_keys >= frozen_header_keys


def assert_rejected(path, arrays, message):
    np.savez(path, **arrays)
    with pytest.raises(ValueError, match=message):
        load(path)


def test_array_of_wrong_shape_or_with_nan_is_rejected(path):
    arrays = dict(np.load(FROZEN_DIRECTORY / "auto_bare.npz"))
    keys = [key for key in arrays if key.startswith(("basis0", "radial", "ensemble"))]
    assert len(keys) >= 13
    for key in keys:
        array = arrays[key]
        assert_rejected(path, arrays | {key: array[1:] if array.ndim else array[None]}, key.split("/")[0])
        assert_rejected(path, arrays | {key: np.full_like(array, np.nan if array.dtype == float else -1)}, key)


@pytest.mark.parametrize(
    ("key", "modify", "message"),
    [
        ("basis0/columns", lambda array: array + 7, "basis0/columns"),
        ("basis0/knots", lambda array: array[::-1], "not strictly ascending"),
        ("basis0/knot_counts", lambda array: array + 1, "do not match"),
        ("basis0/widths", lambda array: array + 2**62, "basis0/widths"),
        ("ensemble/weights", lambda array: 2 * array, "sums to"),
        ("ensemble/temperature", lambda array: 0 * array, "ensemble/temperature"),
        ("radial2/coefficients", lambda array: array[:, :1], "member 2 has 2 features"),
    ],
)
def test_inconsistent_array_is_rejected(path, key, modify, message):
    arrays = dict(np.load(FROZEN_DIRECTORY / "auto_bare.npz"))
    assert_rejected(path, arrays | {key: modify(arrays[key])}, message)


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda header: header["categorical"][0].update(column=7), "categorical column 7"),
        (lambda header: header["categorical"][0]["categories"].reverse(), "sorted, distinct strings"),
        (lambda header: header["categorical"][0]["categories"].append(1), "sorted, distinct strings"),
        (lambda header: header["categorical"][0]["categories"].pop(), "knots for the"),
        (lambda header: header.update(parsed_columns=[7]), "parsed_columns must be"),
        (lambda header: header["members"][0].update(basis=9), "basis9/columns is missing"),
        (lambda header: header["members"][0].update(basis=1), "but its basis has"),
        (lambda header: header["members"].pop(), "ensemble/weights has the wrong shape"),
    ],
)
def test_inconsistent_header_is_rejected(path, modify, message):
    arrays = dict(np.load(FROZEN_DIRECTORY / "auto_bare.npz"))
    header = parse_header(arrays["fastgd"].tobytes())
    modify(header)
    assert_rejected(path, arrays | {"fastgd": np.array(serialize_header(header))}, message)
