"""Band labels and units of the training rasters, and their comparison with those of another raster."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastgd.arrays import Array

Labels = tuple[str, ...] | tuple[float, ...]
BandAttributes = tuple[tuple[str, tuple[str, ...]], ...]  # each attribute's name, and each band's value as text

_RELATIVE_TOLERANCE = 1e-6  # wavelengths that were stored as float32
_SPACING_TOLERANCE = 0.01  # of the smallest distance between two wavelengths


class Packing(NamedTuple):
    """The scale and offset of each band: physical value = stored value * scale + offset."""

    scales: tuple[float, ...]
    offsets: tuple[float, ...]
    dtype: str  # of the stored values


@dataclass(frozen=True)
class BandSchema:
    """The band labels and packing of the training rasters of a model or `ClassStatistics`.

    Attributes
    ----------
    is_raster : bool
        Whether the training data was an xarray object.
    labels : tuple of str or of numbers, optional
        The band coordinate, or the variable names of a Dataset.
    packing : Packing, optional
        Set if every training raster had the same packing.
    unpacks : bool
        False for a model from a file of release 0.2.0 or earlier, which was fitted to stored values.
    attributes : tuple
        The attributes that differ between the bands of the first training raster, in the order of the features.
    """

    is_raster: bool = False
    labels: Labels | None = None
    packing: Packing | None = None
    unpacks: bool = True
    attributes: BandAttributes = ()

    @property
    def feature_names(self) -> Array | None:
        """The labels as scikit-learn's feature names, which must be unique strings."""
        if self.labels is None or not isinstance(self.labels[0], str) or len(set(self.labels)) < len(self.labels):
            return None
        return np.array(self.labels, object)

    def merge_schema(self, other: BandSchema) -> BandSchema:
        """Return the schema for this training set plus that of `other`. Raise ValueError if labels or units differ."""
        if other is self or other == NO_BANDS:
            return self
        if self == NO_BANDS:
            return other
        if are_labels_comparable(self.labels, other.labels) and match_labels(self.labels, other.labels) is not None:
            raise ValueError(
                f"Cannot add statistics with bands {_format_labels(other.labels)} to statistics with bands "
                f"{_format_labels(self.labels)}. Select one band order for all rasters with X.sel."
            )
        if self.unpacks != other.unpacks and (self.packing or other.packing):
            raise ValueError(
                "Cannot add statistics of unpacked values to statistics that fastgd 0.2.0 or earlier computed from "
                "stored values. Use partial_fit on the loaded model, or compute both again."
            )
        return BandSchema(
            is_raster=self.is_raster or other.is_raster,
            labels=self.labels or other.labels,
            packing=self.packing if self.packing == other.packing else None,
            unpacks=self.unpacks and other.unpacks,
            attributes=self.attributes or other.attributes,
        )


NO_BANDS = BandSchema()


def parse_labels(values: list[Any]) -> Labels | None:
    """Return the coordinate `values` as a tuple if all are strings or all are finite and numeric, or else None.

    Other values, such as the dates of a time series, differ between scenes and do not identify a feature.
    """
    values = [value.item() if isinstance(value, np.number | np.character) else value for value in values]
    if all(isinstance(value, str | bytes) for value in values):
        return tuple(value.decode() if isinstance(value, bytes) else value for value in values)
    if all(isinstance(value, int | float) and np.isfinite(value) for value in values):
        return tuple(values)
    return None


def are_labels_comparable(first: Labels | None, second: Labels | None) -> bool:
    """Return whether the labels `first` and `second` are both strings or both numeric, after `normalize_labels`."""
    first, second = normalize_labels(first, second)
    return first is not None and second is not None and isinstance(first[0], str) == isinstance(second[0], str)


def normalize_labels(first: Any, second: Any) -> tuple[Any, Any]:
    """Return `first` and `second`, with rioxarray's names "band_N" in one replaced by N if the other has integers."""
    if first is None or second is None or isinstance(first[0], str) == isinstance(second[0], str):
        return first, second
    matches = [[re.fullmatch(r"(?:band_)?([0-9]+)", str(label)) for label in labels] for labels in (first, second)]
    if not all(map(all, matches)):
        return first, second
    first, second = (tuple(int(match[1]) for match in group if match) for group in matches)
    return first, second


def match_labels(expected: Any, actual: Any) -> Array | None:
    """Return the index in `actual` of each label in `expected`, or None if the order is already the same.

    Raise ValueError unless `actual` is a permutation of `expected`.
    """
    expected, actual = normalize_labels(expected, actual)
    if expected == actual:
        return None
    expected_values = np.array(expected)
    actual_values = np.array(actual)
    if len(expected) == len(actual):
        if _are_labels_equal(expected_values, actual_values):
            return None
        indices = np.empty(len(expected), np.intp)
        indices[expected_values.argsort()] = actual_values.argsort()
        if len(set(expected)) == len(expected) and _are_labels_equal(expected_values, actual_values[indices]):
            return indices
    raise ValueError(
        f"X has the bands {_format_labels(actual)}, but the model's features are {_format_labels(expected)}. "
        "Select those bands. If only the labels differ, rename them, or drop the band coordinate with X.drop_vars "
        "to match by position."
    )


def _are_labels_equal(expected: Array, actual: Array) -> bool:
    if "f" not in (expected.dtype.kind, actual.dtype.kind):
        return np.array_equal(expected, actual)
    spacings = np.diff(np.unique(expected))
    tolerance = _SPACING_TOLERANCE * spacings.min() if spacings.size else 0
    return np.allclose(actual, expected, rtol=_RELATIVE_TOLERANCE, atol=tolerance)


def _format_labels(labels: Any) -> str:
    return np.array2string(np.array(labels, object), separator=", ", threshold=20, max_line_width=10_000)
