"""The settings that make an experiment, whatever its name and seed, and how two differ."""

import ast
import hashlib
import inspect
import json
import re
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from basicsr.utils import registry
from torch import nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.common.tracebacks import is_user_code
from lmlt_arch.config.components import defaults_of
from lmlt_arch.config.option_file import Options, as_data
from lmlt_arch.config.schema import validated, whole

Settings = dict[str, Any]  # by dotted key, as in "train.optim_g.lr"

# These are no options, but are found in the run's data and code.
BATCH, DRAWS, CODE = "the total batch", "the size of the training set", "the code of your classes"
IMAGES = "images"  # under a set's key: its fingerprint
FIRST_WEIGHTS = "path.pretrain_network_g"

# Where and how fast a run goes, and what it shows on the way.
_INCIDENTAL = re.compile(
    r"""name | manual_seed | num_gpu | find_unused_parameters | (logger|dist_params)\..*
    | path\.(?!pretrain_network_g$).*
    | train\.(compile|kernel|micro_batch_size)
    | val\.(val_freq|save_img|suffix|pbar|precision|metrics\..*\.better)
    | datasets\.train\.name
    | datasets\.[^.]+\.(batch_size|batch_size_per_gpu|num_worker_per_gpu|pin_memory|prefetch_mode
        |num_prefetch_queue|persistent_workers|use_shuffle
        |io_backend\..*|dataset_enlarge_ratio|allow_mismatched_pairs)""",
    re.VERBOSE,
)
_LOCATION = re.compile(r"(datasets\.[^.]+)\.(dataroot_..|meta_info_file|filename_tmpl)")
_VALIDATION = re.compile(r"val\..*|datasets\.(?!train\.).*")


def digest(*facts: Any) -> str:
    text = json.dumps(facts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def written_settings(written: Options) -> Settings:
    """Defaults are left out, so that spelling one out, or a new key of ours, changes nothing."""
    options = as_data(validated(written, with_defaults=False))
    return flat_settings(options | {"network_g": without_defaults(options["network_g"])})


def without_defaults(network_g: Options) -> Options:
    defaults: Options = {}
    with suppress(UserError):  # an earlier run's network may be gone
        defaults = as_data(defaults_of(network_g))
    return {key: value for key, value in network_g.items() if defaults.get(key, ...) != value}


def flat_settings(options: Options) -> Settings:
    return {key: value for key, value in _flat(options, "") if not _INCIDENTAL.fullmatch(key)}


def _flat(section: Options, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None or prefix:  # within a section, ~ may switch something off
            yield f"{prefix}{key}", list(map(whole, value)) if type(value) is list else whole(value)


def fingerprints(datasets: dict[str, Any]) -> Settings:
    known = {key: getattr(dataset, "fingerprint", None) for key, dataset in datasets.items()}
    return {f"datasets.{key}.{IMAGES}": value for key, value in known.items() if value}


def is_for_validation(key: str) -> bool:
    return bool(_VALIDATION.fullmatch(key))


def changed_keys(before: Settings, now: Settings) -> list[str]:
    """A set that was only moved has not changed."""
    changed = [key for key in before | now if before.get(key, ...) != now.get(key, ...)]
    sets = {key: f"{found[1]}.{IMAGES}" for key in changed if (found := _LOCATION.fullmatch(key))}
    moved = {key for key, images in sets.items() if images in now and images not in changed}
    return [key for key in changed if key not in moved]


def identity(settings: Settings) -> str:
    """A digest of the settings that shape the weights."""
    located = f"datasets.train.{IMAGES}" in settings
    return digest(
        {
            key: value
            for key, value in settings.items()
            if not (is_for_validation(key) or (located and _LOCATION.fullmatch(key)))
        }
    )


def code_digest(settings: Settings, network: nn.Module) -> str:
    """Of the user's classes that the settings name or the network holds."""
    names = [value for key, value in settings.items() if not is_for_validation(key)]
    registries = (each for each in vars(registry).values() if isinstance(each, registry.Registry))
    used = {item for each in registries for name, item in each if name in names}
    used |= set(map(type, network.modules()))
    return digest(
        sorted({_code(base) for item in used for base in getattr(item, "__mro__", [item])})
    )


def _code(item: Any) -> str:
    """Without its comments and layout."""
    with suppress(OSError, TypeError, SyntaxError):
        if is_user_code(inspect.getfile(item)):
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(item))))
    return ""
