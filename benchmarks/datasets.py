"""Readers for the public data sets. docs/choosing.md lists the files and their authors."""

import argparse
import functools
import gzip
from pathlib import Path
from typing import NamedTuple

import numpy as np

UCI_NAMES = ("letter", "optdigits", "sat", "vowel")
_ARCHIVE_PATHS = {
    **{name: f"wide/{name}.npz" for name in ("indian_pines", "khan_srbct")},
    **{name: f"spectra/{name}.npz" for name in ("strawberry", "beef", "coffee")},
    "clinc150": "embeddings/clinc150_minilm.npz",
}
NAMES = (*UCI_NAMES, "mnist", *_ARCHIVE_PATHS)

# The separator, the feature columns and the label column of each UCI file.
_UCI_FORMATS = {
    "letter": (",", slice(1, None), 0),
    "optdigits": (",", slice(-1), -1),
    "sat": (None, slice(-1), -1),
    "vowel": (None, slice(3, -1), -1),
    "iris": (",", slice(-1), -1),
    "bezdekIris": (",", slice(-1), -1),
}
_IDX_HEADER_SIZES = {"images-idx3": 16, "labels-idx1": 8}


class Split(NamedTuple):
    """A training set and a test set."""

    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray


def build_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a command-line parser whose positional argument `data` is the directory of the data sets."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the directory of public data sets")
    return parser


@functools.cache
def load_dataset(data_directory: Path, name: str) -> Split:
    """Return the data set `name` with float64 features. The iris files have no split, so both sets are the same."""
    if name == "mnist":
        arrays = [_read_idx(data_directory, subset, kind) for subset in ("train", "t10k") for kind in _IDX_HEADER_SIZES]
    elif name in _UCI_FORMATS:
        suffixes = ("train", "test") if name in UCI_NAMES else ("data", "data")
        arrays = [array for suffix in suffixes for array in _read_uci(data_directory / "uci" / f"{name}.{suffix}")]
    else:
        with np.load(data_directory / _ARCHIVE_PATHS[name]) as archive:
            arrays = [archive[key] for key in ("X_train", "y_train", "X_test", "y_test")]
    X, y, X_test, y_test = arrays
    return Split(
        X.reshape(len(y), -1).astype(np.float64), y, X_test.reshape(len(y_test), -1).astype(np.float64), y_test
    )


def load_out_of_scope_rows(data_directory: Path) -> np.ndarray:
    """Return the out-of-scope samples of CLINC150, which belong to no class."""
    with np.load(data_directory / _ARCHIVE_PATHS["clinc150"]) as archive:
        return archive["X_unknown"].astype(np.float64)


def _read_uci(path: Path) -> tuple[np.ndarray, np.ndarray]:
    separator, feature_columns, label_column = _UCI_FORMATS[path.stem]
    fields = np.array([line.split(separator) for line in path.read_text().splitlines() if line.strip()])
    labels = np.array(fields[:, label_column].tolist())
    return fields[:, feature_columns].astype(np.float64), labels.astype(np.int64) if labels[0].isdigit() else labels


def _read_idx(data_directory: Path, subset: str, kind: str) -> np.ndarray:
    content = gzip.decompress((data_directory / "mnist" / f"{subset}-{kind}-ubyte.gz").read_bytes())
    return np.frombuffer(content, np.uint8, offset=_IDX_HEADER_SIZES[kind])
