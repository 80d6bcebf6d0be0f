"""Blends our faithful photo weights with the sharp ones, which share their start."""

import copy
import os
from collections.abc import Sequence
from numbers import Real

from torch import nn

from lmlt_arch.common.errors import UserError
from lmlt_arch.weights.loading import Loaded, load_network
from lmlt_arch.weights.names import PHOTO, SHARP

_SCALES = {name: scale for names in (PHOTO, SHARP) for scale, name in names.items()}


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
) -> Loaded:
    """Calls `load_blend` if there is a detail, and otherwise `load_network`."""
    if detail is None:
        return load_network(weights, option_file, forced)
    return load_blend(weights, detail)


def load_blend(weights: str | os.PathLike[str], detail: float) -> Loaded:
    """`weights` names either end, and so the scale. The result is one network, as fast as those."""
    if not (isinstance(detail, Real) and 0 <= detail <= 1):
        raise UserError(f"The detail must be a number from 0 to 1, not {detail!r}.")
    scale = _SCALES.get(os.fspath(weights))
    if scale is None:
        raise UserError(f"The detail applies only to {', '.join(_SCALES)}, not to {weights}.")
    if detail in (0, 1):
        return load_network((SHARP if detail else PHOTO)[scale])
    faithful, sharp = (load_network(names[scale]) for names in (PHOTO, SHARP))
    label = f"{faithful.label} and {sharp.label}, at a detail of {detail:g}"
    return Loaded(label, blended(faithful.network, sharp.network, float(detail)))
