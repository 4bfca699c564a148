"""The arrays of an untrusted `.npz` archive, read in memory proportional to the size of the file."""

import contextlib
import math
import os
import zipfile
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np

from fastgd.arrays import Array
from fastgd.io.reader import check_condition

# `save` does not compress, so this bounds only archives that another tool has repacked. Deflate can exceed 1,000.
_MAX_COMPRESSION_RATIO = 32
# NumPy writes these two. `zipfile` does not bound the output of one read for the others.
_COMPRESSION_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


class ArchiveError(Exception):
    """The file is not a valid `.npz` archive, or its members exceed the decompressed size limit."""


class ArchiveReader:
    """A reader of the `.npz` archive in `file`. No member is decompressed until `read_arrays` is called."""

    def __init__(self, file: IO[bytes]) -> None:
        self._entries: dict[str, zipfile.ZipInfo] = {}
        with _convert_errors():
            self._file_size = file.seek(0, os.SEEK_END)
            self._archive = zipfile.ZipFile(file)
            for entry in self._archive.infolist():
                name = entry.filename.removesuffix(".npy")
                check_condition(name not in self._entries, f"member {name} occurs twice")
                check_condition(entry.compress_type in _COMPRESSION_METHODS, f"{name} is neither stored nor deflated")
                self._entries[name] = entry
        self.names = set(self._entries)

    def read_arrays(self, names: Sequence[str], allowance: int) -> dict[str, Array]:
        """Return the arrays `names`, up to `allowance` bytes plus `_MAX_COMPRESSION_RATIO` times the file size."""
        size_limit = allowance + _MAX_COMPRESSION_RATIO * self._file_size
        sizes = {name: self._entries[name].file_size for name in names}
        total_size = sum(sizes.values())
        if total_size > size_limit:
            raise ArchiveError(
                f"its members declare {total_size:,} bytes ({max(sizes, key=sizes.__getitem__)} is the largest), "
                f"but a file of {self._file_size:,} bytes may expand to at most {size_limit:,}. If it was compressed "
                "after it was saved, repack it without compression"
            )
        with _convert_errors():
            return {name: self._read_array(name, size_limit) for name in names}

    def _read_array(self, name: str, size_limit: int) -> Array:
        entry = self._entries[name]
        with self._archive.open(entry) as member:
            shape, dtype = _read_array_header(member)
            # NumPy allocates the declared shape before it reads. An exact size also means that the member is read to
            # its end, where its CRC is verified.
            data_size = entry.file_size - member.tell()
            matches_size = math.prod(shape) * dtype.itemsize == data_size
            # An empty axis or a dtype of zero bytes would make any shape match.
            is_bounded = math.prod(max(length, 1) for length in shape) <= size_limit
            check_condition(
                matches_size and is_bounded, f"{name} has {data_size:,} bytes for shape {shape} of dtype {dtype}"
            )
            member.seek(0)
            return np.lib.format.read_array(member, allow_pickle=False)


def _read_array_header(member: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    # Version 3 differs from 2 only in the text encoding of field names, which does not affect sizes.
    is_version_1 = np.lib.format.read_magic(member) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(member)
    return shape, dtype


@contextlib.contextmanager
def _convert_errors() -> Iterator[None]:
    """Re-raise any error of the enclosed block as `ArchiveError`."""
    try:
        yield
    except MemoryError:  # sizes have been checked, so the file is not at fault
        raise
    except Exception as error:  # a corrupt archive can fail in any of the layers that read it
        raise ArchiveError(str(error)) from error
