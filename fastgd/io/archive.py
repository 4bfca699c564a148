"""`save` and `load`: atomic writing and validated reading of model files."""

import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from fastgd.io.header import parse_header, serialize_header
from fastgd.io.members import ArchiveError, ArchiveReader
from fastgd.io.migrations import MIGRATIONS
from fastgd.io.reader import ArrayReader, check_condition
from fastgd.io.schema import build_inference_estimator, read_estimator, serialize_estimator

FORMAT_VERSION = 3

_METADATA_NAMES = {"format_version", "fastgd"}
# Bytes that may be decompressed whatever the file's size. Parsed JSON takes many times the memory of its text.
_METADATA_ALLOWANCE = 1 << 20
_ARRAY_ALLOWANCE = 16 << 20


def save(model: Any, path: str | os.PathLike[str], statistics: bool = True) -> None:
    """Write a fitted estimator to one `.npz` file without using pickle.

    The write is atomic, so a failure leaves an existing file unchanged.

    Parameters
    ----------
    model : estimator
        A fitted fastgd estimator, and not a subclass or a pipeline.
    path : str or path-like
        The file to write. No suffix is added.
    statistics : bool, default=True
        If False, the training statistics are omitted. The loaded model predicts identically, but methods that need
        the statistics, such as `partial_fit` and `relative_distance`, raise ValueError. This does not anonymize the
        file: the radial member of an `AutoDiscriminantAnalysis` needs up to 1,024 training rows to predict.

    Raises
    ------
    TypeError
        If `model` is not a fastgd estimator, or one of its labels or arguments cannot be saved without pickle.
    OSError
        If `path` is read-only, is not a regular file, or is in a directory that does not exist.

    See Also
    --------
    load : Read a saved estimator.

    Examples
    --------
    >>> import fastgd
    >>> model = fastgd.LinearDiscriminantAnalysis().fit([[0], [1], [4], [6]], [0, 0, 1, 1])
    >>> fastgd.save(model, "model.npz", statistics=False)
    >>> fastgd.load("model.npz").predict([[0.5], [5]])
    array([0, 1])
    """
    if not isinstance(statistics, bool | np.bool_):
        raise TypeError(f"statistics must be True or False. Got {statistics!r}.")
    header, arrays = serialize_estimator(model if statistics else build_inference_estimator(model))
    target = Path(path).resolve()
    _check_output_path(target, path)
    header["arrays"] = sorted(arrays)
    temporary_path = target.with_name(f".fastgd-{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            np.savez(file, format_version=FORMAT_VERSION, fastgd=serialize_header(header), **arrays)  # type: ignore[arg-type]
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> Any:
    """Read an estimator that `save` wrote, on any machine. No code in the file is executed.

    Parameters
    ----------
    path : str or path-like
        A file written by this or any earlier release.

    Returns
    -------
    estimator
        The fitted estimator.

    Raises
    ------
    ValueError
        If the file is truncated, corrupt, inconsistent, not a fastgd model, or of a newer format. Member names and
        declared sizes are checked before any array is decompressed.

    See Also
    --------
    save : Write a fitted estimator.

    Examples
    --------
    >>> import fastgd
    >>> model = fastgd.LinearDiscriminantAnalysis().fit([[0], [1], [4], [6]], [0, 0, 1, 1])
    >>> fastgd.save(model, "model.npz")
    >>> fastgd.load("model.npz").partial_fit([[2]], [0]).means_.tolist()
    [[1.0], [5.0]]
    """
    with open(path, "rb") as file:
        try:
            members = ArchiveReader(file)
            version = _read_version(members)
            if version <= FORMAT_VERSION:
                return _read_model(members, version)
        except ArchiveError as error:
            raise ValueError(f"{path} is not a fastgd model, or is truncated or damaged: {error}") from error
        except RecursionError:
            raise ValueError(f"{path} is not a fastgd model: its header is nested too deeply.") from None
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
            raise ValueError(f"{path} is an inconsistent fastgd model: {error}") from error
    raise ValueError(
        f"{path} has format version {version}, which is newer than the {FORMAT_VERSION} that this release "
        "reads. Upgrade fastgd."
    )


def _check_output_path(target: Path, path: object) -> None:
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: directory {target.parent} does not exist.")
    if not target.exists():
        return
    if not target.is_file():
        raise FileExistsError(f"Cannot save to {path}: it is not a regular file. Save to a file, and copy that.")
    if not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):  # os.access is always true for root
        raise PermissionError(f"Cannot save to {path}: the file is read-only.")


def _read_version(members: ArchiveReader) -> int:
    if not members.names >= _METADATA_NAMES:
        raise ArchiveError("member format_version or fastgd is missing")
    reader = ArrayReader(members.read_arrays(["format_version"], _METADATA_ALLOWANCE))
    version = reader.read_integer("format_version")
    check_condition(version > 0, f"format_version={version} must be positive")
    return version


def _read_model(members: ArchiveReader, version: int) -> Any:
    header_array = members.read_arrays(["fastgd"], _METADATA_ALLOWANCE)["fastgd"]
    check_condition(header_array.ndim == 0, "the header (member fastgd) must be a scalar")
    header = parse_header(header_array.tobytes())
    # NumPy before 2.2 stored the argument `allow_pickle` as if it were an array.
    array_names = members.names - _METADATA_NAMES - {"allow_pickle"}
    mismatched_names = array_names ^ set(header["arrays"])
    check_condition(not mismatched_names, f"these arrays are missing or unexpected: {sorted(mismatched_names)}")
    arrays = members.read_arrays(sorted(array_names), _ARRAY_ALLOWANCE)
    for older_version in range(version, FORMAT_VERSION):
        MIGRATIONS[older_version](header, arrays)
    return read_estimator(header, arrays)
