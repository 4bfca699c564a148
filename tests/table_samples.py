"""A table with every supported kind of column, in each frame library, and a model of it."""

import functools

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

import fastgd
from fastgd.backends.radial import project_radial
from fastgd.models.ensemble.model import Ensemble, Member
from fastgd.models.tables.training import read_training_table
from fastgd.scoring.radial import RadialProjection


def make_mixed_table(row_count=300, seed=0, class_count=3):
    """Return a pandas frame and labels. Each column has missing values, except "count" and "id"."""
    rng = np.random.default_rng(seed)
    y = rng.integers(class_count, size=row_count)

    def draw_levels(level_count):
        related = rng.integers(level_count // class_count, size=row_count) * class_count + y
        return np.where(rng.random(row_count) < 0.6, related, rng.integers(level_count, size=row_count))

    def drop_values(values, dtype):
        return pd.Series(values, dtype=dtype).mask(rng.random(row_count) < 0.1)

    columns = {
        "size": drop_values(rng.lognormal(y / 2), "float64"),
        "count": rng.poisson(2 + y),
        "age": drop_values(rng.integers(20, 60, row_count) + 5 * y, "Int64"),
        "flag": drop_values(rng.random(row_count) < 0.3 + 0.1 * y, "boolean"),
        "color": drop_values(np.array(["red", "green", "bleu pâle", "1"])[draw_levels(4)], "str"),
        "city": drop_values([f"city {level}" for level in draw_levels(45)], "str"),
        "id": [f"{seed}-{index}" for index in range(row_count)],
    }
    return pd.DataFrame(columns), y


@functools.cache
def fit_ensemble_of_all_members():
    """Return an `AutoDiscriminantAnalysis` of the mixed table with a member of each kind, whether or not it helps."""
    X, y = make_mixed_table()
    table = read_training_table(X, y)
    linear_basis, linear_rows = table.fit_basis("standard")
    spline_basis, spline_rows = table.fit_basis("spline")
    narrow_basis, narrow_rows = table.fit_basis("identity", max_levels=2)
    splines = spline_rows.read(0, len(X))
    scales = np.full(spline_basis.output_count, 0.5)
    radial = RadialProjection(scales, splines[:12] * scales, np.eye(3)[y[:12], :2])
    variates = project_radial(radial, splines)

    regularized = functools.partial(fastgd.RegularizedDiscriminantAnalysis, pooling=0.5, shrinkage=0.2)
    mixture = fastgd.MixtureDiscriminantAnalysis(n_components=2, pooling=0.5, shrinkage=0.2, random_state=0)
    members = (
        Member("linear", linear_basis, None, regularized(df=10).fit(linear_rows, y)),
        Member("spline", spline_basis, None, regularized(pooling=1.0).fit(splines, y)),
        Member("radial", spline_basis, radial, fastgd.RegularizedDiscriminantAnalysisCV().fit(variates, y)),
        Member("mixture", narrow_basis, None, mixture.fit(narrow_rows, y)),
    )
    frequencies = np.bincount(y) / len(y)
    ensemble = Ensemble(
        classes=np.array(["a", "b", "c"]),
        priors=frequencies,
        cost_matrix=None,
        encoder=table.encoder,
        members=members,
        weights=np.array([0.1, 0.2, 0.3, 0.4]),
        temperature=0.8,
        offsets=np.array([0.9, 1.0, 1.3]),
        class_frequencies=frequencies,
    )
    return fastgd.AutoDiscriminantAnalysis()._set_fitted_state(ensemble)


def convert_text(X, dtype):
    return X.astype(dict.fromkeys(X.select_dtypes("str"), dtype))


def reverse_categories(X):
    """Return `X` with ordered categorical columns, whose categories are reversed and include an unused one."""
    dtypes = {
        name: pd.CategoricalDtype(["unused", *sorted(X[name].dropna().unique(), reverse=True)], ordered=True)
        for name in X.select_dtypes("str")
    }
    return X.astype(dtypes)


def convert_to_polars_enums(X):
    frame = pl.from_pandas(X)
    return frame.cast({name: pl.Enum(frame[name].drop_nulls().unique()) for name in X.select_dtypes("str")})


def convert_to_arrow_chunks(X):
    """Return a table of two chunks, whose dictionaries differ."""
    halves = [pa.table(X[: len(X) // 2]), pa.table(X[len(X) // 2 :])]
    names = X.columns.tolist()
    text_names = X.select_dtypes("str").columns
    return pa.concat_tables(
        pa.table({name: half[name].dictionary_encode() if name in text_names else half[name] for name in names})
        for half in halves
    )


CONTAINERS = {
    "pandas": lambda X: X,
    "pandas-object": lambda X: X.astype(object),
    "pandas-python-strings": lambda X: convert_text(X, "string[python]"),
    "pandas-categorical": reverse_categories,
    "pandas-arrow": lambda X: X.convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.from_pandas,
    "polars-categorical": lambda X: pl.from_pandas(convert_text(X, "category")),
    "polars-enum": convert_to_polars_enums,
    "arrow": pa.table,
    "arrow-chunked-dictionary": convert_to_arrow_chunks,
    "arrow-batch": pa.record_batch,
    "arrow-string-view": lambda X: pl.from_pandas(X).to_arrow(compat_level=pl.CompatLevel.newest()),
    "object-array": lambda X: X.to_numpy(object),
    "lists": lambda X: X.to_numpy(object, na_value=None).tolist(),
}
