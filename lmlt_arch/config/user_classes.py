"""Chooses between the user's classes and the built-in ones, for the names in an option file.

docs/custom.md explains the rule under "Names". plugin/custom_code.py does the importing.
"""

import re
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from lmlt_arch.common.errors import USER_CODE_PATHS, UserError, is_user_code

PACKAGE = "custom"  # as a package, so that a custom/datasets.py hides no library

# A command sets this to the function that imports custom/ in search of a name. A library call
# leaves it unset, since that must not run files which it merely finds.
workspace_importer: ContextVar[Callable[[str], None] | None] = ContextVar("importer", default=None)
# Every import of the user's code so far, as a call that repeats it.
done_imports: list[Callable[[], None]] = []


def find_by_name(
    name: str, where: str, choices: Callable[[], dict[str, Any]], is_reserved: bool = False
) -> Any:
    """Returns the class or function of that name, or None.

    A built-in one never runs in place of one that custom/ defines. `choices` lists what is known
    so far, with the user's in place of the built-in ones. A reserved name cannot be replaced.
    """
    importer = workspace_importer.get()
    if importer is None:
        return choices().get(name)
    files = files_that_define(name, workspace_files())
    if name not in choices() or (files and not is_reserved):
        importer(name)
    found = choices().get(name)
    if found and files and not _is_users(found):
        remedy = "Give yours another name" if is_reserved else "Register yours, or rename it"
        raise UserError(
            f"{where}: {files[0]} defines {name}, but that name is taken, so yours would "
            f"not be used. {remedy}."
        )
    return found


def _is_users(item: Any) -> bool:
    module = sys.modules.get(getattr(item, "__module__", ""))
    return is_user_code(getattr(module, "__file__", None))


def workspace_files(folder: Path = Path(PACKAGE)) -> list[Path]:
    """Lists the Python files, without the hidden copies that editors and macOS leave."""
    found = sorted(path for path in folder.rglob("*.py") if path.is_file())
    return [p for p in found if not any(s.startswith(".") for s in p.relative_to(folder).parts)]


def files_that_define(name: str, files: list[Path]) -> list[Path]:
    """Lists those of the files that define NAME or FILE.NAME, without importing them."""
    module, _, name = name.rpartition(".")
    pattern = re.compile(rf"^(class|def) +{re.escape(name)}\b".encode(), re.M)
    named = [file for file in files if _ends_in(".".join(file.with_suffix("").parts), module)]
    return [file for file in named if pattern.search(file.read_bytes())]


def _ends_in(module: str, ending: str) -> bool:
    return not ending or f".{module}".endswith(f".{ending}")


def _user_modules() -> Iterator[ModuleType]:
    """A program that imports custom/ by itself has the same modules as a command."""
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if isinstance(file, str) and (is_user_code(file) or name.partition(".")[0] == PACKAGE):
            yield module


def user_subclasses(base: type) -> dict[str, Any]:
    """Returns the subclasses that the user's modules define, or import from a library."""
    if not USER_CODE_PATHS:
        return {}
    found = {}
    for module in _user_modules():
        for name, item in vars(module).items():
            is_subclass = isinstance(item, type) and issubclass(item, base) and item is not base
            # One file may import torch's class while another defines its own of that name.
            if is_subclass and (name not in found or _is_users(item)):
                found[name] = item
    return found


def user_network(name: str, where: str) -> Any:
    """Returns the `nn.Module` class that the user's code defines as NAME or FILE.NAME, or None."""
    from torch import nn

    ending, _, plain = name.rpartition(".")
    found = {}
    for module in _user_modules():
        item = vars(module).get(plain)
        is_network = isinstance(item, type) and issubclass(item, nn.Module)
        if is_network and item.__module__ == module.__name__ and _ends_in(item.__module__, ending):
            found[f"{module.__name__.removeprefix(PACKAGE + '.')}.{plain}"] = item
    if len(found) > 1:
        raise UserError(
            f"{where}: several files define {name}. Name one of them: {', '.join(sorted(found))}."
        )
    return next(iter(found.values()), None)


class Imports:
    """Unpickling this in a spawned process imports the same code there."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _repeat, (done_imports,)


def _repeat(imports: list[Callable[[], None]]) -> Imports:
    for repeat_import in imports:
        repeat_import()
    return Imports()
