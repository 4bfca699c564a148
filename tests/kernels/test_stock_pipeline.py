"""An untested Numba release gets the stock pipeline. CI runs the kernel tests with FASTGD_STOCK_PIPELINE=1 too."""

import pytest

from tests.kernels.programs import PRINT_CACHE_HITS

UNTESTED_RELEASE = "import numba; numba.version_info = numba.version_info._replace(short=(9, 99))"
PRINT_CUSTOM_MODULES = """
import sys
print(any(name.startswith("fastgd.") and name.endswith((".passes", ".lowering")) for name in sys.modules))
"""


@pytest.mark.slow
def test_stock_pipeline_is_selected_and_cached_separately(run_python, tmp_path):
    def run_kernels(setup, variable):
        program = setup + PRINT_CACHE_HITS + PRINT_CUSTOM_MODULES
        return run_python(program, NUMBA_CACHE_DIR=str(tmp_path), FASTGD_STOCK_PIPELINE=variable).split()

    assert run_kernels(UNTESTED_RELEASE, "0") == ["0", "False"]
    assert run_kernels("", "1") == ["2", "False"]
    assert run_kernels(UNTESTED_RELEASE.replace("(9, 99)", "(0, 68)"), "0") == ["0", "True"]
