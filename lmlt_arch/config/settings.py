"""The settings that identify an experiment, whatever its name and seed.

They are flat, with keys such as "train.optim_g.lr". Every training state stores them. Defaults are
left out, also those of classes, so that spelling one out, or a new key of ours, changes nothing.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from basicsr.utils.registry import ARCH_REGISTRY, LOSS_REGISTRY, METRIC_REGISTRY
from pydantic import BaseModel

from lmlt_arch.common.errors import UserError
from lmlt_arch.config.components import argument_defaults, look_up, network_defaults
from lmlt_arch.config.degradation import DegradedDatasetOptions
from lmlt_arch.config.optimization import optimizer_class, scheduler_class
from lmlt_arch.config.option_file import as_data
from lmlt_arch.config.schema import (
    DEGRADED_SET,
    INCIDENTAL,
    LOCATION_KEYS,
    DatasetOptions,
    Options,
    validate,
    whole,
)

Settings = dict[str, Any]

# These settings are not options. They are found in the run's data and code.
BATCH = "the total batch"
DRAWS = "the size of the training set"
CODE = "the code of your classes"
IMAGES = "images"  # under a data set's key, this is its fingerprint
FILES = "files"  # and this, with `CONTENT`, is a digest of a little of every file
CONTENT = ".content"  # after a key that names files, this is a digest of what they hold
STARTING = "path.pretrain_network_"  # the start of the keys that name a network's first weights
FIRST_WEIGHTS = f"{STARTING}g"

_LOCATION = re.compile(rf"(datasets\.[^.]+)\.({'|'.join(LOCATION_KEYS)})")
# The sections that have a `type`, and what finds its class.
_FINDERS: dict[str, Callable[[str, str], Any]] = {
    r"train\.optim_\w+": optimizer_class,
    r"train\.scheduler(\.schedulers\.\d+)*": scheduler_class,
    r"train\.(\w+_opt|(stages\.\d+\.)?losses\.\d+)": partial(look_up, LOSS_REGISTRY),
    r"network_\w+": partial(look_up, ARCH_REGISTRY),
    r"val\.metrics\..+": partial(look_up, METRIC_REGISTRY),
}


def digest(*facts: Any) -> str:
    text = json.dumps(facts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def settings_of(written: dict[str, Any]) -> Settings:
    """Returns the settings of an option file as it is written."""
    options = validate(Options, written)
    settings = as_data(dict(_flat(options, "")))
    settings.pop("datasets.train.name", None)
    for name, weights in (written.get("path") or {}).items():
        if f"path.{name}".startswith(STARTING) and weights:
            settings[f"path.{name}"] = weights
    return without_defaults(with_network(settings, options.network_g.for_basicsr()))


def components(settings: Settings) -> dict[str, Any]:
    """Returns the class or function of each section that names one, by the start of its keys."""
    found = {}
    for key, name in settings.items():
        for section, find in _FINDERS.items():
            if re.fullmatch(rf"{section}\.type", key) and isinstance(name, str):
                with suppress(UserError):  # a model may know further types
                    found[key.removesuffix("type")] = find(name, key)
    return found


def without_defaults(settings: Settings) -> Settings:
    """Leaves out the arguments that have their default values."""
    defaults = {
        prefix + argument: value
        for prefix, kind in components(settings).items()
        for argument, value in as_data(argument_defaults(kind)).items()
    }
    kept = {key: value for key, value in settings.items() if defaults.get(key, ...) != value}
    for key, value in settings.items():
        if re.fullmatch(r"datasets\.[^.]+\.type", key) and value == DEGRADED_SET:
            kept = _with_plain_degradations(kept, key.removesuffix("type"))
    return kept


def _with_plain_degradations(settings: Settings, prefix: str) -> Settings:
    """Rewrites a set's degradations as the values that apply, with no preset and no default."""
    names = DegradedDatasetOptions.model_fields.keys() - DatasetOptions.model_fields.keys()
    section: dict[str, Any] = {"name": "any", "dataroot_gt": "", "damage": {}}
    others = {}
    for key, value in settings.items():
        path = key.removeprefix(prefix).split(".")
        if key.startswith(prefix) and path[0] in names:
            inner = section
            for name in path[:-1]:
                inner = inner.setdefault(name, {})
            inner[path[-1]] = value
        else:
            others[key] = value
    options = validate(DegradedDatasetOptions, section)
    plain = options.model_dump(include=names, exclude={"damage": {"preset"}}, exclude_defaults=True)
    return others | dict(_flat(plain, prefix))


def with_network(settings: Settings, network_g: dict[str, Any]) -> Settings:
    """Returns the settings with this network in place of theirs."""
    defaults = {}
    with suppress(UserError):  # the code of an earlier run's network may be gone
        defaults = as_data(network_defaults(network_g["type"]))
    changed = {k: v for k, v in as_data(network_g).items() if defaults.get(k, ...) != v}
    others = {key: value for key, value in settings.items() if not key.startswith("network_g.")}
    return others | dict(_flat(changed, "network_g."))


def _flat(section: BaseModel | dict[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    fields = type(section).model_fields if isinstance(section, BaseModel) else {}
    for key, value in dict(section).items():
        field = fields.get(key)
        if field:
            if INCIDENTAL in field.metadata or value == field.default:
                continue
            key = field.alias or key
        if type(value) is list and value and all(isinstance(v, BaseModel | dict) for v in value):
            value = dict(enumerate(value))
        if isinstance(value, BaseModel | dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None or prefix:  # within a section, ~ may switch something off
            yield f"{prefix}{key}", list(map(whole, value)) if type(value) is list else whole(value)


def is_for_validation(key: str) -> bool:
    return key.startswith(("val.", "datasets.")) and not key.startswith("datasets.train.")


def changed_keys(before: Settings, now: Settings) -> list[str]:
    """Returns the keys that differ. A data set or a file that was only moved has not changed."""
    changed = []
    for key in before | now:
        content = _content_key(key)
        if before.get(key, ...) == now.get(key, ...):
            continue
        if _is_measured(key) and not (key in before and key in now):  # one of them is unknown
            continue
        if content not in now or before.get(content) != now[content]:
            changed.append(key)
    return changed


def _is_measured(key: str) -> bool:
    """Whether this setting is found in the run's data or code, and is no option."""
    is_of_a_set = key.startswith("datasets.") and key.endswith(f".{IMAGES}")
    return key in (BATCH, DRAWS, CODE) or key.endswith(CONTENT) or is_of_a_set


def _content_key(key: str) -> str:
    """Returns the key of the digest that stands for this one, if this one names files."""
    location = _LOCATION.fullmatch(key)
    return f"{location[1]}.{IMAGES}" if location else key + CONTENT


def identity(settings: Settings) -> str:
    """Returns a digest of the settings that shape the weights."""
    shaping = {key: value for key, value in settings.items() if not is_for_validation(key)}
    return digest({key: shaping[key] for key in shaping if _content_key(key) not in shaping})
