"""What makes two runs the same experiment, whatever their names and seeds."""

import ast
import hashlib
import inspect
import json
import textwrap
from contextlib import suppress
from typing import Any

from basicsr.utils import registry
from torch import nn

from lmlt_arch.common.tracebacks import is_theirs
from lmlt_arch.plugin.options.option_file import Options

# Where and how fast it runs, and what it shows on the way. `data_order` has the total batch.
_INCIDENTAL = {
    *("name", "manual_seed", "path", "datasets", "val", "logger", "auto_resume", "resume_origin"),
    *("num_gpu", "dist", "dist_params", "rank", "world_size", "find_unused_parameters"),
    *("compile", "kernel", "micro_batch_size"),
    *("batch_size_per_gpu", "num_worker_per_gpu", "pin_memory"),
}


def digest(*facts: Any) -> str:
    text = json.dumps(facts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def experiment_digest(opt: Options, network: nn.Module) -> str:
    """Of the options that shape the weights, and of the user's classes that they name."""
    sections = (opt | {"train": None}, opt["train"], opt["datasets"]["train"])
    facts = [
        {k: v for k, v in s.items() if k not in _INCIDENTAL and v is not None} for s in sections
    ]
    text = json.dumps(facts, default=str)
    registries = (each for each in vars(registry).values() if isinstance(each, registry.Registry))
    used = {item for each in registries for name, item in each if f'"{name}"' in text}
    used |= set(map(type, network.modules()))
    code = {_code(base) for item in used for base in getattr(item, "__mro__", [item])}
    return digest(facts, sorted(code))


def _code(item: Any) -> str:
    """Without its comments and layout."""
    with suppress(OSError, TypeError, SyntaxError):
        if is_theirs(inspect.getfile(item)):
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(item))))
    return ""
