import json
import pickle

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastgd import PerPosition, load, save
from fastgd.backends import batched
from fastgd.estimators.state import NoStatisticsError
from fastgd.models.positions import detectors, group_models
from tests.models.position_cases import CASES, get_position_methods
from tests.samples import LDA, QDA, make_epochs


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


def save_and_load(model, path, statistics=True):
    save(model, path, statistics)
    return load(path)


def rewrite_arrays(path, changes):
    """Apply the functions in `changes` to the file's arrays, by key. A function that returns None removes its array."""
    with np.load(path) as file:
        arrays = {name: change(file[name]) if (change := changes.get(name)) else file[name] for name in file}
    arrays = {name: array for name, array in arrays.items() if array is not None}
    header = json.loads(arrays["fastgd"].tobytes()) | {"arrays": sorted(arrays.keys() - {"fastgd", "format_version"})}
    np.savez(path, **arrays | {"fastgd": json.dumps(header).encode()})


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("statistics", [True, False])
def test_loaded_model_predicts_identically_without_solving(name, statistics, path, monkeypatch):
    model, queries = CASES[name]()
    save(model, path, statistics)
    for module, solver in (
        (batched, batched.solve_batch),
        (group_models, group_models.build_gaussian_model),
        (detectors, detectors.compute_null_distributions),
    ):
        monkeypatch.setattr(module, solver.__name__, None)
    loaded = load(path)
    for copy in (loaded, save_and_load(loaded, path), pickle.loads(pickle.dumps(loaded))):
        for method in get_position_methods(model):
            assert_array_equal(getattr(copy, method)(queries), getattr(model, method)(queries), method, strict=True)
        for attribute in ("classes_", "repaired_", "coef_", "intercept_", "offset_", *["patterns_"] * statistics):
            if hasattr(model, attribute):
                assert_array_equal(getattr(copy, attribute), getattr(model, attribute), attribute, strict=True)


def test_saved_arrays_follow_documented_formula(path):
    X, y, queries = make_epochs(90, 5, 3, 3)
    save(model := PerPosition(QDA()).fit(X, y), path)
    with np.load(path) as file:
        centered = queries.reshape(len(queries), -1)[:, file["patch0/cells"]] - file["solved0/centre"]
        triangles = np.zeros((3, 3, 5, 5))
        triangles[:, :, *np.tril_indices(5)] = file["solved0/triangles"]
        whitened = np.einsum("pkij,npj->npki", triangles, centered) + file["solved0/biases"]
        deviances = np.square(whitened).sum(axis=3) + file["solved0/offsets"]
    assert_allclose(-deviances / 2, model.decision_function(queries))


def test_partial_fit_after_loading_solves_models_again(path):
    X, y, queries = make_epochs(120, 4, 9, 3)
    loaded = save_and_load(PerPosition(QDA()).fit(X[:60], y[:60]), path).partial_fit(X[60:], y[60:])
    for copy in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert_allclose(copy.predict_proba(queries), PerPosition(QDA()).fit(X, y).predict_proba(queries))


@pytest.mark.parametrize(
    ("estimator", "seen_class_count"), [(LDA(), 1), (LDA(cost=1 - np.eye(3)), 2), (QDA(priors=[0.5, 0.3, 0.2]), 2)]
)
def test_partial_fit_resumes_after_loading_unsolved_model(estimator, seen_class_count, path):
    X, y, queries = make_epochs(90, 4, 9, 3)
    loaded = save_and_load(PerPosition(estimator).partial_fit(X[y < seen_class_count], y[y < seen_class_count]), path)
    loaded.partial_fit(X[y >= seen_class_count], y[y >= seen_class_count])
    assert_allclose(loaded.predict_proba(queries), PerPosition(estimator).fit(X, y).predict_proba(queries))


def test_error_names_operation_that_needs_statistics(path):
    X, y, queries = make_epochs(90, 4, 9, 2)
    inference_model = save_and_load(model := PerPosition(LDA()).fit(X, y), path, statistics=False)
    operations = {
        "partial_fit": lambda: inference_model.partial_fit(X, y),
        "patterns_": lambda: inference_model.patterns_,
        "position": lambda: inference_model[0],
    }
    for name, operation in operations.items():
        with pytest.raises(NoStatisticsError, match=f"{name}.* statistics=False"):
            operation()
    assert_array_equal(inference_model.predict(da.from_array(queries, 5)).compute(), model.predict(queries))
    assert_array_equal(inference_model.fit(X, y).patterns_, model.patterns_)


def test_inference_only_linear_file_contains_no_matrix(path):
    save(PerPosition(LDA()).fit(*make_epochs(200, 40, 100, 2)[:2]), path, statistics=False)
    assert path.stat().st_size < 1.2 * 100 * 8 * 4 * 40  # the indices, the center and two classes' weights


@pytest.mark.parametrize("name", ["lda", "quadratic searchlight", "shrunk detector"])
@pytest.mark.slow
def test_load_validates_every_array(name, path):
    model, _ = CASES[name]()
    save(model, path, statistics=False)
    content = path.read_bytes()
    corruptions = [lambda a: None, lambda a: a[None], lambda a: a.astype("f4")]
    with np.load(path) as file:
        arrays = {key: file[key] for key in file if key.startswith(("solved", "law", "remnant", "patch"))}
    for key, array in arrays.items():
        values = {"f": [np.nan, -np.inf], "i": [-1, 10**6], "b": []}[array.dtype.kind]
        truncations = [lambda a: a[..., :-1], lambda a: a[:-1]] * bool(array.ndim)
        for corrupt in (
            *corruptions,
            *truncations,
            *(lambda a, value=value: np.full_like(a, value) for value in values),
        ):
            path.write_bytes(content)
            rewrite_arrays(path, {key: corrupt})
            with pytest.raises(ValueError, match="inconsistent"):
                load(path)


@pytest.mark.parametrize(
    ("key", "corrupt", "message"),
    [
        ("solved0/offsets", lambda a: a + np.inf, "finite exactly where the prior is positive"),
        ("remnant/counts", lambda a: a * [1, 0, 0], "wrong number of classes"),
        ("solved0/triangles", lambda a: a[:, :2], "wrong shape"),
    ],
)
def test_load_raises_on_inconsistent_arrays(key, corrupt, message, path):
    save(CASES["qda"]()[0], path, statistics=False)
    rewrite_arrays(path, {key: corrupt})
    with pytest.raises(ValueError, match=message):
        load(path)
