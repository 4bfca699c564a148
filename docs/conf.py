"""Sphinx configuration. Build the site with `sphinx-build -W -b html docs build/site`."""

import inspect
from pathlib import Path
from types import ModuleType

from sphinx.application import Sphinx

import fastgd
import fastgd.plot

project = "fastgd"
release = fastgd.__version__
extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc", "sphinx.ext.autosummary"]

html_theme = "furo"
html_title = f"fastgd {release}"
html_show_copyright = False
myst_heading_anchors = 3
default_role = "code"
smartquotes = False  # quoted values in docstrings are Python literals

autodoc_typehints = "none"  # the docstrings give each type with its shape
autodoc_member_order = "groupwise"
autosummary_generate = False
numpydoc_class_members_toctree = False
numpydoc_show_class_members = False

REFERENCE_DIRECTORY = Path(__file__).parent / "reference"


def get_documented_members(cls: type) -> list[str]:
    """Return the public methods and properties of `cls` that fastgd defines, and not scikit-learn."""
    fastgd_bases = [base for base in cls.__mro__ if base.__module__.startswith("fastgd.")]
    names = {name for base in fastgd_bases for name in vars(base) if not name.startswith("_")}
    attributes = {name: inspect.getattr_static(cls, name) for name in names if not name.endswith("_request")}
    return sorted(name for name, attribute in attributes.items() if hasattr(attribute, "__get__"))


def write_reference_page(module: ModuleType, name: str) -> str:
    """Write the page of one public class or function, and return its document name."""
    member = getattr(module, name)
    qualified_name = f"{module.__name__}.{name}"
    directive = f".. autofunction:: {qualified_name}"
    if inspect.isclass(member):
        directive = f".. autoclass:: {qualified_name}"
        if members := get_documented_members(member):
            directive += f"\n   :members: {', '.join(members)}"
    (REFERENCE_DIRECTORY / f"{qualified_name}.rst").write_text(f"{name}\n{'=' * len(name)}\n\n{directive}\n")
    return qualified_name


def write_reference(_app: Sphinx) -> None:
    """Write a page for each name in `__all__`, and their index, so that no list is maintained by hand."""
    REFERENCE_DIRECTORY.mkdir(exist_ok=True)
    sections = {
        "Classes": (fastgd, [name for name in fastgd.__all__ if name[0].isupper()]),
        "Functions": (fastgd, [name for name in fastgd.__all__ if name[0].islower()]),
        "Plots": (fastgd.plot, fastgd.plot.__all__),
    }
    lines = ["API reference", "=============", ""]
    for title, (module, names) in sections.items():
        pages = [f"   {write_reference_page(module, name)}" for name in sorted(names)]
        lines += [title, "-" * len(title), "", ".. autosummary::", "   :nosignatures:", ""]
        lines += [page.replace("fastgd", "~fastgd", 1) for page in pages]
        lines += ["", ".. toctree::", "   :hidden:", "", *pages, ""]
    (REFERENCE_DIRECTORY / "index.rst").write_text("\n".join(lines))


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", write_reference)
