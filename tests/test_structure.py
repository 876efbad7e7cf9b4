"""The claims that docs/design.md makes about the package's imports, and about the portable core."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path
from unittest import mock

import numpy as np
import oracle
import pytest
from conftest import BACKENDS, Backend
from processes import PACKAGE

import knn_array as ka
from knn_array.devices.device import HOST
from knn_array.engines import engine_of
from knn_array.engines.host.kernel import Kernel

DESIGN = Path(__file__).parents[1] / "docs" / "design.md"
SCREENS = {"portable", "integer", "tree", "sparse", "bits", "gpu"}
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports_of(module):
    """Return every module that this one imports: eagerly, lazily or inside a function."""
    path = SOURCES[module]
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{base}.{alias.name}" for alias in node.names)
            found.update(name if name in SOURCES else base for name in names)
    return found


IMPORTS = {module: imports_of(module) for module in SOURCES}
OWN_IMPORTS = {module: imported & SOURCES.keys() for module, imported in IMPORTS.items()}


def part(module, depth=1):
    return [*module.split("."), None, None][depth]


def test_imports_point_down_the_table_in_the_design():
    table = DESIGN.read_text().partition("## Layout")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    level = {name: i for i, cell in enumerate(cells) for name in re.findall(r"`(\w+)", cell)}
    assert level.keys() == {part(module) for module in SOURCES} - {None}
    upward = [
        (module, imported)
        for module in SOURCES.keys() - {"knn_array"}
        for imported in OWN_IMPORTS[module]
        if level.get(part(imported), -1) < level[part(module)]
    ]
    assert upward == []


def test_there_is_no_import_cycle():
    assert set(graphlib.TopologicalSorter(OWN_IMPORTS).static_order()) == SOURCES.keys()


def test_only_the_planner_and_its_own_folder_import_a_screen():
    importers = {
        module
        for module in SOURCES
        for imported in OWN_IMPORTS[module]
        if part(imported) == "screens" and part(imported, 2) in SCREENS
        if (part(module), part(module, 2)) != ("screens", part(imported, 2))
    }
    assert {part(module) for module in importers} == {"planning"}


@pytest.mark.parametrize(
    ("library", "parts"),
    [
        ("sklearn", {"estimators"}),
        ("numba", {"engines", "screens"}),
        ("triton", {"engines", "screens"}),
        ("cupy", {"devices", "engines"}),
    ],
)
def test_who_imports_each_library(library, parts):
    pattern = re.compile(rf"\b(import {library}\b|from {library}\S* import )")
    importers = (module for module, path in SOURCES.items() if pattern.search(path.read_text()))
    assert set(map(part, importers)) == parts


def test_the_core_has_no_branch_on_the_device():
    sources = [path for module, path in SOURCES.items() if part(module) == "core"]
    assert sources
    assert [
        it.name for it in sources if re.search("is_host|is_cuda|is HOST|cupy", it.read_text())
    ] == []


def test_no_test_file_imports_another():
    files = list(Path(__file__).parent.glob("*.py"))
    pattern = re.compile(r"^\s*(from|import) test_", re.MULTILINE)
    assert [path.name for path in files if pattern.search(path.read_text())] == []


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan", "inner_product"])
def test_portable_runs_no_override_and_no_kernel(monkeypatch, warm, rng, name, metric):
    on = Backend(name)
    X, y, Q = (
        rng.integers(0, 2, (3000, 20)),
        rng.integers(0, 3, 3000),
        rng.integers(0, 2, (400, 20)),
    )
    called = mock.Mock(side_effect=AssertionError)
    for device in {HOST, on.place}:
        engine = engine_of(device)
        monkeypatch.setattr(device, "overrides", dict.fromkeys(device.overrides, called))
        monkeypatch.setattr(engine, "launch", called, raising=False)
    monkeypatch.setattr(Kernel, "__call__", called)
    options = {"metric": metric, "algorithm": "portable", "working_memory": 2, "device": on.device}
    model = ka.KNeighborsClassifier(weights="softmax", **options).fit(X[:2500], y[:2500])
    model.partial_fit(X[2500:], y[2500:])
    oracle.assert_same(model.kneighbors(Q), oracle.kneighbors(X, Q, 5, metric))
    labels = ka.knn_classify(X, y, Q, 5, weights="softmax", **options)
    np.testing.assert_array_equal(model.predict(Q), labels)
    called.assert_not_called()
