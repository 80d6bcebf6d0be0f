"""Checks a back end against the network's own forward, on one small input."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from lmlt_arch.engine.backend import Backend
from lmlt_arch.engine.devices import PRECISIONS, arithmetic, is_finite

# The root-mean-square difference that rounding explains, for outputs of up to 1.
TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 8e-3}
FLOAT32_TOLERANCE = 1e-5


def probe_images(channels: int, n: int, h: int, w: int) -> Tensor:
    """Returns images of a diagonal ramp with soft colours and grain, on the CPU.

    The output passes black and white, so that a clamp shows. Hard edges or strong colours would
    drive trained weights far out of range.
    """
    generator = torch.Generator().manual_seed(0)
    coarse, grain = (
        torch.rand(n, channels, *size, generator=generator, device="cpu", dtype=torch.float32)
        for size in ((max(h // 8, 1), max(w // 8, 1)), (h, w))
    )
    down, across = (torch.linspace(-0.15, 0.55, size, device="cpu") for size in (h, w))
    ramp = down[:, None] + across
    images = ramp + 0.1 * F.interpolate(coarse, (h, w), mode="bilinear") + 0.1 * grain
    return images.clamp(0, 1)


@torch.no_grad()
def disagreement(backend: Backend, own_forward: Callable[[Tensor], Tensor]) -> str | None:
    """Says how the back end differs from the network, or returns None if only by rounding."""
    found = backend.found
    images = probe_images(found.channels, *backend.probe_shape).to(found.device, found.dtype)
    with torch.autocast(found.device.type, enabled=False):
        with arithmetic(found.device, "float32"):
            expected = own_forward(images.clone())
        output = backend.run_probe(images)
    if not isinstance(expected, Tensor) or output.shape != expected.shape:
        return "the network's own forward gives another shape"
    if is_finite(expected) and not is_finite(output):
        return "its result on a test image was not finite"
    dtypes = (found.dtype, PRECISIONS[backend.precision])
    tolerance = max(TOLERANCE.get(dtype, FLOAT32_TOLERANCE) for dtype in dtypes)
    distance = _rms(output.float() - expected.float())
    if distance <= tolerance * max(_rms(expected.float()), 1):
        return None
    return f"it differs from the network's own forward by {distance:.1e} on a test image"


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
