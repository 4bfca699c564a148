"""Cache checksums, imports from a zip archive, and NUMBA_DISABLE_JIT."""

import zipfile
from pathlib import Path

import pytest

import fastgd
from fastgd.kernels.compiler import cache
from tests.kernels.programs import PRINT_CACHE_HITS, check_import_location, format_call

PACKAGE = Path(fastgd.__file__).parent


@pytest.mark.parametrize("suffix", [".nbi", ".nbc"])
def test_corrupt_file_is_never_unpickled(tmp_path, monkeypatch, suffix):
    files = cache._ChecksummedFiles(str(tmp_path), "kernel", "source")
    files.save("key", "object code")
    assert files.load("key") == "object code"
    (path,) = tmp_path.glob(f"*{suffix}")
    content = path.read_bytes()
    monkeypatch.setattr(cache.pickle, "loads", lambda payload: pytest.fail("unpickled a corrupt file"))
    for offset in range(len(content)):
        flipped = content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]
        for corrupt in (flipped, content[:offset]):
            path.write_bytes(corrupt)
            assert files._load_data(path.name) is None


@pytest.mark.slow
def test_zeroed_sectors_and_swapped_files_cause_recompilation(run_python, tmp_path):
    assert run_python(PRINT_CACHE_HITS, NUMBA_CACHE_DIR=str(tmp_path)) == "0\n"
    first, second = tmp_path.rglob("*.nbc")
    content = first.read_bytes()
    offset = content.index(b"\x7fELF") + 512 if b"\x7fELF" in content else len(content) // 2
    first.write_bytes(content[:offset] + bytes(512) + content[offset + 512 :])
    second.write_bytes(content)
    assert run_python(PRINT_CACHE_HITS, NUMBA_CACHE_DIR=str(tmp_path)) == "0\n"
    assert run_python(PRINT_CACHE_HITS, NUMBA_CACHE_DIR=str(tmp_path)) == "2\n"


@pytest.mark.slow
@pytest.mark.parametrize("archive_name", ["source.whl", "bytecode.zip"])
def test_package_runs_and_caches_from_zip_archive(run_python, tmp_path, archive_name):
    archive_path = tmp_path / archive_name
    with zipfile.PyZipFile(archive_path, "w") as archive:
        if archive_name == "bytecode.zip":
            archive.writepy(PACKAGE)
        else:
            for path in PACKAGE.rglob("*.py"):
                archive.write(path, path.relative_to(PACKAGE.parent))
    setup = f"import sys; sys.path.insert(0, {str(archive_path)!r})" + format_call(
        check_import_location, str(archive_path)
    )
    outputs = [run_python(setup + PRINT_CACHE_HITS, NUMBA_CACHE_DIR=str(tmp_path / "cache")) for _ in range(2)]
    assert outputs == ["0\n", "2\n"]
    assert len(list((tmp_path / "cache").rglob("*.nbc"))) == 2


@pytest.mark.slow
def test_numba_disable_jit_is_named_in_error(run_python):
    program = """
        import numpy as np, pytest, fastgd
        X = np.random.default_rng(0).normal(size=(3000, 6))
        y = np.arange(3000) % 3
        for call in (
            lambda: fastgd.mahalanobis(X, np.eye(6)[:2], np.eye(6)),
            lambda: fastgd.QuadraticDiscriminantAnalysis().fit(X[:60], y[:60]),
            lambda: fastgd.MixtureDiscriminantAnalysis().fit(X, y),
            lambda: fastgd.PerPosition(fastgd.LinearDiscriminantAnalysis()).fit(X.reshape(-1, 2, 3), y),
            fastgd.precompile,
        ):
            with pytest.raises(RuntimeError, match="NUMBA_DISABLE_JIT"):
                call()
    """
    run_python(program, NUMBA_DISABLE_JIT="1")
