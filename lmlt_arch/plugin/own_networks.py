"""Collects the files of a user's network, so that it runs in a fork without this package."""

import ast
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from lmlt_arch.common.errors import UserError, is_user_code
from lmlt_arch.config.user_classes import PACKAGE
from lmlt_arch.families import FAMILIES
from lmlt_arch.plugin.bundling import Bundle, Source, own_source
from lmlt_arch.plugin.patches import ARCHS

_ARCH_MODULES = {family.name: family.arch.__name__ for family in FAMILIES}
_OUR_PACKAGE = Source(
    "lmlt_arch",
    "".join(f"from {module} import {name}\n" for name, module in _ARCH_MODULES.items()),
    is_package=True,
)
# A fork may have no such registry, or may own a name that the same files register.
_NO_OP_REGISTRY = Source(
    "no_op_registry",
    '''"""Stands in for BasicSR's registries. The file in archs/ registers the network."""


class Registry:
    def register(self, item=None, suffix=None):
        return item if item is not None else lambda decorated: decorated


ARCH_REGISTRY = DATASET_REGISTRY = LOSS_REGISTRY = METRIC_REGISTRY = MODEL_REGISTRY = Registry()
''',
)


@dataclass(frozen=True)
class OwnNetwork:
    type: str  # as an option file here names it
    name: str  # of its class
    module: str  # that defines it, within the bundle
    bundle: Bundle

    @property
    def libraries(self) -> list[str]:
        """What its files import besides Python's own library, torch and BasicSR."""
        tops = {name.partition(".")[0] for name in self.bundle.outside}
        return sorted(tops - sys.stdlib_module_names - {"torch", "basicsr"})

    def check_basicsr_imports(self, basicsr: Path) -> None:
        """Refuses an import that this copy of BasicSR, which may be absent, cannot answer."""
        for name, source in self.bundle.outside.items():
            top, *parts = name.split(".")
            if top == "basicsr" and not _offers(basicsr, parts):
                raise UserError(f"{source.file} imports {name}, which this fork does not have.")


def own_network(name: str) -> OwnNetwork:
    """`name` is the network's `type` in an option file."""
    from basicsr.utils.registry import ARCH_REGISTRY

    from lmlt_arch.config.components import look_up

    kind = look_up(ARCH_REGISTRY, name, "--network")
    module = sys.modules[kind.__module__]
    if not is_user_code(module.__file__):
        raise UserError("It is not defined in custom/, or by --import.")
    if getattr(module, kind.__name__, None) is None:
        raise UserError(f"It is not defined at the top level of {module.__file__}.")
    bundle = Bundle(_find)
    bundle.add(Source.read(module.__name__, Path(module.__file__ or "")))
    return OwnNetwork(name, kind.__name__, module.__name__, bundle)


def _find(name: str, importer: Source) -> Source | None:
    """Finds a module by the rules of custom_code.py, if it is one that has to be copied."""
    if name.partition(".")[0] == "lmlt_arch":
        return _ours(name, importer)
    if name == "basicsr.utils.registry":
        return _NO_OP_REGISTRY
    if importer.file is None:
        return None
    root = importer.file.parents[len(importer.package)]
    package, _, leaf = name.rpartition(".")
    if package == ARCHS:
        name = ".".join([*importer.package, leaf])
    elif not package and _is_short_for_custom(name):
        name = f"{PACKAGE}.{name}"
    root = Path.cwd() if name.partition(".")[0] == PACKAGE else root
    place = root.joinpath(*name.split("."))
    for file in (place / "__init__.py", place.with_name(f"{place.name}.py")):
        if file.is_file() and (is_user_code(str(file)) or file.parent == importer.file.parent):
            return Source.read(name, file)
    return None


def _is_short_for_custom(name: str) -> bool:
    """Whether `import NAME` means custom/NAME.py, which it does unless a library has that name."""
    module = sys.modules.get(name)
    is_library = module is not None and module.__name__ != f"{PACKAGE}.{name}"
    return Path(PACKAGE, f"{name}.py").is_file() and not is_library


def _ours(name: str, importer: Source) -> Source | None:
    """Only the arch files work without the rest of this package."""
    if name in _ARCH_MODULES.values():
        return own_source(name)
    package, _, member = name.rpartition(".")
    if package in _ARCH_MODULES.values() or (package == "lmlt_arch" and member in _ARCH_MODULES):
        return None  # it is no module, and comes with its own
    if name != "lmlt_arch":
        raise UserError(
            f"{importer.file} uses {name}. Of this package, only the files in lmlt_arch.archs "
            "work in a fork. If the network does not need it, give the network a file of its own."
        )
    for node in ast.walk(ast.parse(importer.text)):
        is_member = isinstance(node, ast.Attribute) and ast.unparse(node.value) == name
        if is_member and ast.unparse(node) != "lmlt_arch.archs":
            _ours(ast.unparse(node), importer)
    return _OUR_PACKAGE


def _offers(package: Path, parts: list[str]) -> bool:
    """Whether a package has that module, or a module that mentions that name."""

    def files(names: list[str]) -> list[Path]:
        place = package.joinpath(*names)
        return [
            file for file in (place / "__init__.py", place.with_suffix(".py")) if file.is_file()
        ]

    if files(parts) or package.joinpath(*parts).is_dir():
        return True
    words = [re.findall(rb"\w+", file.read_bytes()) for file in files(parts[:-1])]
    return any(parts[-1] == "*" or parts[-1].encode() in each for each in words)
