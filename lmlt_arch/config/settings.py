"""The settings that identify an experiment, whatever its name and seed.

They are flat, with keys such as "train.optim_g.lr". Every training state stores them. Defaults are
left out, so that spelling one out, or a new key of ours, changes nothing.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from lmlt_arch.common.errors import UserError
from lmlt_arch.config.components import network_defaults
from lmlt_arch.config.option_file import as_data
from lmlt_arch.config.schema import INCIDENTAL, LOCATION_KEYS, Options, validate, whole

Settings = dict[str, Any]

# These settings are not options. They are found in the run's data and code.
BATCH, DRAWS, CODE = "the total batch", "the size of the training set", "the code of your classes"
IMAGES = "images"  # under a data set's key, this is its fingerprint
FIRST_WEIGHTS = "path.pretrain_network_g"

_LOCATION = re.compile(rf"(datasets\.[^.]+)\.({'|'.join(LOCATION_KEYS)})")


def digest(*facts: Any) -> str:
    text = json.dumps(facts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def settings_of(written: dict[str, Any]) -> Settings:
    """Returns the settings of an option file as it is written."""
    options = validate(Options, written)
    settings = as_data(dict(_flat(options, "")))
    settings.pop("datasets.train.name", None)
    if weights := (written.get("path") or {}).get("pretrain_network_g"):
        settings[FIRST_WEIGHTS] = weights
    return with_network(settings, options.network_g.for_basicsr())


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
        if field := fields.get(key):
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
    """Returns the keys that differ. A data set that was only moved has not changed."""
    changed = [key for key in before | now if before.get(key, ...) != now.get(key, ...)]
    sets = {key: f"{found[1]}.{IMAGES}" for key in changed if (found := _LOCATION.fullmatch(key))}
    moved = {key for key, images in sets.items() if images in now and images not in changed}
    return [key for key in changed if key not in moved]


def identity(settings: Settings) -> str:
    """Returns a digest of the settings that shape the weights."""
    shaping = {key: value for key, value in settings.items() if not is_for_validation(key)}
    if f"datasets.train.{IMAGES}" in settings:
        shaping = {key: value for key, value in shaping.items() if not _LOCATION.fullmatch(key)}
    return digest(shaping)
