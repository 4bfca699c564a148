import io
import json
import os
import pickle
import re
import stat
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import RepeatedStratifiedKFold

from fastgd import load, save
from fastgd.fitting.moments.scatter import LowRankScatter
from fastgd.io.archive import FORMAT_VERSION
from tests.samples import (
    LDA,
    QDA,
    RDA,
    RDACV,
    STREAMING_CLASSIFIERS,
    compute_scores,
    get_prediction_methods,
    make_blobs,
    make_wide_data,
    parametrize_estimators,
)
from tests.storage import frozen_models
from tests.storage.frozen_models import FORMAT_1

FORMAT_1_DIRECTORY = Path(__file__).parent / "format1"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


def save_and_load(model, path):
    save(model, path)
    return load(path)


def compute_outputs(model, queries):
    skipped = "relative_distance"  # it is rebuilt from the statistics, so it is equal only up to rounding
    return {method: getattr(model, method)(queries) for method in get_prediction_methods(model) if method != skipped}


@pytest.mark.parametrize("name", FORMAT_1)
def test_round_trip_preserves_outputs_and_attributes(name, path):
    model, queries = FORMAT_1[name]()
    loaded = save_and_load(model, path)
    assert (repr(loaded), vars(loaded).keys()) == (repr(model), vars(model).keys())
    for method, expected in compute_outputs(model, queries).items():
        assert_array_equal(getattr(loaded, method)(queries), expected, strict=True)
    for attribute in ("classes_", "feature_names_in_", "means_", "priors_", "ranks_", "coef_", "best_params_"):
        if hasattr(model, attribute):
            assert_array_equal(getattr(loaded, attribute), getattr(model, attribute))
    if hasattr(model, "scalings_"):
        assert_allclose(loaded.scalings_, model.scalings_, atol=1e-12)


@pytest.mark.parametrize("name", FORMAT_1)
def test_format_1_file_reproduces_recorded_outputs(name):
    """The expected outputs were recorded by the release that wrote the files."""
    loaded = load(FORMAT_1_DIRECTORY / f"{name}.npz")
    refitted, queries = FORMAT_1[name]()
    recorded = json.loads((FORMAT_1_DIRECTORY / "answers.json").read_text())[name]
    assert repr(loaded) == repr(refitted)
    assert_array_equal(loaded.classes_, refitted.classes_, strict=True)
    assert loaded.predict(queries).tolist() == recorded.pop("predict")
    for method, expected in recorded.items():
        assert_allclose(getattr(loaded, method)(queries), expected, rtol=1e-9, atol=1e-9)
    if name in ("qda", "qda_wide", "lda", "distance", "fisher", "rda"):
        batch = queries, np.resize(refitted.classes_, len(queries))
        assert_allclose(
            loaded.partial_fit(*batch).statistics_.scatter, refitted.partial_fit(*batch).statistics_.scatter, atol=1e-9
        )


@parametrize_estimators(STREAMING_CLASSIFIERS)
@pytest.mark.parametrize("problem", [make_blobs(), make_wide_data(d=30)], ids=["regular", "wide"])
def test_partial_fit_resumes_after_loading(make, problem, path):
    X, y, queries = problem
    model = make()
    for k in range(3):
        model = save_and_load(model.partial_fit(X[y == k], y[y == k]), path)
    assert_allclose(compute_scores(model, queries), compute_scores(make().fit(X, y), queries), atol=1e-9)


@pytest.mark.parametrize(
    "labels",
    [
        np.array([1, 2.0, np.int8(3)], object),
        np.array(["a\0", "b", "é"], object),
        np.array([b"a", b"b", b"c"], object),
        np.array(["a", "b", "c"], "T"),
        np.array([1, 2, 3], "m8[s]"),
    ],
    ids=repr,
)
def test_round_trip_preserves_label_types(labels, path):
    X, y, _ = make_blobs()
    classes = save_and_load(QDA().fit(X, labels[y]), path).classes_
    assert_array_equal(classes, labels, strict=True)
    assert list(map(type, classes)) == list(map(type, labels))


def test_round_trip_preserves_splitter_cv_results_and_output_config(path):
    X, y, _ = make_blobs()
    for cv in (RepeatedStratifiedKFold(n_splits=2, n_repeats=2, random_state=0), [(np.arange(60), np.arange(60, 90))]):
        search = RDACV((0.5,), (0.1, 0.2), cv=cv).fit(X, y)
        loaded = save_and_load(search, path)
        pd.testing.assert_frame_equal(pd.DataFrame(loaded.cv_results_), pd.DataFrame(search.cv_results_))
        assert loaded.fit(X, y).best_score_ == search.best_score_
    assert isinstance(save_and_load(LDA().set_output(transform="pandas").fit(X, y), path).transform(X), pd.DataFrame)


@pytest.mark.parametrize("problem", [make_blobs(), make_wide_data(d=30)], ids=["regular", "wide"])
def test_saved_or_pickled_model_contains_no_training_row(problem, path):
    X, y, _ = problem
    model = QDA().fit(X, y)
    for copy in (save_and_load(model, path), pickle.loads(pickle.dumps(model))):
        moments = copy.statistics_._moments
        stored = moments.scatter.vectors if isinstance(moments.scatter, LowRankScatter) else X[:0]
        stored = np.concatenate(
            [moments.means, *(mean + vectors for mean in moments.means for vectors in (stored, -stored))]
        )
        assert np.abs(stored[:, None] - X).max(axis=2).min() > 0.05


@pytest.mark.parametrize("make", [QDA, LDA])
def test_ledoit_wolf_stores_no_training_row_of_wide_data(make, path):
    X, y, _ = make_wide_data(d=200)
    model = make(shrinkage="auto").fit(X, y)
    centered = X - model.means_[y]
    for copy in (save_and_load(model, path), pickle.loads(pickle.dumps(model))):
        stored = copy._stored_state.estimate.covariances.scatter.vectors
        assert np.abs(np.corrcoef(stored, centered)[: len(stored), len(stored) :]).max() < 0.99


def test_failed_save_preserves_existing_file(path, monkeypatch):
    X, y, _ = make_blobs()
    save(QDA().fit(X, y), path)
    original_content = path.read_bytes()
    with pytest.raises(NotFittedError):
        save(LDA(), path)
    with pytest.raises(TypeError, match="must be a fastgd estimator"):
        save(type("Custom", (LDA,), {})().fit(X, y), path)
    with pytest.raises(TypeError, match="cv contains a generator"):
        save(RDACV((0.5,), (0.1,), cv=RepeatedStratifiedKFold(n_repeats=1).split(X, y)).fit(X, y), path)

    def raise_disk_full(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        save(LDA().fit(X, y), path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (original_content, [path])


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_save_preserves_file_mode_and_name(tmp_path):
    path = tmp_path / "model.bin"
    path.touch(0o600)
    save(FORMAT_1["qda"]()[0], path)
    assert (stat.S_IMODE(path.stat().st_mode), list(tmp_path.iterdir())) == (0o600, [path])


def test_load_raises_on_truncated_foreign_or_newer_file(path):
    def build_archive(**arrays):
        np.savez(buffer := io.BytesIO(), **arrays)
        return buffer.getvalue()

    valid_content = (FORMAT_1_DIRECTORY / "qda.npz").read_bytes()
    arrays = dict(np.load(io.BytesIO(valid_content)))
    for content, message in [
        *((valid_content[:size], "truncated") for size in (0, 3, 500, len(valid_content) - 1)),
        (valid_content.replace(arrays["model/priors"].tobytes(), bytes(24)), "damaged"),
        (pickle.dumps({}), "not a fastgd model"),
        (build_archive(weights=np.ones(3)), "not a fastgd model"),
        (build_archive(**arrays | {"model/priors": np.array([print], object)}), "not a fastgd model"),
        (build_archive(**arrays | {"format_version": FORMAT_VERSION + 1}), "newer.*Upgrade"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            load(path)


@pytest.mark.parametrize(
    "name", ["qda", "qda_wide", "lda_auto_wide", "fisher", "../format2_wide/pieces", "../format2_wide/scaled"]
)
@pytest.mark.slow
def test_load_validates_every_array(name, path):
    arrays = dict(np.load(FORMAT_1_DIRECTORY / f"{name}.npz"))
    for key, array in arrays.items():
        if key.startswith("value/") or not array.size:
            continue
        changes = [array[None], array.astype(np.complex64) if key != "fastgd" else np.array(b"{}")]
        changes += [np.concatenate([array, array], axis=-1)] if array.ndim else []
        changes += [np.full_like(array, np.nan if array.dtype.kind == "f" else -1)] if array.dtype.kind in "fi" else []
        for changed in [*(arrays | {key: change} for change in changes), {k: v for k, v in arrays.items() if k != key}]:
            np.savez(path, **changed)
            with pytest.raises(ValueError, match=r"inconsistent|not a fastgd model"):
                load(path)


@pytest.mark.slow
def test_load_detects_bit_flips(path):
    X, y, queries = make_blobs((200,) * 3, 50)  # arrays of several blocks, whose ends a reader need not reach
    model = QDA().fit(X, y)
    save(model, path)
    content = path.read_bytes()
    expected = model.predict_proba(queries)
    starts = [match.start() for match in re.finditer(b"\x93NUMPY", content)]
    for offset in [*(start + 8 for start in starts), *range(0, len(content), 997)]:
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 16]) + content[offset + 1 :])
        try:
            loaded = load(path)
        except ValueError:
            continue
        assert offset - 8 not in starts
        assert_array_equal(loaded.predict_proba(queries), expected)  # some bytes of a zip file are unused


def test_load_ignores_allow_pickle_member_of_numpy_2_1(path):
    with np.load(FORMAT_1_DIRECTORY / "qda.npz") as original, zipfile.ZipFile(path, "w") as archive:
        for name, array in (dict(original) | {"allow_pickle": np.array(False)}).items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, array)
    assert_array_equal(load(path).means_, load(FORMAT_1_DIRECTORY / "qda.npz").means_)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")
def test_save_replaces_only_writable_regular_files(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (read_only_file := tmp_path / "read_only_file").touch(0o444)
    for target, message in (
        (pipe, "not a regular file"),
        (tmp_path, "not a regular file"),
        (read_only_file, "read-only"),
    ):
        with pytest.raises(OSError, match=message):
            save(FORMAT_1["qda"]()[0], target)
    assert (pipe.is_fifo(), read_only_file.read_bytes(), len(list(tmp_path.iterdir()))) == (True, b"", 2)


def test_load_defaults_missing_settings_and_rejects_unknown_ones(path):
    model, queries = FORMAT_1["rda"]()
    save(model, path)
    arrays = dict(np.load(path))
    header = json.loads(arrays["fastgd"].tobytes())
    del header["settings"]["df"], header["arguments"]["df"]
    np.savez(path, **arrays | {"fastgd": json.dumps(header).encode()})
    assert_array_equal(load(path).predict_proba(queries), model.predict_proba(queries))
    header["settings"]["of_a_later_release"] = 1
    np.savez(path, **arrays | {"fastgd": json.dumps(header).encode()})
    with pytest.raises(ValueError, match="Upgrade fastgd"):
        load(path)


@pytest.mark.parametrize("name", ["lda_estimator", "mqdf", "rda_cv", "qda"])
def test_format_1_migration_recovers_omitted_state(name):
    loaded = load(FORMAT_1_DIRECTORY / f"{name}.npz")
    refitted, queries = FORMAT_1[name]()
    assert_array_equal(loaded.repaired_, False)
    if name == "rda_cv":
        refitted = RDA(**loaded.cv_results_["params"][loaded.best_index_]).fit_statistics(refitted.statistics_)
    if name == "qda":  # the file drops the last column, a copy of the first
        refitted = QDA(ddof=1).fit(frozen_models.X * [1, 1, 1, 1, 0], frozen_models.Y)
    assert_allclose(loaded.relative_distance(queries), refitted.relative_distance(queries), atol=1e-8)
