"""The bases of a table: their kernel, weights, target encoding and memory."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import rankdata
from sklearn.metrics import roc_auc_score

from fastgd import AutoDiscriminantAnalysis
from fastgd.backends.interpolation import expand_basis
from fastgd.models.tables.training import read_training_table
from fastgd.scoring.basis import Basis, ColumnFunction
from tests.table_samples import make_mixed_table

KINDS = ["identity", "standard", "spline"]


def expand_table(table, basis, X):
    return expand_basis(basis, table.encoder.encode(X).read(0, len(X)))


def expand_column(training_values, queries, kind):
    table = read_training_table(np.array(training_values)[:, None], np.arange(len(training_values)) % 2)
    return expand_table(table, table.fit_basis(kind)[0], np.array(queries)[:, None])


@pytest.mark.parametrize("row_count", [1, 600])
@pytest.mark.parametrize("is_integral", [False, True])
def test_kernel_matches_numpy_interpolation(row_count, is_integral):
    rng = np.random.default_rng(0)
    knot_arrays = [np.sort(rng.normal(0, 3, count)) for count in (1, 2, 3, 4, 7, 61)]
    knot_arrays += [np.arange(-2.0, 4), np.array([0, 0.5, 2, 3])]
    functions = [
        ColumnFunction(index % 3, knots, rng.normal(size=(len(knots) + 1, 1 + index % 4)))
        for index, knots in enumerate(knot_arrays)
    ]
    X = rng.normal(0, 4, (row_count, 3)).round(0 if is_integral else 9)
    X[1::7] = [np.nan, np.inf, -np.inf]
    X[2::7] = [np.inf, np.nan, np.nan]
    expected = [
        np.where(np.isnan(X[:, column]), output[-1], np.interp(X[:, column], knots, output[:-1]))
        for column, knots, values in functions
        for output in values.T
    ]
    basis = Basis.from_functions(functions)
    assert_allclose(expand_basis(basis, X).T, expected, atol=1e-12)
    assert_allclose(expand_basis(basis, np.asfortranarray(X), np.dtype(np.float32)).T, expected, atol=1e-6)


def test_spline_is_clipped_rank():
    values = np.random.default_rng(0).lognormal(size=50).round(1)
    ranks = (rankdata(values) - 0.5) / len(values)
    assert_allclose(expand_column(values, values, "spline"), (3 * ranks[:, None] - [0, 1, 2]).clip(0, 1), atol=1e-11)


@pytest.mark.parametrize(
    "counts", [(5, 5), (5, 5, 5), (1, 1, 30), (30, 1, 1), (1, 30, 1), (1, 1, 1, 30), (1, 30, 1, 1)]
)
def test_spline_outputs_are_linearly_independent(counts):
    values = np.arange(len(counts))
    outputs = expand_column(values.repeat(counts), values, "spline")
    assert np.linalg.matrix_rank(outputs - outputs[0]) == outputs.shape[1]


def test_identity_imputes_median_and_clips_extreme_values():
    outputs = expand_column([1, 2, 5, np.nan, np.nan], [0, np.nan, 1e300, -np.inf], "identity")
    assert outputs.tolist() == [[0, 0], [2, 1], [45, 0], [-39, 0]]
    assert expand_column([1, 2, 5, np.inf], [np.inf, 0], "identity").tolist() == [[5], [0]]
    assert expand_column([-1e30, 1, 2, 3, 1e30], [1.5, 2.5], "identity").tolist() == [[1.5], [2.5]]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scale", [1e-320, 1e-200, 1e300])
def test_outputs_are_finite_at_any_scale(kind, scale):
    values = np.arange(-4, 5) * scale
    assert np.isfinite(expand_column(values, [*values, 0.5 * scale, np.nan, np.inf], kind)).all()


def test_unseen_category_has_mean_indicators():
    assert expand_column(list("aabbcccc"), ["b", "new"], "identity").tolist() == [[0, 1, 0], [0.25, 0.25, 0.5]]


def test_constant_and_identifier_columns_have_no_outputs():
    X, y = make_mixed_table()
    X = X.assign(constant=1.0, empty=np.nan, text="same")
    assert set(read_training_table(X, y).fit_basis("spline")[0].source_columns) == set(range(6))


@pytest.mark.parametrize("kind", KINDS)
def test_integer_weights_equal_repeated_rows(kind):
    X, y = make_mixed_table()
    weights = np.random.default_rng(0).integers(4, size=len(X))
    repeated_indices = np.arange(len(X)).repeat(weights)[::-1]
    weighted_basis, weighted_rows = read_training_table(X, y, weights).fit_basis(kind)
    basis, rows = read_training_table(X.iloc[repeated_indices], y[repeated_indices]).fit_basis(kind)
    assert_array_equal(weighted_basis.knots, basis.knots)
    assert_allclose(weighted_basis.values, basis.values, atol=1e-12)
    assert_allclose(weighted_rows.read(0, len(X))[repeated_indices], rows.read(0, len(rows)), atol=1e-12)


def test_scale_of_fractional_weights_is_irrelevant():
    X, y = make_mixed_table()
    weights = np.random.default_rng(0).uniform(0.5, 2, len(X))
    first, second = (read_training_table(X, y, weights * scale).fit_basis("spline")[0] for scale in (1, 1e-6))
    assert_allclose(first.values, second.values, atol=1e-11)


def make_level_table(row_count, level_count, effect, seed):
    rng = np.random.default_rng(seed)
    levels = rng.integers(level_count, size=row_count)
    y = (rng.random(row_count) < 0.5 + effect * (levels % 2 - 0.5)).astype(int)
    return pd.DataFrame({"level": levels.astype(str), "noise": rng.normal(size=row_count)}), y


def compute_auc(y, scores):
    return max(roc_auc_score(y, scores), roc_auc_score(y, -scores))


@pytest.mark.parametrize("copy_count", [1, 3])
def test_training_rows_are_no_more_separable_than_new_rows(copy_count):
    X, y = make_level_table(6000, 1500, 0.5, seed=0)
    queries, query_labels = make_level_table(6000, 1500, 0.5, seed=1)
    indices = np.tile(np.arange(len(X)), copy_count)
    table = read_training_table(X.iloc[indices], y[indices])
    basis, rows = table.fit_basis("identity")
    new_auc = compute_auc(query_labels, expand_table(table, basis, queries)[:, 0])
    assert new_auc > 0.64
    assert new_auc - 0.04 < compute_auc(y, rows.read(0, len(X))[:, 0]) < new_auc + 0.01
    assert compute_auc(y, expand_table(table, basis, X)[:, 0]) > new_auc + 0.1  # the leak that cross-fitting prevents


@pytest.mark.parametrize("columns", [["level"], ["level", "constant"], ["level", "binary"]])
@pytest.mark.parametrize("effect", [0.8, 1.0])
def test_target_encoding_learns_from_discrete_rows(columns, effect):
    X, y = make_level_table(3000, 200, effect, seed=0)
    X = X.assign(binary=X["noise"] > 0, constant=1)[columns]
    assert compute_auc(y, read_training_table(X, y).fit_basis("identity")[1].read(0, len(X))[:, 0]) > 0.85


@pytest.mark.parametrize("effect", [0.8, 1.0])
def test_category_that_determines_the_other_columns_is_learned(effect):
    X, y = make_level_table(3000, 200, effect, seed=0)
    X = pd.DataFrame({"city": X["level"], "state": X["level"].astype(int) // 20, "code": "c" + X["level"]})
    model = AutoDiscriminantAnalysis().fit(X[:2000], y[:2000])
    assert model.score(X[2000:], y[2000:]) > 0.45 + effect / 2


@pytest.mark.parametrize("resampling", ["replication", "bootstrap", "oversampling"])
def test_resampled_identifiers_beside_a_discrete_column_are_dropped(resampling):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"identifier": np.arange(600).astype(str), "flag": rng.integers(2, size=600)})
    y = np.arange(600) < 60
    indices = {
        "replication": np.arange(600).repeat(5),
        "bootstrap": rng.integers(600, size=600),
        "oversampling": np.append(np.arange(600), rng.integers(60, size=3000)),
    }[resampling]
    assert read_training_table(X.iloc[indices], y[indices]).fit_basis("identity")[0].source_columns.tolist() == [1]


@pytest.mark.parametrize("minority_size", [20, 60])  # one-hot and target encoding
@pytest.mark.parametrize("is_weighted", [False, True])
def test_identifier_does_not_reveal_an_oversampled_class(minority_size, is_weighted):
    y = np.arange(300) < minority_size
    X = pd.DataFrame({"size": np.random.default_rng(0).normal(3 * y), "identifier": [f"id{i}" for i in range(300)]})
    counts = np.where(y, 8, 1)
    indices = np.arange(300).repeat(counts)
    arguments = (y, counts) if is_weighted else (y[indices],)
    rows = X if is_weighted else X.iloc[indices]
    model = AutoDiscriminantAnalysis().fit(rows, *arguments)
    expected = AutoDiscriminantAnalysis().fit(rows.assign(identifier="same"), *arguments).predict_proba(X)
    assert_allclose(model.predict_proba(X.assign(identifier="new")), expected, atol=0.02)


def test_standard_basis_resolves_values_beside_an_outlier():
    outputs = expand_column([1, 2, 3, 4, 1e30], [1, 2, 4], "standard")[:, 0]
    assert_allclose(np.diff(outputs) * np.std([1, 2, 3, 4, 1e30]), [1, 2])


def test_levels_without_held_out_gain_are_dropped():
    X, y = make_level_table(3000, 100, 0.0, seed=0)
    identifiers = X.assign(level=np.arange(len(X)).astype(str))
    tables = [
        read_training_table(identifiers, y),
        read_training_table(pd.concat([identifiers] * 3), np.tile(y, 3)),
        read_training_table(X, X["level"].astype(int) % 2, groups=X["level"]),
    ]
    for table in tables:
        assert table.fit_basis("identity")[0].source_columns.tolist() == [1]


def test_level_of_one_group_is_encoded_as_in_training():
    X, y = make_level_table(3000, 100, 0.8, seed=0)
    is_grouped = X["level"] == "7"
    table = read_training_table(X, y, groups=np.where(is_grouped, -1, np.arange(len(X))))
    basis, rows = table.fit_basis("identity")
    assert basis.source_columns.tolist() == [0, 1]
    assert_allclose(rows.read(0, len(X))[is_grouped, 0], 0, atol=1e-15)
    assert_array_equal(expand_table(table, basis, X[is_grouped])[:, 0], 0)


def test_basis_width_is_bounded():
    rng = np.random.default_rng(0)
    y = np.arange(3000) % 100
    X = np.column_stack([y, rng.integers(30, size=(len(y), 40))])
    basis = read_training_table(X, y, categorical_features=range(41)).fit_basis("identity")[0]
    assert basis.widths[0] == 32
    assert basis.output_count < 512


def test_fitting_a_basis_takes_less_memory_than_the_table(measure_peak_bytes):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(60_000, 60)))
    y = np.arange(len(X)) % 2
    read_training_table(X[:10], y[:10]).fit_basis("spline")[1].read(0, 1)  # loads the kernel

    def read_spline_rows():
        assert read_training_table(X, y).fit_basis("spline")[1].read(0, 1000).shape == (1000, 180)

    assert measure_peak_bytes(read_spline_rows) < X.size * 8


def test_prediction_takes_less_memory_than_the_table(measure_peak_bytes):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(60_000, 20)))
    model = AutoDiscriminantAnalysis(n_jobs=1).fit(X[:300], X[0][:300].abs() > 0.7)
    assert {"spline", "radial"} & set(model.estimator_names_)
    model.predict_proba(X[:2000])  # loads the kernels
    assert measure_peak_bytes(lambda: model.predict_proba(X)) < X.size * 8 / 2
