"""Writes the JSON schema of the option files, from the typed options. `make options` runs it.

Editors use the schema to complete and check keys. It accepts whatever the commands accept, and
leaves to them what depends on several keys, on the data or on the user's code.
"""

import inspect
import json
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, TypeAdapter

import lmlt_arch  # noqa: F401, since BasicSR cannot be imported without it
from lmlt_arch.config import degradation, schema
from lmlt_arch.config.components import signature_of
from lmlt_arch.config.optimization import optimizer_class, scheduler_class
from lmlt_arch.config.sections import ModelSection, Section
from lmlt_arch.families import FAMILIES
from lmlt_arch.recipes.templates import SCHEMA_FILE

Schema = dict[str, Any]

# Any key may be set to ~, which counts as absent.
UNKNOWN_KEY = {"type": "null", "errorMessage": "Unknown key."}
LIMITS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
OPTIMIZERS = ("Adam", "AdamW", "SGD", "SOAP")
SCHEDULERS = (
    "CosineAnnealingRestartLR",
    "MultiStepLR",
    "MultiStepRestartLR",
    "CosineAnnealingLR",
    "OneCycleLR",
    "ReduceLROnPlateau",
)
LOSS_TYPES = ("L1Loss", "MSELoss", "CharbonnierLoss", "PerceptualLoss")
METRIC_TYPES = ("calculate_psnr", "calculate_ssim", "calculate_niqe")


def option_schema() -> Schema:
    definitions = _sections()
    _add_components(definitions)
    _add_data_set_types(definitions)
    top = definitions.pop("Options")
    top["properties"]["model_type"]["examples"] = [*schema.KNOWN_MODELS, "SRGANModel"]
    # BasicSR's test_RCAN.yml has these at the top level.
    top["properties"] |= {"suffix": True, "save_img": True, "crop_border": True}

    # Another model may read keys of its own.
    top["if"] = {"properties": {"model_type": {"enum": [*schema.KNOWN_MODELS, None]}}}
    top["then"] = _only(top["properties"])
    for key, name in {"path": "PathOptions", "train": "TrainOptions", "val": "ValOptions"}.items():
        top["then"]["properties"][key] = _only(definitions[name]["properties"])
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "lmlt-arch option file"}
    return head | top | {"definitions": definitions}


def _sections() -> dict[str, Schema]:
    """Returns the schema of each typed section, by the name of its class."""
    both: Any = schema.Options | degradation.DegradedDatasetOptions
    definitions = _schema_of(both)["$defs"]
    for name, section in definitions.items():
        kind: type[BaseModel] = getattr(schema, name, None) or getattr(degradation, name)
        section.pop("title")
        section.pop("description", None)  # a docstring is for the reader of the code
        for key, entry in section["properties"].items():
            entry.pop("title", None)
            if isinstance(entry.get("default"), dict):  # an editor would insert all of it
                del entry["default"]
            if kind.__module__ == degradation.__name__ and entry.get("type") == "array":
                entry = {"anyOf": [entry["items"], entry | {"minItems": 2, "maxItems": 2}]}
            if key in schema.LOCATION_KEYS:
                entry = {"type": ["string", "array"]}
            if isinstance(entry.get("additionalProperties"), dict):  # sections by their names
                entry["additionalProperties"] = _or_null(entry["additionalProperties"])
            section["properties"][key] = entry if key == "type" else _or_null(entry)
        if issubclass(kind, degradation.Step):
            section.pop("required", None)  # a preset may supply them
        is_open = issubclass(kind, ModelSection | schema.DatasetOptions)
        if issubclass(kind, Section) and not is_open:
            section["additionalProperties"] = UNKNOWN_KEY
    return definitions


def _add_data_set_types(definitions: dict[str, Schema]) -> None:
    section = definitions["DatasetOptions"]
    section["properties"]["type"] = _or_null(section["properties"]["type"])
    section["properties"]["type"]["examples"] = list(schema.KNOWN_SETS)
    degraded = definitions.pop("DegradedDatasetOptions")["properties"]
    further = {key: entry for key, entry in degraded.items() if key not in section["properties"]}
    presets = {"enum": list(degradation.PRESETS)}
    further["damage"]["anyOf"].append(presets)
    definitions["DegradationOptions"]["properties"]["preset"] = _or_null(presets)

    plain_types = [name for name in schema.KNOWN_SETS if name != schema.DEGRADED_SET]
    is_plain = {"properties": {"type": {"enum": plain_types}}}
    section["allOf"] = [
        {"if": is_plain, "then": _only(section["properties"])},
        {"if": _has_type(schema.DEGRADED_SET), "then": _only(section["properties"], further)},
    ]


def _add_components(definitions: dict[str, Schema]) -> None:
    """Adds the usual classes to the sections that have a `type`, each with its arguments."""
    from basicsr.utils.registry import LOSS_REGISTRY, METRIC_REGISTRY

    from lmlt_arch.common.registry import registered_in

    losses = {name: LOSS_REGISTRY.get(name) for name in LOSS_TYPES}
    losses |= registered_in("lmlt_arch.losses")
    metrics = {name: METRIC_REGISTRY.get(name) for name in METRIC_TYPES}
    metrics |= registered_in("lmlt_arch.metrics")
    networks = {family.name: family.network for family in FAMILIES}
    optimizers = {name: optimizer_class(name) for name in OPTIMIZERS}
    schedulers = {name: scheduler_class(name) for name in SCHEDULERS}

    component = definitions.pop("Component")
    # The user's own class may take any of these names but a network's.
    definitions["Network"] = _with_classes(component, networks, is_closed=True)
    definitions["Optimizer"] = _with_classes(component, optimizers)
    definitions["Scheduler"] = _with_classes(component, schedulers)
    definitions["SingleLoss"] = _with_classes(component, losses)
    definitions["Loss"]["allOf"] = [{"$ref": "#/definitions/SingleLoss"}]
    definitions["Metric"] = _with_classes(definitions["Metric"], metrics)

    def refer_to(name: str) -> Schema:
        return _or_null({"$ref": f"#/definitions/{name}"})

    definitions["Options"]["properties"]["network_g"] = refer_to("Network")
    train = definitions["TrainOptions"]["properties"]
    train["optim_g"] = refer_to("Optimizer")
    train["scheduler"] = refer_to("Scheduler")
    for key in schema.LOSS_KEYS:
        train[key] = refer_to("SingleLoss")


def _with_classes(section: Schema, classes: dict[str, Any], is_closed: bool = False) -> Schema:
    cases = []
    for name, kind in sorted(classes.items()):
        arguments = {"properties": {"type": True} | _arguments(kind)}
        closed = {"additionalProperties": False} if is_closed else {}
        cases.append({"if": _has_type(name), "then": arguments | closed})
    named = {"type": {"type": "string", "examples": sorted(classes)}}
    return section | {"properties": section["properties"] | named, "allOf": cases}


def _arguments(kind: Any) -> dict[str, Schema]:
    defaults, types, _ = signature_of(kind)
    arguments = {}
    for name, default in defaults.items():
        if name in ("params", "optimizer", "img", "img2"):  # the run supplies these
            continue
        arguments[name] = _schema_of(types.get(name, Any))
        if default is not inspect.Parameter.empty:
            arguments[name]["default"] = default
    return arguments


def _schema_of(hint: Any) -> Schema:
    """Pydantic keeps its own names for the limits of a type that has a validator."""

    def with_standard_names(entries: Schema) -> Schema:
        return {LIMITS.get(key, key): value for key, value in entries.items()}

    found = TypeAdapter(hint).json_schema(ref_template="#/definitions/{model}")
    return json.loads(json.dumps(found), object_hook=with_standard_names)


def _has_type(name: str) -> Schema:
    return {"properties": {"type": {"const": name}}, "required": ["type"]}


def _only(keys: Iterable[str], further: dict[str, Schema] | None = None) -> Schema:
    """Returns a schema that allows no keys but these, which are checked elsewhere."""
    properties = dict.fromkeys(keys, True) | (further or {})
    return {"properties": properties, "additionalProperties": UNKNOWN_KEY}


def _or_null(entry: Schema) -> Schema:
    notes = {key: value for key, value in entry.items() if key == "default"}
    rules = {key: value for key, value in entry.items() if key != "default"}
    choices = rules["anyOf"] if rules.keys() == {"anyOf"} else [rules]
    null = {"type": "null"}
    return notes | {"anyOf": choices if null in choices else [*choices, null]}


if __name__ == "__main__":
    SCHEMA_FILE.write_bytes(json.dumps(option_schema(), indent=1, allow_nan=False).encode() + b"\n")
