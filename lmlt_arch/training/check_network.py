"""Holding the network against the scale, and the weights against the network."""

from contextlib import suppress
from pathlib import Path

from torch import nn

from lmlt_arch.common.errors import UserError, as_user_error
from lmlt_arch.config.components import defaults_of
from lmlt_arch.config.option_file import Options, as_data
from lmlt_arch.config.schema import CHECKED_MODELS, CHECKED_SETS
from lmlt_arch.data.download import NAMES, weights_file
from lmlt_arch.engine.geometry import Geometry, measure
from lmlt_arch.families import family_of, family_of_class, recognise
from lmlt_arch.weights.checkpoints import Checkpoint, Fit, read_checkpoint
from lmlt_arch.weights.loading import names_a_family

MAX_PROBE_SIDE = 256


def check_scale(network: nn.Module, opt: Options) -> Geometry:
    train, side = opt["datasets"].get("train"), None
    if train and 0 < (train["gt_size"] or 0) <= MAX_PROBE_SIDE * opt["scale"]:
        side = train["gt_size"] // opt["scale"]
    geometry = measure(network, opt["network_g"], side)
    if geometry.scale != opt["scale"]:
        key = "network_g.upscaling_factor" if family_of(network) else "network_g"
        raise UserError(f"scale is {opt['scale']}, but {key} enlarges by {geometry.scale}.")
    return geometry


def check_geometry(network: nn.Module, opt: Options) -> Geometry | None:
    """Another model or data set may feed a network more than an image. The trial decides then."""
    sets = {name: section for name, section in opt["datasets"].items() if section}
    usual = all(section["type"] in CHECKED_SETS for section in sets.values())
    ours = family_of_class(type(network))
    try:
        geometry = check_scale(network, opt)
    except UserError:
        if opt["model_type"] in CHECKED_MODELS and (usual or ours):
            raise
        return None
    for name, section in sets.items() if opt["model_type"] in CHECKED_MODELS else ():
        if section["color"] == "y" and ours and geometry.channels == 3:
            raise UserError(
                f"datasets.{name}.color: y gives one channel, and {ours.name} takes three. Set "
                "network_g.in_chans to 1 or, only to score the luma, the metric's test_y_channel."
            )
        if section["type"] in CHECKED_SETS and geometry.channels not in (1, 3):
            raise UserError(
                f"datasets.{name}: {section['type']} gives one or three channels, and network_g "
                f"takes {geometry.channels}. That needs a data set of your own, in custom/."
            )
    return geometry


def find_weights(opt: Options, notes: list[str]) -> list[str]:
    """Puts a name's file in its place. It returns what is missing."""
    name, fallback = opt["path"]["pretrain_network_g"], opt["path"].get("fallback_network_g")
    if name and fallback and not Path(name).exists():
        notes.append(f"There is no file {name}, so these are the weights {fallback}.")
        name = fallback
    if name is None:
        return [] if opt["is_train"] else ["path.pretrain_network_g: a test needs weights."]
    path, remedy = weights_file(name) if name in NAMES else Path(name), ""
    if path.is_file():
        opt["path"]["pretrain_network_g"] = str(path) if name in NAMES else name
        return []
    if path.stem in NAMES:
        remedy = f" Run: basicsr download {path.stem}"
    elif path.parent.name == "models":
        recipes = sorted(Path("options").rglob(f"train_{path.parent.parent.name}.yml"))
        remedy = f" To train it, run: basicsr train -opt {recipes[0] if recipes else 'FILE'}"
    return [f"path.pretrain_network_g: there is no file {path}.{remedy}"]


def check_weights(network: nn.Module, opt: Options, notes: list[str]) -> Checkpoint:
    """Only a new training run, under `strict_load_g: false`, takes a part of it."""
    settings = opt["path"]
    path = Path(settings["pretrain_network_g"])
    checkpoint = read_checkpoint(path, settings["param_key_g"])
    state, holds = checkpoint.state, _contents(checkpoint)
    fit = Fit.of(network, state)
    if not any(tensor.ndim > 1 for tensor in fit.matching.values()):
        raise UserError(f"Nothing in {path} fits network_g ({opt['network_g']['type']}).{holds}")

    gaps = fit.gaps and f"Weights {fit.gaps}."
    if family := family_of(network):
        with as_user_error(f"{path} is not a whole {family.name}"):
            wanted, trained = family.switches(network), family.read_switches(state)
        if other := [
            f"{key}: {value}" for key, value in trained.items() if wanted.get(key) != value
        ]:
            gaps = f"It was trained with {', '.join(other)}. {gaps}"
    if not gaps:
        if change := _differences(checkpoint.network_g, opt["network_g"]):
            notes.append(f"{path} was trained {change}, as network_g says.")
        return checkpoint
    may_be_partial = opt["is_train"] and not settings["resume_state"]
    if may_be_partial and not settings["strict_load_g"]:
        total = len(network.state_dict())
        notes.append(
            f"{path} gives {len(fit.matching)} of {total} tensors; the rest are left out. {gaps}"
        )
        return checkpoint
    advice = "\nTo start from the part that fits, set path.strict_load_g to false." * may_be_partial
    raise UserError(
        f"{path} does not fit network_g at scale {opt['scale']}.{holds}\n{gaps}{advice}"
    )


def _contents(checkpoint: Checkpoint) -> str:
    if checkpoint.network_g and not names_a_family(checkpoint.network_g):
        return f" It holds {checkpoint.network_g['type']}."
    if kind := recognise(checkpoint.state):
        with suppress(KeyError, TypeError, ValueError):  # a subclass's, with other layers
            found = kind.read_options(checkpoint.state)
            sized = {"dim", "n_blocks"} <= found.keys()
            sizes = f" with dim {found['dim']} and {found['n_blocks']} blocks" if sized else ""
            return f" It holds {kind.name} x{found['upscaling_factor']}{sizes}."
    return ""


def _differences(recorded: Options | None, section: Options) -> str:
    """What the shapes of the weights do not show."""
    if recorded is None or (names_a_family(recorded) and names_a_family(section)):
        return ""
    if recorded["type"] != section["type"]:
        return f"as {recorded['type']}, and now runs as {section['type']}"
    defaults = as_data(defaults_of(section))
    then, now = defaults | recorded, defaults | as_data(section)
    changed = [key for key in now | then if then.get(key) != now.get(key)]
    listed = [", ".join(f"{key}: {each.get(key)}" for key in changed) for each in (then, now)]
    return "with {}, and now runs with {}".format(*listed) if changed else ""
