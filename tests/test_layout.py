"""The package keeps to the layout in docs/development.md."""

import ast
import graphlib
import importlib.util
import re

import pytest
from helpers import REPOSITORY

PACKAGE = REPOSITORY / "lmlt_arch"
TABLE = (
    (REPOSITORY / "docs/development.md").read_text().partition("## Layout")[2].partition("\n## ")[0]
)
LAYERS = re.findall(r"(?m)^\| `(\w+)(?:/|\.py)` \|", TABLE)[::-1]  # from the bottom up
MAY_IMPORT_BASICSR = {"metrics", "config", "weights", "data", "models", "training", "plugin"}
SOURCES = {
    ".".join(file.relative_to(REPOSITORY).with_suffix("").parts): file.read_text()
    for file in PACKAGE.rglob("*.py")
    if file.parent != PACKAGE or file.stem == "api"
}


def imported(source, package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def forbidden(source, module):
    layer = module.split(".")[1]

    def allowed(parts):
        if parts[0] == "basicsr":
            return layer in MAY_IMPORT_BASICSR
        if parts[0] != "lmlt_arch":
            return parts[0] != "unittest"
        if layer == "archs" or len(parts) == 1 or parts[1] not in LAYERS:
            return False
        return LAYERS.index(parts[1]) <= LAYERS.index(layer)

    names = imported(source, module.rpartition(".")[0])
    return [name for name in names if not allowed(name.split("."))]


def test_every_folder_has_a_layer_and_imports_point_downward():
    assert {module.split(".")[1] for module in SOURCES} == set(LAYERS)
    faults = {module: forbidden(source, module) for module, source in SOURCES.items()}
    assert {module: names for module, names in faults.items() if names} == {}


def test_no_modules_import_each_other_even_inside_functions():
    def module_of(name):
        places = (name, f"{name}.__init__", name.rpartition(".")[0])
        return next((p for p in (*places, f"{places[2]}.__init__") if p in SOURCES), None)

    graph = {
        module: set(map(module_of, imported(source, module.rpartition(".")[0]))) - {None, module}
        for module, source in SOURCES.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("engine.cpu.x", "import basicsr"),
        ("cli.x", "def run():\n    from basicsr.utils import scandir"),
        ("engine.x", "import os, lmlt_arch.data.prepare as p"),
        ("engine.x", "from lmlt_arch import cli"),
        ("engine.x", "from lmlt_arch import load"),
        ("engine.x", "from ..weights import loading"),
        ("archs.x", "from lmlt_arch.common import errors"),
        ("models.x", "from lmlt_arch.training import run"),
        ("plugin.x", "from unittest.mock import patch"),
    ],
)
def test_the_rule_sees_every_form_of_import(module, source):
    assert len(forbidden(source, f"lmlt_arch.{module}")) == 1


def test_no_module_imports_a_private_name_of_torch_as_it_loads():
    # Torch's manual names these two, and only `bench` imports the third.
    allowed = ("torch.utils._python_dispatch", "torch.utils.data._utils.collate", "torch._inductor")
    for module, source in SOURCES.items():
        statements = ast.parse(source).body
        imports = [node for node in statements if isinstance(node, ast.Import | ast.ImportFrom)]
        for name in imported("\n".join(map(ast.unparse, imports)), module.rpartition(".")[0]):
            is_private = name.startswith("torch.") and "._" in name
            assert not is_private or name.startswith(allowed), module
