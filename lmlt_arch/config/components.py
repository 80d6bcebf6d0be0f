"""Finds the class that a section's `type` names, and checks the section against its signature."""

import difflib
import inspect
import typing
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Annotated, Any

import torch
from basicsr.utils import get_root_logger
from basicsr.utils.registry import ARCH_REGISTRY, LOSS_REGISTRY, METRIC_REGISTRY
from pydantic import Field, TypeAdapter, ValidationError
from torch import nn

from lmlt_arch.common.errors import UserError, as_user_error, suggestion
from lmlt_arch.common.registry import FALLBACK, SUFFIX, registered_in
from lmlt_arch.config.faults import reported_together
from lmlt_arch.config.schema import Component, Count, Metric, whole
from lmlt_arch.config.sections import STRICT, InvalidKeys
from lmlt_arch.config.user_classes import find_by_name, user_network, workspace_importer
from lmlt_arch.families import family_of_class
from lmlt_arch.metrics.arrays import on_tensors
from lmlt_arch.metrics.known import DIRECTIONS, TENSOR_SUFFIX, short_name

_NOT_NEGATIVE = Annotated[float, Field(ge=0)]
# BasicSR and torch leave these arguments unannotated, or annotate them too widely for a file.
_TYPES: dict[str, Any] = {
    **dict.fromkeys(("lr", "weight_decay", "loss_weight", "gamma"), float),
    **dict.fromkeys(("periods", "milestones"), list[int]),
    **dict.fromkeys(("T_max", "T_0", "T_mult", "step_size", "total_iters", "total_steps"), Count),
    **dict.fromkeys(("epochs", "steps_per_epoch"), Count),
    "schedulers": list[dict[str, Any]],
    "eta_min": _NOT_NEGATIVE,
    "restarts": list[Annotated[int, Field(ge=0)]],
    "betas": list[float],
    "restart_weights": list[_NOT_NEGATIVE],
    "crop_border": Annotated[int, Field(ge=0)],
    "test_y_channel": bool,
}
_REQUIRED = inspect.Parameter.empty


class NotRegistered(UserError):
    pass


def look_up(registry: Any, name: str, where: str) -> Any:
    """Returns what is registered under `name`. For an unknown name, a command imports custom/.

    A network of the user's needs no decorator. It is registered here, for BasicSR to find.
    """

    def choices() -> dict[str, Any]:
        known = dict(iter(registry))
        fallbacks = {key.removesuffix(FALLBACK): item for key, item in known.items()}
        own = registry is ARCH_REGISTRY and name not in known and user_network(name, where)
        return fallbacks | ({name: own} if own else {}) | known

    # A registry takes each name once.
    found = find_by_name(name, where, choices, is_reserved=name in dict(iter(registry)))
    if found:
        if name not in registry and found is not dict(iter(registry)).get(name + FALLBACK):
            registry._do_register(name, found)
        return found
    decorator = f"@{registry._name.upper()}_REGISTRY.register()"
    advice = f"Import the module that defines it first, which registers it with {decorator}."
    if workspace_importer.get():
        needs = "" if registry is ARCH_REGISTRY else f", with {decorator}"
        advice = f"Your own code goes into custom/, or after --import{needs}."
    names = sorted(key for key in choices() if not key.endswith((SUFFIX, FALLBACK)))
    raise NotRegistered(
        f"{where}: nothing is registered as {name}. {suggestion(name, names)}\n{advice}"
    )


def signature_of(target: Any) -> tuple[dict[str, Any], dict[str, Any], bool]:
    """Returns the defaults of its arguments, their types, and whether it takes any keyword.

    The arguments include those that a class hands on to its base.
    """
    own = inspect.signature(target).parameters.values()
    defaults = {p.name: p.default for p in own if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    takes_any = any(p.kind == p.VAR_KEYWORD for p in own)
    family = family_of_class(target)
    if family:
        types = typing.get_type_hints(target.__init__) | typing.get_type_hints(family.variant)
        return defaults | family.variant._field_defaults, types, False
    module = str(getattr(target, "__module__", ""))
    types = (
        _TYPES
        if module.partition(".")[0] in ("basicsr", "torch", "lmlt_arch")
        else {"loss_weight": float}
    )
    if module.startswith(("lmlt_arch.losses", "lmlt_arch.metrics")):
        constructor = target.__init__ if inspect.isclass(target) else target
        types = typing.get_type_hints(constructor) | {"crop_border": _TYPES["crop_border"]}
    base = getattr(target, "__base__", None)
    if base not in (None, object, nn.Module) and (takes_any or "__init__" not in vars(target)):
        inherited, base_types, _ = signature_of(base)
        own_names = defaults if "__init__" in vars(target) else ()
        types = {name: hint for name, hint in base_types.items() if name not in own_names} | types
        # The subclass may supply what its base requires.
        defaults = {k: None if v is _REQUIRED else v for k, v in inherited.items()} | defaults
    return defaults, types, takes_any


def argument_defaults(target: Any) -> dict[str, Any]:
    defaults, _, _ = signature_of(target)
    return {key: value for key, value in defaults.items() if value is not _REQUIRED}


def network_defaults(name: str) -> dict[str, Any]:
    return argument_defaults(look_up(ARCH_REGISTRY, name, "network_g.type"))


def checked_arguments(target: Any, section: Component, where: str, *ignored: str) -> dict[str, Any]:
    """Returns a copy of the section's arguments. Whole floats become integers in both."""
    defaults, types, takes_any = signature_of(target)
    arguments = section.extra
    known = [name for name in defaults if name not in ignored]
    # A class that takes any keyword would swallow a typo.
    unknown = [
        key
        for key in arguments
        if key not in known and (not takes_any or difflib.get_close_matches(key, known, cutoff=0.8))
    ]
    missing = [name for name in known if defaults[name] is _REQUIRED and name not in arguments]
    with reported_together() as faults:
        for key in unknown:
            faults.add(f"{where}: unknown key {key}. {suggestion(key, known)}")
        for key, value in arguments.items():
            if key in types and key not in unknown:
                value = [whole(item) for item in value] if isinstance(value, list) else whole(value)
                try:
                    arguments[key] = TypeAdapter(types[key], config=STRICT).validate_python(value)
                except ValidationError as error:
                    faults.add(*InvalidKeys(error, f"{where}.{key}").messages)
        for key in missing:
            if not difflib.get_close_matches(key, unknown):  # else it is there, but mistyped
                faults.add(f"{where}.{key}: this key is required.")
    return deepcopy(arguments)  # a constructor may change a list in place


def check_loss(section: Component, where: str) -> None:
    kind = look_up(LOSS_REGISTRY, section.type, f"{where}.type")
    arguments = checked_arguments(kind, section, where)
    if arguments.get("reduction") == "none":
        raise UserError(f"{where}.reduction: training needs one number, so use mean or sum.")
    if arguments.get("loss_weight", 0) < 0:
        raise UserError(f"{where}.loss_weight: a negative weight rewards the error.")
    if section.type != "PerceptualLoss":  # building that one downloads VGG
        with as_user_error(where):
            kind(**arguments)


def build_loss(section: Component) -> Any:
    """As BasicSR's, which would print a remark on each name that ends in `FALLBACK`."""
    loss = look_up(LOSS_REGISTRY, section.type, "type")(**deepcopy(section.extra))
    get_root_logger().info(f"Loss [{type(loss).__name__}] is created.")
    return loss


def metric_function(metric: Metric, device: torch.device) -> Callable[..., Any]:
    """Returns the metric as a function of `img` and `img2`. Ours run on the network's device."""
    function = look_up(METRIC_REGISTRY, metric.type, "type")
    if metric.type.endswith(TENSOR_SUFFIX):
        return partial(on_tensors, function, device, metric.extra)
    is_ours = function in registered_in("lmlt_arch.metrics").values()
    return partial(function, **({"device": str(device)} if is_ours else {}) | metric.extra)


def check_metric(metric: Metric, where: str) -> None:
    """Also fills in `better` for a metric whose direction is known."""
    kind = look_up(METRIC_REGISTRY, metric.type, f"{where}.type")
    checked_arguments(kind, metric, where, "img", "img2")
    metric.better = metric.better or DIRECTIONS.get(short_name(metric.type))
    if not metric.better:
        raise UserError(
            f"{where}.better: this key is required, as {metric.type} is not a known metric. "
            "Set it to higher or lower."
        )
