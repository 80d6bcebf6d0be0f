"""Builds any registered network from its `network_g`, and checks that weights fit it."""

from contextlib import suppress
from typing import Any

import torch
from basicsr.utils.registry import ARCH_REGISTRY
from torch import nn

from lmlt_arch.common.errors import UserError, as_user_error
from lmlt_arch.config.components import checked_arguments, look_up, network_defaults
from lmlt_arch.config.option_file import as_data
from lmlt_arch.config.schema import Component, NetworkOptions
from lmlt_arch.engine.geometry import Geometry, measure
from lmlt_arch.families import family_of, family_of_class, is_family_name, recognise
from lmlt_arch.weights.checkpoints import Checkpoint, Fit
from lmlt_arch.weights.limits import within_limits
from lmlt_arch.weights.spandrel_networks import SpandrelNetwork

WITHOUT_NETWORK_G = (
    "For weights that spandrel recognises, a test needs no code: add --force_yml network_g=null"
)


def build_network(network_g: Component | dict[str, Any]) -> nn.Module:
    section = Component.model_validate(network_g)
    kind = look_up(ARCH_REGISTRY, section.type, "network_g.type")
    with as_user_error("network_g"):
        arguments = checked_arguments(kind, section, "network_g")
        if family_of_class(kind):  # first without memory. Others may read tensors as they build.
            with torch.device("meta"), within_limits("network_g"):
                kind(**arguments)
        with within_limits("network_g"):
            return kind(**arguments)


def check_scale(network: nn.Module, options: NetworkOptions, side: int | None = None) -> Geometry:
    """Measures the network. `side` is that of an input which it is known to take."""
    geometry = measure(network, options.network_g.extra, side)
    if geometry.scale != options.scale:
        key = "network_g.upscaling_factor" if family_of(network) else "network_g"
        raise UserError(f"scale is {options.scale}, but {key} upscales by {geometry.scale}.")
    return geometry


def check_weights(
    network: nn.Module,
    checkpoint: Checkpoint,
    options: NetworkOptions,
    notes: list[str],
    starts_training: bool = False,
) -> None:
    """Refuses weights that do not fit. With `strict_load_g: false`, training may take a part."""
    if isinstance(network, SpandrelNetwork):  # it was built from these weights
        return
    path = checkpoint.path
    fit = Fit.of(network, checkpoint.state)
    holds = _contents(checkpoint)
    if not any(tensor.ndim > 1 for tensor in fit.matching.values()):
        advice = "" if starts_training else f"\n{WITHOUT_NETWORK_G}"
        raise UserError(
            f"Nothing in {path} fits network_g ({options.network_g.type}).{holds}{advice}"
        )
    gaps = fit.gaps and f"Weights {fit.gaps}."
    family = family_of(network)
    if family:
        with as_user_error(f"{path} is not a complete {family.name}"):
            wanted = family.switches(network)
            trained = family.read_switches(checkpoint.state)
        other = [f"{k}: {value}" for k, value in trained.items() if wanted.get(k) != value]
        if other:
            gaps = f"It was trained with {', '.join(other)}. {gaps}"
    if not gaps:
        change = _differences(checkpoint.network_g, options.network_g.for_basicsr())
        if change:
            notes.append(f"{path} was trained {change}, as network_g says.")
    elif starts_training and not options.path.strict_load_g:
        counts = f"{len(fit.matching)} of {len(network.state_dict())}"
        notes.append(f"{path} gives {counts} tensors; the rest are left out. {gaps}")
    else:
        if starts_training:
            gaps += "\nTo start from the part that fits, set path.strict_load_g to false."
        raise UserError(f"{path} does not fit network_g at scale {options.scale}.{holds}\n{gaps}")


def _contents(checkpoint: Checkpoint) -> str:
    """Returns a sentence on which network the checkpoint holds, if that can be told."""
    if checkpoint.network_g and not is_family_name(checkpoint.network_g["type"]):
        return f" It holds {checkpoint.network_g['type']}."
    family = recognise(checkpoint.state)
    if family:
        with suppress(KeyError, TypeError, ValueError):  # a subclass may have other layers
            found = family.read_options(checkpoint.state)
            sized = {"dim", "n_blocks"} <= found.keys()
            sizes = f" with dim {found['dim']} and {found['n_blocks']} blocks" if sized else ""
            return f" It holds {family.name} x{found['upscaling_factor']}{sizes}."
    return ""


def _differences(recorded: dict[str, Any] | None, section: dict[str, Any]) -> str:
    """Describes the changes to `network_g` that the shapes of the weights would not show."""
    if recorded is None or (is_family_name(recorded["type"]) and is_family_name(section["type"])):
        return ""
    if recorded["type"] != section["type"]:
        return f"as {recorded['type']}, and now runs as {section['type']}"
    defaults = as_data(network_defaults(section["type"]))
    then = defaults | recorded
    now = defaults | as_data(section)
    changed = [key for key in now | then if then.get(key) != now.get(key)]
    listed = [", ".join(f"{key}: {each.get(key)}" for key in changed) for each in (then, now)]
    return "with {}, and now runs with {}".format(*listed) if changed else ""
