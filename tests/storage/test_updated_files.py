"""Frozen files of models that have lost rows or classes, and of diagonal statistics."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastgd
from tests.samples import LDA, QDA, RDA, make_blobs, make_epochs

DIRECTORY = Path(__file__).parent / "format3_updates"


def build_updated_model(make, X, y, queries):
    return make().fit(X, y).remove_samples(X[:9], y[:9]).with_classes([0, 2]), queries


CASES = {
    "qda": lambda: build_updated_model(QDA, *make_blobs()),
    "lda": lambda: build_updated_model(LDA, *make_blobs()),
    "diagonal": lambda: build_updated_model(lambda: RDA(0, 1, "diagonal"), *make_blobs(d=33, spread=0.2)),
    "positions": lambda: build_updated_model(lambda: fastgd.PerPosition(LDA()), *make_epochs(60, 3, 2, 3)),
}


@pytest.mark.parametrize("name", CASES)
def test_frozen_file_predicts_and_continues_its_stream(name):
    expected, queries = CASES[name]()
    loaded = fastgd.load(DIRECTORY / f"{name}.npz")
    assert_allclose(loaded.predict_proba(queries), json.loads((DIRECTORY / "outputs.json").read_text())[name], 1e-9)
    for model in (loaded, expected):
        model.partial_fit(queries[:4], [0, 0, 2, 2], decay=0.9).remove_samples(queries[:1], [0])
    assert_allclose(loaded.predict_proba(queries), expected.predict_proba(queries), 1e-9)


@pytest.mark.parametrize("key", ["rounding/sums", "statistics/diagonals", "statistics/dropped_classes"])
def test_negative_values_are_refused(key, tmp_path):
    with np.load(DIRECTORY / ("diagonal.npz" if key == "statistics/diagonals" else "lda.npz")) as file:
        np.savez(tmp_path / "model.npz", **dict(file) | {key: -1 - file[key]})
    with pytest.raises(ValueError, match=key):
        fastgd.load(tmp_path / "model.npz")
