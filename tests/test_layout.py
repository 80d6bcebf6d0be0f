import ast
import importlib.util

import pytest
from helpers import REPOSITORY

# From the bottom up, as in docs/development.md.
LAYERS = [
    *("common", "images", "videos", "archs", "families", "engine", "weights", "data", "upscaling"),
    *("adapting", "recipes", "plugin", "analysis", "api", "cli"),
]
AROUND_BASICSR = "config data losses metrics models optimizers plugin training weights".split()


def imported(source, package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def forbidden(source, module):
    own = module.split(".")

    def allowed(parts):
        if parts[0] == "basicsr":
            return own[1] in AROUND_BASICSR
        if parts[0] != "lmlt_arch":
            return True
        if own[1] in AROUND_BASICSR or parts[1:2] in ([name] for name in AROUND_BASICSR):
            return own[1] not in LAYERS[:6]
        if own[1] == "archs" or len(parts) == 1 or parts[1] not in LAYERS:
            return False
        return LAYERS.index(parts[1]) <= LAYERS.index(own[1])

    names = imported(source, module.rpartition(".")[0])
    return [name for name in names if not allowed(name.split("."))]


def test_imports_point_downward():
    faults = {}
    for file in (REPOSITORY / "lmlt_arch").glob("*/**/*.py"):
        module = ".".join(file.relative_to(REPOSITORY).with_suffix("").parts)
        faults[module] = forbidden(file.read_text(), module)
    assert len(faults) > 60 and {module: names for module, names in faults.items() if names} == {}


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
    ],
)
def test_the_rule_sees_every_form_of_import(module, source):
    assert len(forbidden(source, f"lmlt_arch.{module}")) == 1
