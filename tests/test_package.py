"""The package as a whole: its demo and its import structure."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import fastgd

PACKAGE_DIRECTORY = Path(fastgd.__file__).parent
UTILITY_MODULES = ["arrays", "caching", "chunking", "registry"]
PACKAGE_ORDER = [
    "validation",
    "scoring",
    "kernels",
    "backends",
    "fitting",
    "models",
    "estimators",
    "reports",
    "io",
    "export",
    "plot",
]


def find_imports(package):
    """Return the dotted name of everything that the modules of `package` import from fastgd."""
    names = set()
    for path in (PACKAGE_DIRECTORY / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                names.update(f"{node.module}.{alias.name}" for alias in node.names)
            elif isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
    return {name for name in names if name.startswith("fastgd.")}


def find_sources_matching(pattern):
    paths = PACKAGE_DIRECTORY.rglob("*.py")
    return [path.relative_to(PACKAGE_DIRECTORY) for path in paths if re.search(pattern, path.read_text("utf-8"))]


@pytest.mark.slow
def test_demo_classifies_digits_and_compares_with_baselines(run_python):
    output = run_python("import runpy; runpy.run_module('fastgd', run_name='__main__')")
    assert "10 of the 10 classes are singular" in output
    assert float(re.search(r"held-out rows: (\S+)", output)[1]) > 0.95
    assert "on 1,000,000 rows" in output
    baselines = re.findall(r"^(.*): .* times as fast$", output, re.MULTILINE)
    assert baselines == ["scikit-learn", "loop, inverses hoisted", "naive loop"]


def test_optional_libraries_are_imported_lazily(run_python):
    program = """
        import sys, fastgd
        def list_loaded_libraries():
            return sorted({"sklearn", "torch", "triton", "cupy", "dask", "matplotlib"} & sys.modules.keys())
        fastgd.mahalanobis([[1.0, 2.0]] * 100_000, [[0, 0]], [[1, 1], [1, 1]])
        print(list_loaded_libraries())
        fastgd.QuadraticDiscriminantAnalysis().fit([[0], [1], [4], [6]], [0, 0, 1, 1]).predict([[2]])
        print(list_loaded_libraries())
    """
    assert run_python(program) == "[]\n['sklearn']\n"


@pytest.mark.parametrize("package", [fastgd, fastgd.plot], ids=lambda package: package.__name__)
def test_public_signatures_can_be_inspected(package):
    """Inspection evaluates the annotations, which fails for a name that only the type checker imports."""
    members = [getattr(package, name) for name in package.__all__]
    methods = [method for cls in filter(inspect.isclass, members) for _, method in inspect.getmembers(cls)]
    signatures = [inspect.signature(member) for member in members + methods if inspect.isfunction(member)]
    assert len(signatures) >= len(package.__all__)


def test_package_order_lists_every_package():
    assert {path.parent.name for path in PACKAGE_DIRECTORY.glob("*/__init__.py")} == set(PACKAGE_ORDER)


@pytest.mark.parametrize("package", PACKAGE_ORDER)
def test_imports_follow_package_order(package):
    imported_packages = {name.split(".")[1] for name in find_imports(package)}
    assert imported_packages <= {*UTILITY_MODULES, *PACKAGE_ORDER[: PACKAGE_ORDER.index(package) + 1]}


@pytest.mark.parametrize("package", ["fitting", "models"])
def test_statistical_packages_import_only_backend_interfaces(package):
    """Only the modules for batches of models may use the batched backends, whose packing they must know."""
    interfaces = (
        "dispatch|elementwise|dask_arrays|linear_algebra|blas|progress|hashing|interpolation|label_encoding|radial|tiles"
        "|expectation|threads.call_with_jobs"
    )
    interface_pattern = re.compile(rf"fastgd\.backends\.({interfaces})\b")
    for path in (PACKAGE_DIRECTORY / package).glob("*/__init__.py"):
        names = {name for name in find_imports(path.parent) if name.startswith(("fastgd.kernels", "fastgd.backends"))}
        if path.parent.name in ("batched", "positions"):
            names = {name for name in names if not re.match(r"fastgd\.backends\.(batched|fused_fit)", name)}
        assert [name for name in names if not interface_pattern.match(name)] == [], path.parent.name


def test_one_module_imports_scikit_learn_internals():
    assert find_sources_matching(r"sklearn[\w.]*\._") == [Path("estimators/private.py")]


def test_one_package_imports_numba_internals():
    assert {path.parent for path in find_sources_matching(r"(from|import) numba\.core")} == {Path("kernels/compiler")}
