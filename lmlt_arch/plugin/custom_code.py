"""Imports the user's own Python: the workspace's custom/ folder, and what --import names."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from lmlt_arch.common.errors import USER_CODE_PATHS, UserError, first_few, user_traceback
from lmlt_arch.config.user_classes import (
    PACKAGE,
    done_imports,
    files_that_define,
    workspace_files,
    workspace_importer,
)
from lmlt_arch.plugin.patches import ARCHS, as_archs_of_basicsr

NOTE = """\
# Your own code

Python files here, at any depth, register networks, losses, metrics, data sets and models with
BasicSR's decorators, such as `@ARCH_REGISTRY.register()`. Name them by `type` in an option file.

A command that is run in the folder above imports all of them when it meets a name that is not
registered yet. So choose new names, and keep scripts elsewhere. One file reaches another as
`from custom.blocks import Gate`. Networks, optimizers and schedulers need no decorator.

docs/your_paper.md in lmlt-arch goes from a new block to a LaTeX table.
"""


@contextmanager
def workspace_imports_allowed() -> Iterator[None]:
    """Lets a command import custom/ when it meets a name that may be defined there."""
    token = workspace_importer.set(partial(_import_workspace, {}))
    try:
        yield
    finally:
        workspace_importer.reset(token)


def _import_workspace(failures: dict[Path, UserError], name: str) -> None:
    """Imports every file once. One that fails stops only the search for a name that it may hold."""
    folder = Path(PACKAGE).absolute()
    files = workspace_files(folder)
    before = _loaded()
    new = [file for file in files if file.resolve() not in before and file not in failures]
    if new:
        shown = first_few((file.relative_to(folder.parent) for file in new), shown=8)
        print(f"Looking for {name}: importing {shown}.", file=sys.stderr, flush=True)
    for file in new:
        if file.resolve() not in _loaded():  # else another one has just imported it
            try:
                _import_in_package(folder, file)
            except UserError as error:
                failures[file] = error
    for file in files_that_define(name, files) or files:
        if file in failures:
            raise failures[file]
    for file in filter(failures.__contains__, new):
        cause = str(failures[file]).splitlines()[-1]
        print(f"Warning: skipping {file.relative_to(folder.parent)}. {cause}", file=sys.stderr)


def import_source(source: str) -> None:
    path = Path(source).expanduser()
    print(f"Importing {source}.", file=sys.stderr, flush=True)
    if path.suffix == ".py" or path.name != source:
        if not path.is_file():
            raise UserError(f"--import: there is no file {path}.")
        _import_file(Path(os.path.abspath(path)))
    else:
        _import_module(source)


def _loaded() -> set[Path]:
    modules = (module for module in list(sys.modules.values()) if isinstance(module, ModuleType))
    files = (vars(module).get("__file__") for module in modules)
    return {Path(f).resolve() for f in files if isinstance(f, str) and PACKAGE in f}


def _import_in_package(folder: Path, file: Path) -> None:
    with _running(file, folder), _beside_its_siblings(file, folder):
        _open_package(folder)
        importlib.import_module(_module_name(file, folder.parent))
    done_imports.append(partial(_import_in_package, folder, file))


def _beside_its_siblings(file: Path, folder: Path) -> AbstractContextManager[None]:
    files = [other for other in workspace_files(folder) if other.parent == file.parent]
    if not any(ARCHS.encode() in other.read_bytes() for other in files):
        return nullcontext()
    siblings = [_module_name(other, folder.parent) for other in files if other.stem != "__init__"]
    return as_archs_of_basicsr(siblings, lambda name: files_that_define(name, files))


def _open_package(folder: Path) -> None:
    if _Siblings not in map(type, sys.meta_path):
        sys.meta_path.append(_Siblings())
    present = getattr(sys.modules.get(PACKAGE), "__path__", ())
    if any(Path(place).resolve() == folder.resolve() for place in present):
        return
    if PACKAGE in sys.modules and not USER_CODE_PATHS & set(map(Path, present)):
        raise UserError(f"{folder} cannot be imported: another module is named {PACKAGE}.")
    for name in [name for name in sys.modules if name.partition(".")[0] == PACKAGE]:
        del sys.modules[name]  # of another workspace
    spec = importlib.util.spec_from_file_location(PACKAGE, folder / "__init__.py")
    if not (spec and (folder / "__init__.py").is_file()):
        spec = ModuleSpec(PACKAGE, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
    package = importlib.util.module_from_spec(spec)
    sys.modules[PACKAGE] = package
    if spec.origin and spec.loader:
        spec.loader.exec_module(package)


class _Siblings:
    """Makes `import blocks` mean custom/blocks.py, if nothing else has that name."""

    def find_spec(self, name: str, path: Sequence[str] | None, _: Any = None) -> ModuleSpec | None:
        folders = getattr(sys.modules.get(PACKAGE), "__path__", ())
        found = path is None and any(Path(folder, f"{name}.py").is_file() for folder in folders)
        return ModuleSpec(name, self) if found else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        pass

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"{PACKAGE}.{module.__name__}")


def _import_file(file: Path) -> None:
    folder = Path(PACKAGE).absolute()
    if file.resolve().is_relative_to(folder.resolve()):
        return _import_in_package(folder, folder / file.resolve().relative_to(folder.resolve()))
    top = file
    while (top.parent / "__init__.py").is_file():
        top = top.parent
    name = _module_name(file, top.parent)
    _search(top.parent)
    with _running(file, top):
        spec = importlib.util.find_spec(name.partition(".")[0])
        if not (spec and Path(spec.origin or "").resolve().is_relative_to(top.resolve())):
            raise UserError(f"--import: another module is named {top.stem}. Rename {top}.")
        importlib.import_module(name)
    done_imports.append(partial(_import_file, file))


def _import_module(name: str) -> None:
    _search(Path.cwd())
    root = name.partition(".")[0]
    spec = importlib.util.find_spec(root) if root else None
    if spec is None:
        raise UserError(f"--import: there is no module {name}. A file's name ends in .py.")
    with _running(name, Path([*(spec.submodule_search_locations or ()), spec.origin or ""][0])):
        importlib.import_module(name)
    done_imports.append(partial(_import_module, name))


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _module_name(file: Path, root: Path) -> str:
    parts = file.relative_to(root).with_suffix("").parts
    if any("." in part for part in parts):
        raise UserError(f"Python cannot import {file}: a name has a dot in it. Rename it.")
    return ".".join(parts).removesuffix(".__init__")


@contextmanager
def _running(what: object, place: Path) -> Iterator[None]:
    USER_CODE_PATHS.add(place)
    importlib.invalidate_caches()
    # A cached copy would outlive an edit that is made within the same second.
    before = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        yield
    except (Exception, SystemExit) as error:  # a script's own exit is no success of the command
        shown = user_traceback(error)
        if isinstance(error, UserError) and not shown:
            raise
        raise UserError(f"Importing {what} failed.\n{shown or error}") from None
    finally:
        sys.dont_write_bytecode = before
