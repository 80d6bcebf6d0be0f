"""Any registered network, from an option file or from what its checkpoint records."""

import sys
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import cast

import torch
from pydantic import ValidationError
from torch import nn

from lmlt_arch.common.errors import UserError, error_context
from lmlt_arch.config.components import build_network
from lmlt_arch.config.option_file import Options, forced_keys, read_option_file
from lmlt_arch.config.schema import Component, Count, Open, Paths, explain
from lmlt_arch.engine.geometry import Geometry, any_size, measure
from lmlt_arch.training.check_network import check_scale, check_weights, find_weights
from lmlt_arch.training.own_run import (
    drop_fallback,
    forget_param_key,
    is_for_training,
    models_folder,
    use_own_weights,
)
from lmlt_arch.weights.checkpoints import Checkpoint, Fit
from lmlt_arch.weights.input_range import InputRange
from lmlt_arch.weights.loading import names_a_family
from lmlt_arch.weights.run_records import latest_weights, normalization_in, training_record

SWINIR_LIGHT = {
    "type": "SwinIR",
    "img_size": 64,
    "window_size": 8,
    "depths": [6] * 4,
    "embed_dim": 60,
    "num_heads": [6] * 4,
    "mlp_ratio": 2,
    "upsampler": "pixelshuffledirect",
}


class _NetworkOptions(Open):
    name: str | None = None
    scale: Count
    network_g: Component
    path: Paths = Paths()


def _built(section: Options) -> nn.Module:
    with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random state alone
        return build_network(section).eval().requires_grad_(False)


def swinir_light(scale: int, channels: int) -> nn.Module:
    network = _built(SWINIR_LIGHT | {"upscale": scale, "in_chans": channels})
    return any_size(network, Geometry(channels, scale, multiple=8))


def from_record(checkpoint: Checkpoint) -> nn.Module:
    section = deepcopy(cast(Options, checkpoint.network_g))
    with error_context(f"{checkpoint.path} holds the weights of {section['type']}"):
        network = _built(section)
        fit = Fit.of(network, checkpoint.state)
        if fit.gaps:
            raise UserError(f"They do not fit its code as that is now. Weights {fit.gaps}.")
        network.load_state_dict(fit.matching)
        return any_size(network, measure(network, section))


def from_option_file(
    file: Path, forced: Sequence[str], weights: Path | None, trained: bool
) -> tuple[str, nn.Module, Options | None, Options]:
    """The fields of a `Rebuilt`."""
    written = read_option_file(file, forced)
    notes: list[str] = []
    training: Options = {}
    with error_context(file):
        try:
            opt = _NetworkOptions.model_validate(written).model_dump()
        except ValidationError as error:
            raise UserError(explain(error)) from None
        opt["name"], section = opt["name"] or file.stem, opt["network_g"]
        if trained:
            _choose_weights(opt, weights, forced_keys(forced), notes)
        opt |= {"is_train": False, "datasets": {}}
        network = _built(section)
        geometry = check_scale(network, opt)
        if trained:
            if missing := find_weights(opt, notes):
                raise UserError(missing[0])
            checkpoint = check_weights(network, opt, notes)
            network.load_state_dict(Fit.of(network, checkpoint.state).matching)
            training = training_record(checkpoint)
        if not InputRange.read(training).normalizes:
            training |= normalization_in(written)
        InputRange.read(training).attach(any_size(network, geometry))
        if trained and weights is None:
            print(f"{file} takes {opt['path']['pretrain_network_g']}.", file=sys.stderr)
    for note in notes:
        print(f"Warning: {note}", file=sys.stderr)
    record = None if names_a_family(section) else section
    return opt["name"], network, record, training


def _choose_weights(opt: Options, named: Path | None, forced: set[str], notes: list[str]) -> None:
    """What a training file names is where its run starts, so it serves only until there is one."""
    path, written = opt["path"], opt["path"]["pretrain_network_g"]
    drop_fallback(opt, forced, named)
    if named:
        path["pretrain_network_g"] = str(named)
    elif not path["pretrain_network_g"]:
        use_own_weights(opt, notes)
    elif is_for_training(opt) and "path:pretrain_network_g" not in forced:
        if latest_weights(models_folder(opt["name"])):
            use_own_weights(opt, notes)
        else:
            notes.append(f"{opt['name']} is not trained yet. These are its starting weights.")
    if named or (written and written != path["pretrain_network_g"]):
        forget_param_key(opt, forced)
    path["pretrain_network_g"] = str(Path(path["pretrain_network_g"]).expanduser())
