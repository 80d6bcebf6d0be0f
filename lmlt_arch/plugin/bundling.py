"""Copies a module and the modules that it imports into one package, which works in any place."""

import ast
import importlib.util
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

PACKAGE_FOLDER = Path(__file__).parent.parent
_DECLARED_ENCODING = re.compile(r"\A((?:.*\n)?\s*#.*coding[:=]\s*)[-\w.]+")
_SELF_REGISTRATION = "\n\n# Inside a fork, join"  # the end of an arch file, which a copy leaves out


@dataclass(frozen=True)
class Source:
    name: str  # of the module, within the bundle. The top has an empty name
    text: str
    file: Path | None = None
    is_package: bool = False

    @classmethod
    def read(cls, name: str, file: Path) -> "Source":
        text = importlib.util.decode_source(file.read_bytes())
        text = _DECLARED_ENCODING.sub(r"\1utf-8", text)  # in which the copy is written
        return cls(name, text, file, file.stem == "__init__")

    @property
    def package(self) -> list[str]:
        parts = self.name.split(".") if self.name else []
        return parts if self.is_package else parts[:-1]

    @property
    def path(self) -> Path:
        stem = "__init__" if self.is_package else self.name.rpartition(".")[2]
        return Path(*self.package, f"{stem}.py")


def own_source(name: str) -> Source:
    """Returns a module of this package, such as lmlt_arch.archs.lmlt_arch."""
    source = Source.read(name, PACKAGE_FOLDER.joinpath(*name.split(".")[1:]).with_suffix(".py"))
    return Source(name, source.text.partition(_SELF_REGISTRATION)[0], source.file)


@dataclass
class Bundle:
    # Returns the module that an import in a file means, or None if it is not to be copied.
    find: Callable[[str, Source], Source | None]
    files: dict[Path, str] = field(default_factory=dict)
    # What the copies still import from elsewhere, such as "torch.nn", each with a file that does.
    outside: dict[str, Source] = field(default_factory=dict)
    _added: set[str] = field(default_factory=set)

    def add(self, source: Source) -> None:
        """Adds the module with all that it imports. A package that only holds others is empty."""
        if source.name in self._added:
            return
        self._added.add(source.name)
        for folder in source.path.parents:
            self.files.setdefault(folder / "__init__.py", "")
        lines = source.text.encode().splitlines(keepends=True)  # columns are counted in bytes
        nodes = ast.walk(ast.parse(source.text))
        imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in sorted(imports, key=lambda node: (node.lineno, node.col_offset), reverse=True):
            statement = "; ".join(self._rewritten(node, source))
            if re.search(r"\bfrom \.", statement):
                end = node.end_lineno or node.lineno
                before = lines[node.lineno - 1][: node.col_offset]
                after = lines[end - 1][node.end_col_offset :]
                lines[node.lineno - 1 : end] = [before + statement.encode() + after]
        self.files[source.path] = b"".join(lines).decode()

    def _rewritten(self, node: ast.Import | ast.ImportFrom, source: Source) -> Iterator[str]:
        """Yields statements that bind the same names, and that reach copies by relative imports."""
        top = "." * (len(source.package) + 1)

        def module_as(found: Source, bound: str) -> str:
            self.add(found)
            package, _, leaf = found.name.rpartition(".")
            return f"from {top}{package} import {leaf}" + (f" as {bound}" if bound != leaf else "")

        if isinstance(node, ast.Import):
            for alias in node.names:
                found = self.find(alias.name, source)
                if found and (alias.asname or "." not in alias.name):
                    yield module_as(found, alias.asname or alias.name)
                elif found and found.name == alias.name:  # `import a.b` loads a.b, and binds a
                    first = alias.name.partition(".")[0]
                    yield module_as(found, first)
                    yield f"from {top} import {first}"
                else:
                    self.outside[alias.name] = source
                    yield f"import {ast.unparse(alias)}"
            return
        written = "." * node.level + (node.module or "")
        base = importlib.util.resolve_name(written, ".".join(source.package))
        members = []
        for alias in node.names:
            found = self.find(f"{base}.{alias.name}", source)
            if found:
                yield module_as(found, alias.asname or alias.name)
            else:
                members.append(alias)
        if members:
            found = self.find(base, source)
            if found:
                self.add(found)
            else:
                self.outside |= {f"{base}.{alias.name}": source for alias in members}
            names = ", ".join(map(ast.unparse, members))
            yield f"from {top + found.name if found else base} import {names}"
