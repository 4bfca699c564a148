"""The header entries of a `TableEncoder`, and the arrays of a `Basis`."""

import dataclasses
import itertools

import numpy as np

from fastgd.arrays import Array
from fastgd.io.reader import POSITIVE_LENGTH, ArrayReader, check_condition, prefix_keys
from fastgd.io.values import Header
from fastgd.models.tables.encoding import MAX_CATEGORY_COUNT, TableEncoder, Vocabulary
from fastgd.scoring.basis import Basis

_MAX_MAGNITUDE = 1e200  # of a knot or a value, so that their differences are finite


def serialize_encoder(encoder: TableEncoder) -> Header:
    """Return the header entries of `encoder`."""
    entries = [
        {"column": column, "is_text": vocabulary.is_text, "categories": vocabulary.categories}
        for column, vocabulary in encoder.vocabularies.items()
    ]
    return {"categorical": entries, "parsed_columns": encoder.parsed_columns}


def read_encoder(header: Header, feature_count: int, feature_names: Array | None) -> TableEncoder:
    """Return the encoder whose entries are in `header`."""
    vocabularies: dict[int, Vocabulary] = {}
    for entry in header["categorical"]:
        column = entry["column"]
        categories = entry["categories"]
        is_valid_column = type(column) is int and 0 <= column < feature_count and column not in vocabularies
        check_condition(is_valid_column, f"categorical column {column!r} is repeated or not in [0, {feature_count})")
        check_condition(
            type(categories) is list
            and len(categories) <= MAX_CATEGORY_COUNT
            and all(type(category) is str for category in categories)
            and all(first < second for first, second in itertools.pairwise(categories)),
            f"the categories of column {column} must be at most {MAX_CATEGORY_COUNT} sorted, distinct strings",
        )
        vocabularies[column] = Vocabulary(tuple(categories), bool(entry["is_text"]))
    parsed_columns = tuple(header.get("parsed_columns", ()))
    check_condition(
        all(type(column) is int and 0 <= column < feature_count for column in parsed_columns),
        f"parsed_columns must be indices in [0, {feature_count})",
    )
    return TableEncoder(feature_count, feature_names, vocabularies, parsed_columns)


def serialize_basis(prefix: str, basis: Basis) -> dict[str, Array]:
    """Return the arrays of `basis` under the keys "`prefix`/field"."""
    return prefix_keys(prefix, {field.name: getattr(basis, field.name) for field in dataclasses.fields(basis)})


def read_basis(reader: ArrayReader, prefix: str, encoder: TableEncoder) -> Basis:
    """Return the basis that is stored under `prefix`, for the rows of `encoder`."""
    columns = reader.read_array(f"{prefix}/columns", (POSITIVE_LENGTH,), np.int64, 0, encoder.feature_count - 1)
    knots = reader.read_array(f"{prefix}/knots", (POSITIVE_LENGTH,), low=-_MAX_MAGNITUDE, high=_MAX_MAGNITUDE)
    values = reader.read_array(f"{prefix}/values", (POSITIVE_LENGTH,), low=-_MAX_MAGNITUDE, high=_MAX_MAGNITUDE)
    knot_counts = reader.read_array(f"{prefix}/knot_counts", columns.shape, np.int64, 1, len(knots))
    widths = reader.read_array(f"{prefix}/widths", columns.shape, np.int64, 1, len(values))
    value_count = ((knot_counts + 1.0) * widths).sum()  # in floating point, which cannot overflow
    check_condition(
        knot_counts.sum() == len(knots) and value_count == len(values),
        f"arrays {prefix}/knot_counts and {prefix}/widths do not match the lengths of the knots and the values",
    )
    is_ascending = np.diff(knots) > 0
    is_ascending[knot_counts.cumsum()[:-1] - 1] = True
    check_condition(is_ascending.all(), f"array {prefix}/knots is not strictly ascending within each column")
    for column, knot_count in zip(columns.tolist(), knot_counts.tolist(), strict=True):
        if (vocabulary := encoder.vocabularies.get(column)) is not None:
            check_condition(
                knot_count == len(vocabulary.categories),
                f"{prefix} has {knot_count} knots for the {len(vocabulary.categories)} categories of column {column}",
            )
    return Basis(columns, knot_counts, widths, knots, values)
