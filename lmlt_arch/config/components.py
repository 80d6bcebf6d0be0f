"""Sections with a `type`: their keys are held against the signature of what they name."""

import difflib
import inspect
import typing
from contextlib import suppress
from copy import deepcopy
from typing import Annotated, Any

import torch
from basicsr.models import lr_scheduler
from basicsr.utils.registry import ARCH_REGISTRY, LOSS_REGISTRY, METRIC_REGISTRY
from pydantic import Field, TypeAdapter, ValidationError
from torch import nn

from lmlt_arch.common.errors import UserError, as_user_error, suggestion
from lmlt_arch.config.option_file import Options
from lmlt_arch.config.schema import STRICT, explain, whole
from lmlt_arch.families import family_of_class
from lmlt_arch.metrics.directions import DIRECTIONS
from lmlt_arch.optimizers.soap import SOAP
from lmlt_arch.plugin.registration import NotRegistered, look_up
from lmlt_arch.weights.limits import within_limits

OPTIMIZERS: dict[str, Any] = {
    name: getattr(torch.optim, name)
    for name in ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "SGD")
} | {"SOAP": SOAP}
_SCHEDULERS = {
    "CosineAnnealingRestartLR": lr_scheduler.CosineAnnealingRestartLR,
    "MultiStepLR": lr_scheduler.MultiStepRestartLR,
    "MultiStepRestartLR": lr_scheduler.MultiStepRestartLR,
}
_NOT_NEGATIVE = Annotated[float, Field(ge=0)]
# For what BasicSR and torch leave unannotated, or annotate too widely for a file.
_TYPES: dict[str, Any] = {
    **dict.fromkeys(("lr", "weight_decay", "loss_weight", "gamma"), float),
    **dict.fromkeys(("periods", "milestones"), list[int]),
    "eta_min": _NOT_NEGATIVE,
    "restarts": list[Annotated[int, Field(ge=0)]],
    "betas": list[float],
    "restart_weights": list[_NOT_NEGATIVE],
    "crop_border": Annotated[int, Field(ge=0)],
    "test_y_channel": bool,
}


def _signatures(target: Any) -> tuple[dict[str, inspect.Parameter], dict[str, Any], bool]:
    """Its parameters, with those that it hands on to a base, their types, and if it takes any."""
    own = inspect.signature(target).parameters
    variable = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
    named = {name: p for name, p in own.items() if p.kind not in variable}
    takes_more = any(p.kind == p.VAR_KEYWORD for p in own.values())
    if family := family_of_class(target):
        for name, default in family.variant._field_defaults.items():
            named[name] = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        hints = typing.get_type_hints(target.__init__) | typing.get_type_hints(family.variant)
        return named, hints, False
    library = str(getattr(target, "__module__", "")).startswith(
        ("basicsr.", "torch.", "lmlt_arch.")
    )
    types = _TYPES if library else {"loss_weight": float}
    base = getattr(target, "__base__", None)
    if base not in (None, object, nn.Module) and (takes_more or "__init__" not in vars(target)):
        inherited, hints, _ = _signatures(base)
        # The subclass may well supply what its base requires.
        handed_on = {
            name: p.replace(default=None) if p.default is p.empty else p
            for name, p in inherited.items()
        }
        own_names = named if "__init__" in vars(target) else ()
        types = {name: hint for name, hint in hints.items() if name not in own_names} | types
        named = handed_on | named
    return named, types, takes_more


def defaults_of(section: Options) -> Options:
    """The arguments that a `network_g` leaves unsaid."""
    named, _, _ = _signatures(look_up(ARCH_REGISTRY, section["type"], "network_g.type"))
    return {name: p.default for name, p in named.items() if p.default is not p.empty}


def _arguments(target: Any, section: Options, where: str, ignore: tuple[str, ...] = ()) -> Options:
    """Checks a section's keys and types, tidies its counts in place, and returns the arguments."""
    named, types, takes_more = _signatures(target)
    known = [name for name in named if name not in ignore]
    given = [key for key in section if key not in ("type", "better")]
    for key in given:
        # What takes any keyword would swallow a slip of the pen.
        if key not in known and (
            not takes_more or difflib.get_close_matches(key, known, cutoff=0.8)
        ):
            raise UserError(f"{where}: unknown key {key}. {suggestion(key, known)}")
        if key in types:
            value = section[key]
            value = [whole(item) for item in value] if isinstance(value, list) else whole(value)
            try:
                section[key] = TypeAdapter(types[key], config=STRICT).validate_python(value)
            except ValidationError as error:
                raise UserError(explain(error, f"{where}.{key}")) from None
    for p in named.values():
        if p.default is p.empty and p.name not in (*given, *ignore):
            raise UserError(f"{where}.{p.name}: this key is required.")
    return {key: section[key] for key in given}


def build_network(section: Options) -> nn.Module:
    kind = look_up(ARCH_REGISTRY, section["type"], "network_g.type")
    with as_user_error("network_g"):
        arguments = _arguments(kind, section, "network_g")
        if family_of_class(kind):  # first without memory. Others may read tensors as they build.
            with torch.device("meta"), within_limits("network_g"):
                kind(**arguments)
        with within_limits("network_g"):
            return kind(**deepcopy(arguments))  # a constructor may change a list in place


def check_loss(section: Options, where: str) -> None:
    kind = look_up(LOSS_REGISTRY, section["type"], f"{where}.type")
    arguments = _arguments(kind, section, where)
    if arguments.get("reduction") == "none":
        raise UserError(f"{where}.reduction: training needs one number, so use mean or sum.")
    if arguments.get("loss_weight", 0) < 0:
        raise UserError(f"{where}.loss_weight: a negative weight rewards the error.")
    if section["type"] != "PerceptualLoss":  # building that one fetches VGG's weights
        with as_user_error(where):
            kind(**deepcopy(arguments))


def check_metric(section: Options, where: str) -> None:
    kind = look_up(METRIC_REGISTRY, section["type"], f"{where}.type")
    _arguments(kind, section, where, ignore=("img", "img2"))
    section["better"] = section["better"] or DIRECTIONS.get(
        section["type"].lower().removeprefix("calculate_")
    )
    if not section["better"]:
        raise UserError(
            f"{where}.better: this key is required, as {section['type']} is not a known metric. "
            "Set it to higher or lower."
        )


def look_up_the_rest(opt: Options) -> None:
    """What only the model builds, such as a discriminator, may be the user's code too."""
    sections = [(ARCH_REGISTRY, key, opt[key]) for key in opt if key.startswith("network_")]
    for key, section in opt["train"].items() if opt["is_train"] else ():
        sections += [(LOSS_REGISTRY, f"train.{key}", section)] * key.endswith("_opt")
    for registry, where, section in sections:
        if isinstance(section, dict) and isinstance(section.get("type"), str):
            with suppress(NotRegistered):  # a model may mean something else by such a key
                look_up(registry, section["type"], f"{where}.type")


def _choose(choices: dict[str, Any], train: Options, key: str) -> Any:
    if (name := train[key]["type"]) not in choices:
        advice = suggestion(name, sorted(choices))
        raise UserError(f"train.{key}.type: nothing is registered as {name}. {advice}")
    return choices[name]


def check_optimisation(train: Options, notes: list[str]) -> None:
    kind = _choose(OPTIMIZERS, train, "optim_g")
    arguments = _arguments(kind, train["optim_g"], "train.optim_g", ignore=("params",))
    if not arguments.get("lr", 0) > 0:
        raise UserError("train.optim_g.lr: a learning rate above zero is required.")
    with as_user_error("train.optim_g"):
        optimizer = kind([nn.Parameter(torch.zeros(1))], **arguments)

    kind = _choose(_SCHEDULERS, train, "scheduler")
    arguments = _arguments(kind, train["scheduler"], "train.scheduler", ignore=("optimizer",))
    _check_schedule(arguments, notes)
    with as_user_error("train.scheduler"):
        kind(optimizer, **arguments)


def _check_schedule(arguments: Options, notes: list[str]) -> None:
    commas = "A comma separates two numbers: write 100000, not 100,000."
    if min(arguments.get("periods", [1]), default=0) < 1:
        raise UserError(f"train.scheduler.periods: each must be at least one step. {commas}")
    milestones = arguments.get("milestones", [])
    if min(milestones, default=1) < 1:
        raise UserError(f"train.scheduler.milestones: {milestones} has a step below 1. {commas}")
    if milestones != sorted(milestones):
        notes.append(f"train.scheduler.milestones: {milestones} does not rise. {commas}")
    if arguments.get("gamma", 1) <= 0:
        raise UserError("train.scheduler.gamma: it multiplies the rate, so it must be above zero.")
