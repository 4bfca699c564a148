"""The documentation: its examples, its links and the public docstrings."""

import doctest
import inspect
import re
from pathlib import Path

import pytest
from numpydoc.docscrape import NumpyDocString

import fastgd
import fastgd.plot

ROOT = Path(__file__).parent.parent
EXAMPLE_PATTERN = re.compile(r"```python\n(.*?)```", re.DOTALL)
DOC_PATHS = sorted(ROOT.glob("docs/*.md"))
PAGES = {path: path.read_text("utf-8") for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *DOC_PATHS)}
EXAMPLE_DEPENDENCIES = {"gpu.md": ["torch"], "pytorch.md": ["torch"], "serving.md": ["onnxruntime", "skl2onnx"]}
PUBLIC_OBJECTS = {name: getattr(module, name) for module in (fastgd, fastgd.plot) for name in module.__all__}


def get_prose(path):
    return re.sub(r"```.*?```", "", PAGES[path], flags=re.DOTALL)


def get_anchors(path):
    headings = re.findall(r"^#+ (.*)", get_prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def is_valid_link(link, path):
    file_name, _, anchor = link.partition("#")
    target = (path.parent / file_name).resolve() if file_name else path
    return target.exists() and (not anchor or anchor in get_anchors(target))


def get_public_callables(name):
    """Return the public object and its public methods, by qualified name, without those of scikit-learn."""
    public_object = PUBLIC_OBJECTS[name]
    callables = {name: public_object}
    if inspect.isclass(public_object):
        for method_name, method in inspect.getmembers(public_object, inspect.isroutine):
            if not method_name.startswith("_") and (getattr(method, "__module__", "") or "").startswith("fastgd."):
                callables[f"{name}.{method_name}"] = method
    return callables


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::fastgd.RepairWarning")
@pytest.mark.parametrize("path", [path for path in PAGES if EXAMPLE_PATTERN.search(PAGES[path])], ids=lambda p: p.name)
def test_page_examples_run(path, tmp_path, monkeypatch):
    for library in EXAMPLE_DEPENDENCIES.get(path.name, []):
        pytest.importorskip(library, exc_type=ImportError)
    monkeypatch.chdir(tmp_path)
    exec("\n".join(EXAMPLE_PATTERN.findall(PAGES[path])), {})


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_resolve(path):
    links = re.findall(r"]\((?!http)(\S+?)\)", get_prose(path))
    assert [link for link in links if not is_valid_link(link, path)] == []


def test_readme_links_to_every_page():
    names = {path.name for path in DOC_PATHS} - {"index.md", "changelog.md"}  # these include other pages in the site
    assert [name for name in names if f"(docs/{name})" not in PAGES[ROOT / "README.md"]] == []


@pytest.mark.parametrize("name", [name for name in PUBLIC_OBJECTS if not name.endswith("Warning")])
def test_docstrings_describe_every_parameter(name):
    undocumented = {}
    for qualified_name, function in get_public_callables(name).items():
        docstring = NumpyDocString(inspect.getdoc(function) or "")
        entries = docstring["Parameters"] + docstring["Attributes"]
        documented = {part.strip("*\\ ") for entry in entries for part in entry.name.split(",")}
        if missing := set(inspect.signature(function).parameters) - documented - {"self"}:
            undocumented[qualified_name] = missing
    assert undocumented == {}


@pytest.mark.parametrize("name", [name for name in PUBLIC_OBJECTS if name != "precompile"])  # it takes minutes
def test_docstring_examples_pass(name, tmp_path, monkeypatch):
    if name == "to_onnx":
        pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC_OBJECTS[name]), {}, name, None, 0)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(example)
    assert result.failed == 0
    assert result.attempted > 0 or not inspect.isclass(PUBLIC_OBJECTS[name])
