"""Blends weights that are close: our faithful and sharp ones, or a run's result and its start."""

import copy
import os
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path

from torch import nn

from lmlt_arch.common.errors import UserError, error_context
from lmlt_arch.families.sizes import StateDict
from lmlt_arch.weights.checkpoints import (
    KEYS,
    STARTED_FROM,
    Fit,
    checkpoint_in,
    read_file,
    tensors_digest,
)
from lmlt_arch.weights.finding import weights_file
from lmlt_arch.weights.loading import Loaded, load_network
from lmlt_arch.weights.names import PHOTO, SHARP

_SCALES = {name: scale for names in (PHOTO, SHARP) for scale, name in names.items()}
_OF_THE_RUN = ("experiment", "seed")


def blended(start: nn.Module, end: nn.Module, share: float) -> nn.Module:
    blend = copy.deepcopy(start)
    for weight, other in zip(blend.parameters(), end.parameters(), strict=True):
        weight.lerp_(other, share)
    return blend


def load_or_blend(
    weights: str | os.PathLike[str],
    detail: float | None,
    option_file: str | os.PathLike[str] | None = None,
    forced: Sequence[str] = (),
    blend: float | None = None,
) -> Loaded:
    """Calls `load_blend` if there is a detail, and otherwise `load_network`."""
    if detail is None:
        loaded = load_network(weights, option_file, forced)
    else:
        loaded = load_blend(weights, detail)
    return loaded if blend is None else with_its_start(loaded, blend, weights)


def load_blend(weights: str | os.PathLike[str], detail: float) -> Loaded:
    """`weights` names either end, and so the scale. The result is one network, as fast as those."""
    _check_share("detail", detail)
    scale = _SCALES.get(os.fspath(weights))
    if scale is None:
        raise UserError(
            f"The detail applies only to {', '.join(_SCALES)}, not to {weights}. "
            "For fine-tuned weights, there is --blend (blend= in Python)."
        )
    if detail in (0, 1):
        return load_network((SHARP if detail else PHOTO)[scale])
    faithful, sharp = (load_network(names[scale]) for names in (PHOTO, SHARP))
    label = f"{faithful.label} and {sharp.label}, at a detail of {detail:g}"
    return Loaded(label, blended(faithful.network, sharp.network, float(detail)))


def with_its_start(loaded: Loaded, share: float, source: str | os.PathLike[str] | None) -> Loaded:
    """Moves freshly loaded weights back towards those that their run began from, which are at 0."""
    _check_share("blend", share)
    record = loaded.training.get(STARTED_FROM)
    if not (isinstance(record, dict) and isinstance(record.get("weights"), str)):
        raise UserError(f"{loaded.label} records no starting weights to blend with.")
    name = record["weights"]
    with error_context(f"{loaded.label} started from {name}"):
        start = _starting_weights(name, record.get("digest"), Path(source or ""))
        fit = Fit.of(loaded.network, start)
        if fit.gaps:
            raise UserError(f"They are of another network. Weights {fit.gaps}.")
    state = loaded.network.state_dict()
    for key, first in fit.matching.items():
        if state[key].is_floating_point():
            state[key] = first.to(state[key]).lerp(state[key], float(share))
    loaded.network.load_state_dict(state)
    # A blend is no checkpoint of that run, so its scores must not pass for the run's.
    training = {key: value for key, value in loaded.training.items() if key not in _OF_THE_RUN}
    return replace(loaded, label=f"{loaded.label}, at a blend of {share:g}", training=training)


def _starting_weights(name: str, digest: object, checkpoint: Path) -> StateDict:
    """A relative path is from the run's workspace, if the checkpoint still lies in that."""
    file = weights_file(name)
    in_workspace = Path(os.path.normpath(checkpoint.absolute() / "../../../.."), file)
    file = in_workspace if in_workspace.is_file() else file
    content = read_file(file)
    for key in (None, *(key for key in KEYS if key in content)):
        state = checkpoint_in(content, file, key).state
        if tensors_digest(state) == digest:
            return state
    raise UserError(f"{file} now holds other weights than it did then.")


def _check_share(name: str, share: object) -> None:
    if not (isinstance(share, Real) and 0 <= float(share) <= 1):
        raise UserError(f"The {name} must be a number from 0 to 1, not {share!r}.")
