"""Reads option files and `--force_yml` as plain data, which cannot run code."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from lmlt_arch.common.errors import UserError, first_line, suggestion

Values = dict[str, Any]

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000  # aliases can blow a small file up


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        None, None, f"{key.value} is set twice", key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    pass


# YAML 1.1 wants a dot and a sign, and so takes 1e-3 for text.
for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver(
        "tag:yaml.org,2002:float",
        re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
        "-+.0123456789",
    )


def _parse(content: bytes | str, where: object) -> Any:
    try:
        value = yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{where}{line}: {error.problem}.") from None
    except yaml.reader.ReaderError as error:
        raise UserError(f"{where} is not UTF-8 text, at position {error.position}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where}: {first_line(error)}.") from None
    return _unshared(value, iter(range(MAX_VALUES)), where)


def _unshared(value: Any, budget: Any, where: object, depth: int = 0) -> Any:
    """Returns a copy without YAML's aliases, so that forcing one key changes only that key."""
    if next(budget, None) is None or depth > 20:
        raise UserError(f"{where} nests too deeply, or holds more than {MAX_VALUES:,} values.")
    if isinstance(value, dict):
        return {str(key): _unshared(v, budget, where, depth + 1) for key, v in value.items()}
    if isinstance(value, list):
        return [_unshared(v, budget, where, depth + 1) for v in value]
    return value


def read_option_file(path: Path, forced: Iterable[str] = ()) -> Values:
    if not path.is_file():
        others = [str(other) for other in sorted(path.parent.glob("*.yml"))]
        advice = suggestion(path, others) if others else "`basicsr init .` writes the option files."
        raise UserError(f"There is no option file {path}. {advice}")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than 1 MB, so it is not an option file.")
    options = _parse(path.read_bytes(), path)
    if not isinstance(options, dict):
        raise UserError(f"{path} holds no options.")
    for entry in forced:
        _force(options, entry)
    return options


def forced_keys(forced: Iterable[str]) -> set[str]:
    return {entry.partition("=")[0].strip() for entry in forced}


def _force(options: Values, entry: str) -> None:
    keys, equals, text = (part.strip() for part in entry.partition("="))
    if not (keys and equals):
        raise UserError(f"--force_yml {entry}: write it as section:key=value.")
    *parents, last = keys.split(":")
    for parent in parents:
        if options.get(parent) is None:
            options[parent] = {}
        options = options[parent]
        if isinstance(options, list) and parent != parents[-1]:  # of sections, counted from 0
            options = {str(index): section for index, section in enumerate(options)}
            wanted = parents[parents.index(parent) + 1]
            if wanted not in options:
                raise UserError(f"--force_yml {entry}: {parent} has no entry {wanted}.")
        if not isinstance(options, dict):
            raise UserError(f"--force_yml {entry}: {parent} is a value, not a section.")
    if last == "batch_size":  # else the file's batch_size_per_gpu would overrule it
        options.pop("batch_size_per_gpu", None)
    if last == "pretrain_network_g":  # weights that are named in the command must exist
        options.pop("fallback_network_g", None)
    if text.lower() == "none":  # BasicSR's spelling of null
        options[last] = None
    elif last == "filename_tmpl" and text.startswith("{"):  # YAML would see a mapping
        options[last] = text
    else:
        options[last] = _parse(re.sub(r"^!!float(?=\S)", "!!float ", text), f"--force_yml {entry}")


def normalization_in(written: Values) -> Values:
    """Returns the `mean` and `std` of an unvalidated file's training set, or of its first set."""
    sets = written.get("datasets")
    sections = [sets.get("train"), *sets.values()] if isinstance(sets, dict) else []
    section = next((each for each in sections if isinstance(each, dict)), {})
    return {key: section[key] for key in ("mean", "std") if section.get(key)}


def as_data(options: Values) -> Values:
    """Returns a copy that has only JSON's types. YAML also has dates and sets."""
    return json.loads(json.dumps(options, default=str, skipkeys=True))


def as_yaml(options: Values) -> str:
    return yaml.dump(options, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
