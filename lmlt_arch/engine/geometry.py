"""Finds a network's channels, scale and required multiple of the input size, by running it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lmlt_arch.common.errors import UserError, as_user_error
from lmlt_arch.engine.devices import device_of
from lmlt_arch.engine.forward_override import ForwardOverride
from lmlt_arch.families import family_of, family_of_class

_KEY = "_lmlt_arch_geometry"
_MULTIPLES = (1, 2, 4, 8, 16, 32, 64)


class Geometry(NamedTuple):
    channels: int
    scale: int
    multiple: int = 1  # of which the sides of its input must be


def geometry_of(network: nn.Module) -> Geometry:
    """Returns what is known of the network's geometry. An unknown network is taken for RGB."""
    known = vars(network).get(_KEY)
    if known:
        return known
    channels = _first_channels(network) if family_of(network) else 3
    return Geometry(channels, vars(network).get("scale", 1))


def _first_channels(network: nn.Module) -> int:
    return next((m.in_channels for m in network.modules() if isinstance(m, nn.Conv2d)), 3)


def measure(network: nn.Module, section: dict[str, Any], side: int | None = None) -> Geometry:
    """Runs the network to find its geometry. `side` is that of an input that it surely takes."""
    if family_of_class(type(network)) or _KEY in vars(network):
        return geometry_of(network)
    window = section.get("window_size")
    window = window if type(window) is int and 0 < window <= 64 else None
    side = side or (4 * window if window else 64)
    declared = section.get("num_in_ch", section.get("in_chans"))
    with as_user_error(f"network_g cannot take an input of {side}x{side}"):
        channels, shape = _first_that_fits(network.eval(), declared, side)
    if shape[-1] % side or shape[-2] != shape[-1]:
        raise UserError(f"network_g upscales by {shape[-1] / side:g}, which is no whole scale.")
    scale = shape[-1] // side

    def takes(multiple: int) -> bool:
        h, w = (side - side % multiple + k * multiple for k in (1, 2))
        try:
            return _output(network, channels, h, w)[-2:] == (h * scale, w * scale)
        except Exception:
            return False

    multiples = (1, window) if window else _MULTIPLES
    return Geometry(channels, scale, next(filter(takes, multiples), 1))


def _first_that_fits(network: nn.Module, declared: object, side: int) -> tuple[int, torch.Size]:
    first = _first_channels(network)
    errors = []
    for channels in dict.fromkeys([declared] if type(declared) is int else [3, 1, first]):
        try:
            return channels, _output(network, channels, side, side)
        except Exception as error:
            errors.append((channels != first, error))
    raise min(errors, key=lambda entry: entry[0])[1]


@torch.no_grad()
def _output(network: nn.Module, channels: int, height: int, width: int) -> torch.Size:
    device = device_of(network)
    with torch.random.fork_rng(devices=[]):
        output = network(torch.rand(1, channels, height, width).to(device))
    if not (isinstance(output, Tensor) and output.ndim == 4):
        raise ValueError("in eval mode it must return one tensor of shape (N, C, H, W).")
    return output.shape


def mirror_to_multiple(x: Tensor, multiple: int) -> Tensor:
    """Pads the right and the bottom, reflecting as often as a small image needs."""
    for axis in (2, 3):
        size = x.shape[axis]
        index = torch.arange((size + multiple - 1) // multiple * multiple, device=x.device)
        last = index.clamp(max=size - 1).max()  # a tensor, so that an export holds for any size
        x = x.index_select(axis, last - (index % (2 * last).clamp(min=1) - last).abs())
    return x


class _Padded(ForwardOverride):
    """Pads the input to the multiple that a network such as SwinIR needs, and crops the output."""

    def __call__(self, x: Tensor) -> Tensor:
        h, w = x.shape[-2:]
        _, scale, multiple = geometry_of(self.network)
        return self.own_forward(mirror_to_multiple(x, multiple))[..., : h * scale, : w * scale]


def any_size(network: nn.Module, geometry: Geometry) -> nn.Module:
    """Records the geometry on the network, and makes it take images of any size."""
    if not (family_of_class(type(network)) or _KEY in vars(network)):
        vars(network)[_KEY] = geometry
        if geometry.multiple > 1:
            _Padded(network).install()
    return network
