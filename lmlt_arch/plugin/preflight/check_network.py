"""Holding the network against the scale, and the weights against the network."""

from pathlib import Path

import torch
from torch import nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.data.sources import WEIGHTS
from lmlt_arch.families import family_of, family_of_class, recognise
from lmlt_arch.families.family import StateDict, scale_of
from lmlt_arch.plugin.options.components import blamed_on
from lmlt_arch.plugin.options.option_file import Options
from lmlt_arch.weights.checkpoints import Fit, read_weights

MAX_PROBE_SIDE = 256


def check_scale(network: nn.Module, opt: Options) -> None:
    section, train = opt["network_g"], opt["datasets"].get("train")
    if family_of(network):
        factor, key = float(scale_of(network)), "network_g.upscaling_factor"
        for name, dataset in opt["datasets"].items():
            if dataset["color"] == "y" and family_of_class(type(network)):
                raise UserError(
                    f"datasets.{name}.color: y gives one channel, and {section['type']} takes "
                    "three. To score the luma, set the metric's test_y_channel."
                )
    else:
        side = 4 * section.get("window_size", 8)
        if train and 0 < (train["gt_size"] or 0) <= MAX_PROBE_SIDE * opt["scale"]:
            side = train["gt_size"] // opt["scale"]
        channels = section.get("num_in_ch", section.get("in_chans", 3))
        with blamed_on(f"network_g cannot take an input of {side}x{side}"), torch.no_grad():
            factor, key = (
                network.eval()(torch.zeros(1, channels, side, side)).shape[-1] / side,
                "network_g",
            )
    if factor != opt["scale"]:
        raise UserError(f"scale is {opt['scale']}, but {key} enlarges by {factor:g}.")


def missing_weights(opt: Options) -> list[str]:
    name = opt["path"]["pretrain_network_g"]
    if name is None:
        return [] if opt["is_train"] else ["path.pretrain_network_g: a test needs weights."]
    path, remedy = Path(name), ""
    if path.is_file():
        return []
    if path.stem in WEIGHTS:
        remedy = f" Run: basicsr download {path.stem}"
    elif path.parent.name == "models":
        recipes = sorted(Path("options").rglob(f"train_{path.parent.parent.name}.yml"))
        remedy = f" To train it, run: basicsr train -opt {recipes[0] if recipes else 'FILE'}"
    return [f"path.pretrain_network_g: there is no file {path}.{remedy}"]


def check_weights(network: nn.Module, opt: Options, notes: list[str]) -> StateDict:
    """The weights to load. Only a new training run, under `strict_load_g: false`, takes a part."""
    settings = opt["path"]
    path = Path(settings["pretrain_network_g"])
    state, _ = read_weights(path, settings["param_key_g"])
    fit, kind = Fit.of(network, state), recognise(state)
    holds = ""
    if kind:
        with blamed_on(f"{path} is not a whole {kind.name}"):
            found = kind.read_options(state)
        holds = f" It holds {kind.name} x{found['upscaling_factor']}"
        sized = {"dim", "n_blocks"} <= found.keys()
        holds += f" with dim {found['dim']} and {found['n_blocks']} blocks." if sized else "."
    if not any(tensor.ndim > 1 for tensor in fit.matching.values()):
        raise UserError(f"Nothing in {path} fits network_g ({opt['network_g']['type']}).{holds}")

    gaps = fit.gaps and f"Weights {fit.gaps}."
    if family := family_of(network):
        wanted, trained = family.switches(network), family.read_switches(state)
        if other := [
            f"{key}: {value}" for key, value in trained.items() if wanted.get(key) != value
        ]:
            gaps = f"It was trained with {', '.join(other)}. {gaps}"
    if not gaps:
        return fit.matching
    may_be_partial = opt["is_train"] and not settings["resume_state"]
    if may_be_partial and not settings["strict_load_g"]:
        total = len(network.state_dict())
        notes.append(
            f"{path} gives {len(fit.matching)} of {total} tensors; the rest are left out. {gaps}"
        )
        return fit.matching
    advice = "\nTo start from the part that fits, set path.strict_load_g to false." * may_be_partial
    raise UserError(
        f"{path} does not fit network_g at scale {opt['scale']}.{holds}\n{gaps}{advice}"
    )
