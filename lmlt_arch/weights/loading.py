"""The one way from a name, a checkpoint or an option file to a network: `load_network`.

BasicSR takes seconds to import, so it is imported only for an option file or another network.
"""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lmlt_arch.common.errors import UserError, error_context
from lmlt_arch.common.registry import SPANDREL_TYPE
from lmlt_arch.config.option_file import forced_keys, normalization_in, read_option_file
from lmlt_arch.engine.geometry import any_size, geometry_of, measure
from lmlt_arch.families import FAMILIES, is_family_name, recognise
from lmlt_arch.families.sizes import StateDict
from lmlt_arch.weights.checkpoints import ADAPTED, Checkpoint, Fit, read_checkpoint
from lmlt_arch.weights.finding import trained_checkpoint, weights_file
from lmlt_arch.weights.input_range import InputRange
from lmlt_arch.weights.limits import MAX_PARAMETERS, TooLarge, within_limits
from lmlt_arch.weights.migration import copied_options
from lmlt_arch.weights.run_records import latest_weights, models_folder
from lmlt_arch.weights.spandrel_networks import SpandrelNetwork

_SLACK = 10**7  # parameters, so that a file which only lacks some is told which
_NEITHER = "neither " + " nor ".join(family.name for family in FAMILIES)
_ADVICE = "If it is another network's, pass its option file with -opt (opt= in Python)."


@dataclass(frozen=True)
class Loaded:
    """A network in eval mode, frozen, ready for images of any size, and not on the fast path."""

    label: str
    network: nn.Module
    network_g: dict[str, Any] | None = None  # None where the weights alone describe the network
    training: dict[str, Any] = field(default_factory=dict)  # what is known of its run

    @property
    def scale(self) -> int:
        return geometry_of(self.network).scale

    @property
    def channels(self) -> int:
        return geometry_of(self.network).channels


def load_network(
    weights: str | os.PathLike[str] | None,
    option_file: str | os.PathLike[str] | None = None,
    forced: Sequence[str] = (),
    trained: bool = True,
) -> Loaded:
    """Loads a checkpoint or a named network.

    With an option file, its `network_g` decides, and `weights` replace the file's own. If
    `trained` is false, the file's network keeps its random weights.
    """
    path = None if weights is None else weights_file(weights)
    with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random state alone
        if option_file is not None:
            name, network, network_g, training = _from_options(
                Path(option_file), forced, path, trained
            )
        elif path is not None:
            name, network, network_g, training = _from_checkpoint(read_checkpoint(path))
        else:
            raise UserError("Name a checkpoint with --weights, or an option file with -opt.")
    with error_context(option_file or path):
        InputRange.read(training).attach(network.eval().requires_grad_(False))
    network_g = None if network_g and is_family_name(network_g["type"]) else network_g
    return Loaded(
        f"{name} (adapted)" if ADAPTED in training else name, network, network_g, training
    )


def network_of(checkpoint: Checkpoint) -> nn.Module:
    """As `load_network`, for a checkpoint that is already read."""
    with torch.random.fork_rng(devices=[]):
        _, network, _, training = _from_checkpoint(checkpoint)
    return InputRange.read(training).attach(network.eval().requires_grad_(False))


def from_state_dict(state: StateDict, source: object) -> nn.Module:
    """Builds one of our networks at the sizes that its weights show. Errors name `source`."""
    family = recognise(state)
    if family is None:
        raise UserError(f"{source} holds {_NEITHER} weights. {_ADVICE}")
    # The sizes are read off a few shapes, which may describe far more than the file holds.
    limit = min(sum(tensor.numel() for tensor in state.values()) + _SLACK, MAX_PARAMETERS)
    try:
        with torch.random.fork_rng(devices=[]), within_limits(f"The network of {source}", limit):
            network = family.network(**family.read_options(state))
    except TooLarge:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{source} is not a complete {family.name}: {error}. {_ADVICE}") from None
    fit = Fit.of(network, state)
    if fit.gaps:
        raise UserError(f"{source} is not a complete {family.name}. Weights {fit.gaps}. {_ADVICE}")
    network.load_state_dict(fit.matching)
    return network.eval().requires_grad_(False)


def through_spandrel(checkpoint: Checkpoint) -> SpandrelNetwork:
    try:
        return SpandrelNetwork(checkpoint)
    except TooLarge:
        raise
    except UserError as error:
        raise UserError(f"{checkpoint.path} holds {_NEITHER} weights. {error}\n{_ADVICE}") from None


def network_g_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the `network_g` that builds the network of these weights, for a file without one."""
    if checkpoint.network_g:
        return checkpoint.network_g
    family = recognise(checkpoint.state)
    if family:
        _from_checkpoint(checkpoint)  # it explains what is incomplete or doubtful
        return {"type": family.name, **family.read_options(checkpoint.state)}
    return {"type": SPANDREL_TYPE, "weights": str(checkpoint.path), "key": checkpoint.key}


_Parts = tuple[str, nn.Module, dict[str, Any] | None, dict[str, Any]]  # as in `Loaded`


def _from_checkpoint(checkpoint: Checkpoint) -> _Parts:
    path = checkpoint.path
    recorded = checkpoint.network_g
    name = checkpoint.path.stem
    if path.parent.name == "models":
        name = f"{path.absolute().parent.parent.name} {name}".removesuffix(" net_g_latest")
    if recorded and not is_family_name(recorded["type"]):
        from lmlt_arch.weights.building import build_network

        with error_context(f"{path} holds the weights of {recorded['type']}"):
            network = build_network(recorded)
            fit = Fit.of(network, checkpoint.state)
            if fit.gaps:
                raise UserError(f"They do not fit its code as that is now. Weights {fit.gaps}.")
            network.load_state_dict(fit.matching)
            any_size(network, measure(network, recorded))
    else:
        is_ours = recognise(checkpoint.state)
        network = (
            from_state_dict(checkpoint.state, path) if is_ours else through_spandrel(checkpoint)
        )
        runs_as = type(network).__name__ if is_ours else f"spandrel's {network.architecture}"
        # A subclass has the same keys. Without a record, only the run's option file can tell.
        named = None if recorded else (copied_options(path) or {}).get("network_g", {}).get("type")
        if named and not (is_ours and is_family_name(named)):
            print(
                f"Warning: these weights run as {runs_as}, but the option file in "
                f"{path.parent.parent} names {named}. To run that, pass it with -opt.",
                file=sys.stderr,
            )
    return name, network, recorded, checkpoint.training


def _from_options(file: Path, forced: Sequence[str], named: Path | None, trained: bool) -> _Parts:
    from lmlt_arch.config.schema import FROM_WEIGHTS, NetworkOptions, validate
    from lmlt_arch.weights.building import build_network, check_scale, check_weights

    written = read_option_file(file, forced)
    keys = forced_keys(forced)
    training: dict[str, Any] = {}
    datasets = written.get("datasets")
    normalization = normalization_in(written)
    notes: list[str] = []
    is_training_file = isinstance(datasets, dict) and bool(datasets.get("train"))
    with error_context(file):
        options = validate(NetworkOptions, written | {"name": written.get("name") or file.stem})
        if options.network_g.type == FROM_WEIGHTS:
            checkpoint = trained_checkpoint(options, is_training_file, keys, notes, named)
            _, network, network_g, training = _from_checkpoint(checkpoint)
            check_scale(network, options)
            if is_training_file:  # its `mean` and `std` were for its own network
                normalization = {}
        else:
            network = build_network(options.network_g)
            network_g = options.network_g.for_basicsr()
            geometry = check_scale(network, options)
            if trained:
                checkpoint = _weights_for(options, is_training_file, keys, notes, named)
                check_weights(network, checkpoint, options, notes)
                network.load_state_dict(Fit.of(network, checkpoint.state).matching)
                training = checkpoint.training
                if not named:
                    print(f"{file} takes {checkpoint.path}.", file=sys.stderr)
            any_size(network, geometry)
        if not InputRange.read(training).normalizes:
            training = training | normalization
    for note in notes:
        print(f"Warning: {note}", file=sys.stderr)
    return options.name, network, network_g, training


def _weights_for(
    options: Any, is_training_file: bool, keys: set[str], notes: list[str], named: Path | None
) -> Checkpoint:
    """A training file whose run has not started stands for its starting weights."""
    has_start = options.path.pretrain_network_g and "path:pretrain_network_g" not in keys
    if is_training_file and has_start and not named:
        is_training_file = latest_weights(models_folder(options.name)) is not None
        if not is_training_file:
            notes.append(f"{options.name} is not trained yet. These are its starting weights.")
    return trained_checkpoint(options, is_training_file, keys, notes, named)
