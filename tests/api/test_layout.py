"""The rules of docs/architecture.md, and the examples in docstrings."""

import ast
import doctest
import re
from importlib import import_module
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "brainlearn"
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
}
COMPILER = ["ir", "gradients", "lowering", "backends", "tracing", "brian", "model"]
ORDER = [
    "errors",
    "files",
    "host",
    *COMPILER,
    "encoders",
    "readouts",
    "metrics",
    "penalties",
    "checking",
    "searching",
    "comparison",
    "training",
    "fitting",
    "exchange",
    "datasets",
    "dbn",
    "recipes",
    "cli",
]


def imports_of(path):
    nodes = (
        node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)
    )
    return [node.module.split(".")[1:] for node in nodes if node.module.startswith("brainlearn.")]


def test_imports_point_one_way_and_stop_at_a_packages_door():
    for name, path in SOURCES.items():
        own = name.split(".")[1]
        for package, *inner in imports_of(path):
            assert ORDER.index(package) <= ORDER.index(own), name
            assert package == own or package not in COMPILER or not inner, name


def test_brians_private_names_stay_in_one_package():
    for name, path in SOURCES.items():
        if not name.startswith("brainlearn.brian."):
            assert not re.search(
                r"\._dims|_spikespace|_synaptic_p|_stateupdater", path.read_text()
            ), name


@pytest.mark.parametrize(
    "name", [name for name, path in SOURCES.items() if ">>> " in path.read_text()]
)
def test_examples_in_docstrings_run(name):
    outcome = doctest.testmod(import_module(name))
    assert outcome.attempted and not outcome.failed
